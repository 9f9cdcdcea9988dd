"""The messages between controller and node: a JSON header, then raw samples. See docs/protocol.md."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from otafl_hw.hardware.settings import MAX_ANTENNAS, DriverName
from phy.seams.air import Hosted
from phy.settings import Clock, Decibels

VERSION = 2
PPS_WAIT_S = 1.5
SAMPLE = np.dtype("<c8")
MAX_HEADER_BYTES = 65536
MAX_SAMPLES = 2**23
"""The most samples in one message, over all antennas."""
MAX_QUEUED_SAMPLES = 4 * MAX_SAMPLES
"""The most samples in all the orders that a node holds, and in their replies."""
MAX_FRAME_BYTES = 2 * MAX_SAMPLES * SAMPLE.itemsize
"""The largest ZeroMQ frame. A larger one is not read: ZeroMQ drops the connection."""

Tick = Annotated[int, Field(gt=-(2**62), lt=2**62)]
Id = Annotated[int, Field(ge=0, lt=2**63)]
Variance = Annotated[float, Field(ge=0, le=1e6)]
Seconds = Annotated[float, Field(ge=-1e9, le=1e9)]
Token = Annotated[str, Field(max_length=64)]

FaultKind = Literal[
    "malformed", "oversized", "version", "busy", "no_lease", "stale", "out_of_order", "queue_full", "dropped",
    "no_driver", "device", "coerced", "no_pps", "unlocked",
    "limit", "bad_samples", "late", "too_far", "underflow", "overflow", "no_ack", "clipping",
    "silent", "time", "mismatch", "no_run",
]  # fmt: skip


class RadioError(Exception):
    """A typed fault of one radio. The message says what to do."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(message)
        self.fault = Fault(kind=kind, message=message[:2000])


class Message(BaseModel):
    """The base of every message: frozen, strictly typed, and with no unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Fault(Message):
    """Why a node refused a request or could not carry it out: a kind for programs, and a message for the user."""

    kind: FaultKind
    message: str


class Claim(Message):
    """Asks for the node's lease, which one controller holds at a time. The reply has the session's token."""

    op: Literal["claim"] = "claim"
    controller: Token


class Renew(Message):
    """Keeps the lease alive."""

    op: Literal["renew"] = "renew"


class Release(Message):
    """Gives the lease up."""

    op: Literal["release"] = "release"


class Open(Message):
    """Opens the radio, locks it to its reference, and tunes it. Without `tx_gain_db` it only listens."""

    op: Literal["open"] = "open"
    driver: DriverName
    clock: Clock
    antennas: int = Field(ge=1, le=MAX_ANTENNAS)
    carrier_hz: float = Field(gt=0, le=1e12)
    sample_rate_hz: float = Field(ge=1, le=1e11)
    tx_gain_db: Decibels | None
    rx_gain_db: Decibels


class Status(Message):
    """Asks for the radio's time, now and at the latest PPS edge."""

    op: Literal["status"] = "status"


class AwaitPps(Message):
    """Asks the node to answer just after the next PPS edge."""

    op: Literal["await_pps"] = "await_pps"


class SetTime(Message):
    """Sets the radio's time, at once or at the next PPS edge."""

    op: Literal["set_time"] = "set_time"
    tick: Tick
    at_pps: bool


class TimedOrder(Message):
    """An order for `count` samples from `tick` on. The node queues it, and answers once it is carried out."""

    tick: Tick
    count: int = Field(ge=1)
    oldest: Id
    """The lowest id whose reply the controller still awaits."""


class SendOrder(TimedOrder):
    """Sends the message's samples. With `follows`, they are rotated by the phase of the watched beacons."""

    op: Literal["send"] = "send"
    follows: bool = False


class CaptureOrder(TimedOrder):
    """Captures samples, which come back with the reply."""

    op: Literal["capture"] = "capture"


class WatchOrder(TimedOrder):
    """Looks for the short beacon in the message's samples, and tracks its phase. The capture stays at the node."""

    op: Literal["watch"] = "watch"
    fresh: bool
    wander: tuple[Variance, Variance]


Command = Claim | Renew | Release | Open | Status | AwaitPps | SetTime | SendOrder | CaptureOrder | WatchOrder


class Envelope(Message):
    """The part of a header that every version keeps."""

    version: int = VERSION
    id: Id


