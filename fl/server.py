"""The server's side of learning, a round at a time: broadcast, train, aggregate, evaluate."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl import state
from fl.clients import Order, Report, Trainers, check_range, levels
from fl.data.samples import Samples
from fl.errors import Diverged, TaskError
from fl.learner import Learner
from fl.link import Link
from fl.schedulers import Schedule, Scheduler
from fl.seeding import Streams
from fl.settings import Training

STATISTICS = "statistics"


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
        self._clients = Trainers(task.learner, task.train, task.shares, settings, streams)

    def play(self, number: int, link: Link) -> dict[str, Any]:
        """Play round `number`, counted from 1, and return its metrics."""
        payload = self.task.learner.payload
        model, schedule = payload.read(), Schedule(self.task.scheduler, number, self.sizes, self._streams)
        link.start_round(number, schedule.invited)
        updates, statistics = self._broadcast(model, link)  # copies, until the clients have trained
        trained = (schedule.invited > 0) & link.reached()

        order, norms = Order(number, payload.counters(), model), np.zeros(len(trained))
        reports = [
            self._clients.train(order, client, updates[client], statistics[client])
            for client in np.flatnonzero(trained).tolist()
        ]
        norms[trained] = [report.norm for report in reports]
        updates[~trained], statistics[~trained] = 0, 0

        beside, scale = {}, None
        if payload.statistics and reports:
            # As strong as the updates, so that a fixed alpha gives both the same power.
            strongest = torch.stack([report.levels for report in reports]).amax(0)
            scale = self._scale(strongest) / (norms.max() / payload.trainable**0.5 or 1)
            beside[STATISTICS] = statistics / scale
        aggregate = link.aggregate(updates, schedule.selected(trained, norms, updates), beside=beside)
        change = (
            [aggregate.estimate]
            if scale is None
            else [aggregate.estimate, aggregate.beside[STATISTICS] * scale]
        )
        model = payload.repaired(model + torch.cat(change).to(model), model)
        check_range(model, "the global model")
        payload.write(model)
        payload.set_counters(reports[-1].counters)
        return self._record(number, trained, reports, aggregate.metrics)

    def state_dict(self) -> dict[str, Tensor]:
        return state.pack({("scheduler", ""): self.task.scheduler.state})

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        self.task.scheduler.state.clear()
        self.task.scheduler.state.update(state.unpack(tensors).get(("scheduler", ""), {}))

    def _broadcast(self, model: Tensor, link: Link) -> tuple[Tensor, Tensor]:
        """The clients' copies of the parameters, and of the statistics, each buffer of which has its own scale."""
        payload = self.task.learner.payload
        parameters, statistics = model[: payload.trainable], model[payload.trainable :]
        copies = link.broadcast(parameters)
        check_range(copies, "the broadcast model")
        if not payload.statistics:
            return copies, copies[:, :0]
        scale = self._scale(levels(statistics, payload.statistics))
        return copies, link.broadcast(statistics / scale) * scale

    def _scale(self, levels: Tensor) -> Tensor:
        """For each value of the statistics, the power of two just above its buffer's level."""
        scales = torch.ldexp(torch.ones_like(levels), torch.frexp(levels).exponent)
        return scales.repeat_interleave(
            torch.tensor(self.task.learner.payload.statistics, device=levels.device)
        )

    def _record(
        self, number: int, trained: np.ndarray, reports: list[Report], link: dict[str, Any]
    ) -> dict[str, Any]:
        test_loss, accuracy = self._evaluate(number)
        record = {
            "round": number,
            "test_accuracy": accuracy,
            "test_loss": test_loss,
            "train_loss": float(np.average([report.loss for report in reports], weights=self.sizes[trained])),
            "trained": np.flatnonzero(trained).tolist(),
        }
        if taken := sorted(record.keys() & link.keys()):
            raise TaskError(f"log: {taken[0]} is one of the run's own metrics; choose another name")
        told = link.get("side_channel_bytes", 0) + sum(report.bytes for report in reports)
        return record | link | {"side_channel_bytes": told}

    def _evaluate(self, number: int) -> tuple[float | None, float | None]:
        if number % self._settings.evaluate_every and number != self._settings.rounds:
            return None, None
        loss, accuracy = self.task.learner.evaluate(self.task.test, self._streams("evaluation"))
        if not math.isfinite(loss):
            raise Diverged("the test loss is not finite")
        return loss, accuracy
