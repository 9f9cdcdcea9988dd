"""The server's side of learning: the global model, what is broadcast of it, and how a mean moves it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl import optimizers, state
from fl.algorithms import UPDATE, Algorithm, Server
from fl.clients import MODEL, STATISTICS, TrainingOrder, TrainingReport, check_range, levels
from fl.data.samples import Samples
from fl.errors import Diverged, TaskError
from fl.learner import Evaluation, Learner, Metrics
from fl.logs import Log
from fl.optimizers import OptimizerSpec
from fl.scaling import scales_for
from fl.schedulers import Schedule, Scheduler, Sound
from fl.seeding import Streams, seeded
from fl.settings import Training
from fl.state import SERVER
from fl.vectors import as_vector, by_name


@dataclass(frozen=True)
class Policy:
    """The server's choices in learning: its algorithm, scheduler, learning rates, optimiser and metrics."""

    settings: Training
    algorithm: Algorithm
    scheduler: Scheduler
    learning_rates: Sequence[float]
    """The clients' learning rate in each round."""
    optimizer: OptimizerSpec | None
    metrics: Metrics


class GlobalModel:
    """The server's model, with its steps of a round in their order. The learner's working model holds it."""

    def __init__(
        self, learner: Learner, test: Samples, sizes: np.ndarray, policy: Policy, streams: Streams
    ) -> None:
        """sizes: [clients], how many samples each holds."""
        self.learner, self.sizes, self._test, self._policy = learner, sizes, test, policy
        self._streams, self._memory = streams, state.Memory()

    def begin(self, number: int) -> Server:
        """Start round `number`, counted from 1. The later steps take the result, which is the algorithm's view."""
        payload = self.learner.payload
        own, rng = self._memory.state(SERVER, "algorithm"), self._streams("algorithm", number, "shared")
        parameters = payload.read()[: payload.trainable]
        return Server(number, parameters, self.sizes.copy(), payload.shapes, own, rng, Log())

    def schedule(self, server: Server, sound: Sound, radios: np.ndarray) -> Schedule:
        """Ask the scheduler who trains in this round. sound: measures the uplink, if the scheduler looks at it.

        radios: each client's transmitter, [clients].
        """
        return Schedule(
            self._policy.scheduler, server.round, self.sizes, self._streams, sound, server.log, radios
        )

    def to_broadcast(
        self, server: Server, collect: Callable[[str], tuple[Tensor, np.ndarray]]
    ) -> tuple[dict[str, Tensor], TrainingOrder]:
        """The parameters, the statistics and the algorithm's vectors, by name; and the order to train from them.

        collect: for the algorithm's `server.collect`. It returns the mean, and who is in it.
        """
        payload, algorithm = self.learner.payload, self._policy.algorithm
        server.collector = collect
        with seeded(self._streams("algorithm", server.round, "broadcast"), self.learner.device):
            others = by_name(algorithm.broadcast(server), algorithm, "broadcast", server.parameters)
        server.collector = None
        if taken := {MODEL, STATISTICS} & others.keys():
            raise TaskError(f"{type(algorithm).__name__}.broadcast: the name {taken.pop()!r} is taken")
        vectors, scales = {MODEL: server.parameters}, server.parameters.new_empty(0)
        if payload.statistics:
            statistics = payload.read()[payload.trainable :]
            scales = scales_for(levels(statistics, payload.statistics))
            vectors[STATISTICS] = payload.scaling(scales).encode(statistics)
        learning_rate = self._policy.learning_rates[server.round - 1]
        return vectors | others, TrainingOrder(learning_rate, payload.counters(), scales)

    def uplink_scales(self, reports: Sequence[TrainingReport]) -> Tensor:
        """What to divide the change in each buffer of statistics by, so that it is as strong as the updates.

        A fixed alpha then gives both the same power.
        """
        if not reports:
            return torch.empty(0)
        strongest = torch.stack([report.levels for report in reports]).amax(0)
        level = max(report.norm for report in reports) / self.learner.payload.trainable**0.5
        return scales_for(strongest, level)

    def apply(
        self, server: Server, means: Mapping[str, Tensor], scales: Tensor, counters: dict[str, Tensor]
    ) -> None:
        """Move the model by the means of what was sent. scales: from `uplink_scales`. counters: a client's."""
        payload, policy = self.learner.payload, self._policy
        means, model = dict(means), payload.read()
        statistics = payload.scaling(scales).decode(means.pop(STATISTICS, model[:0]))
        check_range(means[UPDATE], "the global model")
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
        payload.set_counters(counters)

    def evaluate(self, number: int, is_last: bool) -> Evaluation | None:
        """Evaluate the model on the test set. None if round `number` is not one of those that are evaluated."""
        settings = self._policy.settings
        if number % settings.evaluate_every and number != settings.rounds and not is_last:
            return None
        evaluation = self.learner.evaluate(self._test, self._streams("evaluation"), self._policy.metrics)
        if not math.isfinite(evaluation.loss):
            raise Diverged("the test loss is not finite")
        return evaluation

    def states(self) -> state.States:
        """The server's states for a checkpoint: the scheduler's, the algorithm's and the optimiser's."""
        return {("scheduler", ""): self._policy.scheduler.state} | self._memory.states

    def restore(self, states: state.States) -> None:
        """Replace the server's states with those from `states`."""
        self._policy.scheduler.state.clear()
        self._policy.scheduler.state.update(states.get(("scheduler", ""), {}))
        self._memory.restore(states, [SERVER])


def descend(learner: Learner, recipe: OptimizerSpec, kept: state.State, gradient: Tensor) -> None:
    """One step of the server's optimiser."""
    payload = learner.payload
    optimizer = recipe.make(payload.parameters, kept)
    payload.set_gradient(gradient)
    optimizer.step()
    payload.set_gradient(None)
    optimizers.remember(optimizer, payload.parameters, kept)
