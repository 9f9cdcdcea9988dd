"""`Air` on radio nodes: orders go out ahead, paced to the nodes' limits, and results come back in turn."""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import LabClock
from otafl_hw.hardware.control.peer import REPEAT_S, NodeAnswer, NodeCall, Peer
from otafl_hw.hardware.control.processes import Nodes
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
        nodes: Nodes | None = None,
    ) -> None:
        super().__init__(settings, clock, nominal, nodes)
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
        for peer in self._devices:
            peer.calls.clear()
        return super().recover()

    def next_tick(self, sending: Mapping[str, int]) -> int:
        """The earliest start for an exchange. It sleeps if the exchange would end too far ahead for a node."""
        if not self._queued and self._clock.now() - self.time.read_at > 1:
            self._read_time()
        samples = sum(ticks * self._roles[name].antennas for name, ticks in sending.items())
        peers = [(self.peers[name], ticks) for name, ticks in sending.items()]
        rested = [self._rested(peer, ticks) for peer, ticks in peers if peer in self._airtime]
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
        return max(start, self._cable.earliest(self.now(), samples)) + round(self.time_doubt_s * self._rate)

    def _rested(self, peer: Peer, ticks: int) -> int:
        """The tick from which a radio's duty cycle allows a burst of this length.

        If it never does, the node says why.
        """
        guard = guard_ticks(self._rate)
        start_s = self._airtime[peer].earliest((ticks + guard) / self._rate)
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
        together: dict[tuple[Peer, type], dict[str, Any]] = defaultdict(dict)
        for name, order in given.items():
            together[self.peers[name], type(order)][name] = order
        calls = [self._call(peer, kind, parts) for (peer, kind), parts in together.items()]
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

    def _call(self, peer: Peer, kind: type, orders: Mapping[str, Any]) -> NodeCall:
        """One request for the orders of one kind that a device's roles have in an exchange."""
        oldest = next(iter(peer.calls), peer.last_id + 1)
        parts = tuple(_part(name, order, peer.offset) for name, order in orders.items())
        hosted = [order.hosted for order in orders.values() if order.hosted]
        if kind is Window:
            return NodeCall(peer, wire.CaptureOrder(parts=parts, oldest=oldest), (), hosted)
        if kind is BeaconWatch:
            patterns = [order.pattern for order in orders.values()]
            return NodeCall(peer, wire.WatchOrder(parts=parts, oldest=oldest), patterns, hosted)
        start = min(order.tick for order in orders.values())
        count = max(order.tick + order.count for order in orders.values()) - start
        guard, now_s = guard_ticks(self._rate), self._clock.now()
        start_s = now_s + (start - peer.gained - guard / 2 - self.now()) / self._rate
        self._airtime[peer].book(start_s, (count + guard) / self._rate, now_s)
        samples = [order.samples for order in orders.values()]
        return NodeCall(peer, wire.SendOrder(parts=parts, oldest=oldest), samples, hosted)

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
        captures: dict[str, np.ndarray] = {}
        reports: dict[str, Hosted] = {}
        faults, missed = dict(queued.faults), set[str]()
        for call in queued.calls:
            if fault := self._out_of_use(call.peer):
                faults |= dict.fromkeys(call.roles, fault)
        answers = self._await(queued, [call for call in queued.calls if call.roles[0] not in faults])
        for call, answer in answers.items():
            peer, margin_s = call.peer, answer.reply.margin_s
            if margin_s is not None and (peer.margin_s is None or margin_s < peer.margin_s):
                peer.margin_s = margin_s
            if answer.fault:
                faults |= dict.fromkeys(call.roles, self._out_of_use(peer) or answer.fault)
            elif answer.reply.missed:
                missed |= set(call.roles).intersection(answer.reply.missed)
            elif queued.orders[call.roles[0]].hosted:
                reports |= dict.fromkeys(call.roles, Hosted(b"")) | dict(
                    zip(call.roles, answer.reports, strict=False)
                )
            elif isinstance(call.command, wire.CaptureOrder):
                if own := self._captures(call.command, answer.samples):
                    captures |= own
                else:
                    short = Fault(kind="bad_samples", message="its capture is short, or not finite")
                    faults |= dict.fromkeys(call.roles, short)
        return TypedResult(dict(sorted(captures.items())), faults, frozenset(missed), reports)

    def _captures(self, order: wire.CaptureOrder, samples: np.ndarray) -> dict[str, np.ndarray]:
        """Each role's capture [antennas, count] in a reply's samples. Empty if they are too few, or not valid."""
        ends = np.cumsum([self._roles[part.role].antennas * part.count for part in order.parts])
        if samples.size != ends[-1] or not wire.is_within_full_scale(samples):
            return {}
        pieces = zip(order.parts, np.split(samples, ends[:-1]), strict=True)
        return {part.role: own.reshape(-1, part.count) for part, own in pieces}

    def _await(self, queued: QueuedExchange, calls: list[NodeCall]) -> dict[NodeCall, NodeAnswer]:
        """Wait for the nodes' answers. The timeout counts from the exchange's end, however long the queue is."""
        left_s = (queued.end - self.now()) / self._rate
        for call in calls:
            call.expect_in(max(left_s, 0))
        answers = self._collect(calls, max(left_s + self._usrp.timeout_s, REPEAT_S))
        for call, answer in answers.items():
            if not answer.fault and self._keeps_lab_time(call.peer):
                order = queued.orders[call.roles[0]]
                self.time.passed(int(order.tick) + order.count)
        self.answered_at = self.now()
        return answers

    def client_bytes(self) -> int:
        """The bytes that have gone to and from the clients' hosts so far."""
        return sum(
            peer.traffic
            for peer in {self.peers[name] for name, role in self._roles.items() if role.is_client}
        )

    def spend_round_trip(self, size: int) -> None:
        """Advance a virtual lab's time by a round trip of `size` bytes. A real lab's time passes by itself."""

    def fire(
        self, emissions: Mapping[str, Emission], windows: Mapping[str, Window]
    ) -> tuple[dict[str, np.ndarray], dict[str, Fault]]:
        """Order one exchange and wait for it. Returns its captures and faults."""
        return self.outcome(self.order({**emissions, **windows}))[:2]


def _part(role: str, order: Order, offset: int) -> Any:
    """A role's order as a part of a request. offset: its device's time less the lab's."""
    tick, count = int(order.tick) + offset, int(order.count)
    if isinstance(order, Emission):
        return wire.SendPart(role=role, tick=tick, count=count, follows=bool(order.follows))
    if isinstance(order, BeaconWatch):
        wander = float(order.wander[0]), float(order.wander[1])
        return wire.WatchPart(role=role, tick=tick, count=count, fresh=bool(order.fresh), wander=wander)
    return wire.Part(role=role, tick=tick, count=count)
