"""What goes with an order for a client's radio in place of samples, and what comes back in place of a capture."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from otafl_hw.hardware.wire import Id, Message, Tick
from otafl_hw.round.messages import Index, Level, Logs


class Piece(Message):
    payload: Id
    """The id of its `Prepare` or `Expect`."""
    index: Index
    energy: Level = 0
    """On the downlink: mean |x|^2."""


class Send(Message):
    """Its values are the precoder, one for the band or one a tone."""

    op: Literal["send"] = "send"
    streams: int = Field(ge=1, le=4096)
    place: Index
    pilot: Level
    """The pilots' amplitude."""
    piece: Piece | None = None
    """None for a sounding."""


class Read(Message):
    """It is answered by `Reading`, whose values are the channel [streams, tones]."""

    op: Literal["read"] = "read"
    pilot: Level
    piece: Piece | None = None


class Beacon(Message):
    op: Literal["beacon"] = "beacon"
    short: bool


class Watch(Message):
    op: Literal["watch"] = "watch"
    margin: Index


class Search(Message):
    """For a long beacon. It is answered by `Sighted`."""

    op: Literal["search"] = "search"
    margin: Index


Job = Send | Read | Beacon | Watch | Search


class Recipe(Message):
    tick: Tick
    """On the reference clock."""
    track: tuple[float, float, float]
    """The radio's lead in ticks, its phase and its offset in Hz, at that tick."""
    job: Annotated[Job, Field(discriminator="op")]


class Reading(Message):
    noise: float = Field(gt=0, le=1e12)
    error: tuple[Level, ...]
    """Of the channel, for each stream."""
    fault: str | None = Field(None, max_length=1000)
    mse: Level | None = None
    coherence: float | None = Field(None, gt=0)
    """The symbols for which one estimate serves, if the channel changes."""
    spoiled: bool = False
    """Its check values failed, and `faults.on_spoiled` accepts that."""
    logs: Logs = Field({})


Sighted: TypeAdapter[tuple[float, float, float] | None] = TypeAdapter(
    tuple[Annotated[float, Field(ge=-1e9, le=1e9)], Annotated[float, Field(ge=-1e9, le=1e9)], Level] | None
)
"""How late it came, the offset in Hz, and the quality."""
