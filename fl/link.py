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
    def status(self) -> list[str]:
        """For each client `sent`, or why not."""

    @property
    def weights(self) -> np.ndarray:
        """[clients]: each one's actual weight; NaN where it is unknown."""

    @property
    def predicted_error(self) -> float | None: ...

    @property
    def metrics(self) -> dict[str, Any]:
        """JSON-ready figures of the round, on both links."""


class Link(Protocol):
    def start_round(self, index: int, weights: np.ndarray | None = None) -> None:
        """Key the round's randomness. weights: [clients], in any unit; 0 for those who sit it out."""

    def sound(self, index: int, like: Tensor) -> tuple[np.ndarray, float, float | None]:
        """Round `index`'s uplink [subbands, clients, antennas] for a payload like this [d], and a subcarrier's
        noise and power limit in mW."""

    def collect(self, name: str, rows: Tensor, weights: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """A sum of its own, before the round's broadcasts: the mean of rows [clients, n], and who is in it."""

    def broadcast(self, model: Tensor) -> Tensor:
        """[d] -> [clients, d], as each client received it. The caller may overwrite it."""

    def reached(self) -> np.ndarray:
        """[clients] bool: who holds a usable copy and is expected to train."""

    def aggregate(self, updates: Tensor, weights: np.ndarray, *, beside: Mapping[str, Tensor]) -> Aggregate:
        """updates: [clients, d], each the trained model less that client's copy."""
