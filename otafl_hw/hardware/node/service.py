"""A node's answers to its controller: the lease, and each order carried out at most once."""

import contextlib
import logging
import platform
import secrets
import time
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from otafl_hw.hardware import wire
from otafl_hw.hardware.node.devices import Libraries, open_driver
from otafl_hw.hardware.node.driver import Driver, device_fault
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.radio import LoadedOrder, OpenRadio
from otafl_hw.hardware.node.settings import NodeFile
from otafl_hw.hardware.wire import RadioError, Reply, Request

log = logging.getLogger("otafl.node")

CLOSING_FAULTS = {"device", "unlocked", "no_ack"}
"""After these, the radio's time, phase and buffers cannot be trusted until it is opened again."""


@dataclass
class Lease:
    controller: str
    session: str
    ends: float = 0.0
    last_id: int = -1
    last_reply: list[bytes] | None = None


class Service:
    def __init__(self, file: NodeFile, guard: Guard, libraries: Libraries) -> None:
        self._file, self._guard, self._libraries = file, guard, libraries
        self._lease: Lease | None = None
        self._driver: Driver | None = None
        self._radio: OpenRadio | None = None
        self._loaded: tuple[int, LoadedOrder] | None = None

    def watch_lease(self) -> float | None:
        """Disarms if the lease has lapsed. Returns the seconds that are left of it."""
        if self._lease and self._lease.ends <= time.monotonic():
            self.release("the lease lapsed")
        return max(self._lease.ends - time.monotonic(), 0) if self._lease else None

    def release(self, reason: str) -> None:
        self._lease = None
        self._disarm(reason)

    def _disarm(self, reason: str) -> None:
        driver, self._driver, self._radio, self._loaded = self._driver, None, None, None
        if driver is not None:
            try:
                driver.close()
            except Exception as error:
                log.error("closing the radio: %s", error)
            log.info("disarmed: %s", reason)
            with contextlib.suppress(RadioError):
                self._guard.record("disarmed", reason=reason)

    def answer(self, frames: list[bytes]) -> list[bytes]:
        """One reply for any message."""
        self.watch_lease()
        try:
            request, samples = wire.decode(Request, frames)
            lease = self._admit(request)
        except RadioError as error:
            retry_s = self.watch_lease() if error.fault.kind == "busy" else None
            return wire.encode(Reply(id=wire.id_of(frames), fault=error.fault, retry_s=retry_s))
        if isinstance(request.command, wire.Renew):
            reply = wire.encode(Reply(id=request.id))
        elif request.id == lease.last_id and lease.last_reply:
            reply = lease.last_reply
        else:
            lease.last_id = request.id
            reply = lease.last_reply = self._attempt(request, samples, lease)
        lease.ends = time.monotonic() + self._file.limits.lease_s
        return reply

    def _admit(self, request: Request) -> Lease:
        command, lease = request.command, self._lease
        if isinstance(command, wire.Claim):
            if lease is None:
                lease = self._lease = Lease(command.controller, "")
            elif lease.controller != command.controller:
                raise RadioError("busy", "another controller holds it: end that run, or wait for it")
        elif lease is None or request.session != lease.session:
            raise RadioError("no_lease", "its lease lapsed, or its node was restarted")
        if request.id < lease.last_id and not isinstance(command, wire.Renew):
            raise RadioError("stale", f"request {request.id} came after request {lease.last_id}")
        return lease

    def _attempt(self, request: Request, samples: np.ndarray, lease: Lease) -> list[bytes]:
        try:
            fields, captured = self._carry_out(request, samples, lease)
            return wire.encode(Reply(id=request.id, **fields), captured)
        except RadioError as error:
            fault = error.fault
        except Exception as error:  # UHD, GNU OpenRadio and the operator's blocks raise all kinds.
            fault = device_fault(error).fault
        log.warning("%s: %s", fault.kind, fault.message)
        if fault.kind in CLOSING_FAULTS or self._radio is None:
            self._disarm(fault.message)
        return wire.encode(Reply(id=request.id, fault=fault))

    def _carry_out(
        self, request: Request, samples: np.ndarray, lease: Lease
    ) -> tuple[dict[str, Any], np.ndarray | None]:
        command = request.command
        match command:
            case wire.Claim():
                self._disarm("a new session began")
                lease.session = secrets.token_hex(16)
                return {"session": lease.session, "facts": self._facts()}, None
            case wire.Release():
                self.release("the controller let go")
                return {}, None
            case wire.Open():
                return {"facts": self._open(command, lease).facts()}, None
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
                return times, None
            case wire.LoadOrder():
                self._loaded = None
                self._loaded = request.id, radio.prepare(command, samples)
                return {}, None
            case wire.Fire():
                loaded, self._loaded = self._loaded, None
                if loaded is None or loaded[0] != command.load:
                    raise RadioError("stale", f"load {command.load} is not waiting: it is fired only once")
                if loaded[1].samples is None:
                    return {}, radio.receive(loaded[1])
                radio.send(loaded[1], session=lease.session[:8], load=command.load)
                return {}, None
        return {"last_pps": radio.last_pps(), "now": radio.now()}, None

    def _open(self, asked: wire.Open, lease: Lease) -> OpenRadio:
        self._disarm("the radio is opened again")
        if asked.tx_gain_db is not None:
            self._guard.check_tuning(asked.carrier_hz, asked.sample_rate_hz, asked.tx_gain_db)
        self._driver = open_driver(self._libraries, self._file, asked)
        radio = OpenRadio(self._driver, asked, self._file, self._guard, self._libraries.clock)
        self._guard.record("armed", session=lease.session[:8], **asked.model_dump(exclude={"op"}))
        log.info("armed: %g MHz, driver %s", asked.carrier_hz / 1e6, asked.driver)
        self._radio = radio
        return radio

    def _facts(self) -> dict[str, Any]:
        return {
            "virtual": self._libraries.virtual,
            "otafl_hw": version("otafl-hw"),
            "python": platform.python_version(),
            "numpy": np.__version__,
            "limits": self._file.limits.model_dump(mode="json"),
        }
