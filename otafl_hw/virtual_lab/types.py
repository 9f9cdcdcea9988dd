"""Stand-ins for UHD's value types, with the same quirks, so that a virtual lab needs no UHD."""

from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

StreamMode = Enum("StreamMode", "start_cont stop_cont num_done num_more")
TuneRequestPolicy = Enum("TuneRequestPolicy", "none auto manual")
RXMetadataErrorCode = Enum(
    "RXMetadataErrorCode", "none timeout late broken_chain overflow alignment bad_packet"
)
TXMetadataEventCode = Enum(
    "TXMetadataEventCode",
    "burst_ack underflow seq_error time_error underflow_in_packet seq_error_in_packet user_payload",
)


class TimeSpec:
    """A stand-in for UHD's device time, kept as an exact fraction of seconds."""

    def __init__(self, seconds: float | Fraction) -> None:
        self._seconds = Fraction(seconds)

    @staticmethod
    def from_ticks(ticks: int, rate: float, /) -> "TimeSpec":
        return TimeSpec(ticks / Fraction(rate))

    def to_ticks(self, rate: float, /) -> int:
        return round(self._seconds * Fraction(rate))


@dataclass(slots=True)
class TuneRequest:
    """A carrier to tune to, and how the digital mixer shares in it."""

    target_freq: float
    dsp_freq_policy: Any = TuneRequestPolicy.auto
    dsp_freq: float = 0.0


@dataclass(slots=True)
class StreamCMD:
    """The command that starts or stops a capture."""

    stream_mode: Any
    num_samps: int = 0
    stream_now: bool = True
    time_spec: Any = field(default_factory=lambda: TimeSpec(0))


@dataclass(slots=True)
class TXMetadata:
    """The start time and the burst flags of samples that are sent."""

    has_time_spec: bool = False
    start_of_burst: bool = False
    end_of_burst: bool = False
    time_spec: Any = field(default_factory=lambda: TimeSpec(0))


@dataclass(slots=True)
class RXMetadata:
    """A capture's metadata. UHD's own cannot be written from Python, so a virtual device always uses this one."""

    error_code: Any = RXMetadataErrorCode.none
    out_of_sequence: bool = False
    time_spec: Any = field(default_factory=lambda: TimeSpec(0))


@dataclass(slots=True)
class TXAsyncMetadata:
    """A burst's async message. UHD's own cannot be written from Python, so a virtual device always uses this one."""

    event_code: Any = TXMetadataEventCode.burst_ack
    channel: int = 0


class StreamArgs:
    """A streamer's sample formats, channels and options."""

    def __init__(self, cpu_format: str, otw_format: str, /) -> None:
        self.cpu_format, self.otw_format, self.args = cpu_format, otw_format, ""
        self._channels: list[int] = []

    @property
    def channels(self) -> list[int]:
        """A copy of the channel list. As in UHD, appending to it does nothing."""
        return list(self._channels)

    @channels.setter
    def channels(self, channels: list[int]) -> None:
        self._channels = list(channels)


@dataclass(frozen=True)
class SensorValue:
    """The reading of a lock sensor."""

    value: bool

    def to_bool(self) -> bool:
        return self.value


@dataclass(frozen=True)
class Range:
    """A stand-in for UHD's range of gains or frequencies, with its step."""

    low: float
    high: float
    spacing: float

    def start(self) -> float:
        return self.low

    def stop(self) -> float:
        return self.high

    def nearest(self, value: float) -> float:
        """The step within the range that is nearest to `value`."""
        return round(min(max(value, self.low), self.high) / self.spacing) * self.spacing


UHD = SimpleNamespace(
    __version__="not used",
    usrp=SimpleNamespace(StreamArgs=StreamArgs),
    types=SimpleNamespace(
        **{
            kind.__name__: kind
            for kind in (
                TimeSpec, TuneRequest, TuneRequestPolicy, StreamCMD, StreamMode, TXMetadata,
                RXMetadataErrorCode, TXMetadataEventCode,
            )
        }
    ),
)  # fmt: skip
