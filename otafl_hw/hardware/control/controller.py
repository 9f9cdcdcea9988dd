"""`Air` on radio nodes: orders go out ahead, paced to the nodes' limits, and results come back in turn."""

import itertools
import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import LabClock
from otafl_hw.hardware.control.peer import REPEAT_S, NodeAnswer, NodeCall, Peer
from otafl_hw.hardware.control.radios import RadioPool
from otafl_hw.hardware.settings import LabSettings
from otafl_hw.hardware.wire import Fault
from phy.errors import InputError
from phy.seams.air import (
    MAX_QUEUED,
    BeaconWatch,
    Emission,
    ExchangeResult,
    Hosted,
    Levels,
    Order,
    Window,
    guard_ticks,
)
from phy.seams.cable import Cable

AHEAD_SHARE = 0.8
"""The share of a node's `max_ahead_s` that is used. The rest is for the gaps and margins around the bursts."""


@dataclass(frozen=True)
class QueuedExchange:
    """An exchange whose orders have been sent, and whose result has not been asked for yet."""

    orders: Mapping[str, Order]
    end: int
    calls: list[NodeCall]
    arrivals: dict[str, int]
    """The tick at which each order reaches its node, by the settings in `hosts`."""
    faults: dict[str, Fault]
    """The faults of the radios that were given no order."""


class TypedResult(NamedTuple):
    """An `ExchangeResult` whose faults keep their kinds."""

    captures: dict[str, np.ndarray]
    faults: dict[str, Fault]
    missed: frozenset[str]
    reports: dict[str, Hosted]


