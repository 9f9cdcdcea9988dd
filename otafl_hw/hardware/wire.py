"""The messages between controller and node: a JSON header, then 16-bit samples. See docs/protocol.md."""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from typing_extensions import Self

from phy.seams.air import Hosted
from phy.settings import Clock, Decibels

VERSION = 3
MAX_CHANNELS = 16
PPS_WAIT_S = 1.5
IQ_INTEGER, FULL_SCALE = np.dtype("<i2"), 32767
"""A sample's I and Q travel as 16-bit integers, scaled as between a USRP and its host."""
SAMPLE_BYTES = 2 * IQ_INTEGER.itemsize
HOSTED_VALUE = np.dtype("<c8")
"""The type of the numbers that go with an edge client's recipes and reports, such as precoders."""
MAX_HEADER_BYTES = 65536
MAX_SAMPLES = 2**23
"""The most samples in one message, over all antennas."""
MAX_QUEUED_SAMPLES = 4 * MAX_SAMPLES
"""The most samples in all the orders that a node holds, and in their replies."""
MAX_FRAME_BYTES = 2 * MAX_SAMPLES * HOSTED_VALUE.itemsize
"""The largest ZeroMQ frame. A larger one is not read: ZeroMQ drops the connection."""

Tick = Annotated[int, Field(gt=-(2**62), lt=2**62)]
Id = Annotated[int, Field(ge=0, lt=2**63)]
Variance = Annotated[float, Field(ge=0, le=1e6)]
Seconds = Annotated[float, Field(ge=-1e9, le=1e9)]
Token = Annotated[str, Field(max_length=64)]
Channel = Annotated[int, Field(ge=0, lt=MAX_CHANNELS)]
DriverName = Literal["uhd", "gnuradio"]
Way = Literal["tx", "rx"]
WAYS: tuple[Way, Way] = "rx", "tx"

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


