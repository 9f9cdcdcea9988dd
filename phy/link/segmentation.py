"""How a payload becomes pieces, a burst each, and how they become a payload again. Both sides follow it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from phy.link.packing import Scrambler, by_subcarrier, pack, put_back, reorder, unpack
from phy.seams.phy import Band
from phy.streams import stream

SAFE_PEAKS = (1e-6, 1e6)
"""A payload whose largest value is outside this range is rescaled, to keep float32 in range."""


def unit_for(peak: float) -> float:
    """What to divide a payload by, given its largest value."""
    return 1.0 if not peak or SAFE_PEAKS[0] <= peak <= SAFE_PEAKS[1] else peak


@dataclass(frozen=True)
class Segmentation:
    """How a payload is scaled, scrambled and cut into pieces. The server tells it to all who send or receive it."""

    seed: int
    key: tuple[str | int, ...]
    """The key of the randomness that senders and receivers share."""
    senders: np.ndarray
    length: int
    """The number of real values in the payload."""
    unit: float
    """What the values are divided by before they are sent."""
    band: Band
    sounds: bool
    """Whether the scheme uses transmit CSI, so that a piece must fit within one sounding."""
    linear: bool
    """Whether the scheme is linear, which scrambling and check values need."""
    scramble: bool
    device: str = "cpu"

    @property
    def size(self) -> int:
        """The number of complex symbols in the payload."""
        return -(-self.length // 2)

    @property
    def scrambles(self) -> bool:
        return self.scramble and self.linear

    @cached_property
    def pieces(self) -> list[slice]:
        """The slice of the payload's symbols that each burst carries."""
        band, size = self.band, self.size
        symbols = band.coherent_symbols if self.sounds else band.max_symbols
        step = size if symbols is None else symbols * band.tones - band.checks
        if band.checks:  # bursts of equal length, so that none is too short to weigh over the band
            step = -(-size // -(-size // step))
        return [slice(start, min(start + step, size)) for start in range(0, size, step)]

    def spread(self, values: Tensor) -> Tensor:
        """Pack and scramble values into symbols: [..., length] -> [..., size]."""
        symbols = pack(values if self.unit == 1 else values / self.unit)
        return self._scrambler.apply(symbols) if self.scrambles else symbols

    def gather(self, symbols: Tensor) -> Tensor:
        """Undo `spread`: [size] -> [length]."""
        values = unpack(self._scrambler.undo(symbols) if self.scrambles else symbols.clone(), self.length)
        return values if self.unit == 1 else self.unit * values

    def shared_rng(self, purpose: str) -> np.random.Generator:
        """A generator that draws the same at all senders and receivers of this payload."""
        return stream(self.seed, "scrambler", *self.key, purpose)

    @cached_property
    def _scrambler(self) -> Scrambler:
        return Scrambler.draw(self.shared_rng("payload"), self.size, self.device, self.band.fast_scrambler)


class Piece:
    """One burst's share of a payload.

    Check values are known to both sides, and scrambled in with the data. Their error then shows the whole
    burst's, whatever caused it, with no knowledge of the data.
    """

    def __init__(self, segmentation: Segmentation, index: int, repaired: Iterable[int] | None = None) -> None:
        self.index, self.tones = index, segmentation.band.tones
        self.repaired = None if repaired is None else tuple(map(int, repaired))
        """The piece's OFDM symbols that this burst carries, if it is a repair and so does not carry all."""
        self.part = part = segmentation.pieces[index]
        self.share = (part.stop - part.start) / segmentation.size
        rng, self.device = segmentation.shared_rng(f"piece {part.start}"), segmentation.device
        self.checks = segmentation.band.checks * segmentation.linear
        self.size = part.stop - part.start + self.checks
        self._phases = np.exp(2j * np.pi * rng.random((len(segmentation.senders), self.checks)))
        self._scrambler = self._places = None
        if segmentation.scrambles and self.checks:
            self._scrambler = Scrambler.draw(
                rng, self.size, segmentation.device, segmentation.band.fast_scrambler
            )
        elif not segmentation.scrambles and self.size > segmentation.band.tones:
            self._places = by_subcarrier(self.size, segmentation.band.tones).to(segmentation.device)

    @property
    def symbols(self) -> int:
        """The number of OFDM symbols that the whole piece fills."""
        return -(-self.size // self.tones)

    @property
    def burst_size(self) -> int:
        """The number of complex symbols in this burst."""
        return self.size if self.repaired is None else len(self.repaired) * self.tones

    def pick(self, wrapped: Tensor) -> Tensor:
        """This burst's part of what `wrap` gave: [rows, size] -> [rows, burst_size].

        In a repair, the piece's first values fill up its last OFDM symbol, so that every subcarrier is in use.
        """
        if self.repaired is None:
            return wrapped
        places = np.array(self.repaired)[:, None] * self.tones + np.arange(self.tones)
        return wrapped[:, places.ravel() % self.size]

    def check_values(self, energy: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """The senders' check values [rows, checks], each as strong as its data. rows: places among the senders."""
        return torch.from_numpy(np.sqrt(energy)[:, None] * self._phases[rows]).to(
            self.device, torch.complex64
        )

    def wrap(self, symbols: Tensor, checks: Tensor) -> Tensor:
        """Join data symbols and check values, in the order in which they are sent: [rows, size]."""
        symbols = torch.cat([symbols, checks], dim=1) if self.checks else symbols
        symbols = self._scrambler.apply(symbols) if self._scrambler else symbols
        return symbols if self._places is None else reorder(symbols, self._places)

    def unwrap(self, received: Tensor) -> tuple[Tensor, Tensor]:
        """Undo `wrap`: split received symbols [rows, size] into the data and the check values."""
        received = received if self._places is None else put_back(received, self._places)
        received = self._scrambler.undo(received) if self._scrambler else received
        return received[:, : self.size - self.checks], received[:, self.size - self.checks :]
