"""The sending side of a payload: from the senders' values to each piece's symbols, and their reports of it.

On the uplink the senders are the clients. On the downlink the server is the one sender.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from phy.energy import mean_square
from phy.link.segmentation import Piece, Segmentation
from phy.schemes.transfer import PieceReport, PieceSource
from phy.seams.phy import Band, PieceId

BATCH_VALUES = 1 << 21
"""The number of values that are scrambled together, since each call of the FFT makes its plan anew."""
SERVER = np.zeros(1, int)
"""The list of senders for a broadcast, in which the server is sender 0."""
Load = Callable[[Piece], tuple[PieceReport, PieceSource, PieceId | None]]
"""Gives what a `Transfer` needs of a piece: its senders' report, its symbols, and its name on their hosts."""


class Transmitters(Protocol):
    """The server's view of the senders that hold a payload."""

    @property
    def length(self) -> int:
        """The number of real values in the payload."""

    def peak(self, senders: np.ndarray) -> float:
        """The largest magnitude among these senders' values."""

    def prepare(self, segmentation: Segmentation) -> Load:
        """Have the senders scramble the payload, ready to send any piece of it."""


class Symbols:
    """Some senders' payloads, packed and scrambled."""

    def __init__(self, segmentation: Segmentation, senders: np.ndarray, values: Sequence[Tensor]) -> None:
        """values: each sender's [length]. They are taken a few at a time, so the symbols are the only large copy."""
        self._places = segmentation.senders.searchsorted(senders)
        step = max(1, BATCH_VALUES // segmentation.length)
        self._symbols = torch.empty(
            len(values), segmentation.size, dtype=torch.complex64, device=segmentation.device
        )
        for start in range(0, len(values), step):
            batch = torch.stack(list(values[start : start + step])) if step > 1 else values[start]
            self._symbols[start : start + step] = segmentation.spread(batch)

    def piece(self, piece: Piece) -> tuple[np.ndarray, Tensor]:
        """A piece's energies [senders], to report, and its symbols with their check values [senders, n], to send."""
        data = self._symbols[:, piece.part]
        energy = np.array([mean_square(row) for row in data])
        return energy, piece.wrap(data, piece.check_values(energy, self._places))


def loader(parts: Sequence[Symbols], band: Band, withheld: Exception | None = None) -> Load:
    """Make the `Load` of a payload whose senders are in this process.

    parts: in the senders' order. withheld: the error to raise if a scheme reads the true symbols.
    """

    def load(piece: Piece) -> tuple[PieceReport, PieceSource, None]:
        energies, symbols = zip(*(part.piece(piece) for part in parts), strict=True)
        joined = symbols[0] if len(symbols) == 1 else torch.cat(symbols)
        return PieceReport(piece.size, np.concatenate(energies)), _LocalPiece(joined, band, withheld), None

    return load


@dataclass(frozen=True)
class AtServer:
    """A broadcast's values, as `Transmitters` with the server as their one sender."""

    values: Tensor

    @property
    def length(self) -> int:
        return len(self.values)

    def peak(self, senders: np.ndarray) -> float:
        return float(self.values.abs().max())

    def prepare(self, segmentation: Segmentation) -> Load:
        return loader([Symbols(segmentation, SERVER, [self.values])], segmentation.band)


@dataclass(frozen=True)
class _LocalPiece:
    """A `PieceSource` whose symbols [senders, n] are in this process."""

    symbols: Tensor
    band: Band
    withheld: Exception | None

    def subband_energy(self) -> np.ndarray:
        return self._subband_energy

    def radiate(self, rows: np.ndarray | slice) -> Tensor:
        return self.symbols[rows]

    def reveal(self) -> Tensor:
        if self.withheld:
            raise self.withheld
        return self.symbols

    @cached_property
    def _subband_energy(self) -> np.ndarray:
        return np.stack([subband_energy(row, self.band) for row in self.symbols], axis=1)


def subband_energy(symbols: Tensor, band: Band) -> np.ndarray:
    """Each sub-band's part of mean |x|^2: [n] -> [subbands]."""
    parts = pad(torch.view_as_real(symbols).flatten(), (0, -2 * len(symbols) % (2 * band.tones)))
    by_tone = parts.view(-1, 2 * band.tones).double().square().sum(0).cpu().numpy()
    return np.add.reduceat(by_tone, np.arange(0, 2 * band.tones, 2 * band.subband_tones)) / len(symbols)
