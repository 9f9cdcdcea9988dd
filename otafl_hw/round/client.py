"""The clients' side of a round. A simulation has one group of all clients, and an edge host a group of one."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl.algorithms import UPDATE
from fl.clients import MODEL, Trainers, TrainingOrder
from fl.codecs.clients import Encoders, Step, Terms
from fl.errors import TaskError
from fl.logs import Log
from fl.seeding import Streams
from fl.state import Memory, States
from fl.vectors import Rows, stacked
from otafl_hw.build.parts import Parts
from otafl_hw.round import messages as m
from otafl_hw.round.arguments import as_values
from otafl_hw.storage.tensors import Tensors
from phy.energy import sum_of_squares
from phy.link.reassembly import Reassembly
from phy.link.segmentation import Segmentation
from phy.link.senders import Symbols
from phy.schemes.base import Scheme


@dataclass(frozen=True)
class Membership:
    """Which of an experiment's clients a group holds, and the seeds that they draw from."""

    members: np.ndarray
    """The indices of the group's clients, rising."""
    clients: int
    """The number of clients in the experiment."""
    streams: Streams
    secret_seed: int | None = None
    """The seed of the codecs' secret noise, or None for fresh entropy."""


class ClientGroup:
    """Carries out the server's orders for some clients, and holds their vectors and their states."""

    def __init__(
        self, membership: Membership, parts: Parts, memory: Memory, trainers: Trainers | None = None
    ) -> None:
        """memory: the store of the clients' states. trainers: None if the updates are given, and not trained here."""
        self.members, self.memory, self._membership = membership.members, memory, membership
        self._scheme, self._conceals = parts.scheme, parts.conceals
        self._encoders, self._trainers = Encoders(parts.codecs, memory, membership.secret_seed), trainers
        self._held: dict[str, Rows] = {}

    def begin(self, round: int, retain: str | None) -> bool:
        """Start a round, and drop all vectors but the one labelled `retain`. Returns whether it holds that one."""
        self._round, self._held = round, {name: rows for name, rows in self._held.items() if name == retain}
        self._encoders.forget()
        if self._trainers:
            self._trainers.begin(round, self._membership.clients, self.memory)
        return bool(self._held)

    def carry_out(self, number: int, order: m.Order, clients: np.ndarray, given: Tensors) -> m.Reports:
        """Carry out order `number` for some of the members, and return their reports. given: the order's tensors."""
        made: Mapping[str, Rows | None] = {}
        match order:
            case m.Give():
                return self._hold(number, clients, given[m.VALUES])
            case m.Collect():
                self._refuse_if_concealed([order.name])
                made = {m.PAYLOAD: self._training().answer(order.name, clients)}
            case m.Train():
                return self._train(number, order, clients, given)
            case m.Join():
                made = {UPDATE: self._joined(order.labels, clients)}
            case m.Offer():
                trainers, senders = self._training(), np.array(order.senders)
                auxiliary = trainers.send(self._held[order.update], clients, senders, given[m.SCALES])
                sizes: dict[int, float] = {client: trainers.sizes[client] for client in clients.tolist()}
                made = self._encode(order, sizes, trainers.shapes, auxiliary)
            case m.Encode():
                auxiliary = {name: self._held[label] for name, label in order.auxiliary.items()}
                sizes = dict(zip(clients.tolist(), order.weights, strict=True))
                made = self._encode(order, sizes, list(order.shapes), auxiliary)
            case m.Answer():
                coded = self._encoders.answer(Step(order.stages), self._held[order.reply], clients)
                made = {m.CODED: coded, m.PAYLOAD: coded and encoded(self._scheme, coded, self.members)}
            case m.Rewind():
                self._encoders.rewind()
        held = {name: rows for name, rows in made.items() if rows is not None}
        self._held |= {m.label(number, name): rows for name, rows in held.items()}
        with_energy = isinstance(order, m.Collect) or (
            isinstance(order, m.Offer | m.Encode) and order.with_energy
        )
        described = {name: _described(name, rows, clients, with_energy) for name, rows in held.items()}
        return {
            client: (self._report(client, {name: each[place] for name, each in described.items()}), {})
            for place, client in enumerate(clients.tolist())
        }

    def symbols(self, label: str, segmentation: Segmentation) -> Symbols:
        """Pack and scramble a payload, for those members who are to send it."""
        senders, rows = np.intersect1d(self.members, segmentation.senders), self._held[label]
        return Symbols(segmentation, senders, [rows[client] for client in senders])

    def receive(self, label: str, received: Reassembly, places: Mapping[int, int], base: str | None) -> None:
        """Hold the copies of a broadcast. base: if it carried a change, the label of the earlier copies to add it to.

        places: for each member that was reached, by its rising index, its place among the receivers.
        """
        segmentation = received.segmentation
        copies = torch.empty(len(places), segmentation.length, device=segmentation.device)
        for row, (client, place) in enumerate(places.items()):
            copies[row] = (
                received.values(place) if base is None else received.values(place) + self._held[base][client]
            )
        self._held[label] = Rows(np.array(list(places), int), copies)

    def rows(self, label: str) -> Rows | None:
        """The members' vectors of this label, for an observer."""
        return self._held.get(label)

    def release(self, label: str) -> None:
        """Drop the vectors of this label, if the group holds them."""
        self._held.pop(label, None)

    def pending_states(self) -> States:
        """All states as they would be if every member were heard."""
        trained = self._trainers.pending.states if self._trainers else {}
        return self._encoders.pending.whole() | trained

    def settle(self, heard: Container[int]) -> None:
        """Keep the changed states of the clients whose signal was in the accepted sum."""
        self._encoders.settle(heard)
        if self._trainers:
            self._trainers.settle(heard)

    def _training(self) -> Trainers:
        assert self._trainers is not None, "these clients have no data"
        return self._trainers

    def _hold(self, number: int, clients: np.ndarray, values: Tensor) -> m.Reports:
        self._held[m.label(number)] = Rows(clients, values.expand(len(clients), -1))
        return dict.fromkeys(
            clients.tolist(), (m.Report(vectors={m.VALUES: m.VectorReport(values.shape[-1])}), {})
        )

    def _train(self, number: int, order: m.Train, clients: np.ndarray, given: Tensors) -> m.Reports:
        copies = {name: self._held[label] for name, label in order.copies.items()}
        counters = {name.removeprefix(m.COUNTER): each for name, each in given.items() if name != m.SCALES}
        training = TrainingOrder(order.learning_rate, counters, given[m.SCALES])
        updates, told = self._training().train(clients, copies, training)
        for client in clients.tolist() if order.whole else ():
            updates[client].add_(copies[MODEL][client])
        self._held[m.label(number, UPDATE)] = updates
        vectors = {UPDATE: m.VectorReport(updates.values.shape[1])}
        return {
            client: (
                self._report(client, vectors, each.loss, each.norm),
                {m.LEVELS: each.levels} | {m.COUNTER + name: value for name, value in each.counters.items()},
            )
            for client, each in told.items()
        }

    def _joined(self, labels: Sequence[str], clients: np.ndarray) -> Rows | None:
        held = [self._held[label] for label in labels if label in self._held]
        holder = {client: rows for rows in held for client in rows.clients.tolist()}
        return stacked(clients, (holder[client][client] for client in clients.tolist()), "train")

    def _encode(
        self,
        order: m.Offer | m.Encode,
        sizes: Mapping[int, float],
        shapes: Sequence[tuple[int, ...]],
        auxiliary: Mapping[str, Rows],
    ) -> dict[str, Rows]:
        """Take the updates through the codecs and the scheme's `encode`. sizes: of each sender, by its rising index."""
        self._refuse_if_concealed(list(auxiliary))
        updates, senders = self._held[order.update], np.array(list(sizes))
        terms = Terms(self._round, order.slot, shapes, self._membership.streams, order.serial)
        payload = coded = self._encoders.encode(terms, updates, sizes)
        if order.base is not None:
            payload = _whole_models(coded, self._held[order.base], senders)
        made = {
            UPDATE: updates,
            m.CODED: coded,
            m.PAYLOAD: encoded(self._scheme, payload, self.members, senders),
        }
        return made | {m.AUXILIARY + name: rows for name, rows in auxiliary.items()}

    def _refuse_if_concealed(self, auxiliary: Sequence[str]) -> None:
        if auxiliary and self._conceals:
            raise TaskError(
                f"uplink.codecs: the further sum {auxiliary[0]!r} would go round the codec that conceals the updates"
            )

    def _report(
        self, client: int, vectors: dict[str, m.VectorReport], loss: float | None = None, norm: float = 0.0
    ) -> m.Report:
        """One client's report on the vectors that an order made. It is not validated here: an edge host does that."""
        log, codec_log = self._trainers.log(client) if self._trainers else Log(), self._encoders.log(client)
        log.charge(**codec_log.take_charges())
        return m.Report.model_construct(
            vectors=vectors,
            logs=log.means(),
            codec_logs=codec_log.means(),
            charges=log.take_charges(),
            loss=loss,
            norm=norm,
        )


