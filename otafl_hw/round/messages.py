"""The server's orders to its clients, and their reports. They are the same in one process and over a network.

A vector that an order makes stays with its client, under the label `NUMBER/NAME`, by which later orders name it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fl.clients import LARGEST
from otafl_hw.hardware.wire import Message
from otafl_hw.storage.tensors import Tensors

MAX_LENGTH, MAX_NAMES = 2**31, 100

VALUES = "values"
"""The name of an order's only vector."""
CODED, PAYLOAD = "coded", "payload"
"""The names of an update after the codecs, and of what then goes on air."""
AUXILIARY = "auxiliary/"
"""The prefix in the name of an auxiliary vector, which is summed beside the updates and skips the codecs."""
SCALES, LEVELS, COUNTER = "scales", "levels", "counter/"
"""Names of the small tensors that go with `Train` and its report."""

Name = Annotated[str, Field(min_length=1, max_length=256)]
Index = Annotated[int, Field(ge=0, le=10**9)]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Level = Annotated[float, Field(ge=0, le=LARGEST**2 * MAX_LENGTH)]
Logs = Annotated[dict[Name, Annotated[float, Field(ge=-1e100, le=1e100)]], Field(max_length=MAX_NAMES)]


def label(number: int, name: str = VALUES) -> str:
    """The label under which a client holds the vector `name` that order `number` made."""
    return f"{number}/{name}"


class Give(Message):
    """The order to hold the tensor `values`, which comes with it: [n] for all clients, or [clients, n]."""

    op: Literal["give"] = "give"


class Collect(Message):
    """The order to make the algorithm's `answer` to this name, ready for the air."""

    op: Literal["collect"] = "collect"
    name: Name


class Train(Message):
    """The order to train, and to hold the result as `update`.

    The tensors `scales` and `counter/NAME` go with it. The report brings `levels` and `counter/NAME` back.
    """

    op: Literal["train"] = "train"
    learning_rate: float
    copies: dict[Name, Name]
    """The label of each broadcast vector, by its name."""
    whole: bool = False
    """Whether to hold the trained model, in place of its change."""


class Join(Message):
    """The order to hold, as `update`, the one of these vectors that the client has."""

    op: Literal["join"] = "join"
    labels: tuple[Name, ...]


class _ToAir(Message):
    """The fields that `Offer` and `Encode` share."""

    update: Name
    """The label of the vector to send."""
    base: Name | None
    """The label of the model's copy to add to the update, where whole models go up."""
    slot: Index
    """Which set of codec states to use: the loop's `model_id`, or else the aggregation's place in its round."""
    serial: Index
    """With the round's number, the key of the aggregation's randomness."""
    with_energy: bool = False
    """Also report the energy of what goes on air, from which a joint design is yet to be made."""


class Offer(_ToAir):
    """The order to take a trained update through the algorithm's `send`, the codecs and the scheme's `encode`.

    The tensor `scales` goes with it. It makes `update`, `coded`, `payload`, and any `auxiliary/NAME`.
    """

    op: Literal["offer"] = "offer"
    senders: tuple[Index, ...]


class Encode(_ToAir):
    """The order to take a vector from `Give` through the codecs and the scheme's `encode`. No algorithm runs."""

    op: Literal["encode"] = "encode"
    weights: tuple[float, ...]
    """The weights of the clients who get this order, for the codecs' `client.size`."""
    shapes: tuple[tuple[int, ...], ...]
    auxiliary: dict[Name, Name]
    """The label of each vector to send beside the update, by its name."""


class Answer(Message):
    """The order to make a codec's `answer` to the server's reply, as `coded` and `payload`.

    A report with no vectors ends that codec's stages.
    """

    op: Literal["answer"] = "answer"
    reply: Name
    """The label of the reply's copy."""
    stages: tuple[Index, ...] = Field(min_length=1)


class Rewind(Message):
    """The order to forget the codecs' answers, since their stages begin again."""

    op: Literal["rewind"] = "rewind"


Order = Give | Collect | Train | Join | Offer | Encode | Answer | Rewind


@dataclass(frozen=True)
class VectorReport:
    """A client's report on a vector that it holds. Only one that is to go on air has a peak, or an energy."""

    length: Length
    peak: Annotated[float, Field(ge=0, le=LARGEST**2)] = 0
    energy: Level = 0


class Report(Message):
    """One client's answer to an order."""

    vectors: dict[Name, VectorReport] = Field({}, max_length=MAX_NAMES)
    logs: Logs = Field({})
    """What the algorithm has logged in this round."""
    codec_logs: Logs = Field({})
    """What the codecs have logged in this aggregation."""
    charges: dict[Name, Annotated[float, Field(ge=0, le=1e100)]] = Field({}, max_length=MAX_NAMES)
    """The costs that the algorithm and the codecs have charged since the last report."""
    loss: float | None = Field(None, ge=-(LARGEST**2), le=LARGEST**2)
    norm: Level = 0
    """The update's norm, after `Train`."""


Reports = dict[int, tuple[Report, Tensors]]
"""Each client's report, with the tensors that go with it."""


@dataclass(frozen=True)
class Expected:
    """The tensors and vectors that a report on an order must contain. Edge clients' reports are checked against it."""

    tensors: Tensors = field(default_factory=dict)
    """An example of the shape and type of each tensor in the report."""
    lengths: Mapping[str, int | None] = field(default_factory=dict)
    """The vectors that the order must make, with their lengths where these are known."""
    check: Callable[[Tensors], bool] = lambda tensors: True


NOTHING = Expected()
