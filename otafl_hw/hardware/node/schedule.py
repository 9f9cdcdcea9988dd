"""A node's queue of timed orders. One thread sends and one captures, so that neither delays the other.

A third waits for each burst's confirmation, which GNU Radio passes on too late for the next burst.
"""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import NodeClock
from otafl_hw.hardware.node.driver import CLOSING_FAULTS, fault_of
from otafl_hw.hardware.node.radio import LoadedOrder, OpenRadio
from otafl_hw.hardware.wire import Fault, RadioError, Reply
from phy.seams.air import BeaconWatch
from phy.seams.following import Follower

HANDOVER_S = 0.1
"""An order goes to the radio no sooner than this before its start, since it cannot be cancelled there."""


@dataclass(frozen=True)
class QueuedOrder:
    """An order in the queue, with the future that will hold its encoded reply."""

    id: int
    order: LoadedOrder
    arrived_s: float
    reply: Future[list[bytes]] = field(default_factory=Future)

    def finish(self, samples: np.ndarray | None = None, **fields: Any) -> None:
        """Complete the order with a reply that has these samples and header fields."""
        self.reply.set_result(wire.encode(Reply(id=self.id, **fields), samples))


class OrderQueue:
    """Carries out one radio's orders at their times, and reports each one's result or fault."""

    def __init__(self, radio: OpenRadio, clock: NodeClock, session: str) -> None:
        self._radio, self._clock, self._session = radio, clock, session
        self._lanes = {name: ThreadPoolExecutor(1, name) for name in ("tx", "rx", "confirm")}
        self._dropped = Event()
        self._free_from: int | None = None
        self._follower = Follower()
        self._followed: Future[Follower] = Future()
        """The beacon follower's state as it will be after the latest queued watch."""
        self._followed.set_result(Follower())
        self.broken: Fault | None = None
        """The fault for which the radio must be closed. No order is carried out after it."""

    def add(self, number: int, command: wire.TimedOrder, samples: np.ndarray) -> Future[list[bytes]]:
        """Check and queue the order with id `number`. Returns a future for its encoded reply."""
        job = QueuedOrder(number, self._radio.prepare(command, samples), self._clock.now())
        if self._free_from is not None and job.order.tick < self._free_from:
            raise RadioError("late", "it was still busy with the order before")
        self._free_from = job.order.tick + job.order.count
        if isinstance(command, wire.SendOrder):
            self._lanes["tx"].submit(self._send, job, self._followed if command.follows else None)
        elif isinstance(command, wire.WatchOrder):
            watch, self._followed = (
                BeaconWatch(command.tick, samples, command.fresh, command.wander),
                Future(),
            )
            self._lanes["rx"].submit(self._watch, job, watch, self._followed)
        else:
            self._lanes["rx"].submit(self._capture, job)
        return job.reply

    def drop(self) -> None:
        """Cancel the orders that have not gone to the radio, and wait until the others have ended."""
        self._dropped.set()
        for lane in self._lanes.values():
            lane.submit(int).result()
        self._dropped.clear()
        self._free_from = None

    def close(self) -> None:
        self._dropped.set()
        for lane in self._lanes.values():
            lane.shutdown()

    @contextmanager
    def _reporting(self, job: QueuedOrder) -> Iterator[None]:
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

    def _await_handover(self, job: QueuedOrder, way: str) -> None:
        arrived_s = self._clock.take_up(job.id, way, job.arrived_s, self._dropped)
        self._check_wanted()
        lead_s = self._radio.lead_s(job.order, self._clock.now() - arrived_s)
        self._clock.hold(self._dropped, lead_s - HANDOVER_S)
        self._check_wanted()

    def _send(self, job: QueuedOrder, followed: Future[Follower] | None) -> None:
        with self._reporting(job):
            self._await_handover(job, "tx")
            self._radio.check_locks("tx")
            order = job.order.turned(followed.result()) if followed else job.order
            self._check_wanted()
            confirm = self._radio.send(order, session=self._session, id=job.id)
            self._lanes["confirm"].submit(self._confirm, job, confirm)

    def _confirm(self, job: QueuedOrder, confirm: Callable[[], None]) -> None:
        with self._reporting(job):
            confirm()
            self._radio.check_locks("tx")
            job.finish()

    def _capture(self, job: QueuedOrder) -> None:
        with self._reporting(job):
            self._await_handover(job, "rx")
            samples = self._radio.receive(job.order)
            self._radio.check_locks("rx")
            job.finish(samples)

    def _watch(self, job: QueuedOrder, watch: BeaconWatch, followed: Future[Follower]) -> None:
        with self._reporting(job):
            try:
                if watch.fresh:
                    self._follower = Follower()
                self._await_handover(job, "rx")
                found = self._follower.watch(watch, self._radio.receive(job.order))
            finally:  # A burst is waiting for this, so the locks are read afterwards.
                followed.set_result(copy.copy(self._follower))
            self._radio.check_locks("rx")
            job.finish(missed=not found)
