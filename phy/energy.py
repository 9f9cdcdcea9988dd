"""Energies of long tensors, summed in float64 without a whole copy in that type."""

import torch
from torch import Tensor

PART_VALUES = 1 << 18
"""The most values that are converted to float64 at a time."""


def mean_square(symbols: Tensor) -> float:
    """The mean energy of complex symbols, mean |x|^2."""
    return sum_of_squares(torch.view_as_real(symbols.resolve_conj())) / symbols.numel()


def sum_of_squares(values: Tensor) -> float:
    """The sum of squares in float64. It converts a part at a time, to save memory."""
    parts = values.reshape(-1).split(PART_VALUES) if values.numel() > PART_VALUES else [values]
    return sum(float(torch.linalg.vector_norm(part, dtype=torch.float64)) ** 2 for part in parts)
