"""`ClientPool`, by which the server sends orders to its clients. It holds handles to their vectors, never values."""

import itertools
import weakref
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fl.state import Memory
from fl.vectors import Rows
from otafl_hw.round import messages as m
from otafl_hw.round.client import ClientGroup
from otafl_hw.round.radios import ClientRadios, Mixing
from otafl_hw.storage.tensors import Tensors
from phy.errors import InputError
from phy.link.delivery import Finish, Listeners, begin_copies
from phy.link.reassembly import Reassembly
from phy.link.round import AirRound
from phy.link.segmentation import Piece, Segmentation
from phy.link.senders import Load, Symbols, loader
from phy.schemes.downlink import Downlink
from phy.schemes.transfer import Transfer

NEEDS_AUDIT = (
    "uplink.scheme: it reads the true symbols, which stay on the clients' hosts. Set edge.audit: true"
)


@dataclass(frozen=True, eq=False)
class Handle:
    """The server's name for a vector that each of some clients holds."""

    label: str
    clients: np.ndarray
    length: int
    reported: Mapping[int, m.VectorReport] = field(default_factory=dict)


def label_of(handle: Handle | None) -> str | None:
    return handle.label if handle else None


@dataclass(frozen=True)
class Answers:
    """The reports of the clients that carried out an order, and handles to the vectors that it made."""

    reports: m.Reports
    vectors: dict[str, Handle]
    """The handles of the new vectors, by name."""

    @classmethod
    def of(cls, number: int, reports: m.Reports) -> "Answers":
        """Gather the reports on order `number`. All must name the same vectors, of the same lengths."""
        first = next((report.vectors for report, _ in reports.values()), {})
        clients, vectors = np.array(list(reports), int), {}
        for name, vector in first.items():
            reported = {client: report.vectors[name] for client, (report, _) in reports.items()}
            vectors[name] = Handle(m.label(number, name), clients, vector.length, reported)
        return cls(reports, vectors)


class CopyListeners(Listeners, Protocol):
    """The receivers of a broadcast, who keep what they got."""

    def copies(self, clients: np.ndarray) -> tuple[Handle, np.ndarray]:
        """A handle to these clients' copies, and the predicted error of each copy, [all clients]."""


class ClientPool(Protocol):
    """The server's interface to all the clients of a link, whether in this process or on their own hosts."""

    count: int
    """The number of clients."""
    in_process: bool
    """Whether the clients are in this process. Their vectors and states can then be saved, and their logs trusted."""
    memory: Memory
    """The clients' states. Empty unless the clients are in this process."""

    def begin(self, air: AirRound, retain: Handle | None) -> np.ndarray:
        """Start a round, and have the clients drop all vectors but `retain`. Returns who holds it: [clients] bool."""

    def ask(
        self,
        clients: np.ndarray,
        order: m.Order,
        tensors: Tensors | None = None,
        expected: m.Expected = m.NOTHING,
    ) -> Answers:
        """Have these clients carry out an order. A host that fails is left out for the rest of the round."""

    def prepare(self, payload: Handle, segmentation: Segmentation, mixing: Mixing) -> Load:
        """Have each transmitter mix its clients' vectors of a payload, and pack and scramble the result."""

    def listen(
        self, downlink: Downlink, base: Handle | None, segmentation: Segmentation, clients: np.ndarray
    ) -> CopyListeners:
        """Have these transmitters receive a broadcast, which their clients add to their vector `base`."""

    def rows(self, handle: Handle) -> Rows | None:
        """The true vectors, for an observer. None if they stay on the clients' hosts."""

    def settle(self, heard: Container[int]) -> None:
        """Tell the clients whose signal was in the accepted sum. Only they keep their changed states."""

    def state_dict(self) -> Tensors:
        """The pool's own state for a checkpoint, beside the clients' states in `memory`."""

    def load_state_dict(self, tensors: Tensors) -> None: ...


def give(pool: ClientPool, clients: np.ndarray, values: Tensor) -> Handle:
    """Hand these clients exact values, with no radio: one vector [n] for all, or a row each of [clients, n]."""
    return pool.ask(clients, m.Give(), {m.VALUES: values}).vectors[m.VALUES]


