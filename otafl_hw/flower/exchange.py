"""One round of a Flower model on the link: the copies go down, and the mean of their changes comes up."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.clients import STATISTICS
from otafl_hw.aggregation import Link
from otafl_hw.flower.layout import Arrays, Layout, Part


class Exchange:
    def __init__(self, link: Link, layout: Layout, model: Arrays) -> None:
        """Broadcasts the model, in a round that has been started."""
        self._link, self._layout, self._model = link, layout, model
        weights, statistics = layout.weights.read(model), layout.statistics.read(model)
        self._weights, self._statistics = weights, statistics
        self._scales = layout.statistics.scales(statistics[None])
        self._errors = self._broadcast(weights), self._broadcast(statistics / self._scales)

    def copy(self, client: int) -> Arrays:
        """The arrays that went on the air, as this client received them."""
        weights, statistics = (errors[client] for errors in self._errors)
        received = self._weights + weights, self._statistics + statistics * self._scales
        return self._layout.arrays(*received, self._model, self._model)

    def mean(self, trained: Mapping[int, Arrays], sizes: np.ndarray) -> tuple[Arrays, dict[str, Any]]:
        """The model plus the air's mean of each client's change to its copy, and the round's figures.

        sizes: [clients], the weights of all who were scheduled. Those who have not `trained` count as lost.
        """
        link, layout = self._link, self._layout
        updates, changes = (_zeros(len(sizes), part) for part in (layout.weights, layout.statistics))
        for client, arrays in trained.items():
            copy = self.copy(client)
            updates[client] = layout.weights.read(arrays) - layout.weights.read(copy)
            changes[client] = layout.statistics.read(arrays) - layout.statistics.read(copy)
        # As strong as the updates, so that a fixed alpha gives both the same power.
        level = float(updates.norm(dim=1).max()) / updates.shape[1] ** 0.5
        scales = layout.statistics.scales(changes) / (level or 1)
        link.now.reached &= np.isin(np.arange(len(sizes)), list(trained))
        result = link.aggregate(updates, sizes, beside={STATISTICS: changes / scales} if len(scales) else {})
        change = result.beside.get(STATISTICS, scales) * scales
        moved = self._weights + result.estimate, self._statistics + change
        return layout.arrays(*moved, next(iter(trained.values())), self._model), result.metrics

    def _broadcast(self, values: Tensor) -> Tensor:
        """[n] -> [clients, n]: each copy's error. The link's float32 takes no digits from a wider model."""
        if not len(values):
            return torch.empty(self._link.phy.size.clients, 0)
        return self._link.broadcast(values.float()).sub_(values.float())


def _zeros(clients: int, part: Part) -> Tensor:
    return torch.zeros(clients, sum(part.sizes))