class Request(Envelope):
    """The header of a message from the controller to a node."""

    session: Token = ""
    command: Annotated[Command, Field(discriminator="op")]


class Reply(Envelope):
    """The header of a node's answer. Which fields are set depends on the request."""

    fault: Fault | None = None
    session: Token | None = None
    retry_s: float | None = Field(None, ge=0, le=3600)
    facts: dict[str, Any] | None = None
    now: Tick | None = None
    last_pps: Tick | None = None
    missed: bool | None = None
    airtime_s: tuple[Seconds, Seconds] | None = None


Header = TypeVar("Header", Request, Reply)
_OBJECT = TypeAdapter(dict[str, Any])
_ID: TypeAdapter[int] = TypeAdapter(Id)


def encode(header: Request | Reply, samples: np.ndarray | None = None) -> list[bytes]:
    """A message's two ZeroMQ frames: the header as JSON, and the samples."""
    payload = b"" if samples is None else np.asarray(samples, SAMPLE).tobytes()
    return [header.model_dump_json(exclude_none=isinstance(header, Reply)).encode(), payload]


def encode_hosted(header: Request | Reply, hosted: Hosted) -> list[bytes]:
    """The frames of a message between the controller and an edge client, with a recipe or a report."""
    shown = [np.asarray(hosted.samples, SAMPLE).tobytes()] * bool(hosted.samples.size)
    return [*encode(header, hosted.values), hosted.text, *shown]


def decode_hosted(frames: Sequence[bytes]) -> tuple[Reply, Hosted]:
    """Parse an edge client's reply and its report. Raises `RadioError` if they are malformed."""
    reply, values = decode(Reply, frames[:2])
    if len(frames) not in (3, 4) or len(frames[2]) > MAX_HEADER_BYTES:
        raise RadioError(
            "malformed", f"a report has 3 or 4 frames, and at most {MAX_HEADER_BYTES} bytes of text"
        )
    return reply, Hosted(frames[2], values, decode(Reply, [frames[0], b"".join(frames[3:])])[1])


def _number(frames: Sequence[bytes], key: str) -> int:
    try:
        return _ID.validate_python(_OBJECT.validate_json(frames[0][:MAX_HEADER_BYTES]).get(key), strict=True)
    except (ValidationError, IndexError):
        return 0


def id_of(frames: Sequence[bytes]) -> int:
    """The id to answer a bad message with: its own if that can be read, else 0."""
    return _number(frames, "id")


def refusal(frames: Sequence[bytes], fault: Fault, retry_s: float | None = None) -> list[bytes]:
    """The reply that refuses a request. It has the request's version, so that any controller can show its message."""
    version = _number(frames, "version") or VERSION
    return encode(Reply(version=version, id=id_of(frames), fault=fault, retry_s=retry_s))


def _mismatch(kind: type[Header], version: object) -> RadioError:
    if type(version) is not int:
        return RadioError("version", f"the message names no protocol version, and {VERSION} is needed")
    node, controller = (VERSION, version) if kind is Request else (version, VERSION)
    return RadioError(
        "version",
        f"its node speaks protocol version {node}, and the controller version {controller}: "
        + f"upgrade otafl-hw on the {'node' if node < controller else 'controller'}'s host",
    )


def decode(kind: type[Header], frames: Sequence[bytes]) -> tuple[Header, np.ndarray]:
    """Parse a message into its header and its samples, flat and read-only. Raises `RadioError` if it is malformed."""
    if len(frames) != 2:
        raise RadioError("malformed", f"a message has 2 frames, not {len(frames)}")
    header, payload = frames
    if len(header) > MAX_HEADER_BYTES or len(payload) > MAX_SAMPLES * SAMPLE.itemsize:
        raise RadioError("oversized", f"at most {MAX_HEADER_BYTES} header bytes and {MAX_SAMPLES} samples")
    try:
        if (version := _OBJECT.validate_json(header).get("version")) != VERSION:
            raise _mismatch(kind, version)
        parsed = kind.model_validate_json(header)
    except ValidationError as error:
        first = error.errors()[0]
        raise RadioError("malformed", f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    if len(payload) % SAMPLE.itemsize:
        raise RadioError("malformed", f"{len(payload)} bytes are no whole number of complex64 samples")
    return parsed, np.frombuffer(payload, SAMPLE)
