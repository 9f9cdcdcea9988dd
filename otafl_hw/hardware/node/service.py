"""A node's answers to its controller: the lease, and each order carried out at most once."""

import contextlib
import logging
import platform
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import numpy as np

from otafl_hw.hardware import wire
from otafl_hw.hardware.node.devices import Libraries, open_driver
from otafl_hw.hardware.node.driver import CLOSING_FAULTS, Driver, fault_of
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.radio import OpenRadio
from otafl_hw.hardware.node.schedule import OrderQueue
from otafl_hw.hardware.node_file import NodeFile
from otafl_hw.hardware.wire import RadioError, Reply, Request
from phy.seams.air import MAX_QUEUED

log = logging.getLogger("otafl.node")


@dataclass
class Lease:
    """One controller's sole right to use the radio, with the replies that it may ask for again."""

    controller: str
    session: str
    ends: float = 0.0
    last_id: int = -1
    last_reply: list[bytes] | None = None
    orders: dict[int, tuple[int, Future[list[bytes]]]] = field(default_factory=dict)
    """By id, the sample count and the reply of each order that is queued, or may be asked for again."""


class NodeService:
    """Serves one radio to the controller that holds its lease.

    The node is *armed* while its radio is open. To *disarm* is to drop all orders and close the radio.
    """

    def __init__(self, file: NodeFile, guard: Guard, libraries: Libraries) -> None:
        self._file, self._guard, self._libraries = file, guard, libraries
        self._lease: Lease | None = None
        self._driver: Driver | None = None
        self._radio: OpenRadio | None = None
        self._schedule: OrderQueue | None = None

    def watch_radio(self) -> None:
        """Disarm if an order has found the radio at fault."""
        if self._schedule and (fault := self._schedule.broken):
            log.warning("%s: %s", fault.kind, fault.message)
            self._disarm(fault.message)

    def watch_lease(self) -> float | None:
        """Disarm if the lease has lapsed. Returns the seconds that are left of it, or None if there is none."""
        if self._lease and self._lease.ends <= time.monotonic():
            self.release("the lease lapsed")
        return max(self._lease.ends - time.monotonic(), 0) if self._lease else None

    def release(self, reason: str) -> None:
        """End the lease, and disarm."""
        self._lease = None
        self._disarm(reason)

    def _disarm(self, reason: str) -> None:
        if self._schedule:
            self._schedule.close()
        driver, self._driver, self._radio, self._schedule = self._driver, None, None, None
        if driver is not None:
            try:
                driver.close()
            except Exception as error:
                log.error("closing the radio: %s", error)
            log.info("disarmed: %s", reason)
            with contextlib.suppress(RadioError):
                self._guard.record("disarmed", reason=reason)

    def answer(self, frames: list[bytes], reply: Callable[[list[bytes]], None]) -> None:
        """Answer one message through `reply`. An order is answered once it is over, from another thread.

        A repeated request gets the stored reply, and is not carried out again.
        """
        self.watch_radio()
        self.watch_lease()
        try:
            request, samples = wire.decode(Request, frames)
            lease = self._admit(request)
        except RadioError as error:
            retry_s = self.watch_lease() if error.fault.kind == "busy" else None
            return reply(wire.refusal(frames, error.fault, retry_s))
        if isinstance(request.command, wire.Renew):
            reply(wire.encode(Reply(id=request.id)))
        elif request.id in lease.orders:
            if (coming := lease.orders[request.id][1]).done():
                reply(coming.result())
        else:
            if request.id > lease.last_id:
                lease.last_id, lease.last_reply = request.id, self._attempt(request, samples, lease)
            if lease.last_reply:
                reply(lease.last_reply)
            else:
                lease.orders[request.id][1].add_done_callback(lambda done: reply(done.result()))
        lease.ends = time.monotonic() + self._file.limits.lease_s

    def _admit(self, request: Request) -> Lease:
        """The lease that this request belongs to. Refuses another controller's request, and one that is out of date."""
        command, lease = request.command, self._lease
        if isinstance(command, wire.Claim):
            if lease is None:
                lease = self._lease = Lease(command.controller, "")
            elif lease.controller != command.controller:
                raise RadioError("busy", "another controller holds it: end that run, or wait for it")
        elif lease is None or request.session != lease.session:
            raise RadioError("no_lease", "its lease lapsed, or its node was restarted")
        if (
            request.id < lease.last_id
            and request.id not in lease.orders
            and not isinstance(command, wire.Renew)
        ):
            raise RadioError("stale", f"request {request.id} came after request {lease.last_id}")
        return lease

    def _attempt(self, request: Request, samples: np.ndarray, lease: Lease) -> list[bytes] | None:
        """Carry a request out, and return its reply; or queue an order, and return None."""
        try:
            if isinstance(request.command, wire.TimedOrder):
                self._queue(request.id, request.command, samples, lease)
                return None
            if self._schedule:
                self._schedule.drop()
                self.watch_radio()
            lease.orders.clear()
            return wire.encode(Reply(id=request.id, **self._carry_out(request.command, lease)))
        except Exception as error:
            fault = fault_of(error)
        log.warning("%s: %s", fault.kind, fault.message)
        if fault.kind in CLOSING_FAULTS or self._radio is None:
            self._disarm(fault.message)
        return wire.encode(Reply(id=request.id, fault=fault))

    def _queue(self, number: int, order: wire.TimedOrder, samples: np.ndarray, lease: Lease) -> None:
        """Forget the replies that the controller no longer awaits, and queue an order if there is room."""
        if self._schedule is None or self._radio is None:
            raise RadioError("out_of_order", "its radio is not open")
        lease.orders = {
            n: held for n, held in lease.orders.items() if n >= order.oldest or not held[1].done()
        }
        size = min(
            len(self._radio.asked.channels) * max(part.count for part in order.parts), wire.MAX_SAMPLES
        )
        if (
            len(lease.orders) >= MAX_QUEUED
            or size + sum(held[0] for held in lease.orders.values()) > wire.MAX_QUEUED_SAMPLES
        ):
            words = f"it holds at most {MAX_QUEUED} orders, of {wire.MAX_QUEUED_SAMPLES} samples in all"
            raise RadioError("queue_full", f"{words}: lower ofdm.burst_symbols or hosts.planning_s")
        lease.orders[number] = size, self._schedule.add(number, order, samples)

    def _carry_out(self, command: wire.Command, lease: Lease) -> dict[str, Any]:
        """Carry out a command that is not timed, and return the fields of its reply."""
        match command:
            case wire.Claim():
                self._disarm("a new session began")
                lease.session = secrets.token_hex(16)
                return {"session": lease.session, "facts": self._facts()}
            case wire.Release():
                self.release("the controller let go")
                return {}
            case wire.Open():
                facts = self._open(command, lease).facts()
                return {"facts": facts, "airtime_s": self._guard.airtime.recent(self._libraries.clock.now())}
        if (radio := self._radio) is None:
            raise RadioError("out_of_order", "its radio is not open")
        match command:
            case wire.AwaitPps():
                radio.await_pps()
            case wire.SetTime():
                radio.set_time(command.tick, command.at_pps)
            case wire.Status():
                times = {"last_pps": radio.last_pps(), "now": radio.now()}
                radio.check_locks()
                radio.check_gps()
                return times
        return {"last_pps": radio.last_pps(), "now": radio.now()}

    def _open(self, asked: wire.Open, lease: Lease) -> OpenRadio:
        self._disarm("the radio is opened again")
        for role in asked.users("tx").values():
            self._guard.check_tuning(asked.carrier_hz, asked.sample_rate_hz, role.tx_gain_db or 0.0)
        self._driver = open_driver(self._libraries, self._file, asked)
        radio = OpenRadio(self._driver, asked, self._file, self._guard, self._libraries.clock)
        self._guard.record("armed", session=lease.session[:8], **asked.model_dump(exclude={"op"}))
        log.info("armed: %g MHz, driver %s", asked.carrier_hz / 1e6, self._file.driver or asked.driver)
        self._radio = radio
        self._schedule = OrderQueue(radio, self._libraries.clock, lease.session[:8])
        return radio

    def _facts(self) -> dict[str, Any]:
        return {
            "virtual": self._libraries.virtual,
            "otafl_hw": version("otafl-hw"),
            "python": platform.python_version(),
            "numpy": np.__version__,
            "limits": self._file.limits.model_dump(mode="json"),
        }
