"""The clients' side of learning. Orders and broadcast copies come in; reports and rows for the air go out."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fl.algorithms import UPDATE, Algorithm
from fl.data.samples import Samples
from fl.errors import Diverged, TaskError
from fl.learner import Learner
from fl.local import Client, Trainer, Work
from fl.logs import Log
from fl.optimizers import OptimizerSpec
from fl.seeding import Streams, reseed, restored, seeded
from fl.settings import Training
from fl.state import Memory
from fl.vectors import Rows, as_vector, by_name

LARGEST = 1e12
"""A weight beyond this has diverged: not far above it, a model's energy overflows float32."""
MODEL, STATISTICS = "model", "statistics"


@dataclass(frozen=True)
class Order:
    """To the clients that are to train."""

    trainers: np.ndarray
    learning_rate: float
    counters: dict[str, Tensor]
    scales: Tensor
    """What each buffer of statistics was divided by for its broadcast."""


@dataclass(frozen=True)
class Report:
    """All that the server hears of a client's training."""

    loss: float | None
    norm: float
    """Of the update."""
    levels: Tensor
    """The root mean square of the change in each buffer of statistics."""
    counters: dict[str, Tensor]

    @property
    def bytes(self) -> int:
        return 4 * (2 + len(self.levels)) + sum(each.nbytes for each in self.counters.values())


@dataclass(frozen=True)
class Call:
    """To the clients that are to send."""

    senders: np.ndarray
    scales: Tensor
    """What to divide the change in each buffer of statistics by."""


@dataclass(frozen=True)
class Method:
    """How clients learn."""

    settings: Training
    algorithm: Algorithm
    optimizer: OptimizerSpec
    conceals: bool = False
    """A codec conceals the updates, so the clients report and log nothing of their training."""


class Group(Protocol):
    """All that the server can ask of some clients, wherever they are. `Trainers` says what each call means."""

    members: np.ndarray
    sizes: np.ndarray
    memory: Memory

    def begin(self, round: int, clients: int) -> None: ...
    def answer(self, name: str) -> Tensor: ...
    def receive(self, name: str, copies: Tensor) -> None: ...
    @property
    def updates(self) -> Tensor: ...
    def train(self, order: Order) -> dict[int, Report]: ...
    def send(self, call: Call) -> dict[str, Tensor]: ...
    def settle(self, heard: Container[int]) -> dict[int, dict[str, float]]: ...


