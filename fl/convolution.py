"""Convolution of small maps with many channels, by the convolution theorem, as matrix products."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

LARGEST_MAP = 16
"""The largest side of a map that is transformed. The transforms are dense matrices, which are slow beyond it."""


class FourierConv2d(nn.Conv2d):
    """An `nn.Conv2d` of stride 1 and `same` padding: the same parameters, the same result up to rounding.

    A 5 x 5 kernel on a 14 x 14 map takes 23^2 products for each pair of channels, in place of 70^2.
    """

    bias: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2)

    def forward(self, input: Tensor) -> Tensor:
        batch, channels, height, width = input.shape
        if not input.is_cpu or torch.is_autocast_enabled("cpu") or max(height, width) > LARGEST_MAP:
            return super().forward(input)
        rows, columns = (_transforms(size, self.kernel_size[0], input.dtype) for size in (height, width))
        maps = _spectrum(rows[0], columns[0], input.permute(2, 3, 0, 1))
        kernels = _spectrum(rows[1], columns[1], self.weight.permute(2, 3, 1, 0))
        products = maps.view(-1, batch, channels) @ kernels.view(-1, channels, self.out_channels)
        half = _along_width(columns[2], products.view(len(maps), maps.shape[1], -1))
        output = (rows[2] @ half.flatten(1)).view(height, width, batch, -1) + self.bias
        return output.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _spectrum(rows: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Transform values [height, width, ...] along both axes, to [rows, columns, the rest]."""
    half = rows @ values.reshape(rows.shape[1], -1)
    return _along_width(columns, half.view(len(rows), columns.shape[1], -1))


def _along_width(matrix: Tensor, values: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(values), -1, -1), values)


@lru_cache
def _transforms(size: int, kernel: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Real A, B and C, such that C (A x * B w) is x correlated with w along one axis.

    Each complex product of the DFT is made of three real ones: ac, bd and (a + b)(c + d).
    """
    period = size + kernel // 2
    positions, taps = np.arange(size), np.arange(kernel) - kernel // 2
    terms = []
    for frequency in range(period // 2 + 1):
        angle = 2 * np.pi * frequency / period
        cos, sin = np.cos(angle * positions), np.sin(angle * positions)
        real, imaginary = np.cos(angle * taps), np.sin(angle * taps)
        if 2 * frequency % period == 0:
            terms.append((cos, real, cos / period))
        else:
            terms.append((cos, real, 2 * (sin + cos) / period))
            terms.append((-sin, imaginary, 2 * (sin - cos) / period))
            terms.append((cos - sin, real + imaginary, -2 * sin / period))
    with torch.inference_mode(False):
        a, b, c = (torch.tensor(np.array(part), dtype=dtype) for part in zip(*terms, strict=True))
        return a, b, c.T.contiguous()
