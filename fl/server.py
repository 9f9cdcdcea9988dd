"""The server's side of learning: the global model, what is broadcast of it, and how a mean moves it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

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
from fl.schedulers import LinkAccess, Schedule, Scheduler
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
    loop: Callable[[Any], object] | None = None
    """A user's function that plays a round."""


class GlobalModel:
    """The global model, and the server's steps of a round in their order. Its values are in `learner.model`."""

    def __init__(
        self, learner: Learner, test: Samples, sizes: np.ndarray, policy: Policy, streams: Streams
    ) -> None:
        """sizes: [clients], how many samples each holds."""
        self.learner, self.sizes, self._test, self._policy = learner, sizes, test, policy
        self.streams, self._memory = streams, state.Memory()
        self._moved_buffers: list[tuple[Tensor, dict[str, Tensor], float]] = []
        """For each of the round's sums: the change in the statistics, a client's counters, and the sum's weight."""

    def begin(self, number: int, log: Log) -> Server:
        """Start round `number`, counted from 1. The later steps take the result, which is the algorithm's view."""
        payload = self.learner.payload
        own, rng = self.state_of("algorithm", 0), self.streams("algorithm", number, "shared")
        parameters, self._moved_buffers = payload.read()[: payload.trainable], []
        return Server(number, parameters, self.sizes.copy(), payload.shapes, own, rng, log)

    def state_of(self, part: str, model_id: int) -> state.State:
        """What the algorithm or the optimiser remembers at the server, for one of a loop's models."""
        return self._memory.state(SERVER, f"{part} {model_id}" if model_id else part)

    def loop_state(self) -> state.State:
        """The loop's state for a new round. It is copied, so that its values share no memory, as after a resume."""
        kept = self._memory.states[SERVER, "loop"] = state.copied(self._memory.state(SERVER, "loop"))
        return kept

    def schedule(
        self, number: int, log: Log, access: LinkAccess, previous: dict[str, Any] | None
    ) -> Schedule:
        """Ask the scheduler who trains in this round."""
        return Schedule(self._policy.scheduler, number, self.sizes, self.streams, log, access, previous)

    def to_broadcast(
        self, server: Server, collect: Callable[[str], tuple[Tensor, np.ndarray]]
    ) -> tuple[dict[str, Tensor], TrainingOrder]:
        """The parameters, the statistics and the algorithm's vectors, by name; and the order to train from them.

        collect: for the algorithm's `server.collect`. It returns the mean, and who is in it.
        """
        payload, algorithm = self.learner.payload, self._policy.algorithm
        server.collector = collect
        with seeded(self.streams("algorithm", server.round, "broadcast"), self.learner.device):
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
        """The divisor for each buffer of statistics, which brings its change to the updates' RMS level.

        A fixed alpha then gives both the same power.
        """
        if not reports:
            return torch.empty(0)
        strongest = torch.stack([report.levels for report in reports]).amax(0)
        level = max(report.norm for report in reports) / self.learner.payload.trainable**0.5
        return scales_for(strongest, level)

    def apply(self, server: Server, means: Mapping[str, Tensor], model_id: int) -> Tensor:
        """The next parameters [d]: `server.parameters`, moved by the algorithm's `apply` and any server optimiser."""
        payload, policy, start = self.learner.payload, self._policy, server.parameters
        means = {name: each for name, each in means.items() if name != STATISTICS}
        check_range(means[UPDATE], "the global model")
        with seeded(self.streams("algorithm", server.round, "apply"), self.learner.device):
            change = as_vector(policy.algorithm.apply(means, server), policy.algorithm, "apply", start)
        if len(change) != payload.trainable:
            raise TaskError(
                f"{type(policy.algorithm).__name__}.apply gave {len(change)} values, not {payload.trainable}"
            )
        moved = start + change
        if policy.optimizer:
            with self._holding(start):
                descend(self.learner, policy.optimizer, self.state_of("optimizer", model_id), -change)
                moved = payload.read()[: payload.trainable]
        check_range(moved, "the global model")
        return moved

    def note_buffers(
        self, statistics: Tensor | None, scales: Tensor, counters: dict[str, Tensor], weights: np.ndarray
    ) -> None:
        """Note how sums move the model's buffers. statistics: each sum's mean as received. weights: [sums]."""
        scaling = self.learner.payload.scaling(scales)
        means = [scales[:0]] * len(weights) if statistics is None else torch.atleast_2d(statistics)
        for mean, weight in zip(means, weights.tolist(), strict=True):
            self._moved_buffers.append((scaling.decode(mean), counters, weight))

    def keep(self, parameters: Tensor) -> None:
        """End a round with these trainable values. The statistics move by the weighted mean of its sums."""
        payload, model = self.learner.payload, self.learner.payload.read()
        moved = torch.cat([parameters, model[payload.trainable :]])
        total = sum(weight for _, _, weight in self._moved_buffers)
        for change, _, weight in self._moved_buffers:
            moved[payload.trainable :] += weight / total * change.to(model)
        moved = payload.repaired(moved, model)
        check_range(moved, "the global model")
        payload.write(moved)
        if self._moved_buffers:
            payload.set_counters(self._moved_buffers[-1][1])

    @property
    def sends(self) -> bool:
        """Whether the algorithm has a `send`, which runs once for each training."""
        return self._policy.algorithm.sends

    def remembers(self) -> bool:
        """Whether the server has an optimiser, or an algorithm with a state."""
        return bool(self._policy.optimizer or self.state_of("algorithm", 0))

    def is_evaluated(self, number: int) -> bool:
        """Whether the model is evaluated after round `number`."""
        settings = self._policy.settings
        return not number % settings.evaluate_every or number == settings.rounds

    def evaluate(self, parameters: Tensor | None = None) -> Evaluation:
        """Evaluate the model on the test set, with these trainable values in place of its own if they are given."""
        with nullcontext() if parameters is None else self._holding(parameters):
            evaluation = self.learner.evaluate(self._test, self.streams("evaluation"), self._policy.metrics)
        if not math.isfinite(evaluation.loss):
            raise Diverged("the test loss is not finite")
        return evaluation

    @contextmanager
    def _holding(self, parameters: Tensor) -> Iterator[None]:
        """Put these trainable values into the working model for the block."""
        payload = self.learner.payload
        before = payload.read()
        payload.write(torch.cat([parameters, before[payload.trainable :]]))
        try:
            yield
        finally:
            payload.write(before)

    def states(self) -> state.States:
        """The server's states for a checkpoint: the scheduler's, the loop's, the algorithm's and the optimiser's."""
        return self._own_states() | self._memory.states

    def restore(self, states: state.States) -> None:
        """Replace the server's states with those from `states`."""
        for key, own in self._own_states().items():
            own.clear()
            own.update(states.get(key, {}))
        self._memory.restore(states, [SERVER])

    def _own_states(self) -> state.States:
        """The `state` of the scheduler, and of a loop that is an object or a method."""
        loop = self._policy.loop
        of_loop = getattr(getattr(loop, "__self__", loop), "state", None)
        states: state.States = {("scheduler", ""): self._policy.scheduler.state}
        return states | {("loop", ""): of_loop} if isinstance(of_loop, dict) else states


def descend(learner: Learner, spec: OptimizerSpec, kept: state.State, gradient: Tensor) -> None:
    """Move the learner's model by one step of the server's optimiser. kept: its state. gradient: [d]."""
    payload = learner.payload
    optimizer = spec.make(payload.parameters, kept)
    payload.set_gradient(gradient)
    optimizer.step()
    payload.set_gradient(None)
    optimizers.remember(optimizer, payload.parameters, kept)
