"""What controller and client say to each other: a tag, a JSON header, then safetensors. See docs/protocol.md.

A vector that a command makes stays on the host, under a label by which later commands name it.
"""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import safetensors.torch
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from fl.clients import LARGEST
from fl.data.names import Names
from fl.logs import RESERVED
from otafl_hw.hardware.wire import Id, Message, Token
from otafl_hw.storage.tensors import Tensors, as_bytes
from phy.schemes.context import RoundCosts
from phy.seams.air import Levels
from phy.seams.phy import Band

TAG, RELEASE = b"edge", version("otafl-hw")
MAX_HEADER_BYTES, MAX_FRAME_BYTES = 2**22, 2**30
MAX_LENGTH, MAX_NAMES = 2**31, 100
COUNTER, ROW, ONE = "counter/", "row/", "values"
"""How the names of a counter and of an audited vector start, and the name of a command's only vector."""
_FIGURES = """
    round test_accuracy test_loss train_loss trained uplink_nmse_db senders_nmse_db predicted_nmse_db
    update_nmse_db estimated_nmse_db missing_weight objective_h uplink_noise participants
    intended_weights client_weights effective_clients client_status downlink_nmse_db downlink_noise
    attempts sounding_delay_s phase_drift_deg client_network_bytes spoiled_bursts unchecked_bursts
"""
_TAKEN = RESERVED.union(_FIGURES.split(), RoundCosts(np.zeros(1)).metrics())
"""A round's own metrics. By the time that its record is made, it is too late to leave out a client that logged one."""


def _free(logs: dict[str, float]) -> dict[str, float]:
    if taken := sorted(_TAKEN.intersection(logs)):
        raise ValueError(f"{taken[0]} is one of the round's other metrics; choose another name")
    return logs


Name = Annotated[str, Field(min_length=1, max_length=200)]
Index = Annotated[int, Field(ge=0, le=10**9)]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Level = Annotated[float, Field(ge=0, le=LARGEST**2 * MAX_LENGTH)]
Logged = Annotated[float, Field(ge=-1e100, le=1e100)]
Logs = Annotated[dict[Name, Logged], Field(max_length=MAX_NAMES), AfterValidator(_free)]
Key = tuple[str | Index, ...]
Kind = Literal["busy", "no_run", "lost", "refused", "diverged", "malformed", "absent"]


class EdgeError(Exception):
    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.fault = Fault(kind=kind, message=" ".join(message.split())[:1000])


class Fault(Message):
    kind: Kind
    message: str = Field(max_length=1000)


class Setup(Message):
    """It is answered by `Ready`."""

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
    """This client has been set up for the run before, so its folder should know the run."""


class Ready(Message):
    size: int = Field(ge=1, le=10**9)
    own_data: bool
    data: Token
    """A digest of its samples."""
    items: str = Field("", max_length=64)
    """Of all its items, where `data` covers only some."""
    shared: dict[str, str]
    """All that must be the same at the controller."""
    versions: dict[Token, Token] = Field(max_length=MAX_NAMES)


class Begin(Message):
    """A round begins, from the state that round `kept` left; 0 for none. Only `retain` stays held."""

    op: Literal["begin"] = "begin"
    round: Index
    kept: Index
    retain: Name | None


class Give(Message):
    """Hold the tensor `values`."""

    op: Literal["give"] = "give"


class Cutting(Message):
    """How a payload is cut into pieces."""

    key: Key
    length: Length
    unit: float = Field(gt=0)
    senders: tuple[Index, ...]
    band: Band
    sounds: bool
    linear: bool


class Expect(Message):
    """A broadcast follows on air."""

    op: Literal["expect"] = "expect"
    cutting: Cutting


class Keep(Message):
    """Hold what was received of it, plus `base`."""

    op: Literal["keep"] = "keep"
    base: Name | None


class Collect(Message):
    """The algorithm's `answer`."""

    op: Literal["collect"] = "collect"
    name: Name


class Train(Message):
    """With the tensors `scales` and `counter/NAME`. They come back with `levels` in place of `scales`."""

    op: Literal["train"] = "train"
    learning_rate: float
    copies: dict[Name, Name]
    """The label of each broadcast vector."""