class Controller(RadioPool):
    """The `Air` of a lab: it sends timed orders to the nodes, and collects their captures and faults."""

    def __init__(
        self,
        settings: LabSettings,
        clock: LabClock | None = None,
        nominal: Mapping[str, Levels] | None = None,
    ) -> None:
        super().__init__(settings, clock, nominal)
        self._cable = Cable(settings.hosts, settings.usrp.lead_time_s, self._rate)
        self._queued: dict[int, QueuedExchange] = {}
        self._tickets = itertools.count()
        self._planned_at = time.monotonic()
        self.longest_load_s = 0.0
        """The longest time that this host took from `next_tick` until an exchange's orders had left."""
        self.answered_at: int | None = None
        """The tick at which the latest result came in, if no order has followed it."""
        self.plannings_s: deque[float] = deque(maxlen=1000)
        """The recent times from a result to the next order."""

    def now(self) -> int:
        return self.time.now()

    def recover(self) -> set[str]:
        self._queued.clear()
        self.answered_at = None
        for peer in self.peers.values():
            peer.calls.clear()
        return super().recover()

    def next_tick(self, sending: Mapping[str, int]) -> int:
        """The earliest start for an exchange. It sleeps if the exchange would end too far ahead for a node."""
        if not self._queued and self._clock.now() - self.time.read_at > 1:
            self._read_time()
        samples = sum(ticks * self._roles[name].antennas for name, ticks in sending.items())
        rested = [self._rested(name, ticks) for name, ticks in sending.items() if name in self._airtime]
        start = max([self._cable.earliest(self.now(), samples), *rested])
        end = max([start, *(queued.end for queued in self._queued.values())]) + max(
            sending.values(), default=0
        )
        ahead_s = AHEAD_SHARE * min(
            (limits.max_ahead_s for limits in self._limits.values()), default=math.inf
        )
        if (wait_s := (end - self.now()) / self._rate - ahead_s) > 0:
            self._clock.sleep(wait_s)
            self.answered_at = None
        self._planned_at = time.monotonic()
        return max(start, self._cable.earliest(self.now(), samples))

    def _rested(self, name: str, ticks: int) -> int:
        """The tick from which a radio's duty cycle allows a burst of this length.

        If it never does, the node says why.
        """
        guard = guard_ticks(self._rate)
        start_s = self._airtime[name].earliest((ticks + guard) / self._rate)
        wait_s = start_s - self._clock.now() if math.isfinite(start_s) else -1
        return self.now() + math.ceil(wait_s * self._rate) + guard

    def order(self, orders: Mapping[str, Order]) -> int:
        if len(self._queued) >= MAX_QUEUED:
            raise ValueError(f"at most {MAX_QUEUED} exchanges may wait for their result")
        if any(order.count * self._roles[name].antennas > wire.MAX_SAMPLES for name, order in orders.items()):
            raise InputError(f"a burst is over {wire.MAX_SAMPLES} samples: lower ofdm.burst_symbols")
        if self.answered_at is not None:
            self.plannings_s.append((self.now() - self.answered_at) / self._rate)
            self.answered_at = None
        now = self.now()
        faults = {name: fault for name in orders if (fault := self._out_of_use(self.peers[name]))}
        given = {name: order for name, order in orders.items() if name not in faults}
        calls = [self._call(self.peers[name], order) for name, order in given.items()]
        end = max((int(order.tick) + order.count for order in orders.values()), default=now)
        ticket = next(self._tickets)
        self._queued[ticket] = QueuedExchange(given, end, calls, self._cable.send(now, given), faults)
        self.longest_load_s = max(self.longest_load_s, time.monotonic() - self._planned_at)
        self._planned_at = time.monotonic()
        return ticket

    def _out_of_use(self, peer: Peer) -> Fault | None:
        slow = (
            "its node did not answer in time: check its host's load and the network, or raise usrp.timeout_s"
        )
        return self._fault_of(peer) or (Fault(kind="late", message=slow) if peer.missed else None)

    def _call(self, peer: Peer, order: Order) -> NodeCall:
        tick, count = int(order.tick) + peer.offset, int(order.count)
        oldest = next(iter(peer.calls), peer.last_id + 1)
        if isinstance(order, Window):
            return NodeCall(peer, wire.CaptureOrder(tick=tick, count=count, oldest=oldest), order.hosted)
        if isinstance(order, BeaconWatch):
            fresh, wander = bool(order.fresh), (float(order.wander[0]), float(order.wander[1]))
            watch = wire.WatchOrder(tick=tick, count=count, oldest=oldest, fresh=fresh, wander=wander)
            return NodeCall(peer, watch, order.hosted or order.pattern)
        guard, now_s = guard_ticks(self._rate), self._clock.now()
        start_s = now_s + (order.tick - peer.gained - guard / 2 - self.now()) / self._rate
        self._airtime[peer.name].book(start_s, (count + guard) / self._rate, now_s)
        send = wire.SendOrder(tick=tick, count=count, oldest=oldest, follows=bool(order.follows))
        return NodeCall(peer, send, order.hosted or order.samples)

    def result(self, ticket: int) -> ExchangeResult:
        captures, faults, missed, reports = self.outcome(ticket)
        return ExchangeResult(
            captures, {name: fault.message for name, fault in faults.items()}, missed, reports
        )

    def outcome(self, ticket: int) -> TypedResult:
        """Wait for an exchange, as `result` does, but keep the faults' kinds.

        A radio that has failed is not waited for again, so it costs one timeout however much is queued.
        """
        queued = self._queued.pop(ticket)
        captures, faults, missed, reports = {}, dict(queued.faults), set(), {}
        for call in queued.calls:
            if fault := self._out_of_use(call.peer):
                faults[call.peer.name] = fault
        answers = self._await(queued, [call for call in queued.calls if call.peer.name not in faults])
        for peer, answer in answers.items():
            name, order = peer.name, queued.orders[peer.name]
            if answer.fault:
                faults[name] = self._out_of_use(peer) or answer.fault
            elif answer.reply.missed:
                missed.add(name)
            elif order.hosted:
                reports[name] = answer.report or Hosted(b"")
            elif isinstance(order, Window):
                shape = self._roles[name].antennas, order.count
                if answer.samples.size == math.prod(shape) and np.isfinite(answer.samples).all():
                    captures[name] = answer.samples.reshape(shape).copy()
                else:
                    faults[name] = Fault(kind="bad_samples", message="its capture is short, or not finite")
        return TypedResult(dict(sorted(captures.items())), faults, frozenset(missed), reports)

    def _await(self, queued: QueuedExchange, calls: list[NodeCall]) -> dict[Peer, NodeAnswer]:
        """Wait for the nodes' answers. The timeout counts from the exchange's end, however long the queue is."""
        left_s = (queued.end - self.now()) / self._rate
        for call in calls:
            call.expect_in(max(left_s, 0))
        answers = self._collect(calls, max(left_s + self._usrp.timeout_s, REPEAT_S))
        for peer, answer in answers.items():
            if not answer.fault and self._keeps_lab_time(peer):
                self.time.passed(int(queued.orders[peer.name].tick) + queued.orders[peer.name].count)
        self.answered_at = self.now()
        return answers

    def client_bytes(self) -> int:
        """The bytes that have gone to and from the clients' hosts so far."""
        return sum(peer.traffic for name, peer in self.peers.items() if self._roles[name].is_client)

    def spend_round_trip(self, size: int) -> None:
        """Advance a virtual lab's time by a round trip of `size` bytes. A real lab's time passes by itself."""

    def fire(
        self, emissions: Mapping[str, Emission], windows: Mapping[str, Window]
    ) -> tuple[dict[str, np.ndarray], dict[str, Fault]]:
        """Order one exchange and wait for it. Returns its captures and faults."""
        return self.outcome(self.order({**emissions, **windows}))[:2]
