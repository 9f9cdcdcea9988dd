"""The messages between a controller and an edge client: a tag, a JSON header, then safetensors.

They carry the round's orders, and the commands that only a host needs. See docs/protocol.md.
"""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Literal, TypeVar

import safetensors.torch
from pydantic import Field, TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from fl.data.names import Names
from otafl_hw.hardware.wire import Id, Message, Token, first_problem
from otafl_hw.round.messages import (
    MAX_NAMES,
    Answer,
    Collect,
    Give,
    Index,
    Join,
    Length,
    Name,
    Offer,
    Report,
    Rewind,
    Train,
)
from otafl_hw.storage.tensors import Tensors, as_bytes
from phy.seams.air import Levels
from phy.seams.phy import Band

TAG, RELEASE = b"edge", version("otafl-hw")
MAX_HEADER_BYTES, MAX_FRAME_BYTES = 2**22, 2**30
ROW = "row/"
"""The prefix in the name of a vector that a report carries under an audit."""
ENERGY, SUBBANDS = "energy", "subbands"
"""The tensors that answer `Prepare`."""

Key = tuple[str | Index, ...]
Kind = Literal["busy", "no_run", "lost", "refused", "diverged", "malformed", "absent"]


class EdgeError(Exception):
    """A typed fault between a controller and an edge client. Its message may be sent to the other side."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.fault = ClientFault(kind=kind, message=" ".join(message.split())[:1000])


class ClientFault(Message):
    """Why a client did not carry out a command: a kind for programs, and a message for the user."""

    kind: Kind
    message: str = Field(max_length=1000)


class Setup(Message):
    """The command to join a run, with the experiment's settings. The client answers with `Ready`."""

    op: Literal["setup"] = "setup"
    run: str = Field(pattern=r"^[0-9a-f]{16}$")
    index: Index
    settings: dict[str, Any]
    sizes: tuple[tuple[Length, ...], Length] | None
    """For a built-in model: the shape of an input, and the number of outputs."""
    classes: tuple[str, ...]
    names: Names = Names()
    levels: Levels
    history: tuple[Token, ...] = ()
    """A random id for each start of the run, with this one last. Empty for a trial, which stores nothing."""
    rejoins: bool = False
    """Whether this client has been set up for the run before, so that its folder should know the run."""


class Ready(Message):
    """A client's answer to `Setup`: the facts of its data, and fingerprints of its code and model."""

    size: int = Field(ge=1, le=10**9)
    own_data: bool
    data: Token
    """A digest of the client's samples."""
    items: str = Field("", max_length=64)
    """A digest of all items of the client's data, where `data` covers only some."""
    shared: dict[str, str]
    """The fingerprints that must equal the controller's."""
    versions: dict[Token, Token] = Field(max_length=MAX_NAMES)


class Begin(Message):
    """The command to start a round from the state that round `kept` left, or from none if that is 0.

    heard: whether the client was in that round's last sum. retain: the label of the one vector that it keeps.
    """

    op: Literal["begin"] = "begin"
    round: Index
    kept: Index
    heard: bool = True
    retain: Name | None


class Settle(Message):
    """The command to keep the states that a sum changed, since the client was heard in it.

    It is sent only before a further order in the same round. Otherwise the next `Begin` says so.
    """

    op: Literal["settle"] = "settle"


class Cutting(Message):
    """How a payload is scaled and cut into pieces: the fields of a `Segmentation` that are not in the settings."""

    key: Key
    length: Length
    unit: float = Field(gt=0)
    senders: tuple[Index, ...]
    band: Band
    sounds: bool
    linear: bool


class Expect(Message):
    """The command to receive a broadcast on air, and to hold it as `values`, added to the vector `base`."""

    op: Literal["expect"] = "expect"
    cutting: Cutting
    base: Name | None


class Reveal(Message):
    """The command to send the client's copy of a broadcast back, as `values`. Only an audit allows it."""

    op: Literal["reveal"] = "reveal"
    label: Name


