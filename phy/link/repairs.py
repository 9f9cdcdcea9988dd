"""Sending again only those OFDM symbols of a piece that interference hit.

A *repair* is a burst of some of a piece's symbols. To a scheme it is one more transfer. The receivers fill its values
into the gaps, and judge the piece by its check values once it is whole.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy.link.segmentation import Piece
from phy.link.senders import Load
from phy.schemes.base import Outcome
from phy.schemes.context import Missed, RoundCosts
from phy.schemes.transfer import PieceReport, PieceSource, Transfer
from phy.seams.phy import Interfered, PieceId, Transmission

PATIENCE = 8
"""So many bursts of a piece in a row, of which interference leaves nothing, count as one failed attempt."""
HIT_DATA = Interfered("interference hit the data")


class Incomplete(Missed):
    """Interference hit some of a piece's symbols at these radios. The receivers have kept the rest."""

    def __init__(self, radios: list[str], symbols: np.ndarray) -> None:
        super().__init__(dict.fromkeys(radios, HIT_DATA))
        self.symbols = symbols
        """The piece's OFDM symbols that some receiver still lacks, in rising order."""


@dataclass(frozen=True)
class KeptBurst:
    """A burst whose values went into a piece: one of its first transfer, or of a repair."""

    sent: Transmission
    repair: int
    """The number of its repair, from 1. It is 0 for the first transfer."""
    repaired: tuple[int, ...] | None
    """The piece's OFDM symbols that it carried, if not all."""
    lost: dict[str, np.ndarray]
    """Its symbols that were dropped, for each radio at which interference hit some."""


def keep_bursts(earlier: list[KeptBurst], piece: Piece, transfer: Transfer) -> list[KeptBurst]:
    """A piece's bursts so far: those of this transfer, after the `earlier` ones if it is a repair of them."""
    earlier = earlier if piece.repaired else []
    repair = earlier[-1].repair + 1 if earlier else 0
    return earlier + [
        KeptBurst(sent, repair, piece.repaired, transfer.lost(sent)) for sent in transfer.history
    ]


@dataclass
class Repairs:
    """The server's record of which symbols of each piece are still to be sent."""

    costs: RoundCosts
    lacking: dict[int, np.ndarray] = field(default_factory=dict)
    """The OFDM symbols to send, for each piece that has partly arrived."""
    _fruitless: Counter[int] = field(default_factory=Counter)

    def sends_again(self, index: int, fault: Exception) -> bool:
        """Take in a fault of piece `index`, and say whether the piece should simply go again, or a part of it.

        If not, the fault is one for the `RetryPolicy`, and the piece starts over.
        """
        if isinstance(fault, Missed) and fault.interfered:
            self.costs.count("interfered_bursts")
            self.costs.note("sent again what interference hit")
            before = self.lacking.get(index)
            if isinstance(fault, Incomplete) and (before is None or _is_part(fault.symbols, before)):
                self.lacking[index], self._fruitless[index] = fault.symbols, 0
                return True
            self._fruitless[index] += 1
            if self._fruitless[index] < PATIENCE:
                return True
        self.lacking.pop(index, None)
        self._fruitless[index] = 0
        return False


def _is_part(symbols: np.ndarray, whole: np.ndarray) -> bool:
    return len(symbols) < len(whole) and bool(np.isin(symbols, whole).all())


def load_burst(load: Load, piece: Piece) -> tuple[PieceReport, PieceSource, PieceId | None]:
    """What a `Transfer` needs for a piece, or for its repair. A repair is sent by the whole piece's energies."""
    report, source, name = load(piece)
    if piece.repaired is None:
        return report, source, name
    name = name and replace(name, repaired=piece.repaired)
    return replace(report, size=piece.burst_size), _RepairSource(source, piece), name


@dataclass(frozen=True)
class _RepairSource:
    """The `PieceSource` of a repair, which picks its symbols from those of the whole piece."""

    whole: PieceSource
    piece: Piece

    def subband_energy(self) -> np.ndarray:
        return self.whole.subband_energy()

    def radiate(self, rows: np.ndarray | slice) -> Tensor | None:
        symbols = self.whole.radiate(rows)
        return None if symbols is None else self.piece.pick(symbols)

    def reveal(self) -> Tensor:
        return self.piece.pick(self.whole.reveal())


class Patchwork:
    """One receiver's copy of a piece, put together from the unharmed symbols of several bursts."""

    def __init__(self, piece: Piece) -> None:
        self.lacking = np.ones(piece.symbols, bool)
        """Which of the piece's OFDM symbols have not arrived: [symbols] bool."""
        self._estimate = torch.zeros(piece.symbols, piece.tones, dtype=torch.complex64, device=piece.device)
        self._size = piece.size
        self._parts: list[tuple[int, Outcome]] = []

    def add(self, piece: Piece, outcome: Outcome, lost: list[int]) -> None:
        """Fill gaps from one burst's outcome. lost: the burst's symbols that were hit, counted within the burst."""
        carried = np.arange(piece.symbols) if piece.repaired is None else np.array(piece.repaired)
        useful = self.lacking[carried]
        useful[lost] = False
        if not useful.any():
            return
        received = torch.nn.functional.pad(outcome.estimate, (0, -piece.burst_size % piece.tones))
        self._estimate[carried[useful]] = received.view(-1, piece.tones)[np.flatnonzero(useful)]
        self.lacking[carried[useful]] = False
        self._parts.append((int(useful.sum()), replace(outcome, estimate=received.new_empty(0))))

    def outcome(self) -> Outcome:
        """The whole piece's outcome. Each burst's gains and errors count by the symbols that it gave."""
        counts, parts = zip(*self._parts, strict=True)

        def mean(values: list[Any]) -> Any:
            return None if any(each is None for each in values) else np.average(values, 0, counts)

        return Outcome(
            self._estimate.flatten()[: self._size],
            mean([part.gains for part in parts]),
            mean([part.mse for part in parts]),
            mean([part.noise for part in parts]),
            independent_mse=mean([part.independent_mse for part in parts]),
        )
