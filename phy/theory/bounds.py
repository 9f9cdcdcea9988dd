"""The convergence bounds of Sifaou and Li, and of Zhang et al., with the corrections that docs/bounds.md lists.

A step size or scale is one number, or one a round. A bound has one entry a round, from round 1.
"""

from dataclasses import dataclass, fields
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from phy.errors import InputError

MAX_ROUNDS = 10**7


@dataclass(frozen=True, kw_only=True)
class MrcUplink:
    """The constants of Sifaou and Li's MRC uplink in their Theorem 1, with perfect CSI or that of their eq. 9.

    gamma scales the error from fading, and kappa that from noise. The tilde marks what estimation errors add to each.
    """

    gamma: float
    gamma_tilde: float
    kappa: float
    kappa_tilde: float
    clients: int
    """N, the number of clients."""
    parameters: int
    """d, the number of the model's parameters."""
    noise_mw: float
    """sigma^2, the noise power per antenna and subcarrier."""
    alpha: ArrayLike
    """The clients' scale, in sqrt(mW)."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if name in ("clients", "parameters"):
                _count(name, getattr(self, name))
            elif name != "alpha":
                _number(name, getattr(self, name))


def mrc_error_bound(uplink: MrcUplink, update_energy: ArrayLike) -> np.ndarray:
    """Lemma 2 of Sifaou and Li in its valid form: one aggregate's expected squared error is at most

        (gamma + gamma~) U + d (kappa + kappa~) sigma^2 / (2 N alpha^2).

    U, `update_energy`, bounds the clients' mean squared update norm. Theorem 1 has U = eta^2 tau^2 G^2.
    """
    energy, alpha = _numbers("update_energy", update_energy), _numbers("alpha", uplink.alpha, positive=True)
    if energy.ndim:
        alpha = _per_round("alpha", alpha, len(energy))
    noise = uplink.parameters * (uplink.kappa + uplink.kappa_tilde) * uplink.noise_mw / (2 * uplink.clients)
    return (uplink.gamma + uplink.gamma_tilde) * energy + noise / alpha**2


def mrc_distance_bound(
    uplink: MrcUplink,
    *,
    rounds: int,
    initial_distance: float,
    learning_rate: ArrayLike,
    local_steps: int,
    convexity: float,
    gradient_energy: float,
    heterogeneity: float,
) -> np.ndarray:
    """Theorem 1 of Sifaou and Li: E|theta(t) - theta*|^2 is at most b(t), with b(t + 1) = A(t) b(t) + B(t).

    initial_distance: |theta(0) - theta*|^2. convexity: mu. gradient_energy: G^2, which bounds a stochastic
    gradient's expected squared norm wherever the run goes. heterogeneity: Gamma = F* - mean F_n*.
    It needs equal shards, an error-free downlink and eta <= min(1, 1 / (mu tau)).
    """
    eta = _per_round("learning_rate", learning_rate, _count("rounds", rounds, MAX_ROUNDS))
    tau, mu = _count("local_steps", local_steps), _number("convexity", convexity, positive=True)
    if eta.max() > (limit := min(1, 1 / (mu * tau))) * (1 + 1e-12):
        raise InputError(
            f"learning_rate: the bound holds up to min(1, 1 / (convexity local_steps)) = {limit:g}, "
            f"not at {eta.max():g}"
        )
    step_energy = eta**2 * _number("gradient_energy", gradient_energy)
    added = (
        2 * eta * (tau - 1) * _number("heterogeneity", heterogeneity)
        + (1 + mu * (1 - eta)) * step_energy * (tau * (tau - 1) * (2 * tau - 1) / 6)
        + (tau**2 + tau - 1) * step_energy
        + mrc_error_bound(uplink, tau**2 * step_energy)
    )
    return _unroll(
        _number("initial_distance", initial_distance), 1 - mu * eta * (tau - eta * (tau - 1)), added
    )


def mrc_loss_bound(distance_bound: ArrayLike, smoothness: float) -> np.ndarray:
    """Corollary 1 of Sifaou and Li: E F(theta(t)) - F* is at most L / 2 times `mrc_distance_bound`."""
    return _number("smoothness", smoothness, positive=True) / 2 * _numbers("distance_bound", distance_bound)


def mrc_distance_floor(
    uplink: MrcUplink, *, learning_rate: float, convexity: float, gradient_energy: float
) -> np.ndarray:
    """A_1 of Corollary 1: where `mrc_distance_bound` ends for one local step and a fixed step size."""
    eta = _number("learning_rate", learning_rate, positive=True)
    added = mrc_distance_bound(
        uplink,
        rounds=1,
        initial_distance=0,
        learning_rate=eta,
        local_steps=1,
        convexity=convexity,
        gradient_energy=gradient_energy,
        heterogeneity=0,
    )
    return added[0] / (convexity * eta)


def beamforming_loss_bound(
    h: ArrayLike,
    *,
    initial_gap: float,
    learning_rate: ArrayLike,
    local_steps: int,
    smoothness: float,
    convexity: float,
    gradient_variance: float,
    gradient_divergence: float,
) -> np.ndarray:
    """Proposition 1 of Zhang et al.: E F(theta_t) - F* is at most b_t, with b_(t+1) = G_t b_t + C_t + H_t.

    h: H of each round, which is L D / 2 times a design's objective. initial_gap: E F(theta_0) - F*.
    smoothness: L. convexity: lambda. gradient_variance: mu. gradient_divergence: delta.
    It needs 1 / (10 L) <= eta J < 1 / (2 L). There G_t >= 1, so the bound grows with t, to infinity if it
    overflows: it ranks designs, and does not show convergence.
    """
    h = np.atleast_1d(_numbers("h", h))
    steps = _count("local_steps", local_steps)
    stride = steps * _per_round("learning_rate", learning_rate, len(h))
    smoothness = _number("smoothness", smoothness, positive=True)
    convexity = _number("convexity", convexity, positive=True)
    mu, delta = (
        _number("gradient_variance", gradient_variance),
        _number("gradient_divergence", gradient_divergence),
    )
    if convexity > smoothness:
        raise InputError(f"convexity ({convexity:g}) cannot exceed smoothness ({smoothness:g})")
    x = 2 * stride * smoothness
    if (outside := (x < 0.2 - 1e-12) | (x >= 1)).any():
        raise InputError(
            f"learning_rate: the bound holds for learning_rate * local_steps from {0.1 / smoothness:g} "
            f"to below {0.5 / smoothness:g}, not at {stride[outside][0]:g}"
        )
    q = 1 - x**2
    growth = 1 + x**2 * np.maximum(5 * x**2 + 4 * x - 1, 0) / (4 * stride * convexity * q)
    first_order = stride / 2 * ((delta + mu) / q + (delta - mu) / 2)
    second_order = x**2 / (4 * smoothness * q) * ((x**2 + q / steps) * mu + 4 * delta)
    return _unroll(_number("initial_gap", initial_gap), growth, first_order + second_order + h)


def _unroll(bound: float, factors: np.ndarray, added: np.ndarray) -> np.ndarray:
    """Run the recursion b(t + 1) = factors(t) b(t) + added(t), from b(0) = `bound`."""
    # Python's floats overflow to infinity without a warning.
    steps = zip(factors.tolist(), added.tolist(), strict=True)
    return np.array([bound := factor * bound + term for factor, term in steps])


def _numbers(name: str, value: ArrayLike, positive: bool = False) -> np.ndarray:
    try:
        array = np.asarray(value).astype(float, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{name} must be real numbers, not {value!r:.60}") from None
    if array.ndim > 1 or not array.size:
        raise InputError(f"{name} must be one number or one a round, not shape {array.shape}")
    if (bad := ~np.isfinite(array) | (array <= 0 if positive else array < 0)).any():
        raise InputError(
            f"{name} must be finite and {'above' if positive else 'at least'} 0, not {array[bad][0]}"
        )
    return array


def _number(name: str, value: float, positive: bool = False) -> float:
    array = _numbers(name, value, positive)
    if array.ndim:
        raise InputError(f"{name} must be one number, not {array.size}")
    return float(array)


def _per_round(name: str, value: ArrayLike, rounds: int) -> np.ndarray:
    array = _numbers(name, value, positive=True)
    if array.size not in (1, rounds):
        raise InputError(f"{name} must be one number or one for each of {rounds} rounds, not {array.size}")
    return np.broadcast_to(array, rounds)


def _count(name: str, value: int, limit: int = 10**12) -> int:
    if not isinstance(value, Integral) or not 1 <= value <= limit:
        raise InputError(f"{name} must be a whole number from 1 to {limit:,}, not {value!r}")
    return int(value)