def encoded(scheme: Scheme, rows: Rows, members: np.ndarray, senders: np.ndarray | None = None) -> Rows:
    """Apply a scheme's own `encode`, if it has one. It gets a row for each member, which is zero but for `senders`."""
    if not scheme.encodes:
        return rows
    sending = torch.from_numpy(np.isin(members, rows.clients if senders is None else senders))
    given = rows.among(members) * sending.to(rows.values)[:, None]
    name, device = "the result of the scheme's `encode`", str(given.device)
    return Rows(members, as_values(scheme.encode(given), name, len(members), device))


def _whole_models(changes: Rows, copies: Rows, senders: np.ndarray) -> Rows:
    """Each sender's copy of the model plus its change. One that the downlink missed has no copy, and will not send."""
    if changes.values.shape[1] != copies.values.shape[1]:
        raise TaskError(
            f"uplink.payload: `models` adds each client's model of {copies.values.shape[1]} values to what it sends, "
            f"which has {changes.values.shape[1]}; set uplink.payload: differences"
        )
    models = torch.stack([changes[client] for client in senders])
    for place in np.flatnonzero(np.isin(senders, copies.clients)):
        models[place] += copies[senders[place]]
    return Rows(senders, models)


def _described(name: str, rows: Rows, clients: np.ndarray, with_energy: bool) -> list[m.VectorReport]:
    """What each client reports of its row. A vector that is not to go on air shows only its length."""
    length = rows.values.shape[1]
    if name != m.PAYLOAD and not name.startswith(m.AUXILIARY):
        return [m.VectorReport(length)] * len(clients)
    peaks = torch.maximum(rows.values.amax(1), -rows.values.amin(1)).tolist()
    places = rows.clients.searchsorted(clients).tolist()
    energies = [sum_of_squares(rows.values[place]) if with_energy else 0.0 for place in places]
    return [
        m.VectorReport(length, peaks[place], energy) for place, energy in zip(places, energies, strict=True)
    ]
