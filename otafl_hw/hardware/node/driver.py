"""The interface between a node and its device, and the code that the drivers for UHD and GNU Radio share."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import numpy as np

from otafl_hw.hardware.wire import Fault, RadioError, Way

ClockSource = Literal["internal", "external", "gpsdo"]
LockSensor = Literal["ref", "gps"]
"""What a motherboard can be locked to: the 10 MHz reference, or the GPS satellites."""

CLOSING_FAULTS = {"device", "unlocked", "no_ack"}
"""The faults after which the radio's time, phase and buffers cannot be trusted until it is opened again."""
GRACE_S = 0.5
"""How long a driver waits past an order's end before it gives up."""
LATE_ADVICE = "raise usrp.lead_time_s or hosts.turnaround_s, as `otafl check` proposes"
STREAM_OPTIONS = "underflow_policy=next_burst"
"""The transmit streamer's arguments. Without them, a B2x0 or N2x0 sends the rest of a spoiled burst."""
ADVICE = {
    "No devices found": "if `uhd_find_devices` misses it too, run `uhd_images_downloader` on its host, since a "
    "B2x0 is not found without its firmware; then check `device` and the cable. A B2x0 needs UHD's udev rules, "
    "and an X3x0 a host address in its subnet, as docs/lab.md shows",
    "Could not find path for image": "run `uhd_images_downloader` on its host",
    "compatibility number": "run `uhd_images_downloader` on its host; for an X3x0, then run "
    "`uhd_image_loader --args type=x300,addr=ADDRESS` and switch it off and on",
    "cannot be both a": "a B200mini has one input for 10 MHz or PPS, and a lab needs both: set clock: free",
}
"""What to tell the user, by a phrase in UHD's error message."""


@dataclass(frozen=True)
class Tuning:
    """One channel's carrier, gain and antenna port, as asked for or as the device gave them."""

    carrier_hz: float
    gain_db: float
    antenna: str


class Driver(ABC):
    """One device. A driver of your own has the six abstract methods, and those of the others that its device needs.

    It is made as `Driver(device, channels, transmits)`: the node file's `device`, the numbers of the channels to
    open, and whether to open them for sending too. Samples are complex64 [channels, count] with a full scale of 1,
    and `row` is a channel's place among them. Ticks count samples at the rate that `start` returned. `send` and
    `receive` may run at once, each on a thread of its own.
    """

    @abstractmethod
    def start(self, sample_rate_hz: float) -> float:
        """Get ready to stream, once. Returns the rate that the device gave."""

    @abstractmethod
    def tune(self, way: Way, row: int, asked: Tuning) -> Tuning:
        """Tune one channel's synthesiser, with any digital mixer at rest. Returns what the device gave."""

    @abstractmethod
    def now(self) -> int:
        """The device's time, in ticks."""

    @abstractmethod
    def set_time(self, tick: int, at_pps: bool) -> None:
        """Set the device's time, at once or at the next PPS edge."""

    @abstractmethod
    def send(self, tick: int, samples: np.ndarray, wait_s: float) -> Callable[[], None]:
        """Hand over a burst that starts at `tick`. Returns a function that waits up to `wait_s` until it is sent.

        Either raises `RadioError("late", why)` if the burst missed its time, or `"underflow"` if it broke off.
        """

    @abstractmethod
    def receive(self, tick: int, count: int, wait_s: float) -> tuple[int, np.ndarray]:
        """Capture from `tick` on, within `wait_s`. Returns the first sample's tick, and the samples without gaps.

        Raises `RadioError("late", why)` if that time has passed, or `"overflow"` if samples were lost.
        """

    def select_reference(self, source: ClockSource) -> bool:
        """Take the 10 MHz and the PPS from `source`. Returns False if the device cannot lock to it."""
        return source == "internal"

    def last_pps(self) -> int:
        """The device's time at the latest PPS edge, in ticks."""
        return 0

    def has_lock_sensor(self, lock: LockSensor) -> bool:
        return False

    def is_locked(self, lock: LockSensor) -> bool:
        return True

    def lo_locked(self, way: Way, row: int) -> bool:
        """Whether the channel's synthesiser is locked. True if it has no such sensor."""
        return True

    def gain_range(self, way: Way) -> tuple[float, float]:
        """The lowest and the highest gain, in dB."""
        return 0, 100

    def facts(self) -> dict[str, Any]:
        """JSON-ready facts for the manifest, such as the device's `model` and `serial`."""
        return {}

    def close(self) -> None:
        """Release the device."""
        return


class UsrpDriver(Driver):
    """What the drivers for UHD and gr-uhd share: the motherboard's clock, whose calls have the same names in both."""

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


def fault_of(error: Exception) -> Fault:
    """Turn any exception of UHD, GNU Radio or an operator's block into a fault with advice."""
    if isinstance(error, RadioError):
        return error.fault
    words = " ".join(str(error).split()) or type(error).__name__
    known = (advice for sign, advice in ADVICE.items() if sign in words)
    advice = next(known, "check the radio's power and cable, and `device`")
    return RadioError("device", f"{words[:1000]}: {advice}").fault


def board_facts(info: Any) -> dict[str, Any]:
    """The model, serial and front end, from UHD's description of the first receive channel."""
    return {"model": info["mboard_id"], "serial": info["mboard_serial"], "front_end": info["rx_subdev_name"]}


def overflow() -> RadioError:
    """The error for a capture that lost samples."""
    advice = "lower the sample rate, or check the cable, and for an X3x0 the host's MTU and socket buffers"
    return RadioError("overflow", f"it lost samples: {advice}")
