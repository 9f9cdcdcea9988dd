"""Over-the-air synchronisation by beacons, for radios that share no clock cable.

A long beacon, whose captures go to the controller, gives free-running clocks their time and frequency. Short
beacons, which each sender follows by itself, then hold the phase from a sounding to the bursts that rely on it.
"""

from collections.abc import Callable
from typing import NamedTuple

from phy.seams.air import ExchangeResult
from phy.settings import Direction
from phy.waveform.clocks import BeaconEstimate
from phy.waveform.modem import Modem

ACQUISITION_AGE_S = 2.0
"""A radio's time and frequency are measured again by a long beacon after this long."""
LOST = 2
"""A radio's phase counts as lost once it has missed, in a row, this many times the beacons of a warm-up."""
WARM_UP = 2
"""Short beacons sent before the first burst after a pause. Two give the phase's rate of change."""
LONG_WARM_UP = 4
"""The same, for the rest of a round in which interference has been seen."""


class HeardBeacon(NamedTuple):
    """The result of one long beacon: when it was sent, each listener's estimate, and the faults of the others."""

    tick: int
    estimates: dict[str, BeaconEstimate]
    faults: dict[str, str]


SendLongBeacon = Callable[[str, list[str], bool], Callable[[], HeardBeacon]]
"""Orders a long beacon, given its source, its listeners and whether all are roughly in time.

Returns a function that waits for the beacon.
"""


class NoBeacon(str):
    """The fault of a radio that listened for a beacon, and did not hear it."""


class Acquisition:
    """Measures free-running radios' time and frequency offsets by long beacons, and corrects their modems."""

    def __init__(self, modems: dict[str, Modem], aps: list[str], send: SendLongBeacon) -> None:
        self._modems, self._aps, self._send = modems, aps, send
        self.acquired_at: dict[str, int] = {}
        """The tick of each radio's last long beacon."""
        self.sources: dict[Direction, str] = {}
        """For each direction, a radio whose beacon its senders were found to hear."""

    def expire(self) -> None:
        """Mark every radio's estimate as out of date, so that the next sounding sends a long beacon."""
        self.acquired_at = dict.fromkeys(self.acquired_at, -(2**62))

    def needs_beacon(self, clients: list[str], since: int) -> bool:
        """Whether any AP, or any of these clients, has had no long beacon after the tick `since`."""
        return any(self.acquired_at.get(name, since) <= since for name in (*clients, *self._aps))

    def acquire(self, clients: list[str]) -> dict[str, str]:
        """Synchronise the clients to an AP's beacon, and the other APs to a client's. Returns the faults."""
        faults: dict[str, str] = {}
        for source in sorted(self._aps, key=lambda name: name not in self.acquired_at):
            relay, beacons = self.sources.get("downlink", ""), [(source, clients)]
            # The APs compare their estimates, so the relay's own offset cancels, and its beacon need not wait for it.
            if len(self._aps) > 1 and relay in clients and {relay, *self._aps} <= self.acquired_at.keys():
                beacons.append((relay, self._aps))
            (tick, estimates, failed), *relayed = self._beacons(*beacons)
            if estimates:
                break
            why = "; ".join(f"{name}: {failed[name]}" for name in clients[:2])
            faults[source] = failed.get(source, f"no client heard its beacon ({why})")
        else:
            return faults
        faults = {name: why for name, why in failed.items() if name in clients}
        self._follow(tick, estimates | {source: BeaconEstimate(0, 0, 0)})
        best = max(estimates, key=lambda name: estimates[name].quality)
        self.sources = {"uplink": source, "downlink": best}
        if len(self._aps) == 1:
            return faults
        if relayed and relay in estimates and not relayed[0].faults:
            return faults | self._align_aps(source, relayed[0], estimates[relay].samples)
        return faults | self._align_aps(source, self._beacons((best, self._aps))[0], 0)

    def _align_aps(self, source: str, relayed: HeardBeacon, early: float) -> dict[str, str]:
        """Set the other APs to `source`, by a client's beacon that was `early` samples early. Returns the faults."""
        tick, estimates, failed = relayed
        if source not in estimates:
            return {name: why for name, why in failed.items() if name != source}
        # What the source sees of its own beacon's echo is the radios' latency, which all APs share.
        echo = estimates[source]
        self._follow(
            tick,
            {n: BeaconEstimate(s.samples - echo.samples, s.hz - echo.hz, 0) for n, s in estimates.items()},
        )
        for name in estimates:
            self._modems[name].beacon_lag = round(echo.samples + early)
        return failed

    def _beacons(self, *beacons: tuple[str, list[str]]) -> list[HeardBeacon]:
        """Order long beacons, each from a source to its listeners, and then wait for them all."""
        waiting = [
            self._send(source, listeners, {source, *listeners} <= self.acquired_at.keys())
            for source, listeners in beacons
        ]
        results = [wait() for wait in waiting]
        for (source, listeners), heard in zip(beacons, results, strict=True):
            for name in listeners:
                if name not in heard.estimates:
                    heard.faults.setdefault(name, NoBeacon(f"it did not hear the beacon of {source}"))
                    self.acquired_at.pop(name, None)
        return results

    def _follow(self, tick: int, estimates: dict[str, BeaconEstimate]) -> None:
        for name, estimate in estimates.items():
            self._modems[name].follow(tick, estimate.samples, estimate.hz)
            self.acquired_at[name] = tick


class BeaconFollowers:
    """Counts the short beacons that one direction's senders have missed. `source` is the radio that sends them."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._missed: dict[str, int] = {}

    def add_senders(self, senders: list[str], warm_up: int) -> set[str]:
        """Register the senders, and return the new ones. These must hear one of the `warm_up` beacons."""
        new = set(senders) - self._missed.keys()
        self._missed |= dict.fromkeys(new, (LOST - 1) * warm_up)
        return new

    def judge(
        self, senders: list[str], exchanges: list[ExchangeResult], warm_up: int
    ) -> tuple[dict[str, str], list[str]]:
        """Count the misses among the beacons before a burst.

        Returns a fault for each sender that has lost the phase, and a note for each that only missed a beacon.
        """
        for exchange in exchanges:
            self._missed |= {name: (self._missed[name] + 1) * (name in exchange.missed) for name in senders}
        lost: dict[str, str] = {
            name: NoBeacon(f"it lost the beacon of {self.source}")
            for name in senders
            if self._missed[name] >= LOST * warm_up
        }
        bridged = {name for exchange in exchanges for name in exchange.missed} - lost.keys()
        return lost, [f"{name} missed a beacon of {self.source}, and bridged it" for name in sorted(bridged)]
