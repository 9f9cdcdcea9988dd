"""Scales for tensors of very different size that share one vector.

The air adds the same noise to every value of a vector, in proportion to the vector's mean power. So a tensor of
large values drowns the others, while the vector's NMSE looks well.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MAX_POWER = 10
"""The highest allowed ratio of a vector's mean power to that of its median tensor."""
MIN_LEVEL = 0.1
"""The lowest allowed ratio of a tensor's RMS level to that of the median tensor."""


def outliers(levels: Sequence[float], sizes: Sequence[int]) -> np.ndarray:
    """Mark the tensors that would drown the others in one vector, or be drowned by them. Returns [tensors] bool.

    levels: each tensor's root mean square. sizes: its number of values. The median tensor is the middle one when all
    values are sorted by their tensors' levels. A tensor of zeros counts for nothing, and is no outlier.
    """
    level, size = np.array(levels, float), np.array(sizes)
    found, rising = np.zeros(len(level), bool), np.argsort(level)[np.sum(level == 0) :]
    if len(rising):
        level, size = level[rising], size[rising]
        level /= level[np.searchsorted(size.cumsum(), size.sum() / 2)]
        power = (size * level**2).cumsum() / size.cumsum()  # of each tensor with all smaller ones
        found[rising] = (power > MAX_POWER) | (level < MIN_LEVEL)
    return found


def scales_for(levels: Tensor, target: float = 1.0) -> Tensor:
    """The divisors that bring tensors of these RMS levels to between half the level `target` and `target`.

    Each level is rounded up to a power of two, which a division leaves exact.
    """
    return torch.ldexp(torch.ones_like(levels), torch.frexp(levels).exponent) / (target or 1)


@dataclass(frozen=True)
class Scaling:
    """A linear transform that gives each tensor of a vector its own scale. All who add to a sum use the same one."""

    divisors: Tensor
    """The divisor of each value of the vector, [values]."""

    @classmethod
    def of(cls, scales: Tensor, sizes: Sequence[int]) -> "Scaling":
        """Make a `Scaling` from one scale for each tensor, as `scales_for` gives them, and the tensors' sizes."""
        return cls(scales.repeat_interleave(torch.tensor(sizes, dtype=torch.int64, device=scales.device)))

    def encode(self, values: Tensor) -> Tensor:
        """Scale values [..., values] at the sender."""
        return values / self.divisors

    def decode(self, values: Tensor) -> Tensor:
        """Undo the scaling of values [..., values] at the receiver."""
        return values * self.divisors
