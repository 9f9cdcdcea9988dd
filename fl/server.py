"""The round loop: broadcast, train, aggregate, evaluate."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.data.samples import Samples
from fl.errors import Diverged, TaskError
from fl.learner import Learner
from fl.link import Link
from fl.schedulers import Clients, Round, Scheduler
from fl.seeding import Streams
from fl.settings import Training

LARGEST = 1e12
"""A weight beyond this has diverged: not far above it, a model's energy overflows float32."""


@dataclass(frozen=True)
class Task:
    learner: Learner
    train: Samples
    test: Samples
    shares: list[np.ndarray]
    scheduler: Scheduler


class Federation:
    """The server. Between rounds, the learner's working model is the global model."""

    def __init__(self, task: Task, settings: Training, streams: Streams) -> None:
        self.task, self._settings, self._streams = task, settings, streams
        self.sizes = np.array([len(share) for share in task.shares])

    def play(self, number: int, link: Link) -> dict[str, Any]:
        """Play round `number`, counted from 1, and return its metrics."""
        task, payload = self.task, self.task.learner.payload
        model, counters = payload.read(), payload.counters()
        this = Round(number, self.sizes.copy(), self._streams("schedule", number))
        invited = self._mask(task.scheduler.invite(this), np.ones(len(self.sizes), bool), "invite")
        link.start_round(number, self.sizes * invited)
        copies = link.broadcast(model).to(model.device)
        _check(copies, "the broadcast model")
        trained = invited & link.reached()

        updates, losses = torch.zeros_like(copies, memory_format=torch.contiguous_format), []
        counted = counters
        for client in np.flatnonzero(trained).tolist():
            result = task.learner.train(
                payload.repaired(copies[client], model),
                counters,
                task.train,
                task.shares[client],
                self._settings,
                self._streams("training", number, client),
            )
            _check(result.update, f"client {client}'s update")
            updates[client], counted = result.update, result.counters
            losses.append(result.loss)

        # If the broadcast reached nobody, it is for the link to say why.
        selected = invited
        if losses:
            chosen = task.scheduler.select(this, np.flatnonzero(trained), updates)
            selected = self._mask(chosen, trained, "select") | (invited & ~trained)
        aggregate = link.aggregate(updates, self.sizes * selected)
        model = payload.repaired(model + aggregate.estimate.to(model), model)
        _check(model, "the global model")
        payload.write(model)
        payload.set_counters(counted)

        test_loss, accuracy = self._evaluate(number)
        return {
            "round": number,
            "test_accuracy": accuracy,
            "test_loss": test_loss,
            "train_loss": float(np.average(losses, weights=self.sizes[trained])) if losses else None,
            **aggregate.metrics,
        }

    def _evaluate(self, number: int) -> tuple[float | None, float | None]:
        if number % self._settings.evaluate_every and number != self._settings.rounds:
            return None, None
        loss, accuracy = self.task.learner.evaluate(self.task.test, self._streams("evaluation"))
        if not math.isfinite(loss):
            raise Diverged("the test loss is not finite")
        return loss, accuracy

    def _mask(self, clients: Clients, allowed: np.ndarray, step: str) -> np.ndarray:
        indices = np.asarray(clients.tolist() if isinstance(clients, Tensor) else clients)
        valid = indices.ndim == 1 and indices.dtype.kind in "iu" and len(indices) > 0
        if not valid or not np.isin(indices, np.flatnonzero(allowed)).all():
            raise TaskError(
                f"training.scheduler: {step}() must return one or more of the client indices "
                f"{np.flatnonzero(allowed)}, not {indices}"
            )
        return np.isin(np.arange(len(allowed)), indices)


def _check(values: Tensor, what: str) -> None:
    if not (values.min() >= -LARGEST and values.max() <= LARGEST):
        raise Diverged(f"{what} is not finite, or exceeds {LARGEST:g}")
