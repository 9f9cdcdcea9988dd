"""The server's side of payloads that stay on edge clients. The server only names each piece, and reads reports."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from fl.vectors import Rows
from otafl_hw.edge import messages as m
from otafl_hw.round.messages import Expected, Reports
from otafl_hw.round.pool import NEEDS_AUDIT, Handle
from otafl_hw.storage.tensors import Tensors
from phy.errors import InputError
from phy.link.delivery import Finish
from phy.link.reassembly import count_doubts
from phy.link.repairs import Incomplete
from phy.link.segmentation import Piece, Segmentation
from phy.link.senders import Load, Symbols
from phy.schemes.context import Missed
from phy.schemes.downlink import Downlink
from phy.schemes.transfer import PieceReport, PieceSource, Transfer
from phy.seams.air import client_name
from phy.seams.grid import HostReading
from phy.seams.phy import PieceId


def cutting_of(segmentation: Segmentation) -> m.Cutting:
    """The message that tells a client how a payload is cut."""
    fields = {name: getattr(segmentation, name) for name in m.Cutting.model_fields}
    return m.Cutting.model_validate(fields | {"senders": tuple(segmentation.senders.tolist())})


def expected_energies(segmentation: Segmentation) -> Expected:
    """What `Prepare` must bring back: each piece's energy, and its parts in the sub-bands, which add up to it."""

    def add_up(tensors: Tensors) -> bool:
        energy, subbands = tensors[m.ENERGY], tensors[m.SUBBANDS]
        return bool((subbands >= 0).all() and subbands.sum(1).allclose(energy, 0.01, 1e-30))

    count = len(segmentation.pieces)
    return Expected(
        {
            m.ENERGY: torch.empty(count).double(),
            m.SUBBANDS: torch.empty(count, segmentation.band.subbands).double(),
        },
        check=add_up,
    )


def hosted_loader(number: int, segmentation: Segmentation, prepared: Reports, audited: Rows | None) -> Load:
    """Make the function that gives each piece's energies and name, for a payload that edge clients hold.

    number, prepared: the id of the `Prepare` command, and the reports on it. audited: the payload's true values, if
    the server may see them.
    """

    @cache
    def symbols() -> Symbols:
        if audited is None:
            raise InputError(NEEDS_AUDIT)
        return Symbols(
            segmentation, segmentation.senders, [audited[client] for client in segmentation.senders]
        )

    def reveal(piece: Piece) -> Tensor:
        return symbols().piece(piece)[1]

    def load(piece: Piece) -> tuple[PieceReport, PieceSource, PieceId]:
        energy, subbands = (
            np.array([tensors[name][piece.index].numpy() for _, tensors in prepared.values()], float)
            for name in (m.ENERGY, m.SUBBANDS)
        )
        source = _HostedPiece(subbands.T, partial(reveal, piece))
        return PieceReport(piece.size, energy), source, PieceId(number, piece.index)

    return load


@dataclass(frozen=True)
class _HostedPiece:
    """A piece whose symbols are on the clients' hosts. The server has only their energies, unless it audits."""

    subbands: np.ndarray
    truth: Callable[[], Tensor]

    def subband_energy(self) -> np.ndarray:
        return self.subbands

    def radiate(self, rows: np.ndarray | slice) -> None:
        return None

    def reveal(self) -> Tensor:
        return self.truth()


class HostedListeners:
    """The receivers of a broadcast, on the clients' hosts. Each equalises for itself, and reports its error."""

    def __init__(
        self,
        number: int,
        downlink: Downlink,
        segmentation: Segmentation,
        clients: int,
        handle_for: Callable[[np.ndarray], Handle],
    ) -> None:
        """number: the id of the broadcast's `Expect` command. clients: how many there are in all.

        handle_for: gives the handle of these clients' copies.
        """
        self._number, self._downlink = number, downlink
        self._unit, self._handle_for = segmentation.unit, handle_for
        self._mse = np.zeros((len(segmentation.pieces), clients))

    def launch(self, piece: Piece, transfer: Transfer) -> Finish:
        transfer.piece = PieceId(self._number, piece.index, float(transfer.report.energy[0]), piece.repaired)
        sent = self._downlink.launch(transfer)

        def finish() -> None:
            transfer.wait_for(sent)
            readings = sent.trace().readings
            _require_whole(piece, transfer, readings)
            for client, told in readings.items():
                self._mse[piece.index, client] = (
                    np.nan if told.mse is None else self._unit**2 * piece.share * told.mse
                )
                transfer.log(**told.logs)
                transfer.damage += ["a client's check values failed"] * told.spoiled
            count_doubts(piece, transfer, None if np.isnan(self._mse[piece.index]).any() else 0)

        return finish

    def copies(self, clients: np.ndarray) -> tuple[Handle, np.ndarray]:
        handle, mse = self._handle_for(clients), np.zeros(self._mse.shape[1])
        mse[handle.clients] = self._mse.sum(0)[handle.clients]
        return handle, mse


def _require_whole(piece: Piece, transfer: Transfer, readings: dict[int, HostReading]) -> None:
    """Raise Incomplete if any client that is still in the round reports that it lacks symbols of the piece."""
    lacking = {
        name: told.lacking
        for client, told in readings.items()
        if told.lacking and (name := client_name(client)) not in transfer.context.absent
    }
    if malformed := [name for name, symbols in lacking.items() if max(symbols) >= piece.symbols]:
        raise Missed(dict.fromkeys(malformed, "its client's report is malformed"))
    if lacking:
        raise Incomplete(list(lacking), np.unique(np.concatenate(list(lacking.values()))))
