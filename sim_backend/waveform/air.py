"""The simulated medium behind the modem's Air interface, on the schedule that a lab would keep."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import count
from typing import Any

from phy.seams.air import BeaconWatch, Emission, ExchangeResult, Levels, Order, guard_ticks
from phy.seams.cable import Cable
from phy.seams.following import Follower
from phy.settings import Clock, Hosts
from sim_backend.channels.paths import ChannelModel
from sim_backend.scene import Scene
from sim_backend.settings import Impairments
from sim_backend.waveform.medium import Medium

ROUND_START_S = 0.1


class WaveformAir:
    """The simulated `Air`. Each round restarts its time, oscillators and noise, so it depends on no earlier round.

    Only on a shared clock do the synthesisers keep their phases from round to round.
    """

    time_doubt_s = 0.0

    def __init__(
        self,
        scene: Scene,
        impairments: Impairments,
        clock: Clock,
        hosts: Hosts,
        lead_time_s: float,
        model: ChannelModel | None = None,
    ) -> None:
        self.medium, self._rate = Medium(scene, impairments, clock, model), scene.ofdm.sample_rate_hz
        self._figures = {
            "clock": clock,
            "oscillator": impairments.oscillator(clock, scene.ofdm.carrier_hz)._asdict(),
        }
        self._shared = clock == "shared"
        self._hosts, self._lead_s, self._tickets = hosts, lead_time_s, count()
        self._turnaround, self._guard = round(hosts.turnaround_s * self._rate), guard_ticks(self._rate)
        self.start_round(0)

    @property
    def levels(self) -> Mapping[str, Levels]:
        return self.medium.levels

    def start_round(self, index: int) -> set[str]:
        self._now = round(ROUND_START_S * self._rate)
        self.medium.reset(index, self._now)
        self._cable = Cable(self._hosts, self._lead_s, self._rate)
        self._followers = {name: Follower() for name in self.levels}
        self._ends: dict[str, dict[type, int]] = {name: {} for name in self.levels}
        self._results: dict[int, tuple[int, ExchangeResult]] = {}
        return set() if self._shared else set(self.levels)

    def recover(self) -> set[str]:
        self._now = max([self._now, *(known for known, _ in self._results.values())])
        self._results.clear()
        return set()

    def now(self) -> int:
        return self._now

    def next_tick(self, sending: Mapping[str, int]) -> int:
        samples = sum(ticks * self.medium.ports[name].antennas for name, ticks in sending.items())
        return self._cable.earliest(self._now, samples)

    def order(self, orders: Mapping[str, Order]) -> int:
        arrivals, captures, missed = self._cable.send(self._now, orders), {}, set()
        faults = {
            name: why for name, order in orders.items() if (why := self._late(name, order, arrivals[name]))
        }
        if orders:
            self.medium.forget(min(order.tick for order in orders.values()))
        for name in sorted(
            orders.keys() - faults.keys(), key=lambda name: not isinstance(orders[name], Emission)
        ):
            order, follower = orders[name], self._followers[name]
            self._ends[name][type(order)] = order.tick + order.count
            if isinstance(order, Emission):
                turned = follower.turned(order.tick, order.samples) if order.follows else order.samples
                self.medium.emit(name, order.tick, turned)
            elif not isinstance(order, BeaconWatch):
                captures[name] = self.medium.capture(name, order.tick, order.count)
            elif not follower.watch(order, self.medium.capture(name, order.tick, order.count)):
                missed.add(name)
        end = max((order.tick + order.count for order in orders.values()), default=self._now)
        known, ticket = self._cable.known(end, [each.size for each in captures.values()]), next(self._tickets)
        self._results[ticket] = (
            known,
            ExchangeResult(dict(sorted(captures.items())), faults, frozenset(missed)),
        )
        return ticket

    def result(self, ticket: int) -> ExchangeResult:
        known, exchange = self._results.pop(ticket)
        self._now = max(self._now, known)
        return exchange

    def describe(self) -> dict[str, Any]:
        levels = {name: asdict(levels) for name, levels in self.levels.items()}
        return self._figures | {"channel": self.medium.propagation.describe(), "levels": levels}

    def close(self) -> None:
        """Do nothing, since a simulation holds nothing that must be released."""

    def _late(self, name: str, order: Order, arrival: int) -> str | None:
        """Why the radio could not carry the order out, if it could not."""
        if (ticks := arrival + self._turnaround - order.tick) > 0:
            return f"its order came {1e3 * ticks / self._rate:.1f} ms late: raise usrp.lead_time_s"
        sends = isinstance(order, Emission)
        for kind, end in self._ends[name].items():
            waits = (kind is Emission) == sends or (
                kind is BeaconWatch and isinstance(order, Emission) and order.follows
            )
            if order.tick < end + (self._turnaround if waits else self._guard):
                return "it was still busy with the order before: raise hosts.turnaround_s"
        return None