class Offer(Message):
    """The algorithm's `send`, with the tensor `scales`."""

    op: Literal["offer"] = "offer"
    senders: tuple[Index, ...]


class Encode(Message):
    op: Literal["encode"] = "encode"
    label: Name
    slot: Index
    serial: Index


class Answer(Message):
    """A codec's `answer` to the copy `label`."""

    op: Literal["answer"] = "answer"
    label: Name
    stages: tuple[Index, ...] = Field(min_length=1)


class Rewind(Message):
    op: Literal["rewind"] = "rewind"


class Load(Message):
    """Make what goes on air: `label` plus `base`, through the scheme's `encode` unless it is plain."""

    op: Literal["load"] = "load"
    label: Name
    base: Name | None
    plain: bool


class Prepare(Message):
    """Cut it into pieces. The tensors `energy` [pieces] and `subbands` [pieces, subbands] come back."""

    op: Literal["prepare"] = "prepare"
    label: Name
    cutting: Cutting


class Poll(Message):
    """Send the reply to this id again, if it is ready."""

    op: Literal["poll"] = "poll"


class Done(Message):
    lengths: dict[Name, Length] = Field({}, max_length=MAX_NAMES)
    """Of the vectors that it now holds as `ID/NAME`. Under an audit they come too, as the tensors `row/NAME`."""
    logs: Logs = Field({})
    stateful: bool = False
    """It has stored a state for this round."""
    retained: bool = False
    loss: float | None = Field(None, ge=-(LARGEST**2), le=LARGEST**2)
    peak: float = Field(0, ge=0, le=LARGEST**2)
    energy: Level = 0
    """Of the update after `Train`, and of what goes on air after `Load`."""


Command = (
    Setup | Begin | Give | Expect | Keep | Collect | Train | Offer | Encode | Answer | Rewind | Load | Prepare | Poll
)  # fmt: skip


class Request(Message):
    release: Token = RELEASE
    id: Id
    session: Token
    """Of the lease on the client's node."""
    command: Annotated[Command, Field(discriminator="op")]


class Reply(Message):
    release: Token = RELEASE
    id: Id
    fault: Fault | None = None
    ready: Ready | None = None
    done: Done | None = None


Header = TypeVar("Header", Request, Reply)
_OBJECT = TypeAdapter(dict[str, Any])


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    return as_bytes(tensors) if tensors else b""


def encode(header: Request | Reply, tensors: Mapping[str, Tensor] | None = None) -> list[bytes]:
    return [TAG, header.model_dump_json().encode(), pack(tensors or {})]


def decode(kind: type[Header], frames: Sequence[bytes]) -> tuple[Header, Tensors]:
    if len(frames) != 3 or frames[0] != TAG:
        raise EdgeError("malformed", "a message has 3 frames, and the first is `edge`")
    if len(frames[1]) > MAX_HEADER_BYTES:
        raise EdgeError("malformed", f"a header is over the limit of {MAX_HEADER_BYTES} bytes")
    try:
        if (other := _OBJECT.validate_json(frames[1]).get("release")) != RELEASE:
            client, controller = (RELEASE, other) if kind is Request else (other, RELEASE)
            words = f"its client runs otafl-hw {client!s:.64}, and the controller {controller!s:.64}"
            raise EdgeError("refused", f"{words}: install one version on both")
        header, tensors = (
            kind.model_validate_json(frames[1]),
            safetensors.torch.load(frames[2]) if frames[2] else {},
        )
        if all(each.isfinite().all() for each in tensors.values()):
            return header, tensors
    except ValidationError as error:
        first = error.errors()[0]
        raise EdgeError("malformed", f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise EdgeError("malformed", f"its tensors cannot be read: {error}") from error
    raise EdgeError("malformed", "its tensors are not finite")


def id_of(frames: Sequence[bytes]) -> int | None:
    try:
        number = _OBJECT.validate_json(frames[1][:MAX_HEADER_BYTES]).get("id")
    except (ValidationError, IndexError):
        return None
    return number if type(number) is int and 0 <= number < 2**63 else None
