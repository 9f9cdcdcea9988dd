"""The beam designs that treat uplink and downlink apart: unbiased, separate and random."""

import numpy as np

from phy.beams.descent import TINY, best, inner, total, unit
from phy.beams.multicast import least_noise, least_total, least_worst, power_gains, share_power
from phy.errors import InputError
from phy.streams import complex_normal

LEAST_NEED = 1e-12
"""The least weight of a client's cost, relative to the largest. It keeps every client out of the beam's nulls."""


def require_channels(h: np.ndarray, needed: np.ndarray, link: str, design: str) -> None:
    """Raise an `InputError` that names the `needed` clients whose channel is zero in some band."""
    lost = np.flatnonzero(needed & ~h.any(-1).all(0))
    if lost.size:
        raise InputError(
            f"{link}: the channel of client {', '.join(map(str, lost))} is zero, and the {design} design "
            "must reach every client: leave it out"
        )


def beam_gains(beam: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Each client's complex gain w^H h: [bands, antennas] on [bands, clients, antennas] -> [bands, clients]."""
    return np.einsum("ba,bka->bk", beam.conj(), h)


def full_power(budgets: np.ndarray) -> np.ndarray:
    """The clients' power budgets, with each infinite one replaced by the highest finite one."""
    limited = np.isfinite(budgets)
    return np.where(limited, budgets, budgets[limited].max())


def _directions(h: np.ndarray, need: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalise the channels, and divide each client's cost weight `need` by its gain. The largest becomes 1."""
    need = need / inner(h, h)[..., 0]
    return unit(h), np.maximum(need / max(need.max(), np.finfo(float).tiny), LEAST_NEED)


def downlink_beam(
    design: str, h: np.ndarray, weights: np.ndarray, budget: float, aps: int, rng: np.random.Generator
) -> np.ndarray:
    """The multicast beam w, [bands, antennas], with each AP's mean |w|^2 at `budget`.

    unbiased: least sum over bands and clients of weights_k / |h_k^H w|^2.
    separate: greatest min_k |h_k^H w|^2 in each band.
    random: isotropic.
    """
    h = np.asarray(h, complex)
    if design == "unbiased":
        served = weights > 0
        require_channels(h, served, "downlink", design)
        w = least_total(*_directions(h[:, served], weights[served]), aps)
    elif design == "separate":
        require_channels(h, np.ones(h.shape[1], bool), "downlink", design)
        w = least_worst(*_directions(h, np.ones(h.shape[1])), aps)
    elif design == "random":
        w = unit(complex_normal(rng, len(h), h.shape[2]).astype(complex), aps)
    else:
        raise InputError(f"design: one link takes unbiased, separate or random, not {design!r}")
    return w * np.sqrt(budget)


def uplink_beam(
    design: str, h: np.ndarray, weights: np.ndarray, budgets: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The unit receive beam w, [bands, antennas], and the powers p, [bands, clients].

    unbiased: sqrt(p_k) |h_k^H w| = S weights_k in every band, with the least mean of 1/S^2.
    separate: full power, and the greatest S = sum_k sqrt(p_k) |h_k^H w| in each band.
    random: full power, isotropic.
    Some budgets may be infinite.
    """
    h = np.asarray(h, complex)
    budgets = np.broadcast_to(np.asarray(budgets, float), h.shape[1])
    if design == "unbiased":
        return _invert_channels(h, np.asarray(weights, float), budgets)
    powers = np.tile(full_power(budgets), (len(h), 1))
    if design == "separate":
        return _loudest(h * np.sqrt(powers[..., None])), powers
    if design == "random":
        return unit(complex_normal(rng, len(h), h.shape[2]).astype(complex)), powers
    raise InputError(f"design: one link takes unbiased, separate or random, not {design!r}")


def _invert_channels(
    h: np.ndarray, weights: np.ndarray, budgets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `unbiased` uplink: the beam of least noise, and the powers that invert each client's gain through it."""
    served = weights > 0
    require_channels(h, served, "uplink", "unbiased")
    powers = np.zeros(h.shape[:2])
    if np.isinf(budgets[served]).all():
        budgets = full_power(budgets)
    h, weights, budgets = h[:, served], weights[served], budgets[served]
    w = least_noise(*_directions(h, weights**2 / budgets))
    inversion = weights**2 / power_gains(h, w)
    levels = share_power(inversion / budgets, np.ones(len(weights)), 60)
    powers[:, served] = levels[:, None] * inversion
    return w, powers


def _loudest(h: np.ndarray) -> np.ndarray:
    """Maximise sum_k |h_k^H w|. Aligning the clients to the beam, then the beam to them, never lowers it."""
    h = unit(h.reshape(len(h), -1)).reshape(h.shape)
    adjoint = h.conj().mT
    beams = unit(best(h, -inner(h, h), 8))
    for _ in range(60):
        gains = beams @ adjoint
        beams = unit((gains / (np.abs(gains) + TINY)) @ h + TINY)
    return best(beams, -total(np.abs(beams @ adjoint)), 1)[:, 0]
