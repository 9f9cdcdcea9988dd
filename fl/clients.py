"""The clients' side of learning: from copies of the model to updates, by the algorithm's steps."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fl.algorithms import UPDATE, Algorithm
from fl.batched import can_be_stacked, train_stacked
from fl.data.samples import Samples
from fl.errors import Diverged, TaskError
from fl.learner import Learner
from fl.local import Client, Trainer, Work
from fl.logs import Log
from fl.optimizers import OptimizerSpec
from fl.seeding import Streams, draw_seed, reseed, restored
from fl.settings import Training
from fl.state import PERSISTENT, Memory
from fl.vectors import Rows, as_vector, by_name, stacked

LARGEST = 1e12
"""A weight beyond this has diverged: not far above it, a model's energy overflows float32."""
MODEL, STATISTICS = "model", "statistics"
"""The names of a model's two vectors: its trainable parameters, and buffers such as BatchNorm's running means."""


@dataclass(frozen=True)
class TrainingOrder:
    """The server's order to train: the learning rate, and what the clients need to restore the model's buffers."""

    learning_rate: float
    counters: dict[str, Tensor]
    """The global model's integer buffers."""
    scales: Tensor
    """What each buffer of statistics was divided by for its broadcast."""


@dataclass(frozen=True)
class TrainingReport:
    """A client's report on its local training: its mean loss, the sizes of its changes, and its integer buffers."""

    loss: float | None
    norm: float
    """The update's norm."""
    levels: Tensor
    """The root mean square of the change in each buffer of statistics."""
    counters: dict[str, Tensor]

    @property
    def bytes(self) -> int:
        """The report's size on the side channel."""
        return 4 * (2 + len(self.levels)) + sum(each.nbytes for each in self.counters.values())


@dataclass(frozen=True)
class Method:
    """The settings, algorithm and optimiser by which the clients train."""

    settings: Training
    algorithm: Algorithm
    optimizer: OptimizerSpec
    conceals: bool = False
    """Whether a codec conceals the updates. The clients then report and log nothing of their training."""


