"""The server's side of learning, a round at a time: broadcast, train, aggregate, evaluate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl import optimizers, state
from fl.algorithms import UPDATE, Algorithm, Server
from fl.clients import MODEL, STATISTICS, Call, Group, Order, Report, check_range, levels
from fl.data.samples import Samples
from fl.errors import Diverged, TaskError
from fl.learner import Evaluation, Learner, Metrics
from fl.limits import OVER_BUDGET, StoppingRule
from fl.link import Aggregate, Link
from fl.logs import Log, bytes_of, over_clients, with_logged
from fl.optimizers import OptimizerSpec
from fl.schedulers import Schedule, Scheduler
from fl.seeding import Streams, seeded
from fl.settings import Training
from fl.state import SERVER
from fl.vectors import as_vector, by_name


@dataclass(frozen=True)
class Policy:
    """How the server leads the learning."""

    settings: Training
    algorithm: Algorithm
    scheduler: Scheduler
    learning_rates: Sequence[float]
    """The clients', for each round."""
    optimizer: OptimizerSpec | None
    metrics: Metrics


class Federation:
    """The server. The learner's working model is the global model."""

    def __init__(
        self, learner: Learner, test: Samples, groups: Sequence[Group], policy: Policy, streams: Streams
    ) -> None:
        """groups: all clients, in their order."""
        self.learner, self._test, self._groups, self._policy = learner, test, groups, policy
        self._streams, self._memory = streams, state.Memory()
        self.sizes = np.concatenate([group.sizes for group in groups])

    def play(self, number: int, link: Link, limits: StoppingRule | None = None) -> dict[str, Any]:
        """Play round `number`, counted from 1, and return its metrics. It is charged to `limits`."""
        limits = limits or StoppingRule({})
        payload, policy, log = self.learner.payload, self._policy, Log()
        model = payload.read()
        parameters = model[: payload.trainable]
        sound = partial(link.sound, number, parameters)
        schedule = Schedule(policy.scheduler, number, self.sizes, self._streams, sound, log)
        link.start_round(number, schedule.invited)
        for group in self._groups:
            group.begin(number, len(self.sizes))
        server = self._server(number, parameters, log)
        scales = self._broadcast(model, server, link)

        able = (schedule.invited > 0) & link.reached()
        order = Order(np.flatnonzero(able), policy.learning_rates[number - 1], payload.counters(), scales)
        heard = {client: each for group in self._groups for client, each in group.train(order).items()}
        trained, reports = np.isin(np.arange(len(able)), list(heard)), list(heard.values())
        norms = np.zeros(len(trained))
        norms[trained] = [report.norm for report in reports]
        weights = schedule.selected(trained, norms, _joined([group.updates for group in self._groups]))

        call = Call(np.flatnonzero(weights * trained), self._uplink_scales(reports))
        rows = self._rows([group.send(call) for group in self._groups])
        aggregate = link.aggregate(rows.pop(UPDATE), weights, beside=rows)
        server.senders = np.flatnonzero(np.array(aggregate.status) == "sent")
        logs: dict[int, dict[str, float]] = {}
        for group in self._groups:
            logs |= group.settle(set(server.senders.tolist()))
        limits.charge(aggregate.metrics)
        if not limits.passed:
            self._apply(model, aggregate, call.scales, server)
            payload.set_counters(reports[-1].counters)

        evaluation = self._evaluate(number, is_last=bool(limits.reason))
        limits.judge(evaluation.accuracy if evaluation else None, evaluated=bool(evaluation))
        record = self._record(number, trained, reports, evaluation, aggregate.metrics)
        record["side_channel_bytes"] += bytes_of(logs)
        record |= {OVER_BUDGET: True} if limits.passed else {}
        return with_logged(
            record, log.means(), over_clients(logs, self.sizes), evaluation.metrics if evaluation else {}
        )

    def state_dict(self) -> dict[str, Tensor]:
        """With the states of the clients that are local."""
        memories = (self._memory, *(group.memory for group in self._groups))
        states = {key: each for memory in memories for key, each in memory.states.items()}
        return state.pack({("scheduler", ""): self._policy.scheduler.state} | states)

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        states = state.unpack(tensors)
        self._policy.scheduler.state.clear()
        self._policy.scheduler.state.update(states.get(("scheduler", ""), {}))
        self._memory.restore(states, [SERVER])
        for group in self._groups:
            group.memory.restore(states, set(group.members.tolist()))

    def _server(self, number: int, parameters: Tensor, log: Log) -> Server:
        own, rng = self._memory.state(SERVER, "algorithm"), self._streams("algorithm", number, "shared")
        return Server(number, parameters, self.sizes.copy(), self.learner.payload.shapes, own, rng, log)

    def _broadcast(self, model: Tensor, server: Server, link: Link) -> Tensor:
        """The parameters, the statistics and the algorithm's vectors. Returns the scale of each buffer."""
        payload, algorithm = self.learner.payload, self._policy.algorithm

        def collect(name: str) -> tuple[Tensor, np.ndarray]:
            return link.collect(name, _joined([group.answer(name) for group in self._groups]), self.sizes)

        server.collector = collect
        with seeded(self._streams("algorithm", server.round, "broadcast"), self.learner.device):
            others = by_name(algorithm.broadcast(server), algorithm, "broadcast", model)
        server.collector = None
        if taken := {MODEL, STATISTICS} & others.keys():
            raise TaskError(f"{type(algorithm).__name__}.broadcast: the name {taken.pop()!r} is taken")
        vectors, statistics = {MODEL: server.parameters}, model[payload.trainable :]
        scales = _powers_of_two(levels(statistics, payload.statistics))
        if payload.statistics:
            vectors[STATISTICS] = statistics / payload.spread(scales)
        for name, values in (vectors | others).items():
            copies = link.broadcast(values).split([len(group.members) for group in self._groups])
            for group, own in zip(self._groups, copies, strict=True):
                group.receive(name, own)
        return scales

    def _uplink_scales(self, reports: list[Report]) -> Tensor:
        """They make the statistics as strong as the updates, so that a fixed alpha gives both the same power."""
        if not reports:
            return torch.empty(0)
        strongest = torch.stack([report.levels for report in reports]).amax(0)
        level = max(report.norm for report in reports) / self.learner.payload.trainable**0.5
        return _powers_of_two(strongest) / (level or 1)

    def _rows(self, sent: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """For the air to add. A group with no sender has no rows for the algorithm's sums."""
        found = {}
        for name, some in {name: rows for each in sent for name, rows in each.items()}.items():
            parts = [
                each[name] if name in each else some.new_zeros(len(group.members), some.shape[1])
                for group, each in zip(self._groups, sent, strict=True)
            ]
            if len({part.shape[1] for part in parts}) > 1:
                raise TaskError(f"training.algorithm: the clients' {name!r} differ in length")
            found[name] = _joined(parts)
        return found

    def _apply(self, model: Tensor, aggregate: Aggregate, scales: Tensor, server: Server) -> None:
        payload, policy = self.learner.payload, self._policy
        means = {UPDATE: aggregate.estimate, **aggregate.beside}
        statistics = means.pop(STATISTICS, model[:0]) * payload.spread(scales)
        check_range(aggregate.estimate, "the global model")
        server.gains = aggregate.weights if np.isfinite(aggregate.weights).all() else None
        server.noise_variance = aggregate.predicted_error and aggregate.predicted_error / payload.trainable
        with seeded(self._streams("algorithm", server.round, "apply"), self.learner.device):
            change = as_vector(policy.algorithm.apply(means, server), policy.algorithm, "apply", model)
        if len(change) != payload.trainable:
            raise TaskError(
                f"{type(policy.algorithm).__name__}.apply gave {len(change)} values, not {payload.trainable}"
            )
        moved = model + torch.cat([change, statistics.to(model)])
        if policy.optimizer:
            descend(self.learner, policy.optimizer, self._memory.state(SERVER, "optimizer"), -change)
            moved[: payload.trainable] = payload.read()[: payload.trainable]
        moved = payload.repaired(moved, model)
        check_range(moved, "the global model")
        payload.write(moved)

    def _record(
        self,
        number: int,
        trained: np.ndarray,
        reports: list[Report],
        evaluation: Evaluation | None,
        link: Mapping[str, Any],
    ) -> dict[str, Any]:
        losses = [report.loss for report in reports if report.loss is not None]
        known = len(losses) == len(reports)
        record = {
            "round": number,
            "test_accuracy": evaluation and evaluation.accuracy,
            "test_loss": evaluation and evaluation.loss,
            "train_loss": float(np.average(losses, weights=self.sizes[trained])) if known else None,
            "trained": np.flatnonzero(trained).tolist(),
        }
        if taken := sorted(record.keys() & link.keys()):
            raise TaskError(f"log: {taken[0]} is one of the run's own metrics; choose another name")
        told = link.get("side_channel_bytes", 0) + sum(report.bytes for report in reports)
        return record | dict(link) | {"side_channel_bytes": told}

    def _evaluate(self, number: int, is_last: bool) -> Evaluation | None:
        settings = self._policy.settings
        if number % settings.evaluate_every and number != settings.rounds and not is_last:
            return None
        evaluation = self.learner.evaluate(self._test, self._streams("evaluation"), self._policy.metrics)
        if not math.isfinite(evaluation.loss):
            raise Diverged("the test loss is not finite")
        return evaluation


def descend(learner: Learner, recipe: OptimizerSpec, kept: state.State, gradient: Tensor) -> None:
    """One step of the server's optimiser."""
    payload = learner.payload
    optimizer = recipe.make(payload.parameters, kept)
    payload.set_gradient(gradient)
    optimizer.step()
    payload.set_gradient(None)
    optimizers.remember(optimizer, payload.parameters, kept)


def _powers_of_two(levels: Tensor) -> Tensor:
    """The one just above each level."""
    return torch.ldexp(torch.ones_like(levels), torch.frexp(levels).exponent)


def _joined(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)
