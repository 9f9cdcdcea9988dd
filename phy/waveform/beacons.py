"""The beacons that hold radios together when no cable does.

A long beacon, whose captures go to the controller, gives free clocks their time and frequency. Short ones, which
each sender follows by itself, then hold the phase from a sounding to the bursts that rely on it.
"""

from collections.abc import Callable

from phy.seams.air import ExchangeResult
from phy.settings import Direction
from phy.waveform.clocks import BeaconEstimate
from phy.waveform.modem import Modem

ACQUISITION_AGE_S = 2.0
LOST = 4
"""A radio that has missed so many beacons in a row no longer knows the phase."""
WARM_UP = 2
"""Beacons before a burst after a pause: two give the rate of the phase."""

SendLongBeacon = Callable[[str, list[str], bool], tuple[int, dict[str, BeaconEstimate], dict[str, str]]]
"""From a source to listeners that are all in time already, or not: its tick, the estimates and the faults."""


class Acquisition:
    """Whose time and frequency are known."""

    def __init__(self, modems: dict[str, Modem], aps: list[str], send: SendLongBeacon) -> None:
        self._modems, self._aps, self._send = modems, aps, send
        self.acquired_at: dict[str, int] = {}
        """The tick of each radio's last long beacon."""
        self.sources: dict[Direction, str] = {}
        """A radio that the senders of each direction were found to hear."""

    def expire(self) -> None:
        self.acquired_at = dict.fromkeys(self.acquired_at, -(2**62))

    def needs_beacon(self, clients: list[str], since: int) -> bool:
        return any(self.acquired_at.get(name, since) <= since for name in (*clients, *self._aps))

    def acquire(self, clients: list[str]) -> dict[str, str]:
        """Time the clients by an AP's beacon, and the other APs by a client's. Returns who heard none."""
        faults: dict[str, str] = {}
        for source in sorted(self._aps, key=lambda name: name not in self.acquired_at):
            tick, estimates, failed = self._beacon(source, clients)
            if estimates:
                break
            faults[source] = failed.get(source, "no client heard its beacon")
        else:
            return faults
        faults = {name: why for name, why in failed.items() if name in clients}
        self._follow(tick, estimates | {source: BeaconEstimate(0, 0, 0)})
        relay = max(estimates, key=lambda name: estimates[name].quality)
        self.sources = {"uplink": source, "downlink": relay}
        if len(self._aps) == 1:
            return faults
        tick, estimates, failed = self._beacon(relay, self._aps)
        if source not in estimates:
            return faults | {name: why for name, why in failed.items() if name != source}
        # What the source sees of its own beacon's echo is the radios' latency, which all APs share.
        echo = estimates[source]
        self._follow(
            tick,
            {n: BeaconEstimate(s.samples - echo.samples, s.hz - echo.hz, 0) for n, s in estimates.items()},
        )
        for name in estimates:
            self._modems[name].beacon_lag = round(echo.samples)
        return faults | failed

    def _beacon(
        self, source: str, listeners: list[str]
    ) -> tuple[int, dict[str, BeaconEstimate], dict[str, str]]:
        known = all(name in self.acquired_at for name in (source, *listeners))
        tick, estimates, faults = self._send(source, listeners, known)
        for name in listeners:
            if name not in estimates:
                faults.setdefault(name, f"it did not hear the beacon of {source}")
                self.acquired_at.pop(name, None)
        return tick, estimates, faults

    def _follow(self, tick: int, estimates: dict[str, BeaconEstimate]) -> None:
        for name, estimate in estimates.items():
            self._modems[name].follow(tick, estimate.samples, estimate.hz)
            self.acquired_at[name] = tick


class BeaconFollowers:
    """The senders of one direction, and the radio on the other side whose short beacons they follow."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._missed: dict[str, int] = {}

    def add_senders(self, senders: list[str]) -> set[str]:
        """Returns those that begin now. They must hear one of the first beacons."""
        new = set(senders) - self._missed.keys()
        self._missed |= dict.fromkeys(new, LOST - WARM_UP)
        return new

    def judge(self, senders: list[str], exchanges: list[ExchangeResult]) -> tuple[dict[str, str], list[str]]:
        """From the beacons before a burst: who has lost them and why, and notes on those who bridged one."""
        for exchange in exchanges:
            self._missed |= {name: (self._missed[name] + 1) * (name in exchange.missed) for name in senders}
        lost = {
            name: f"it lost the beacon of {self.source}" for name in senders if self._missed[name] >= LOST
        }
        bridged = {name for exchange in exchanges for name in exchange.missed} - lost.keys()
        return lost, [f"{name} missed a beacon of {self.source}, and bridged it" for name in sorted(bridged)]
