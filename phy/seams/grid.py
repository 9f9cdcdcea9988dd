"""The seam between a frame of resource elements and what carries it: the modem, or a simulated channel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from phy.seams.phy import Burst, Overhead
from phy.settings import Direction, Ofdm


def used_bins(ofdm: Ofdm) -> np.ndarray:
    """The subcarriers' signed indices, in rising order: half on each side of the empty ones at DC."""
    upper = np.arange(int(ofdm.tones) // 2) + (ofdm.dc_tones + 1) // 2
    return np.concatenate([-upper[::-1], upper])


def guard_bins(ofdm: Ofdm) -> np.ndarray:
    """The FFT's bins beyond both edges of the band, which no sender uses."""
    edge = used_bins(ofdm)[-1]
    return np.arange(edge + 1, ofdm.fft_size - edge)


@dataclass(frozen=True)
class Hits:
    """The interference in each symbol of a frame, at one radio or, along a first axis, at several."""

    power: np.ndarray
    """Its power per subcarrier, in the grid's units, and 0 where none stands out: [..., symbols]."""
    strong: np.ndarray
    """Where it is too strong to be the senders' own leak: [..., symbols] bool."""
    doubtful: np.ndarray
    """Where there may be some, if only too little to stand out: [..., symbols] bool."""
    floor: np.ndarray
    """The power per guard subcarrier in the other symbols: [...]."""

    @classmethod
    def none(cls, *shape: int) -> "Hits":
        """No hits in [..., symbols]."""
        return cls(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape[:-1]))

    @classmethod
    def stack(cls, radios: Sequence["Hits"]) -> "Hits":
        """Join several radios' hits along a new first axis."""
        return cls(
            np.stack([each.power for each in radios]),
            np.stack([each.strong for each in radios]),
            np.stack([each.doubtful for each in radios]),
            np.stack([each.floor for each in radios]),
        )

    def after(self, symbols: int, gain: float) -> "Hits":
        """The hits without their first symbols, and with their powers multiplied by `gain`."""
        rest = np.s_[..., symbols:]
        return Hits(gain * self.power[rest], self.strong[rest], self.doubtful[rest], gain * self.floor)

    @property
    def raised(self) -> np.ndarray:
        """Where any interference stands out, strong or weak: [..., symbols] bool."""
        return self.power > 0


@dataclass(frozen=True)
class FrameJob:
    """What a client needs to build or read a frame on its own host, where it is given no resource grid."""

    burst: Burst
    pilot_amplitude: float
    """The factor on the frame's unit-power pilots."""
    wants_channel: bool = True
    """Whether a listener is to report its channel estimate, and not only its level through a beam."""


@dataclass(frozen=True)
class HostReading:
    """A client's report on a downlink frame that it received on its own host."""

    channel: np.ndarray
    """The channel estimate, [streams x tones], flat."""
    error: tuple[float, ...]
    """The variance of that estimate's error, for each stream."""
    noise: float
    """The noise power per subcarrier, in mW."""
    fault: str | None
    """Why the client could not receive the frame, if it could not."""
    coherence: float | None
    """The coherence time in OFDM symbols, for which one channel estimate serves, if the channel changes."""
    mse: float | None
    """The error per complex symbol that the client's equaliser predicts."""
    spoiled: bool
    """Whether the check values failed, and `faults.on_spoiled` accepted that."""
    logs: dict[str, float]
    """What the downlink scheme logged at the client."""
    interfered: bool
    """Whether interference is the cause of `fault`."""
    interference_db: float | None
    """The level of the interference that hit the frame, over the noise, if any did."""
    lacking: tuple[int, ...]
    """The OFDM symbols of the frame's piece that the client still lacks, since interference hit them."""
    beam_level: float
    """Its gain through a beam pilot, or 0 for any other frame."""


@dataclass(frozen=True)
class Arrival:
    """A frame as the listeners received it."""

    grid: np.ndarray
    """The received resource elements, [outputs, symbols, tones]. Zero for a radio that gave nothing."""
    time_s: float
    """When the frame began."""
    faults: dict[str, str] = field(default_factory=dict)
    channel: np.ndarray | None = None
    """The true channel, [symbols or 1, tones, outputs, inputs], from a simulator of resource grids."""
    record: dict[str, Any] | None = None
    """All that is needed to demodulate a recording of the frame again, JSON-ready."""
    notes: list[str] = field(default_factory=list)
    reports: dict[str, HostReading | None] | None = None
    """Each listener's report, in place of the grid, if they read the frame on their own hosts. None if malformed."""
    hits: Hits | None = None
    """The interference at each listener, [radios, symbols], from a channel that carries samples."""
    bridged: bool = False
    """Whether a sender missed a beacon before the frame, amid interference. Its phase may then drift further."""

    @property
    def interfered(self) -> bool:
        """Whether any listener saw interference in the frame."""
        if self.reports is not None:
            return any(each and each.interference_db is not None for each in self.reports.values())
        return self.hits is not None and bool(self.hits.strong.any())


@dataclass(frozen=True)
class PendingFrame:
    """A frame that has been ordered."""

    overhead: Overhead
    """The airtime and energy that the grid channel adds: preamble and beacons."""
    arrival: Callable[[], Arrival]
    """Waits for the frame, and returns it."""


class GridChannel(Protocol):
    """Carries frames of resource elements from the clients to the APs, or back."""

    @property
    def preamble_symbols(self) -> int:
        """The number of symbols that the channel puts before each frame."""

    def start_round(self, index: int) -> None: ...

    def now_s(self) -> float:
        """The channel's time, on the same clock as `Arrival.time_s`."""

    def carry(
        self,
        direction: Direction,
        clients: np.ndarray,
        grid: np.ndarray,
        sounding: bool,
        job: FrameJob | None = None,
    ) -> PendingFrame:
        """Order one frame, [inputs, symbols, tones]. It may return before the frame is on air.

        From a sounding on, or a frame with shared pilots, the senders of its direction keep their phases.
        """

    def describe(self) -> dict[str, Any]:
        """JSON-ready facts for the manifest."""

    def close(self) -> None: ...


@runtime_checkable
class RadioControl(Protocol):
    """The further methods of a `GridChannel` whose radios have oscillators and queues of their own."""

    def has_room(self) -> bool:
        """Whether another frame should be ordered before the oldest is waited for."""

    def has_slipped(self, direction: Direction) -> bool:
        """Whether a direction's senders were synchronised again since its last sounding, changing their phases."""

    def take_restart(self) -> bool:
        """Whether any radio's phase has started afresh since the last call."""

    def recover(self) -> None:
        """Drop the queued frames, and bring back the radios that can be."""

    def diagnostics(self) -> dict[str, Any]:
        """JSON-ready measurements of each radio's latest signals."""