class Trainers:
    """A group of clients, who borrow one working model in turn. Rows [members, n] are in the order of `members`."""

    def __init__(
        self,
        learner: Learner,
        samples: Samples,
        shares: Mapping[int, np.ndarray],
        method: Method,
        streams: Streams,
    ) -> None:
        """shares: each member's indices into `samples`, by its rising index among all clients."""
        self.members, self.sizes = np.array(list(shares)), np.array([len(each) for each in shares.values()])
        self.memory = Memory()
        self._learner, self._samples, self._shares = learner, samples, shares
        self._method, self._streams = method, streams

    def begin(self, round: int, clients: int) -> None:
        """clients: how many there are in all."""
        self._round, self._clients, self._branch = round, clients, Memory(self.memory)
        self._copies: dict[str, Tensor] = {}
        self._logs: dict[int, Log] = defaultdict(Log)
        self._trained: dict[int, Client] = {}

    def answer(self, name: str) -> Tensor:
        """Each member's part of a sum that the algorithm collects. It changes no state."""
        rows, algorithm = Rows(len(self.members), "training.algorithm"), self._method.algorithm
        for place, index in enumerate(self._shares):
            client = self._client(index, Memory(self.memory), f"answer {name}")
            with seeded(client.streams(client.method, index, "global"), self._learner.device):
                values = algorithm.answer(name, client)
            rows.put(
                place, as_vector(values, algorithm, "answer", torch.empty(0, device=self._learner.device))
            )
        assert rows.values is not None
        return rows.values

    def receive(self, name: str, copies: Tensor) -> None:
        check_range(copies, f"the broadcast {name}")
        self._copies[name] = copies

    @property
    def updates(self) -> Tensor:
        """The truth, for a user's scheduler: zero for those who did not train."""
        return self._copies[MODEL]

    def train(self, order: Order) -> dict[int, Report]:
        """The copies of the parameters and the statistics become their changes, in place."""
        parameters, reports = self._copies[MODEL], {}
        statistics = self._copies.get(STATISTICS, parameters[:, :0]) * self._learner.payload.spread(
            order.scales
        )
        self._copies[STATISTICS] = statistics
        self._learner.set_training_mode()
        trainers = set(order.trainers.tolist())
        with restored(self._learner.device), torch.enable_grad():
            for place, index in enumerate(self._shares):
                if index in trainers:
                    reports[index] = self._train(order, place, index)
                else:
                    parameters[place], statistics[place] = 0, 0
        return reports

    def send(self, call: Call) -> dict[str, Tensor]:
        """The rows of each sum, by name."""
        algorithm, updates, payload = self._method.algorithm, self._copies[MODEL], self._learner.payload
        others: dict[str, Rows] = defaultdict(lambda: Rows(len(self.members), "training.algorithm"))
        names = set()
        for place, index in enumerate(self._shares):
            if type(algorithm).send is Algorithm.send or index not in call.senders:
                continue
            client = replace(self._trained[index], senders=call.senders, method="send")
            with seeded(client.streams(client.method, index, "global"), self._learner.device):
                sent = by_name(algorithm.send(updates[place].clone(), client), algorithm, "send", updates)
            names.add(frozenset(sent))
            if (
                len(names) > 1
                or {MODEL, STATISTICS} & sent.keys()
                or len(sent.get(UPDATE, ())) != payload.trainable
            ):
                raise TaskError(
                    f'{type(algorithm).__name__}.send must return "{UPDATE}" with {payload.trainable} values, and '
                    f'the same further names at all clients, other than "{MODEL}" and "{STATISTICS}"'
                )
            updates[place] = sent.pop(UPDATE)
            for name, values in sent.items():
                others[name].put(place, values)
        rows = {UPDATE: updates} | {
            name: each.values for name, each in others.items() if each.values is not None
        }
        if len(call.scales):
            rows[STATISTICS] = self._copies[STATISTICS] / payload.spread(call.scales)
        return rows

    def settle(self, heard: Container[int]) -> dict[int, dict[str, float]]:
        """The server's verdict: whose changes of state are kept. Returns what each member logged."""
        self._branch.keep(heard)
        logs = self.logged()
        self.begin(self._round, self._clients)
        return logs

    def logged(self) -> dict[int, dict[str, float]]:
        return {} if self._method.conceals else {index: log.means() for index, log in self._logs.items()}

    @property
    def pending(self) -> Memory:
        """The states that `settle` would keep."""
        return self._branch

    def _client(self, index: int, memory: Memory, method: str) -> Client:
        state, shapes = memory.state(index, "algorithm"), self._learner.payload.shapes
        size, log = len(self._shares[index]), self._logs[index]
        streams = partial(self._streams, "algorithm", self._round)
        return Client(index, self._round, size, self._clients, shapes, state, log, streams, method)

    def _train(self, order: Order, place: int, index: int) -> Report:
        learner, payload, method = self._learner, self._learner.payload, self._method
        parameters, statistics = self._copies[MODEL][place], self._copies[STATISTICS][place]
        client = self._trained[index] = self._client(index, self._branch, "train")
        client.learning_rate = order.learning_rate
        client.received = {k: v[place] for k, v in self._copies.items() if k not in (MODEL, STATISTICS)}
        start = torch.cat([parameters, statistics])
        start = payload.repaired(start, start.abs()) if payload.statistics else start
        payload.write(start)
        payload.set_counters(order.counters)
        rng, kept = self._streams("training", self._round, index), self._branch.state(index, "optimizer")
        work = Work(learner, self._samples, self._shares[index], method.settings, method.optimizer, kept, rng)
        trainer = Trainer(client, work, parameters)
        reseed(rng, learner.device)
        with payload.lent():
            method.algorithm.train(trainer)
        loss, client.steps = trainer.finish(), trainer.steps
        update = payload.read().sub_(start)
        check_range(update, f"client {index}'s update")
        parameters.copy_(update[: len(parameters)])
        statistics.copy_(update[len(parameters) :])
        told = (None, 0.0) if method.conceals else (loss, float(parameters.norm()))
        return Report(*told, levels(statistics, payload.statistics), payload.counters())


def levels(statistics: Tensor, sizes: list[int]) -> Tensor:
    """The root mean square of each buffer: [sum of sizes] -> [buffers]."""
    return statistics.new_tensor(
        [part.square().mean().sqrt() for part in statistics.split(sizes)] if sizes else []
    )


def check_range(values: Tensor, what: str) -> None:
    if not (values.min() >= -LARGEST and values.max() <= LARGEST):
        raise Diverged(f"{what} is not finite, or exceeds {LARGEST:g}")
