"""Several sums on the same resource elements: who is in each, and which APs may receive it."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Groups:
    """The groups of clients whose sums are wanted from one burst."""

    weights: np.ndarray
    """Each client's intended weight in each sum, and 0 outside its groups: [groups, clients]."""
    aps: np.ndarray
    """Which APs may receive each sum: [groups, aps] bool."""

    def __len__(self) -> int:
        return len(self.weights)

    def among(self, places: np.ndarray) -> "Groups":
        """The same groups, with only the clients at these places in the burst."""
        return replace(self, weights=self.weights[:, places])

    def normalised(self) -> "Groups":
        """The same groups, with weights that add up to 1 in each."""
        return replace(self, weights=self.weights / self.weights.sum(1, keepdims=True))
