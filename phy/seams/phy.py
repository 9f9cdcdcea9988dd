"""The transmit and receive interface of every backend.

Amplitudes are in sqrt(mW). A payload of n complex symbols fills the resource grid symbol by symbol:
entry i goes on OFDM symbol i // tones, subcarrier i % tones.

A channel's *inputs* are the clients on the uplink and the APs' antennas on the downlink; its *outputs* are
the others. In both directions y = channel @ (precoder * symbols) + noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from phy.errors import InputError
from phy.estimation import Estimator
from phy.settings import Csi, Direction

UNUSABLE_GAIN = 1e-22
"""A client with less mean power gain than this has no channel."""


@dataclass(frozen=True)
class Size:
    clients: int
    aps: int
    antennas: int
    """At each AP."""


@dataclass(frozen=True)
class Band:
    tones: int
    subband_tones: int
    """Neighbouring subcarriers that share a channel estimate and a precoder."""
    symbol_s: float
    max_symbols: int | None = None
    """The longest burst."""
    coherent_symbols: int | None = None
    """The longest payload that one sounding covers."""
    checks: int = 0
    """Known values that a link should add to each burst, where a burst can be spoiled unseen."""
    tracking_period: int = 0
    """Data symbols between tracking pilots, where there are any."""
    merges: bool = False
    """Neighbouring symbols whose tracked phases hardly differ share a block."""
    distortion: float = 0.0
    """The share of the received power that a receiver should take for noise."""
    drift: float = 0.0
    """The share of its power by which the senders' oscillators are expected to change a beam within a burst."""
    fast_scrambler: bool = False
    """Scramble by DFTs of a fast length, so that the controller keeps up with the radios."""

    @property
    def subbands(self) -> int:
        return -(-self.tones // self.subband_tones)


@dataclass(frozen=True)
class Pilots:
    power_mw: float
    """Of one radio, per subcarrier."""
    csi: Csi = "mmse"
    shared: bool = False
    """Reuse pilots, if the network has fewer of them than clients."""
    precoded: bool = False
    """Downlink: send them through the beam, so that they show one gain a client."""


@dataclass(frozen=True)
class BeamTarget:
    """What a precoder was designed for: beam^H (channel * precoder) = gains in each sub-band."""

    beam: Tensor
    """[subbands, antennas]"""
    gains: Tensor
    """[subbands, clients]"""


@dataclass(frozen=True)
class PieceId:
    """Names a piece of a payload, for clients that hold or expect it on their own hosts."""

    payload: int
    index: int
    energy: float = 0.0
    """On the downlink, its mean |x|^2, which the listeners need to equalise it."""


@dataclass(frozen=True)
class Burst:
    """The order for data with its pilots. Without data it is a sounding, for the data that follows."""

    direction: Direction
    clients: np.ndarray
    """Those who send on the uplink, or listen on the downlink."""
    band: Band
    pilots: Pilots
    size: int = 0
    """n, the data's complex symbols."""
    precoder: Tensor | None = None
    """[subbands or 1, inputs]"""
    target: BeamTarget | None = None
    piece: PieceId | None = None
    """What the data is."""

    def precoder_at(self, subband: Tensor) -> Tensor:
        """[blocks] -> [blocks or 1, 1, inputs], ready to multiply a channel."""
        assert self.precoder is not None
        return self.precoder[:, None] if len(self.precoder) == 1 else self.precoder[subband, None]

    def aimed(self) -> BeamTarget:
        if self.target is None:
            raise InputError("this receiver needs a burst that was precoded for a beam, and this one was not")
        return self.target

    def pilot_beam(self, aps: int) -> Tensor:
        """The downlink's precoder, scaled so that its most loaded AP sends at the pilots' power."""
        assert self.precoder is not None
        loaded = self.precoder.abs().square().mean(0).view(aps, -1).sum(1).max()
        return self.precoder * (self.pilots.power_mw / loaded).sqrt()


@dataclass(frozen=True)
class Overhead:
    """All of a burst that is not data."""

    symbols: float
    """Its airtime, in OFDM symbols."""
    energy: float
    """In mW x OFDM symbols."""

    def __add__(self, other: "Overhead") -> "Overhead":
        return Overhead(self.symbols + other.symbols, self.energy + other.energy)

    def __mul__(self, times: float) -> "Overhead":
        return Overhead(self.symbols * times, self.energy * times)


@dataclass(frozen=True)
class Transmission:
    """A burst that has been ordered, to hand to `transfer.gather`. `burst.precoder_at` gives its precoder."""

    burst: Burst
    overhead: Overhead
    trace: Any
    """The backend's own record, for `receive`."""


@dataclass(frozen=True)
class Verdict:
    """How a burst went."""

    faults: dict[str, str] = field(default_factory=dict)
    """The radios that were not heard whole, and why."""
    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    coherence: float = np.inf
    """The symbols for which one channel estimate serves, if the burst's pilots show that the channel changes."""


@dataclass(frozen=True)
class Chunk:
    """A batch of blocks. A block is a set of resource elements that share one channel estimate."""

    received: Tensor
    """[blocks, outputs, elements]"""
    channel: Tensor
    """[blocks, outputs, inputs]: what the pilots showed. Plain pilots leave out the precoder."""
    error: Tensor
    """[inputs, receiving radios, antennas, antennas]: covariance of that estimate's error."""
    noise_mw: Tensor
    """[outputs]"""
    subband: Tensor
    """[blocks]"""
    where: Tensor
    """[blocks, elements]: each element's place in the payload; n for one that carries nothing."""
    share: Tensor
    """[blocks]: weights for a mean over the burst. Where blocks repeat one estimate, a few stand for all."""


@dataclass(frozen=True)
class Combiner:
    """The linear receiver v_l = F_l sum_n a_nl hhat_nl, as data."""

    weights: np.ndarray
    """a: [clients, aps]"""
    filters: np.ndarray | None = None
    """F: [aps, antennas, antennas]"""


class Receiver(Protocol):
    """The half of a Phy that also works on a recording."""

    @property
    def size(self) -> Size: ...

    def wait_for(self, sent: Transmission) -> Verdict:
        """Until the burst has arrived. It may be asked again."""

    def receive(self, sent: Transmission) -> Iterator[Chunk]:
        """A sounding gives one block a sub-band, in order, with no elements."""


class Phy(Receiver, Protocol):
    def band(self, direction: Direction, payload: int, coherence: float = np.inf) -> Band:
        """The resources for a payload of so many complex symbols. coherence: as a `Verdict` gave it."""

    def start_round(self, index: int) -> None: ...

    def recover(self) -> None:
        """Called between a spoiled attempt and the next."""

    def transmit(self, burst: Burst, symbols: Tensor | None = None) -> Transmission:
        """symbols: [clients, n] on the uplink, [1, n] on the downlink; None for a sounding, and where the
        clients hold `burst.piece` on their own hosts. Each call has noise of its own.

        It may return before the burst is on air. A sounding that recent pilots make needless has no overhead.
        """

    def has_room(self) -> bool:
        """Whether bursts are on their way, and another should be ordered before the oldest is waited for."""

    def now_s(self) -> float | None:
        """The time on the radios' clocks, where they have any."""

    def overhead(self, burst: Burst) -> Overhead:
        """What data of this size would cost in pilots, without sending it."""

    def describe(self) -> dict[str, Any]: ...

    def diagnostics(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


@runtime_checkable
class KnownStatistics(Protocol):
    """A simulator whose fading is drawn afresh from known correlation matrices."""

    def estimator(self, clients: np.ndarray, pilots: Pilots, band: Band) -> Estimator: ...

    def shortcut(self, sent: Transmission, combiner: Combiner) -> Tensor | None:
        """[n], distributed exactly as the combiner applied to `receive`. None where shortcuts are off."""