class RoleChannels(Message):
    """One role's channels of a device, and their gains. It needs a TX gain to send, and an RX gain to listen."""

    channels: tuple[Channel, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    tx_gain_db: Decibels | None
    rx_gain_db: Decibels | None

    def gain_db(self, way: Way) -> float | None:
        return self.tx_gain_db if way == "tx" else self.rx_gain_db


class Open(Message):
    """Opens the device, locks it to its reference, and tunes the channels of its roles."""

    op: Literal["open"] = "open"
    driver: DriverName
    clock: Clock
    carrier_hz: float = Field(gt=0, le=1e12)
    sample_rate_hz: float = Field(ge=1, le=1e11)
    roles: dict[Token, RoleChannels] = Field(min_length=1, max_length=2 * MAX_CHANNELS)
    duplex: bool = False
    """Whether it must send and capture at once."""

    @model_validator(mode="after")
    def _one_role_a_channel(self) -> Self:
        for way in WAYS:
            used = [each for role in self.users(way).values() for each in role.channels]
            if len(set(used)) < len(used):
                raise ValueError("a channel sends for one role at most, and listens for one")
        return self

    def users(self, way: Way) -> dict[str, RoleChannels]:
        """The roles that send, or those that listen."""
        return {name: role for name, role in self.roles.items() if role.gain_db(way) is not None}

    @property
    def channels(self) -> list[int]:
        """The channels of all roles. All are opened both ways, since a B210 refuses two one way and one the other."""
        return sorted({each for role in self.roles.values() for each in role.channels})

    def rows(self, role: str) -> list[int]:
        """The places of a role's channels among `channels`."""
        return [self.channels.index(each) for each in self.roles[role].channels]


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


class Part(Message):
    """One role's share of an order: `count` samples on each of its channels, from `tick` on."""

    role: Token
    tick: Tick
    count: int = Field(ge=1)


class SendPart(Part):
    """A role's burst. With `follows`, it is rotated by the phase of the beacons that the role has watched."""

    follows: bool = False


class WatchPart(Part):
    """A role's look for a short beacon. The fields are those of `BeaconWatch`."""

    fresh: bool
    wander: tuple[Variance, Variance]


class TimedOrder(Message):
    """An order with a part for each role that acts. The node queues it, and answers once it is carried out.

    The samples of a message are those of its parts, one after the other.
    """

    parts: tuple[Part, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    oldest: Id
    """The lowest id whose reply the controller still awaits."""


class SendOrder(TimedOrder):
    """Sends the message's samples."""

    op: Literal["send"] = "send"
    parts: tuple[SendPart, ...] = Field(min_length=1, max_length=MAX_CHANNELS)


class CaptureOrder(TimedOrder):
    """Captures samples, which come back with the reply."""

    op: Literal["capture"] = "capture"


class WatchOrder(TimedOrder):
    """Looks for the short beacon in the message's samples, and tracks its phase. The capture stays at the node."""

    op: Literal["watch"] = "watch"
    parts: tuple[WatchPart, ...] = Field(min_length=1, max_length=MAX_CHANNELS)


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
    missed: tuple[Token, ...] | None = None
    margin_s: Seconds | None = None
    airtime_s: tuple[Seconds, Seconds] | None = None


Header = TypeVar("Header", Request, Reply)
_OBJECT = TypeAdapter(dict[str, Any])
_ID: TypeAdapter[int] = TypeAdapter(Id)


def encode(header: Request | Reply, *samples: np.ndarray) -> list[bytes]:
    """A message's two ZeroMQ frames: the header as JSON, and all the samples."""
    text = header.model_dump_json(exclude_none=isinstance(header, Reply))
    return [text.encode(), b"".join(_rounded(each).tobytes() for each in samples)]


def _rounded(samples: np.ndarray) -> np.ndarray:
    """I and Q as integers. What is not finite, or is over full scale, becomes the one integer beyond full scale."""
    iq = np.rint(np.ascontiguousarray(samples, np.complex64).view(np.float32) * np.float32(FULL_SCALE))
    iq[~(abs(iq) <= FULL_SCALE)] = -FULL_SCALE - 1
    return iq.astype(IQ_INTEGER)


def _samples(payload: bytes) -> np.ndarray:
    if len(payload) % SAMPLE_BYTES:
        raise RadioError("malformed", f"{len(payload)} bytes are no whole number of samples")
    return (np.frombuffer(payload, IQ_INTEGER) / np.float32(FULL_SCALE)).view(np.complex64)


def is_within_full_scale(samples: np.ndarray) -> bool:
    """Whether I and Q of all these complex64 samples are finite, and between -1 and 1."""
    iq = samples.view(np.float32)
    return bool(iq.min(initial=0) >= -1 and iq.max(initial=0) <= 1)


def _packed(values: np.ndarray) -> bytes:
    return np.asarray(values, HOSTED_VALUE).tobytes()


def _unpacked(payload: bytes) -> np.ndarray:
    if len(payload) % HOSTED_VALUE.itemsize:
        raise RadioError("malformed", f"{len(payload)} bytes are no whole number of complex64 values")
    return np.frombuffer(payload, HOSTED_VALUE)


def encode_hosted(header: Request | Reply, parts: Sequence[Hosted]) -> list[bytes]:
    """The frames of a message between the controller and an edge client: the header, and three for each part."""
    frames = [(part.text, _packed(part.values), _packed(part.samples)) for part in parts]
    return [encode(header)[0], *chain.from_iterable(frames)]


def is_hosted(frames: Sequence[bytes]) -> bool:
    """Whether a message carries recipes or reports in place of samples."""
    return len(frames) > 2


def decode_hosted(kind: type[Header], frames: Sequence[bytes]) -> tuple[Header, list[Hosted]]:
    """Parse a message into its header and its parts' recipes or reports. Raises `RadioError` if it is malformed."""
    texts, values, samples = frames[1::3], frames[2::3], frames[3::3]
    if not 0 < len(texts) == len(samples) <= MAX_CHANNELS or max(map(len, texts)) > MAX_HEADER_BYTES:
        raise RadioError("malformed", f"a part has 3 frames, and at most {MAX_HEADER_BYTES} bytes of text")
    parts = map(Hosted, texts, map(_unpacked, values), map(_unpacked, samples))
    return decode(kind, [frames[0], b""])[0], list(parts)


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


def first_problem(error: ValidationError) -> str:
    """The first field of a header that is wrong, and why."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


def decode(kind: type[Header], frames: Sequence[bytes]) -> tuple[Header, np.ndarray]:
    """Parse a message into its header and its samples, flat. Raises `RadioError` if it is malformed."""
    if len(frames) != 2:
        raise RadioError("malformed", f"a message has 2 frames, not {len(frames)}")
    header, payload = frames
    if len(header) > MAX_HEADER_BYTES or len(payload) > MAX_SAMPLES * SAMPLE_BYTES:
        raise RadioError("oversized", f"at most {MAX_HEADER_BYTES} header bytes and {MAX_SAMPLES} samples")
    try:
        if (version := _OBJECT.validate_json(header).get("version")) != VERSION:
            raise _mismatch(kind, version)
        parsed = kind.model_validate_json(header)
    except ValidationError as error:
        raise RadioError("malformed", first_problem(error)) from error
    return parsed, _samples(payload)
