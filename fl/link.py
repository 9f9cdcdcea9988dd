"""All that the round loop knows of the network."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor


class Aggregate(Protocol):
    @property
    def estimate(self) -> Tensor:
        """[d]: the weighted mean of the updates, as received."""

    @property
    def beside(self) -> Mapping[str, Tensor]:
        """The same for what was sent beside them."""

    @property
    def metrics(self) -> dict[str, Any]:
        """JSON-ready figures of the round, on both links."""


class Link(Protocol):
    def start_round(self, index: int, weights: np.ndarray | None = None) -> None:
        """Key the round's randomness. weights: [clients], in any unit; 0 for those who sit it out."""

    def broadcast(self, model: Tensor) -> Tensor:
        """[d] -> [clients, d], as each client received it. The caller may overwrite it."""

    def reached(self) -> np.ndarray:
        """[clients] bool: who holds a usable copy and is expected to train."""

    def aggregate(self, updates: Tensor, weights: np.ndarray, *, beside: Mapping[str, Tensor]) -> Aggregate:
        """updates: [clients, d], each the trained model less that client's copy."""
