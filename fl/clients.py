"""The clients' side of learning: each trains from its own copy, and reports."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl.data.samples import Samples
from fl.errors import Diverged
from fl.learner import Learner
from fl.seeding import Streams
from fl.settings import Training

LARGEST = 1e12
"""A weight beyond this has diverged: not far above it, a model's energy overflows float32."""


@dataclass(frozen=True)
class Order:
    """What the server tells the clients that are to train."""

    round: int
    counters: dict[str, Tensor]
    previous: Tensor
    """The model's last values, for a variance that noise has made negative."""


@dataclass(frozen=True)
class Report:
    """All that the server hears of a client's training."""

    loss: float
    norm: float
    """Of the update."""
    levels: Tensor
    """The root mean square of the change in each buffer of statistics."""
    counters: dict[str, Tensor]

    @property
    def bytes(self) -> int:
        return 4 * (2 + len(self.levels)) + sum(each.nbytes for each in self.counters.values())


@dataclass(frozen=True)
class Trainers:
    """A group of clients, who borrow one working model in turn."""

    learner: Learner
    samples: Samples
    shares: list[np.ndarray]
    settings: Training
    streams: Streams

    def train(self, order: Order, client: int, parameters: Tensor, statistics: Tensor) -> Report:
        """From the client's copies of both, which become their changes in place."""
        payload, rng = self.learner.payload, self.streams("training", order.round, client)
        start = payload.repaired(torch.cat([parameters, statistics]), order.previous)
        result = self.learner.train(
            start, order.counters, self.samples, self.shares[client], self.settings, rng
        )
        check_range(result.update, f"client {client}'s update")
        parameters.copy_(result.update[: len(parameters)])
        statistics.copy_(result.update[len(parameters) :])
        return Report(
            result.loss, float(parameters.norm()), levels(statistics, payload.statistics), result.counters
        )


def levels(statistics: Tensor, sizes: list[int]) -> Tensor:
    """The root mean square of each buffer: [sum of sizes] -> [buffers]."""
    return statistics.new_tensor(
        [part.square().mean().sqrt() for part in statistics.split(sizes)] if sizes else []
    )


def check_range(values: Tensor, what: str) -> None:
    if not (values.min() >= -LARGEST and values.max() <= LARGEST):
        raise Diverged(f"{what} is not finite, or exceeds {LARGEST:g}")
