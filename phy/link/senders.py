"""The sending side of a payload. Orders go to it, reports come from it, and its symbols go to the air alone.

On the uplink the senders are the clients: one group of all in a simulator, or a group of one at each host.
On the downlink the server is the one sender.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from phy.link.segmentation import Piece, Segmentation
from phy.schemes.client_correlation import mean_square
from phy.schemes.transfer import Report, Source
from phy.seams.phy import Band

BATCH_VALUES = 1 << 21
"""Spread together, since each call of the FFT makes its plan anew."""
SERVER = np.zeros(1, int)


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

    def load(self, piece: Piece) -> tuple[np.ndarray, Tensor]:
        """The piece's energies to report, and its symbols, ready to send."""
        data = self._symbols[:, piece.part]
        energy = np.array([mean_square(row) for row in data])
        return energy, piece.wrap(data, piece.check_values(energy, self.rows))


class Transmitters(Protocol):
    """The server's handle on all who hold a payload."""

    @property
    def length(self) -> int: ...

    def peak(self, senders: np.ndarray) -> float: ...

    def energy(self, senders: np.ndarray) -> float:
        """Summed over `senders`."""

    def prepare(self, order: Segmentation) -> Callable[[Piece], tuple[Report, Source]]:
        """Have them cut it into pieces. The result gives each piece's report, and the piece to send."""


@dataclass(frozen=True)
class Groups:
    """Transmitters in this process."""

    groups: list[Group]
    """In the order of their members."""
    hidden: bool = False
    """The server may not see their symbols."""

    @property
    def length(self) -> int:
        return self.groups[0].length

    def peak(self, senders: np.ndarray) -> float:
        return max(group.peak(senders) for group in self.groups)

    def energy(self, senders: np.ndarray) -> float:
        return sum(group.energy(senders) for group in self.groups)

    def prepare(self, order: Segmentation) -> Callable[[Piece], tuple[Report, Source]]:
        prepared = [each.prepare(order) for each in self.groups if np.isin(each.members, order.senders).any()]

        def load(piece: Piece) -> tuple[Report, Source]:
            energies, symbols = zip(*(group.load(piece) for group in prepared), strict=True)
            return Report(piece.size, np.concatenate(energies)), _Loaded(symbols, order.band, self.hidden)

        return load


def at_server(values: Tensor) -> Groups:
    """The one sender of a broadcast."""
    return Groups([Group(SERVER, values[None])])


class _Loaded:
    """A piece at the groups that have loaded it, as a transfer's source."""

    def __init__(self, parts: Sequence[Tensor], band: Band, hidden: bool) -> None:
        self._parts, self._band, self._hidden = parts, band, hidden

    def subband_energy(self) -> np.ndarray:
        return self._subband_energy

    def radiate(self, rows: np.ndarray | slice) -> Tensor:
        return (self._parts[0] if len(self._parts) == 1 else torch.cat(list(self._parts)))[rows]

    def reveal(self) -> Tensor:
        symbols = self.radiate(slice(None))
        return torch.full_like(symbols, torch.nan) if self._hidden else symbols

    @cached_property
    def _subband_energy(self) -> np.ndarray:
        return np.stack([subband_energy(row, self._band) for part in self._parts for row in part], axis=1)


def subband_energy(symbols: Tensor, band: Band) -> np.ndarray:
    """Each sub-band's part of mean |x|^2: [n] -> [subbands]."""
    parts = pad(torch.view_as_real(symbols).flatten(), (0, -2 * len(symbols) % (2 * band.tones)))
    by_tone = parts.view(-1, 2 * band.tones).double().square().sum(0).cpu().numpy()
    return np.add.reduceat(by_tone, np.arange(0, 2 * band.tones, 2 * band.subband_tones)) / len(symbols)
