"""Recipes and reports, which replace samples between the controller and an edge client.

A recipe goes with an order for the client's radio, and tells its host which samples to make or how to read a
capture. A report comes back in place of the capture.
"""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from otafl_hw.hardware.wire import Id, Message, Tick
from otafl_hw.round.messages import Index, Level, Logs
from phy.seams.sharing import ShapeKind

Symbols = Annotated[tuple[Annotated[int, Field(ge=0, lt=4096)], ...], Field(max_length=4096)]
"""Some of a piece's OFDM symbols, by their places in it."""
Repeats = Annotated[int, Field(ge=1, le=4)]
"""How many times a frame holds its pilots."""


class NamedPiece(Message):
    """Names the piece of a payload that a burst carries."""

    payload: Id
    """The id of the request that announced the payload to the client."""
    index: Index
    energy: Level = 0
    """On the downlink, the piece's mean |x|^2."""
    repaired: Symbols | None = Field(None, min_length=1)
    """The symbols that the burst carries, if it is a repair and so does not carry all."""


class SharedPilot(Message):
    """A client's pilot and mark, in a frame whose clients share pilots. The fields are those of `Sharing`."""

    pilots: int = Field(ge=1, le=512)
    pilot: Index
    mark_tones: int = Field(ge=0, le=64)
    hop: Index
    precoded: bool


class OwnShape(Message):
    """The per-subcarrier factors of a precoder, which the client computes itself. The fields are those of `Shape`."""

    kind: ShapeKind
    key: Id = 0
    delay: float = Field(0, ge=-1e6, le=1e6)


class Send(Message):
    """The job to send an uplink frame. The order's values are the precoder: one for the band, or one a tone."""

    op: Literal["send"] = "send"
    streams: int = Field(ge=1, le=10_000)
    """The number of clients in the burst."""
    place: Index
    """This client's index among them, which selects its pilots."""
    pilot: Level
    """The pilots' amplitude."""
    repeats: Repeats = 1
    piece: NamedPiece | None = None
    """The data to send, or None for a sounding."""
    sharing: SharedPilot | None = None
    shape: OwnShape | None = None


class Read(Message):
    """The job to receive a downlink frame. A `Reading` answers it, with the channel [streams, tones] as values."""

    op: Literal["read"] = "read"
    pilot: Level
    repeats: Repeats = 1
    piece: NamedPiece | None = None
    precoded: bool = False
    """Whether the pilots come through the beam. Without a piece, the client keeps what it hears, to precode by."""
    reports_channel: bool = True


class Beacon(Message):
    """The job to send a short or a long beacon."""

    op: Literal["beacon"] = "beacon"
    short: bool


class Watch(Message):
    """The job to follow a short beacon, which may be `margin` samples early or late."""

    op: Literal["watch"] = "watch"
    margin: Index


class Search(Message):
    """The job to find a long beacon, which may be `margin` samples early or late. `BeaconReport` answers it."""

    op: Literal["search"] = "search"
    margin: Index


Job = Send | Read | Beacon | Watch | Search


class Recipe(Message):
    """A job for a client's modem, with its time and the controller's estimate of the radio's clock."""

    tick: Tick
    """The job's start, on the reference clock."""
    track: tuple[float, float, float]
    """The radio's lead in ticks, its phase and its offset in Hz, at that tick."""
    job: Annotated[Job, Field(discriminator="op")]


class Reading(Message):
    """A client's report on a downlink frame: its noise, its estimates' errors, and any fault."""

    noise: float = Field(gt=0, le=1e12)
    error: tuple[Level, ...]
    """The variance of the channel estimate's error, for each stream."""
    fault: str | None = Field(None, max_length=1000)
    mse: Level | None = None
    coherence: float | None = Field(None, gt=0)
    """The coherence time in OFDM symbols, for which one channel estimate serves, if the channel changes."""
    spoiled: bool = False
    """Whether the frame's check values failed, and `faults.on_spoiled` accepted that."""
    logs: Logs = Field({})
    interfered: bool = False
    """Whether interference is the cause of `fault`."""
    interference_db: float | None = Field(None, ge=-400, le=400)
    """The level of the interference that hit the frame, over the noise, if any did."""
    lacking: Symbols = ()
    """The symbols of the frame's piece that the client still lacks, since interference hit them."""
    beam_level: Level = 0
    """The level at which the client heard a beam pilot."""


BeaconReport: TypeAdapter[tuple[float, float, float] | None] = TypeAdapter(
    tuple[Annotated[float, Field(ge=-1e9, le=1e9)], Annotated[float, Field(ge=-1e9, le=1e9)], Level] | None
)
"""The report on a long beacon: its delay in samples, the frequency offset in Hz, and its quality. None if not found."""
