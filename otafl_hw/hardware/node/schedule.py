"""A node's queue of timed orders. One thread sends and one captures, so that neither delays the other.

A third waits for each burst's confirmation, which GNU Radio passes on too late for the next burst.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import NodeClock
from otafl_hw.hardware.node.driver import CLOSING_FAULTS, fault_of
from otafl_hw.hardware.node.orders import LoadedOrder
from otafl_hw.hardware.node.radio import MIN_LEAD_S, OpenRadio
from otafl_hw.hardware.wire import Fault, RadioError, Reply, Way
from phy.seams.air import BeaconWatch
from phy.seams.following import Follower

HANDOVER_S = 0.1
"""An order goes to the radio no sooner than this before its start, since it cannot be cancelled there."""
Followers = dict[str, Follower]
"""Each role's tracker of the beacons' phase. Until it has seen a beacon, it leaves bursts as they are."""


@dataclass
class QueuedOrder:
    """An order in the queue, with the future that will hold its encoded reply."""

    id: int
    order: LoadedOrder
    arrived_s: float
    reply: Future[list[bytes]] = field(default_factory=Future)
    margin_s: float | None = None
    """How much earlier than necessary the order was ready for the radio, in seconds."""

    def finish(self, *samples: np.ndarray, **fields: Any) -> None:
        """Complete the order with a reply that has these samples and header fields."""
        self.reply.set_result(wire.encode(Reply(id=self.id, margin_s=self.margin_s, **fields), *samples))


class OrderQueue:
    """Carries out one radio's orders at their times, and reports each one's result or fault."""

    def __init__(self, radio: OpenRadio, clock: NodeClock, session: str) -> None:
        self._radio, self._clock, self._session = radio, clock, session
        self._lanes = {name: ThreadPoolExecutor(1, name) for name in ("tx", "rx", "confirm")}
        self._dropped = Event()
        self._free_from: dict[Way, int] = {}
        """For each direction, the tick at which the queued orders end."""
        self._paused = True
        """Whether nothing was sent since the queue was made or dropped, so that the locks need a fresh reading."""
        self._followers: Followers = defaultdict(Follower)
        self._followed: Future[Followers] = Future()
        """The followers' states as they will be after the latest queued watch."""
        self._followed.set_result({})
        self.broken: Fault | None = None
        """The fault for which the radio must be closed. No order is carried out after it."""

    def add(self, number: int, command: wire.TimedOrder, samples: np.ndarray) -> Future[list[bytes]]:
        """Check and queue the order with id `number`. Returns a future for its encoded reply."""
        job = QueuedOrder(number, self._radio.prepare(command, samples), self._clock.now())
        way: Way = "tx" if isinstance(command, wire.SendOrder) else "rx"
        if job.order.tick < self._free_from.get(way, job.order.tick):
            raise RadioError("late", "it was still busy with the order before")
        busy = [way] if self._radio.asked.duplex else wire.WAYS
        self._free_from |= dict.fromkeys(busy, job.order.tick + job.order.count)
        if isinstance(command, wire.SendOrder):
            following = [part.role for part in command.parts if part.follows]
            self._lanes["tx"].submit(self._send, job, following, self._followed)
        elif isinstance(command, wire.WatchOrder):
            self._followed = Future()
            self._lanes["rx"].submit(self._watch, job, command.parts, samples, self._followed)
        else:
            self._lanes["rx"].submit(self._capture, job, command.parts)
        return job.reply

    def drop(self) -> None:
        """Cancel the orders that have not gone to the radio, and wait until the others have ended."""
        self._dropped.set()
        for lane in self._lanes.values():
            lane.submit(lambda: None).result()
        self._dropped.clear()
        self._free_from.clear()
        self._paused = True

    def close(self) -> None:
        self._dropped.set()
        for lane in self._lanes.values():
            lane.shutdown()

    @contextmanager
    def _reporting(self, job: QueuedOrder) -> Iterator[None]:
        """Turn any error into the order's reply. A fault that must close the radio also drops all other orders."""
        try:
            yield
        except Exception as error:
            fault = fault_of(error)
            if fault.kind in CLOSING_FAULTS:
                self.broken = fault
                self._dropped.set()
            job.finish(fault=fault)

    def _check_wanted(self) -> None:
        if self.broken:
            raise RadioError(self.broken.kind, self.broken.message)
        if self._dropped.is_set():
            raise RadioError("dropped", "its order was dropped before it began")

    def _await_handover(self, job: QueuedOrder, way: Way) -> None:
        """Wait until an order is due at the driver. Raises if it is late, too far ahead, or dropped meanwhile."""
        arrived_s = self._clock.take_up(job.id, way, job.arrived_s, self._dropped)
        self._check_wanted()
        lead_s = self._radio.lead_s(job.order, self._clock.now() - arrived_s)
        job.margin_s = lead_s - MIN_LEAD_S
        self._clock.hold(self._dropped, lead_s - HANDOVER_S)
        self._check_wanted()

    def _send(self, job: QueuedOrder, following: list[str], followed: Future[Followers]) -> None:
        with self._reporting(job):
            self._await_handover(job, "tx")
            if self._paused:  # Otherwise `_confirm` reads the locks after each burst.
                self._radio.check_locks(["tx"])
                self._paused = False
            order = job.order
            if following:
                followers = followed.result()
                order = order.turned({role: followers.get(role, Follower()) for role in following})
            self._check_wanted()
            confirm = self._radio.send(order, session=self._session, id=job.id)
            self._lanes["confirm"].submit(self._confirm, job, confirm)

    def _confirm(self, job: QueuedOrder, confirm: Callable[[], None]) -> None:
        with self._reporting(job):
            confirm()
            self._radio.check_locks(["tx"], job.order.used_rows)
            job.finish()

    def _capture(self, job: QueuedOrder, parts: Sequence[wire.Part]) -> None:
        with self._reporting(job):
            self._await_handover(job, "rx")
            captures = self._radio.receive(job.order, parts)
            self._radio.check_locks(["rx"], job.order.used_rows)
            job.finish(*captures)

    def _watch(
        self,
        job: QueuedOrder,
        parts: Sequence[wire.WatchPart],
        patterns: np.ndarray,
        followed: Future[Followers],
    ) -> None:
        """Look for a beacon. No lock is read, since a burst is waiting, and a receiver without lock finds none."""
        with self._reporting(job):
            try:
                self._followers |= {part.role: Follower() for part in parts if part.fresh}
                self._await_handover(job, "rx")
                missed = []
                for part, capture in zip(parts, self._radio.receive(job.order, parts), strict=True):
                    pattern, patterns = patterns[: part.count], patterns[part.count :]
                    watch = BeaconWatch(part.tick, pattern, part.fresh, part.wander)
                    if not self._followers[part.role].watch(watch, capture):
                        missed.append(part.role)
            finally:
                followed.set_result({role: copy.copy(each) for role, each in self._followers.items()})
            job.finish(missed=tuple(missed))