class Prepare(Message):
    """The command to scramble a payload and cut it into pieces.

    The tensors `energy` [pieces] and `subbands` [pieces, subbands] come back.
    """

    op: Literal["prepare"] = "prepare"
    label: Name
    cutting: Cutting


class Poll(Message):
    """The command to send the reply to this request's id again, if it is ready."""

    op: Literal["poll"] = "poll"


class Done(Report):
    """A client's report on a command. Under an audit, the vectors that it names come as the tensors `row/NAME`."""

    stateful: bool = False
    """Whether the client has stored a state for this round."""
    persists: bool = False
    """Whether it has also stored the state that counts if it is not heard."""
    retained: bool = False
    """After `Begin`: whether the client still holds the vector `retain`."""
    busy_s: float = Field(0, ge=0, le=1e9)
    """After `Train`: how long the training took."""


Command = (
    Setup
    | Begin
    | Settle
    | Expect
    | Reveal
    | Prepare
    | Poll
    | Give
    | Collect
    | Train
    | Join
    | Offer
    | Answer
    | Rewind
)


class CommandRequest(Message):
    """The header of a message from the controller to an edge client."""

    release: Token = RELEASE
    id: Id
    session: Token
    """The token of the controller's lease on the client's node."""
    client: Index = 0
    """Which client it is for, since the clients of one device share a process."""
    command: Annotated[Command, Field(discriminator="op")]


class CommandReply(Message):
    """The header of an edge client's answer. It has one of `fault`, `ready` and `done`."""

    release: Token = RELEASE
    id: Id
    fault: ClientFault | None = None
    ready: Ready | None = None
    done: Done | None = None


Header = TypeVar("Header", CommandRequest, CommandReply)
_OBJECT = TypeAdapter(dict[str, Any])


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    """A message's last frame: its tensors as safetensors, or no bytes if there are none."""
    return as_bytes(tensors) if tensors else b""


def encode(header: CommandRequest | CommandReply, tensors: Mapping[str, Tensor] | None = None) -> list[bytes]:
    """A message's three ZeroMQ frames: the tag, the header as JSON, and the tensors."""
    return [TAG, header.model_dump_json().encode(), pack(tensors or {})]


def decode(kind: type[Header], frames: Sequence[bytes]) -> tuple[Header, Tensors]:
    """Parse a message into its header and tensors. Raises `EdgeError` if it is malformed or of another release."""
    if len(frames) != 3 or frames[0] != TAG:
        raise EdgeError("malformed", "a message has 3 frames, and the first is `edge`")
    if len(frames[1]) > MAX_HEADER_BYTES:
        raise EdgeError("malformed", f"a header is over the limit of {MAX_HEADER_BYTES} bytes")
    try:
        if (other := _OBJECT.validate_json(frames[1]).get("release")) != RELEASE:
            client, controller = (RELEASE, other) if kind is CommandRequest else (other, RELEASE)
            words = f"its client runs otafl-hw {client!s:.64}, and the controller {controller!s:.64}"
            raise EdgeError("refused", f"{words}: install one version on both")
        header, tensors = (
            kind.model_validate_json(frames[1]),
            safetensors.torch.load(frames[2]) if frames[2] else {},
        )
        if all(each.isfinite().all() for each in tensors.values()):
            return header, tensors
    except ValidationError as error:
        raise EdgeError("malformed", first_problem(error)) from error
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise EdgeError("malformed", f"its tensors cannot be read: {error}") from error
    raise EdgeError("malformed", "its tensors are not finite")


def id_of(frames: Sequence[bytes]) -> int | None:
    """A message's id, read without validating the rest. None if it has no usable one."""
    try:
        number = _OBJECT.validate_json(frames[1][:MAX_HEADER_BYTES]).get("id")
    except (ValidationError, IndexError):
        return None
    return number if type(number) is int and 0 <= number < 2**63 else None
