"""The code that the drivers for UHD's Python API and for GNU Radio share."""

import contextlib
import io
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from otafl_hw.hardware.node.driver import LATE_ADVICE, ClockSource, Driver, LockSensor
from otafl_hw.hardware.wire import RadioError

STREAM_OPTIONS = "underflow_policy=next_burst"
"""The transmit streamer's arguments. Without them, a B2x0 or N2x0 sends the rest of a spoiled burst."""


class UsrpDriver(Driver):
    """The base of both USRP drivers: the motherboard's reference and time, which UHD and gr-uhd call alike."""

    board: Any
    """UHD's `MultiUSRP`, or gr-uhd's `usrp_source`."""
    time_spec: Any
    """The library's class for times."""
    rate_hz: float
    """The sample rate that the device gave."""

    def select_reference(self, source: ClockSource) -> bool:
        try:
            self.board.set_clock_source(source)
        except RuntimeError as error:  # An X3x0 waits for the lock itself.
            if "failed to lock" in str(error):
                return False
            raise
        if source != "internal":
            self.board.set_time_source(source)
        return True

    def has_lock_sensor(self, lock: LockSensor) -> bool:
        return f"{lock}_locked" in self.board.get_mboard_sensor_names()

    def is_locked(self, lock: LockSensor) -> bool:
        return self.board.get_mboard_sensor(f"{lock}_locked").to_bool()

    def now(self) -> int:
        return self.board.get_time_now().to_ticks(self.rate_hz)

    def last_pps(self) -> int:
        return self.board.get_time_last_pps().to_ticks(self.rate_hz)

    def set_time(self, tick: int, at_pps: bool) -> None:
        time = self.time_spec.from_ticks(tick, self.rate_hz)
        if at_pps:
            self.board.set_time_next_pps(time)
        else:
            self.board.set_time_now(time)

    def _adopt_rate(self, asked_hz: float, given_hz: Iterable[float]) -> float:
        """Keep and return the rate of the direction that is furthest from `asked_hz`, so that a coerced one shows."""
        self.rate_hz = max(given_hz, key=lambda rate_hz: abs(rate_hz - asked_hz))
        return self.rate_hz

    def _timed(self, command: Any, tick: int, count: int) -> Any:
        """Fill in a stream command, so that it captures `count` samples from `tick` on."""
        command.num_samps = count
        command.stream_now = False
        command.time_spec = self.time_spec.from_ticks(tick, self.rate_hz)
        return command


def import_library(name: str) -> Any:
    """Import UHD's or GNU Radio's bindings. Raises a `RadioError` that says how to install them."""
    # Bindings that were built for another numpy only complain, and crash at the first burst.
    with contextlib.redirect_stderr(io.StringIO()) as complaints:
        try:
            library = import_module(name)
        except ImportError as error:
            raise RadioError(
                "no_driver", f"its Python cannot import {name} ({error}): install it as docs/lab.md shows"
            ) from error
    if "numpy" in complaints.getvalue().lower() and "Error" in complaints.getvalue():
        raise RadioError("no_driver", f"its {name} was built for another numpy: install 'numpy<2' there")
    return library


def judge_burst(events: Iterable[str], channels: int) -> None:
    """Raise a `RadioError` unless every channel acknowledged the burst, and none reported an error.

    events: the names of a burst's async messages. An acknowledgement does not undo an error.

    An X3x0 sends the packets of a late burst that are still on time, and acknowledges them. A B2x0 gives the
    burst up, and acknowledges nothing.
    """
    events = list(events)
    if "time_error" in events:
        raise RadioError(
            "late",
            f"its burst reached the radio late, and at most a part of it was sent: {LATE_ADVICE}",
        )
    if errors := sorted(set(events) - {"burst_ack"}):
        raise RadioError(
            "underflow",
            f"its burst broke off ({', '.join(errors)}): lower the sample rate, or check the host and cable",
        )
    if len(events) < channels:
        raise RadioError("no_ack", "the radio did not confirm its burst: check its USB or network cable")


def board_facts(info: Any) -> dict[str, Any]:
    """The model, serial and front end, from UHD's description of the first receive channel."""
    return {"model": info["mboard_id"], "serial": info["mboard_serial"], "front_end": info["rx_subdev_name"]}


def overflow() -> RadioError:
    """The error for a capture that lost samples."""
    advice = "lower the sample rate, or check the cable, and for an X3x0 the host's MTU and socket buffers"
    return RadioError("overflow", f"it lost samples: {advice}")
