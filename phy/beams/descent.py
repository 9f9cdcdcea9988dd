"""Projected gradient descent on many small problems at once, each with its own step size."""

from collections.abc import Callable

import numpy as np

TINY = 1e-60
"""A constant added to divisors. Channels are normalised first, so it shows only where a gain is exactly zero."""

Loss = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps points [bands, starts, n] to their values [bands, starts, 1] and gradients [bands, starts, n]."""


def squared(z: np.ndarray) -> np.ndarray:
    """The squared magnitude, |z|^2."""
    return np.abs(z) ** 2


def total(x: np.ndarray) -> np.ndarray:
    """Sum over the last axis, which is kept. On short axes it is several times faster than `sum`."""
    return x @ np.ones((x.shape[-1], 1))


def inner(a: np.ndarray, b: np.ndarray, aps: int = 1, pooled: bool = False) -> np.ndarray:
    """The real inner product Re a^H b over each AP's antennas, and over the bands if `pooled`.

    The result broadcasts against `a`.
    """
    if aps == 1:
        product = np.vecdot(a, b).real[..., None]
    else:
        groups = (*a.shape[:-1], aps, -1)
        product = np.vecdot(a.reshape(groups), b.reshape(groups)).real.repeat(a.shape[-1] // aps, -1)
    return product.sum(0, keepdims=True) if pooled else product


def unit(w: np.ndarray, aps: int = 1, pooled: bool = False) -> np.ndarray:
    """Scale each AP's part to norm 1. An all-zero part stays zero."""
    norm = np.sqrt(inner(w, w, aps, pooled))
    return w * (1 / np.where(norm > 0, norm, 1))


def descend(
    loss: Loss, x: np.ndarray, steps: int, ceiling: np.ndarray | None = None, pooled: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Barzilai-Borwein steps, projected onto [0, ceiling] if given. Returns the points and their losses.

    A step that does not lower its problem's loss is dropped, and the next one is shorter.
    If `pooled`, the bands are one problem with one loss.
    """
    value, slope = loss(x)
    size = (
        0.1 / (1 + np.sqrt(inner(slope, slope, 1, pooled))) if ceiling is None else np.full_like(value, 0.1)
    )
    for _ in range(steps):
        trial = x - size * slope
        if ceiling is not None:
            trial = trial.clip(0, ceiling)
        trial_value, trial_slope = loss(trial)
        move = trial - x
        curvature = inner(move, trial_slope - slope, 1, pooled)
        secant = inner(move, move, 1, pooled) / np.maximum(curvature, TINY)
        better = trial_value < value
        size = np.maximum(np.minimum(secant, size * np.where(better, 8, 0.4)), size / 20)
        x, slope = np.where(better, trial, x), np.where(better, trial_slope, slope)
        value = np.minimum(trial_value, value)
    return x, value


def steer(
    loss: Loss, h: np.ndarray, beams: np.ndarray, steps: int, aps: int = 1, pooled: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise a loss of the power gains |h_k^H w|^2, over beams w in which every AP's part has norm 1.

    h: [bands, clients, antennas]; beams: [bands, starts, antennas]. Returns the beams and their losses.
    """
    adjoint = np.ascontiguousarray(h.conj().mT)

    def pull(w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gains = w @ adjoint
        value, slope = loss(squared(gains) + TINY)
        return value, (2 * slope * gains) @ h

    def projected(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shrink = 1 / np.sqrt(inner(x, x, aps, pooled) + TINY)
        w = x * shrink
        value, slope = pull(w)
        return value, (slope - inner(w, slope, aps, pooled) * w) * shrink

    if aps > 1:
        # An AP's curvature goes with its gradient's length. This radius lets one step size suit all APs.
        beams = unit(beams, aps, pooled)
        slope = pull(beams)[1]
        beams = beams * (inner(slope, slope, aps, pooled) + TINY) ** 0.25
    beams, value = descend(projected, beams, steps, pooled=pooled)
    return unit(beams, aps, pooled), value


def best(x: np.ndarray, value: np.ndarray, count: int) -> np.ndarray:
    """The `count` starting points of lowest loss in each band, the best first."""
    return np.take_along_axis(x, value.argsort(1, kind="stable")[:, :count], 1)