class Trainers:
    """Runs the algorithm for some clients, who borrow one working model in turn."""

    def __init__(
        self,
        learner: Learner,
        samples: Samples,
        shares: Mapping[int, np.ndarray],
        method: Method,
        streams: Streams,
    ) -> None:
        """shares: each client's indices into `samples`, by its index among all clients."""
        self.sizes = {client: len(share) for client, share in shares.items()}
        self.shapes = learner.payload.shapes
        self._learner, self._samples, self._shares = learner, samples, shares
        self._method, self._streams = method, streams
        self._logs: dict[int, Log] = defaultdict(Log)

    def begin(self, round: int, clients: int, memory: Memory) -> None:
        """Start a round. clients: how many there are in all. memory: the states that earlier rounds left."""
        self._round, self._clients, self._kept = round, clients, memory
        self.pending = Memory(memory)
        """The clients' states as this round has changed them. `settle` keeps those of the clients that were heard."""
        self._logs.clear()
        self._trained: dict[int, Client] = {}
        self._statistics: dict[int, Tensor] = {}
        self._trainings: Counter[int] = Counter()
        self._sent: dict[int, dict[str, Tensor]] = {}
        """The auxiliary vectors that `send` gave for each client's latest training, for any further sum."""

    def answer(self, name: str, clients: np.ndarray) -> Rows | None:
        """Each client's part of a sum that the algorithm collects. It changes no state."""
        algorithm, like = self._method.algorithm, torch.empty(0, device=self._learner.device)

        def answered(index: int) -> Tensor:
            client = self._seeded(self._client(index, Memory(self._kept), f"answer {name}"))
            return as_vector(algorithm.answer(name, client), algorithm, "answer", like)

        with restored(self._learner.device):
            return stacked(clients, map(answered, clients.tolist()), "training.algorithm")

    def train(
        self, clients: np.ndarray, copies: Mapping[str, Rows], order: TrainingOrder
    ) -> tuple[Rows, dict[int, TrainingReport]]:
        """Train each client from its copies of the broadcast vectors. Returns the updates, and the reports."""
        values = torch.empty(len(clients), self._learner.payload.trainable, device=self._learner.device)
        updates, reports = Rows(clients, values), {}
        for name, rows in copies.items():
            distinct = rows.values if rows.values.stride(0) else rows.values[:1]  # exact copies share one row
            check_range(distinct, f"the broadcast {name}")
        self._learner.set_training_mode()
        with restored(self._learner.device), torch.enable_grad():
            stacked_steps = self._train_stacked(copies[MODEL], order, updates) if self._may_stack() else {}
            for index in clients.tolist():
                client = self._trained[index] = self._client(
                    index, self.pending, " ".join(["train", *self._again(index)])
                )
                client.learning_rate = order.learning_rate
                client.received = {
                    name: copies[name][index].clone() for name in copies.keys() - {MODEL, STATISTICS}
                }
                if index in stacked_steps:
                    loss, client.steps = stacked_steps[index]
                    reports[index] = self._report(index, loss, updates[index], values[0, :0])
                else:
                    reports[index] = self._train(client, copies, order, updates[index])
                self._trainings[index] += 1
                self._sent.pop(index, None)
        return updates, reports

    def send(
        self, updates: Rows, clients: np.ndarray, senders: np.ndarray, scales: Tensor
    ) -> dict[str, Rows]:
        """Run the algorithm's `send`, whose updates replace those given. Returns the auxiliary vectors, by name.

        senders: all who send, here or elsewhere. scales: what to divide the change in each buffer of statistics by.
        """
        with restored(self._learner.device):
            sent = [self._send(updates[index], index, senders) for index in clients.tolist()]
        if any(each.keys() != sent[0].keys() for each in sent):
            raise self._bad_send()
        if len(scales):
            scaling = self._learner.payload.scaling(scales)
            sent = [
                each | {STATISTICS: scaling.encode(self._statistics[n])}
                for n, each in zip(clients, sent, strict=True)
            ]
        rows = {
            name: stacked(clients, (each[name] for each in sent), "training.algorithm") for name in sent[0]
        }
        return {name: each for name, each in rows.items() if each is not None}

    def log(self, client: int) -> Log:
        """What the algorithm has logged and charged at this client in this round, unless a codec conceals it."""
        if self._method.conceals and self._logs[client].charges:
            raise TaskError(
                "charge: a client's costs would go round the codec that conceals its update; charge them at the server"
            )
        return Log() if self._method.conceals else self._logs[client]

    def settle(self, heard: Container[int]) -> None:
        """Keep the changed states of the clients whose signal was in the sum."""
        self.pending.keep(heard)
        self.pending.states = {key: each for key, each in self.pending.states.items() if key[0] not in heard}

    def _client(self, index: int, memory: Memory, method: str) -> Client:
        states = memory.state(index, "algorithm"), self._kept.state(index, PERSISTENT)
        log, streams = self._logs[index], partial(self._streams, "algorithm", self._round)
        return Client(
            index, self._round, self.sizes[index], self._clients, self.shapes, *states, log, streams, method
        )

    def _seeded(self, client: Client) -> Client:
        """Keys torch's global generator by the client and its method, for an algorithm that draws from it."""
        reseed(draw_seed(client.streams(client.method, client.index, "global")), self._learner.device)
        return client

    def _again(self, index: int) -> list[str]:
        """A further key of a client's generators, so that a second training in one round draws afresh."""
        return [f"again {count}"] if (count := self._trainings[index]) else []

    def _work(self, index: int) -> tuple[Work, int]:
        """A client's `Work` for this training, and the seed of the global generators during it."""
        method, kept = self._method, self.pending.state(index, "optimizer")
        rng = self._streams("training", self._round, index, *self._again(index))
        work = Work(
            self._learner, self._samples, self._shares[index], method.settings, method.optimizer, kept, rng
        )
        return work, draw_seed(rng)

    def _may_stack(self) -> bool:
        """Whether the clients take plain steps of SGD on rows of held samples, with a model that can be stacked."""
        method, settings = self._method, self._method.settings
        return (
            type(method.algorithm).train is Algorithm.train
            and method.optimizer.is_plain_sgd
            and not settings.clip_norm
            and settings.precision == "float32"
            and self._samples.in_memory
            and can_be_stacked(self._learner)
        )

    def _train_stacked(
        self, copies: Rows, order: TrainingOrder, updates: Rows
    ) -> dict[int, tuple[float, int]]:
        """Train as many of the clients as can be at once. Returns each one's mean loss and number of steps."""
        draws = {index: list(self._work(index)[0].draws()) for index in updates.clients.tolist()}
        losses = train_stacked(self._learner, self._samples, draws, copies, order.learning_rate, updates)
        return {index: (loss, len(draws[index])) for index, loss in losses.items()}

    def _train(
        self, client: Client, copies: Mapping[str, Rows], order: TrainingOrder, update: Tensor
    ) -> TrainingReport:
        """One client's local training. Its change to the parameters goes into `update`."""
        payload, parameters = self._learner.payload, copies[MODEL][client.index].clone()
        received = copies[STATISTICS][client.index] if STATISTICS in copies else parameters[:0]
        start = torch.cat([parameters, payload.scaling(order.scales).decode(received)])
        start = payload.repaired(start, start.abs()) if payload.statistics else start
        payload.write(start)
        payload.set_counters(order.counters)
        work, seed = self._work(client.index)
        trainer = Trainer(client, work, parameters)
        reseed(seed, self._learner.device)
        with payload.lent():
            self._method.algorithm.train(trainer)
        loss, client.steps = trainer.finish(), trainer.steps
        change = payload.read().sub_(start)
        update.copy_(change[: len(update)])
        return self._report(client.index, loss, update, change[len(update) :].clone())

    def _report(self, index: int, loss: float | None, update: Tensor, statistics: Tensor) -> TrainingReport:
        """Check the changes that a client's training made, and report on them."""
        payload, norm, self._statistics[index] = self._learner.payload, float(update.norm()), statistics
        if len(statistics) or not norm <= LARGEST:
            check_range(torch.cat([update, statistics]), f"client {index}'s update")
        told = (None, 0.0) if self._method.conceals else (loss, norm)
        return TrainingReport(*told, levels(statistics, payload.statistics), payload.counters())

    def _send(self, update: Tensor, index: int, senders: np.ndarray) -> dict[str, Tensor]:
        """Run the algorithm's `send` at one client, once for each training. It changes `update` in place."""
        algorithm = self._method.algorithm
        if not algorithm.sends:
            return {}
        if index in self._sent:
            return self._sent[index]
        trained = self._trained[index]
        client = self._seeded(
            replace(trained, senders=senders, method=trained.method.replace("train", "send"))
        )
        sent = by_name(algorithm.send(update.clone(), client), algorithm, "send", update)
        if {MODEL, STATISTICS} & sent.keys() or len(sent.get(UPDATE, ())) != len(update):
            raise self._bad_send()
        update.copy_(sent.pop(UPDATE))
        self._sent[index] = sent
        return sent

    def _bad_send(self) -> TaskError:
        return TaskError(
            f'{type(self._method.algorithm).__name__}.send must return "{UPDATE}" with '
            f"{self._learner.payload.trainable} values, and the same further names at all clients, other than "
            f'"{MODEL}" and "{STATISTICS}"'
        )


def levels(statistics: Tensor, sizes: list[int]) -> Tensor:
    """The root mean square of each buffer: [sum of sizes] -> [buffers]."""
    return statistics.new_tensor(
        [part.square().mean().sqrt() for part in statistics.split(sizes)] if sizes else []
    )


def check_range(values: Tensor, what: str) -> None:
    """Raises Diverged if a value is not finite, or is beyond `LARGEST`."""
    if not (values.min() >= -LARGEST and values.max() <= LARGEST):
        raise Diverged(f"{what} is not finite, or exceeds {LARGEST:g}")