class LocalPool:
    """A `ClientPool` of groups in this process. Orders reach them by a call, and nothing is copied."""

    in_process = True

    def __init__(self, groups: Sequence[ClientGroup], error_floor_db: float) -> None:
        """groups: in the order of their members, with one memory between them."""
        self.groups, self.memory, self.error_floor_db = groups, groups[0].memory, error_floor_db
        self.hides_symbols = False
        """Whether a scheme that reads the true symbols fails, as it would with edge clients."""
        self.count = sum(len(group.members) for group in groups)
        self._numbers = itertools.count(1)

    def begin(self, air: AirRound, retain: Handle | None) -> np.ndarray:
        self.radios = ClientRadios(self.count, len(air.weights))
        for group in self.groups:
            group.begin(air.index, label_of(retain))
        return np.ones(self.count, bool)

    def ask(
        self,
        clients: np.ndarray,
        order: m.Order,
        tensors: Tensors | None = None,
        expected: m.Expected = m.NOTHING,
    ) -> Answers:
        number, reports = next(self._numbers), m.Reports()
        for group, part in self._shares(clients):
            reports |= group.carry_out(
                number, _for_some(order, part), clients[part], _cut(tensors or {}, part)
            )
        if len(self.groups) > 1 and _lengths_differ(reports):
            raise InputError("the clients have vectors of different lengths, which the air cannot add")
        answers = Answers.of(number, reports)
        for handle in answers.vectors.values():
            self.release_with(handle)
        return answers

    def prepare(self, payload: Handle, segmentation: Segmentation, mixing: Mixing) -> Load:
        rows, parts = self.rows(payload), []
        for _, own in self._shares(segmentation.senders):  # a transmitter is in the group of its first client
            senders = segmentation.senders[own]
            parts.append(Symbols(segmentation, senders, [mixing.signal(each, rows) for each in senders]))
        return loader(parts, segmentation.band, InputError(NEEDS_AUDIT) if self.hides_symbols else None)

    def listen(
        self, downlink: Downlink, base: Handle | None, segmentation: Segmentation, clients: np.ndarray
    ) -> CopyListeners:
        received = Reassembly(segmentation, len(clients), self.error_floor_db)
        return _LocalListeners(self, m.label(next(self._numbers)), downlink, base, clients, received)

    def rows(self, handle: Handle) -> Rows:
        parts = [rows for group in self.groups if (rows := group.rows(handle.label))]
        if len(parts) == 1:
            return parts[0]
        return Rows(
            np.concatenate([each.clients for each in parts]), torch.cat([each.values for each in parts])
        )

    def settle(self, heard: Container[int]) -> None:
        for group in self.groups:
            group.settle(heard)

    def state_dict(self) -> Tensors:
        return {}

    def load_state_dict(self, tensors: Tensors) -> None:
        pass

    def release_with(self, handle: Handle) -> None:
        """Free a vector's memory as soon as the server drops its handle."""
        for group in self.groups:
            weakref.finalize(handle, group.release, handle.label)

    def _shares(self, clients: np.ndarray) -> list[tuple[ClientGroup, slice]]:
        """The groups that have any of these clients, each with the places of its own among them."""
        ends = [
            clients.searchsorted([group.members[0], group.members[-1] + 1]).tolist() for group in self.groups
        ]
        return [(group, slice(*own)) for group, own in zip(self.groups, ends, strict=True) if own[0] < own[1]]


@dataclass(frozen=True)
class _LocalListeners:
    """The receivers of a broadcast in this process, where one call of the downlink's receiver serves all clients."""

    pool: LocalPool
    label: str
    downlink: Downlink
    base: Handle | None
    transmitters: np.ndarray
    received: Reassembly

    def launch(self, piece: Piece, transfer: Transfer) -> Finish:
        outcomes = begin_copies(self.downlink, transfer)
        places = self.transmitters.searchsorted(transfer.clients)

        def finish() -> None:
            self.received.accept_copies(piece, transfer, outcomes(), places)

        return finish

    def copies(self, clients: np.ndarray) -> tuple[Handle, np.ndarray]:
        place = self.transmitters.searchsorted(self.pool.radios.of_client)  # of each client's receiver
        for group in self.pool.groups:
            own = np.intersect1d(group.members, clients)
            places = dict(zip(own.tolist(), place[own].tolist(), strict=True))
            group.receive(self.label, self.received, places, label_of(self.base))
        handle = Handle(self.label, clients, self.received.segmentation.length)
        self.pool.release_with(handle)
        mse = np.zeros(self.pool.count)
        mse[clients] = self.received.mse[place[clients]]
        return handle, mse


def _lengths_differ(reports: m.Reports) -> bool:
    """Whether the clients' reports disagree on the names or the lengths of their vectors."""
    lengths = {
        tuple((name, vector.length) for name, vector in report.vectors.items())
        for report, _ in reports.values()
    }
    return len(lengths) > 1


def _for_some(order: m.Order, part: slice) -> m.Order:
    """An order for a part of the clients that it was meant for."""
    return order.model_copy(update={"weights": order.weights[part]}) if isinstance(order, m.Encode) else order


def _cut(tensors: Tensors, part: slice) -> dict[str, Tensor]:
    """An order's tensors for a part of its clients. Only `values` can have a row for each client."""
    return {
        name: each[part] if name == m.VALUES and each.ndim == 2 else each for name, each in tensors.items()
    }
