"""The interface between a node and its device, and the faults that a device's errors become."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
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
    """The driver of one radio device. Your own needs the six abstract methods, and may override the others.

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
        """Whether the device can report its lock to the 10 MHz reference (`ref`), or to GPS (`gps`)."""
        return False

    def is_locked(self, lock: LockSensor) -> bool:
        """Read a lock sensor that `has_lock_sensor` has confirmed."""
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


def fault_of(error: Exception) -> Fault:
    """Turn any exception of UHD, GNU Radio or an operator's block into a fault with advice."""
    if isinstance(error, RadioError):
        return error.fault
    words = " ".join(str(error).split()) or type(error).__name__
    known = (advice for sign, advice in ADVICE.items() if sign in words)
    advice = next(known, "check the radio's power and cable, and `device`")
    return RadioError("device", f"{words[:1000]}: {advice}").fault
