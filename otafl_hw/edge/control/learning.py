"""The server's handles on the training and the codecs of clients on their own hosts."""

from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from fl.algorithms import UPDATE
from fl.clients import LARGEST, STATISTICS, Call, Order, Report
from fl.codecs.clients import Step, Terms
from fl.payload import ModelVector
from fl.state import Memory
from fl.vectors import Rows
from otafl_hw.edge import messages as m
from otafl_hw.edge.control.held import Unseen, label_of
from otafl_hw.edge.control.replies import Due
from otafl_hw.edge.control.roster import Answers, Roster
from otafl_hw.storage.tensors import Tensors
from phy.link.metrics import is_seen

ONE_VECTOR = Due(lengths={m.ONE: None})


class RemoteTrainers:
    """A `fl.clients.Group` of all clients."""

    def __init__(self, roster: Roster, payload: ModelVector) -> None:
        self.members, self.memory = roster.members, Memory()
        self.sizes = np.array([roster.ready[client].size for client in roster.members.tolist()])
        self._roster, self._payload = roster, payload

    def begin(self, round: int, clients: int) -> None:
        self._copies: dict[str, str] = {}
        self._logs: dict[int, dict[str, float]] = {}

    def answer(self, name: str) -> Tensor:
        answers = self._roster.ask(self.members, m.Collect(name=name), ONE_VECTOR)
        return self._noted(answers).made[m.ONE]

    def receive(self, name: str, copies: Tensor) -> None:
        self._copies[name] = label_of(copies)

    @property
    def updates(self) -> Tensor:
        return self._updates if is_seen(self._updates) else torch.empty(0).as_subclass(Unseen)

    def train(self, order: Order) -> dict[int, Report]:
        counters = {m.COUNTER + name: each for name, each in order.counters.items()}
        command = m.Train(learning_rate=order.learning_rate, copies=self._copies)
        due = Due({"levels": order.scales} | counters, {UPDATE: self._payload.trainable}, _are_levels)
        answers = self._roster.ask(order.trainers, command, due, {"scales": order.scales} | counters)
        self._updates, reports = self._noted(answers).made[UPDATE], {}
        for client, done in answers.done.items():
            got = answers.tensors[client]
            theirs = {name: got[m.COUNTER + name] for name in order.counters}
            reports[client] = Report(done.loss, done.energy**0.5, got["levels"].to(order.scales), theirs)
        return reports

    def send(self, call: Call) -> dict[str, Tensor]:
        lengths = {UPDATE: self._payload.trainable}
        lengths |= {STATISTICS: sum(self._payload.statistics)} if len(call.scales) else {}
        offer, scales = m.Offer(senders=tuple(call.senders.tolist())), {"scales": call.scales}
        return dict(self._noted(self._roster.ask(call.senders, offer, Due(lengths=lengths), scales)).made)

    def settle(self, heard: Container[int]) -> dict[int, dict[str, float]]:
        self._roster.settle(client for client in self.members.tolist() if client in heard)
        return self._logs

    def _noted(self, answers: Answers) -> Answers:
        self._logs |= answers.logs
        return answers


class RemoteEncoders:
    """A `fl.codecs.clients.Group` of all clients."""

    def __init__(self, roster: Roster) -> None:
        self.members, self.memory, self._roster = roster.members, Memory(), roster
        self._answered: list[int] = []

    def encode(self, terms: Terms, updates: Tensor, senders: np.ndarray, sent: Rows) -> None:
        command = m.Encode(label=label_of(updates), slot=terms.slot, serial=terms.serial)
        answers = self._roster.ask(senders, command, ONE_VECTOR)
        self._logs, self._answered, sent.values = answers.logs, [], answers.made[m.ONE]

    def rewind(self) -> None:
        if self._answered:
            self._roster.ask(self._answered, m.Rewind())
        self._answered = []

    def answer(self, terms: Terms, step: Step, copies: Tensor, senders: np.ndarray, sent: Rows) -> None:
        answers = self._roster.ask(senders, m.Answer(label=label_of(copies), stages=step.stages))
        self._logs |= answers.logs
        self._answered, sent.values = sorted({*self._answered, *answers.done}), answers.made.get(m.ONE)

    def logged(self) -> dict[int, dict[str, float]]:
        return self._logs

    def settle(self, heard: Container[int]) -> None:
        """A client stores all its states together, and the trainers' verdict covers them."""


def _are_levels(tensors: Tensors) -> bool:
    return bool(((tensors["levels"] >= 0) & (tensors["levels"] <= LARGEST)).all())
