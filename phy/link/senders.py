"""The sending side of a payload. Orders go to it, reports come from it, and its symbols go to the air alone.

On the uplink the senders are the clients: one group of all in a simulator, or a group of one at each host.
On the downlink the server is the one sender.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from phy.link.segmentation import Piece, Segmentation
from phy.schemes.likeness import mean_square
from phy.schemes.transfer import Report

BATCH_VALUES = 1 << 21
"""Spread together, since each call of the FFT makes its plan anew."""


class Group:
    """Some senders, with what they have to send."""

    def __init__(self, members: np.ndarray, values: Tensor) -> None:
        """members: their indices, rising. values: [members, length]."""
        self.members, self._values = members, values
        self.length = values.shape[1]

    def peak(self, senders: np.ndarray) -> float:
        return max((float(row.abs().max()) for row in self._rows(senders)), default=0.0)

    def energy(self, senders: np.ndarray) -> float:
        """Summed over those of `senders` that are here."""
        return sum(
            float(torch.linalg.vector_norm(row, dtype=torch.float64)) ** 2 for row in self._rows(senders)
        )

    def prepare(self, order: Segmentation) -> "_Prepared":
        """A few rows at a time, so that the symbols are the only large copy."""
        rows, step = self._rows(order.senders), max(1, BATCH_VALUES // self.length)
        symbols = torch.empty(len(rows), order.size, dtype=torch.complex64, device=order.device)
        for start in range(0, len(rows), step):
            batch = torch.stack(rows[start : start + step]) if step > 1 else rows[start]
            symbols[start : start + step] = order.spread(batch)
        return _Prepared(np.searchsorted(order.senders, np.intersect1d(self.members, order.senders)), symbols)

    def _rows(self, senders: np.ndarray) -> list[Tensor]:
        return [self._values[place] for place in np.flatnonzero(np.isin(self.members, senders))]


class _Prepared:
    def __init__(self, rows: np.ndarray, symbols: Tensor) -> None:
        self.rows, self._symbols = rows, symbols

    def load(self, piece: Piece) -> np.ndarray:
        """Make the piece ready to send, and report its energies."""
        data = self._symbols[:, piece.part]
        energy = np.array([mean_square(row) for row in data])
        self.loaded = piece.wrap(data, piece.check_values(energy, self.rows))
        return energy

    def subband_energy(self, order: Segmentation) -> np.ndarray:
        band, size = order.band, self.loaded.shape[1]
        subband = torch.arange(size, device=order.device) % band.tones // band.subband_tones
        sums = [torch.bincount(subband, row.abs().double().square(), band.subbands) for row in self.loaded]
        return torch.stack(sums, dim=1).cpu().numpy() / size


class Senders:
    """The server's handle on all groups that send a payload."""

    def __init__(self, groups: list[Group], order: Segmentation, hidden: bool = False) -> None:
        """groups: in the order of their members. hidden: the server may not see their symbols."""
        self._order, self._hidden = order, hidden
        self._groups = [
            group.prepare(order) for group in groups if np.isin(group.members, order.senders).any()
        ]

    def load(self, piece: Piece) -> tuple[Report, "_Loaded"]:
        energy = np.concatenate([group.load(piece) for group in self._groups])
        return Report(piece.size, energy), _Loaded(self._groups, self._order, self._hidden)


class _Loaded:
    """The piece that the groups have loaded, as a transfer's source."""

    def __init__(self, groups: list[_Prepared], order: Segmentation, hidden: bool) -> None:
        self._groups, self._order, self._hidden = groups, order, hidden

    def subband_energy(self) -> np.ndarray:
        return self._subband_energy

    def radiate(self) -> Tensor:
        parts = [group.loaded for group in self._groups]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def reveal(self) -> Tensor:
        return torch.full_like(self.radiate(), torch.nan) if self._hidden else self.radiate()

    @cached_property
    def _subband_energy(self) -> np.ndarray:
        return np.concatenate([group.subband_energy(self._order) for group in self._groups], axis=1)
