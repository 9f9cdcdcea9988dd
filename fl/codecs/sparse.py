"""The `sparse-projection` codec: sparse updates, sent as random measurements and recovered by message passing."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn.functional import pad, softshrink

from fl.codecs.base import Client, Codec, Server
from fl.codecs.top_k import TopK
from fl.errors import TaskError
from fl.vectors import length_of

ITERATIONS, SETTLED = 100, 1e-4
"""The most steps of sparse recovery, and the relative change of the estimate at which it ends early."""
LEVELS, HIGHEST = 100, 5
"""The number of soft thresholds that are tried, and the highest of them in noise deviations."""


class Projection:
    """A random projection with orthonormal rows, A = S H D: random signs, the Hartley transform, a subset of rows."""

    def __init__(self, rng: np.random.Generator, length: int, rows: int, device: torch.device) -> None:
        self.size = next_fast_len(length, real=True)
        self._signs = torch.from_numpy(2 * rng.integers(2, size=self.size, dtype=np.int8) - 1).to(device)
        self._rows = torch.from_numpy(rng.permutation(self.size)[:rows]).to(device)

    def apply(self, values: Tensor) -> Tensor:
        """Compute A x, from values [at most size] to [rows]."""
        return _hartley(pad(values, (0, self.size - len(values))) * self._signs)[self._rows]

    def transposed(self, measured: Tensor) -> Tensor:
        """Compute A^T y, from measurements [rows] to [size]."""
        return _hartley(measured.new_zeros(self.size).index_put((self._rows,), measured)) * self._signs


@dataclass(frozen=True)
class SparseProjection(Codec):
    """Top-k sparsification with error feedback, followed by a random projection.

    A client adds its residual, keeps the largest share `keep` of the entries, and stores the rest. It sends `ratio`
    measurements an entry, by a projection that all share and that is new in each round.
    """

    keep: Annotated[float, Field(gt=0, le=1)] = 0.05
    ratio: Annotated[float, Field(gt=0, le=1)] = 0.5

    def encode(self, update: Tensor, client: Client) -> Tensor:
        length = len(update)
        if length != length_of(client.shapes):
            raise TaskError(
                "uplink.codecs: `sparse-projection` cannot follow a codec that changes the length"
            )
        kept = TopK(self.keep).encode(update, client)
        return Projection(client.shared_rng, length, math.ceil(self.ratio * length), kept.device).apply(kept)

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        length = length_of(server.shapes)
        projection = Projection(server.shared_rng, length, len(mean), mean.device)
        return recover(mean, projection, server.noise_variance or 0)[:length]


def recover(measured: Tensor, projection: Projection, noise_variance: float) -> Tensor:
    """A sparse x from y = A x + noise, by approximate message passing in its form for orthonormal rows.

    With m rows and n columns, r = u + (n / m) A^T (y - A u) is x plus noise of a known deviation, and its soft
    threshold is the estimate. The next u is that estimate less its linear part in r, whose error is then
    independent of A again.
    """
    unit = float(measured.abs().max()) or 1.0
    measured, spread = measured / unit, projection.size / len(measured)
    guess = estimate = measured.new_zeros(projection.size)
    for _ in range(ITERATIONS):
        residual = measured - projection.apply(guess)
        noisy = guess + spread * projection.transposed(residual)
        deviation = math.sqrt((spread - 1) * float(residual.square().mean()) + noise_variance / unit**2)
        before, estimate = estimate, softshrink(noisy, _threshold(noisy, deviation))
        active = int(estimate.count_nonzero()) / projection.size
        if active == 1 or (estimate - before).norm() <= SETTLED * estimate.norm():
            break
        guess = (estimate - active * noisy) / (1 - active)
    return unit * estimate


def _threshold(noisy: Tensor, deviation: float) -> float:
    """The soft threshold t of least error, by Stein's unbiased estimate: sum min(r, t)^2 + 2 count(r > t).

    Both t and the magnitudes r are in noise deviations there.
    """
    if not deviation:
        return 0.0
    # On the CPU, since CUDA has no deterministic histc or cumsum.
    counts = (noisy.abs() / deviation).clamp(max=HIGHEST).cpu().histc(LEVELS, 0, HIGHEST).double()
    levels = torch.arange(1, LEVELS + 1).to(counts) * HIGHEST / LEVELS
    under = (counts * (levels - HIGHEST / LEVELS / 2) ** 2).cumsum(0)
    risk = under + (levels**2 + 2) * (len(noisy) - counts.cumsum(0))
    return deviation * float(levels[risk[:-1].argmin()])


def _hartley(values: Tensor) -> Tensor:
    """The discrete Hartley transform, which is real, orthonormal, and its own inverse."""
    spectrum = torch.fft.fft(values, norm="ortho")
    return spectrum.real - spectrum.imag
