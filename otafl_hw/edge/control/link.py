"""A link whose clients hold their own rows, and do their own sending and receiving."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.codecs.server import Coding
from otafl_hw.aggregation import Link
from otafl_hw.edge import messages as m
from otafl_hw.edge.control.held import Held, label_of
from otafl_hw.edge.control.learning import RemoteEncoders
from otafl_hw.edge.control.replies import Due
from otafl_hw.edge.control.roster import Answers, Roster
from otafl_hw.storage.tensors import Tensors
from phy.errors import InputError
from phy.link.broadcasts import Broadcaster
from phy.link.metrics import is_seen
from phy.link.reassembly import count_doubts
from phy.link.round import Round
from phy.link.segmentation import Piece, Segmentation
from phy.link.senders import Group, Groups, Transmitters
from phy.schemes.downlink import Downlink
from phy.schemes.transfer import Report, Source, Transfer
from phy.seams.phy import PieceId
from phy.waveform.framed import FramedPhy

NEEDS_AUDIT = (
    "uplink.scheme: it reads the true symbols, which stay on the clients' hosts. Set edge.audit: true"
)
KEPT = "edge/kept"


class EdgeLink(Link):
    phy: FramedPhy

    def enlist(self, roster: Roster) -> None:
        self.roster = roster
        self._coding = Coding(self.codecs, [RemoteEncoders(roster)])
        self._broadcaster = _Broadcaster(self.downlink, roster, self.phy)

    def start_round(self, index: int, weights: Any = None) -> None:
        before, held = self._now, self._broadcaster.held
        super().start_round(index, weights)
        if self.now is not before:
            retained = self.roster.begin(self.now, label_of(held["copies"]) if held else None)
            if held:
                held["reached"] &= torch.from_numpy(retained)

    def state_dict(self) -> dict[str, Tensor]:
        """The clients' copies of the model are in their memory alone, so a resumed run sends a whole one."""
        state = {
            name: each for name, each in super().state_dict().items() if name not in self._broadcaster.held
        }
        return state | {KEPT: torch.tensor(self.roster.kept)}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.roster.kept[:] = tensors[KEPT].numpy()
        super().load_state_dict({name: each for name, each in tensors.items() if name != KEPT})

    def _rows(self, given: Any, name: str) -> Tensor:
        return given

    def _hold(self, rows: Tensor, copies: Tensor | None, senders: np.ndarray, plain: bool) -> Transmitters:
        command = m.Load(label=label_of(rows), base=None if copies is None else label_of(copies), plain=plain)
        length = rows.shape[1] if plain or not self.scheme.encodes else None
        loaded = self.roster.ask(np.flatnonzero(senders), command, Due(lengths={m.ONE: length}))
        return _Holders(self.roster, self.phy, loaded)


@dataclass(frozen=True)
class _Holders:
    roster: Roster
    phy: FramedPhy
    loaded: Answers

    @property
    def length(self) -> int:
        return self.loaded.made[m.ONE].shape[1]

    def peak(self, senders: np.ndarray) -> float:
        return max((done.peak for client, done in self.loaded.done.items() if client in senders), default=0.0)

    def energy(self, senders: np.ndarray) -> float:
        return sum(done.energy for client, done in self.loaded.done.items() if client in senders)

    def prepare(self, order: Segmentation) -> Callable[[Piece], tuple[Report, Source]]:
        rows, count = self.loaded.made[m.ONE], len(order.pieces)
        like = {"energy": torch.empty(count), "subbands": torch.empty(count, order.band.subbands)}
        command = m.Prepare(label=rows.label, cutting=_cutting(order))
        prepared = self.roster.ask(order.senders, command, Due(like, check=_are_energies))
        places = {part.start: index for index, part in enumerate(order.pieces)}
        audited = cache(lambda: Groups([Group(self.roster.members, rows)]).prepare(order))

        def reveal(piece: Piece) -> Tensor:
            if not is_seen(rows):
                raise InputError(NEEDS_AUDIT)
            return audited()(piece)[1].reveal()

        def load(piece: Piece) -> tuple[Report, Source]:
            index = places[piece.part.start]
            energy, subbands = (
                np.array([each[name][index].numpy() for each in prepared.tensors.values()], float)
                for name in like
            )
            which = PieceId(prepared.number, index)
            return Report(piece.size, energy), _Source(self.phy, which, subbands.T, partial(reveal, piece))

        return load


@dataclass(frozen=True)
class _Source:
    phy: FramedPhy
    piece: PieceId
    subbands: np.ndarray
    truth: Callable[[], Tensor]

    def subband_energy(self) -> np.ndarray:
        return self.subbands

    def radiate(self, rows: np.ndarray | slice) -> None:
        return None

    def reveal(self) -> Tensor:
        return self.truth()


class _Broadcaster(Broadcaster):
    def __init__(self, downlink: Downlink, roster: Roster, phy: FramedPhy) -> None:
        super().__init__(downlink, partial(_Listeners, roster, phy))
        self._roster = roster

    def send(self, now: Round, values: Tensor, is_model: bool) -> tuple[Tensor, np.ndarray | None]:
        if not self.downlink.exact:
            return super().send(now, values, is_model)
        given = self._roster.ask(np.flatnonzero(now.weights), m.Give(), tensors={m.ONE: values})
        return Held.of(f"{given.number}/{m.ONE}", values.expand(len(now.weights), -1)), None


class _Listeners:
    """As `phy.link.delivery.Listeners`."""

    def __init__(
        self,
        roster: Roster,
        phy: FramedPhy,
        now: Round,
        downlink: Downlink,
        order: Segmentation,
        clients: np.ndarray,
    ) -> None:
        self._roster, self._phy, self._downlink, self._order = roster, phy, downlink, order
        self._payload = roster.ask(clients, m.Expect(cutting=_cutting(order))).number
        self._mse = np.zeros((len(order.pieces), len(roster.members)))

    def launch(self, index: int, piece: Piece, transfer: Transfer) -> Callable[[], None]:
        transfer.piece = PieceId(self._payload, index, float(transfer.report.energy[0]))
        sent = self._downlink.launch(transfer)
        scale = self._order.unit**2 * piece.share

        def finish() -> None:
            transfer.wait_for(sent)
            trace = sent.trace()
            for client, told in trace.readings.items():
                self._mse[index, client] = np.nan if told.mse is None else scale * told.mse
                transfer.log(**told.logs)
                transfer.memo["spoiled"] = told.spoiled or transfer.memo.get("spoiled")
            count_doubts(piece, transfer, None if np.isnan(self._mse[index]).any() else 0)

        return finish

    def copies(self, clients: np.ndarray, base: Tensor | None) -> tuple[Tensor, np.ndarray]:
        command = m.Keep(base=None if base is None else label_of(base))
        kept = self._roster.ask(clients, command, Due(lengths={m.ONE: self._order.length}))
        return kept.made[m.ONE], np.where(np.isin(self._roster.members, list(kept.done)), self._mse.sum(0), 0)


def _cutting(order: Segmentation) -> m.Cutting:
    what = {
        "key": order.key,
        "length": order.length,
        "unit": order.unit,
        "band": order.band,
        "senders": tuple(order.senders.tolist()),
    }
    return m.Cutting.model_validate(what | {"sounds": order.sounds, "linear": order.linear})


def _are_energies(tensors: Tensors) -> bool:
    """A piece's sub-bands add up to its energy."""
    energy, subbands = tensors["energy"], tensors["subbands"]
    return bool((subbands >= 0).all() and subbands.sum(1).allclose(energy, 0.01, 1e-30))
