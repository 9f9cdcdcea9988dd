"""The transmit and receive interface of every backend.

Amplitudes are in sqrt(mW). A payload of n complex symbols fills the resource grid symbol by symbol:
entry i goes on OFDM symbol i // tones, subcarrier i % tones.

A channel's *inputs* are the clients on the uplink and the APs' antennas on the downlink; its *outputs* are
the others. In both directions y = channel @ (precoder * symbols) + noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from phy.errors import InputError
from phy.estimation import Estimator
from phy.seams.sharing import Marks, Shape, Sharing
from phy.settings import Csi, Direction

UNUSABLE_GAIN = 1e-22
"""A client with less mean power gain than this has no channel."""
OWN_PILOTS = 24
"""With more clients than this, the schemes that can use one common pilot do so, unless `network.pilots` is set."""


def allowed_change(pilot_noise: np.ndarray) -> np.ndarray:
    """The channel's mean change over a burst that is as long as its coherence. Both are shares of a link's power."""
    return 2e-4 + 0.5 * pilot_noise


class Interfered(str):
    """A radio's fault whose cause is another system's signal. The radio itself is in order."""


@dataclass(frozen=True)
class Size:
    """The numbers of clients, APs and antennas in the network."""

    clients: int
    aps: int
    antennas: int
    """The antennas at each AP."""


@dataclass(frozen=True)
class Band:
    """The subcarriers and the burst limits with which a payload is sent."""

    tones: int
    subband_tones: int
    """The number of neighbouring subcarriers that share a channel estimate and a precoder."""
    symbol_s: float
    max_symbols: int | None = None
    """The most data symbols in a burst, if there is a limit."""
    coherent_symbols: int | None = None
    """The most data symbols that one sounding covers, if there is a limit."""
    checks: int = 0
    """The number of known values that a link should add to each burst, so that a spoiled one is noticed."""
    tracking_period: int = 0
    """Data symbols between tracking pilots, where there are any."""
    merges: bool = False
    """Whether neighbouring symbols whose tracked phases hardly differ share a block."""
    distortion: float = 0.0
    """The share of the received power that a receiver should take for noise."""
    drift: float = 0.0
    """The share of its power by which the senders' oscillators are expected to change a beam within a burst."""
    fast_scrambler: bool = False
    """Whether to scramble by DFTs of a fast length, so that the controller keeps up with the radios."""

    @property
    def subbands(self) -> int:
        return -(-self.tones // self.subband_tones)


@dataclass(frozen=True)
class Pilots:
    """How a burst's pilots are sent, and how the channel is estimated from them."""

    power_mw: float
    """One radio's pilot power per subcarrier."""
    csi: Csi = "mmse"
    shared: bool = False
    """Whether clients share pilots, if the network has fewer pilots than clients."""
    precoded: bool = False
    """Whether the pilots pass through the precoder: one gain a client on the downlink, and a pilot on the uplink."""
    repeats: int = 1
    """How many times a frame holds its pilots. The `Phy` raises this where interference destroys them."""


@dataclass(frozen=True)
class BeamTarget:
    """What a precoder was designed for: beam^H (channel * precoder) = gains in each sub-band."""

    beam: Tensor
    """The receive beam: [subbands, antennas]."""
    gains: Tensor
    """Each client's intended gain: [subbands, clients]."""


@dataclass(frozen=True)
class PieceId:
    """Names a piece of a payload, for clients that hold or expect it on their own hosts."""

    payload: int
    index: int
    energy: float = 0.0
    """On the downlink, the piece's mean |x|^2, which the listeners need to equalise it."""
    repaired: tuple[int, ...] | None = None
    """The piece's OFDM symbols that the burst carries, if it is a repair and so does not carry all."""


@dataclass(frozen=True)
class Burst:
    """The order to send data with its pilots. A burst without data only measures the channel."""

    direction: Direction
    clients: np.ndarray
    """The clients that send on the uplink, or listen on the downlink."""
    band: Band
    pilots: Pilots
    size: int = 0
    """n, the number of complex data symbols."""
    precoder: Tensor | None = None
    """The factor on each input's data: [subbands or 1, inputs]."""
    target: BeamTarget | None = None
    piece: PieceId | None = None
    """The piece of a payload that the burst carries."""
    sharing: Sharing | None = None
    """Which clients share a pilot, in an uplink frame or on precoded pilots. None if each has its own."""
    shape: Shape | None = None
    """What the clients multiply `precoder` by, on each subcarrier."""

    @property
    def is_sounding(self) -> bool:
        """Whether it measures each input's channel, and carries no data."""
        return not (self.size or self.pilots.precoded)

    @property
    def mark_power(self) -> np.ndarray:
        """The power gain of each client's precoder in its mark: [clients]."""
        if self.precoder is None or not self.pilots.precoded:
            return np.ones(len(self.clients))
        return self.input_gains

    def precoder_at(self, subband: Tensor) -> Tensor:
        """The precoder of each block's sub-band, ready to multiply a channel: [blocks] -> [blocks or 1, 1, inputs]."""
        assert self.precoder is not None
        return self.precoder[:, None] if len(self.precoder) == 1 else self.precoder[subband, None]

    def aimed(self) -> BeamTarget:
        """The beam and gains that the precoder was designed for. Raises `InputError` if there are none."""
        if self.target is None:
            raise InputError("this receiver needs a burst that was precoded for a beam, and this one was not")
        return self.target

    @cached_property
    def input_gains(self) -> np.ndarray:
        """The precoder's power gain at each input, as a mean over the band: [inputs]."""
        assert self.precoder is not None
        return (abs(self.precoder.numpy(force=True).astype(complex)) ** 2).mean(0)

    def pilot_gain(self, aps: int) -> float:
        """The power gain on precoded pilots that makes the most loaded radio send at the pilots' power.

        It is NaN for a precoder of zeros, so that noise is never taken for a channel estimate.
        """
        radios = len(self.clients) if self.direction == "uplink" else aps
        loaded = float(self.input_gains.reshape(radios, -1).sum(1).max())
        return self.pilots.power_mw / loaded if loaded else np.nan

    def precoded_pilot_mw(self, aps: int) -> float:
        """The power per subcarrier of precoded pilots, over all inputs."""
        return self.pilot_gain(aps) * float(self.input_gains.sum())


@dataclass(frozen=True)
class Overhead:
    """The airtime and energy of a burst's pilots, blank symbols, preamble and beacons."""

    symbols: float
    """The airtime, in OFDM symbols."""
    energy: float
    """The energy, in mW x OFDM symbols."""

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
    """A burst's faults, metrics and notes, known once it has arrived."""

    faults: dict[str, str] = field(default_factory=dict)
    """The radios that were not heard whole, and why."""
    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    coherence: float = np.inf
    """The coherence time in OFDM symbols, if the burst's pilots show that the channel changes."""
    lost: dict[str, np.ndarray] = field(default_factory=dict)
    """The data symbols that interference spoiled, counted within the burst, for each radio that lost any."""
    marks: Marks | None = None
    beam_levels: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """After a beam pilot, which is a precoded downlink burst without data: each client's `beam_level`."""


@dataclass(frozen=True)
class Chunk:
    """A batch of blocks. A block is a set of resource elements that share one channel estimate."""

    received: Tensor
    """The received data: [blocks, outputs, elements]."""
    channel: Tensor
    """The channel estimate: [blocks, outputs, inputs].

    Precoded pilots include the precoder, and their inputs are the pilots.
    """
    error: Tensor
    """The covariance of the channel estimate's error: [inputs, receiving radios, antennas, antennas]."""
    noise_mw: Tensor
    """The noise power per subcarrier: [outputs]."""
    subband: Tensor
    """Each block's sub-band: [blocks]."""
    where: Tensor
    """Each element's place in the payload, or n if it carries nothing: [blocks, elements]."""
    share: Tensor
    """Weights [blocks] for a mean over the burst. Where blocks repeat one estimate, a few stand for all."""

    @property
    def error_variance(self) -> Tensor:
        """The variance of the channel estimate's error on each link: [outputs, inputs]."""
        return self.error.diagonal(dim1=2, dim2=3).real.flatten(1).T


@dataclass(frozen=True)
class Combiner:
    """The coefficients of the linear receiver v_l = F_l sum_n a_nl hhat_nl, at AP l and over the clients n."""

    weights: np.ndarray
    """a, the weight of each client's channel estimate at each AP: [clients, aps]."""
    filters: np.ndarray | None = None
    """F, each AP's filter: [aps, antennas, antennas]. None stands for the identity."""


class Receiver(Protocol):
    """The receiving half of a `Phy`, which also works on a recording."""

    @property
    def size(self) -> Size: ...

    def wait_for(self, sent: Transmission) -> Verdict:
        """Wait until the burst has arrived, and return its faults. It may be called again."""

    def receive(self, sent: Transmission) -> Iterator[Chunk]:
        """Yield a burst's data and channel estimates. A sounding gives one empty block a sub-band, in order."""


class Phy(Receiver, Protocol):
    """Sends and receives bursts. Every backend has one, and the schemes use nothing else."""

    def band(self, direction: Direction, payload: int, coherence: float = np.inf) -> Band:
        """Choose the band for a payload of so many complex symbols. coherence: the latest `Verdict.coherence`."""

    def start_round(self, index: int) -> None:
        """Begin a round: forget earlier soundings, and in a simulator take that round's channel."""

    def forget_soundings(self) -> None:
        """Let no earlier pilots stand in for a sounding, since the channel has been steered."""

    def recover(self) -> None:
        """Get ready for another attempt after a spoiled one."""

    def transmit(self, burst: Burst, symbols: Tensor | None = None) -> Transmission:
        """Order a burst. It may return before the burst is on air, and each call has noise of its own.

        symbols: [clients, n] on the uplink, and [1, n] on the downlink. None for a sounding, and where the clients
        hold `burst.piece` on their own hosts. A sounding that recent pilots make needless has no overhead.
        """

    def has_room(self) -> bool:
        """Whether bursts are on their way, and another should be ordered before the oldest is waited for."""

    def now_s(self) -> float | None:
        """The time on the radios' clocks, where they have any."""

    def overhead(self, burst: Burst) -> Overhead:
        """The pilots' airtime and energy for a burst, without sending it."""

    def describe(self) -> dict[str, Any]:
        """JSON-ready facts for the manifest, such as the link budget."""

    def diagnostics(self) -> dict[str, Any]:
        """JSON-ready measurements of the latest signals, for a report. Empty where there are no radios."""

    def close(self) -> None: ...


@runtime_checkable
class KnownStatistics(Protocol):
    """A simulator whose fading is drawn afresh from known correlation matrices."""

    def estimator(self, clients: np.ndarray, pilots: Pilots, band: Band) -> Estimator:
        """The channel estimator for these clients and pilots, with its statistics."""

    def shortcut(self, sent: Transmission, combiner: Combiner) -> Tensor | None:
        """Draw the combiner's output [n] directly, distributed exactly as by `receive`. None if shortcuts are off."""


class FramedLink(Protocol):
    """The further methods of a `Phy` that sends frames, which a calibration needs."""

    @property
    def frequencies(self) -> np.ndarray:
        """Each subcarrier's frequency, in cycles a sample."""

    def take_restart(self) -> bool:
        """Whether any radio's phase has started afresh since the last call."""
