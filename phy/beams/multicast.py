"""Optimises one beam for many clients. Client k's cost under a beam w is need_k / |h_k^H w|^2.

Channels are [bands, clients, antennas] with rows of norm 1. `need`, [bands, clients], is each client's weight over
its channel's power gain, so a weak client has a high one.
"""

import numpy as np

from phy.beams.descent import TINY, Loss, best, squared, steer, total, unit
from phy.streams import stream

DRAWS = 32
"""The number of starting beams in each band."""
STAGES = ((8, 5), (3, 6), (3, 6), (1, 6), (1, 6), (1, 6), (1, 6))
"""For each stage of `least_noise`: the starting points that are kept, and the steps that they take."""
SHARPNESS = 16
"""The order of the p-norm that stands in for the maximum."""


def power_gains(h: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Each client's power gain |h_k^H w|^2, [bands, clients], for one beam a band."""
    return squared(np.vecdot(h, w[:, None]))


def norm_of_costs(need: np.ndarray, order: float) -> Loss:
    """The log of the costs' p-norm: their sum for order 1, and nearly their maximum for a high order."""

    def loss(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        costs = need / gains
        if order == 1:
            whole = total(costs)
            return np.log(whole), costs / (-whole * gains)
        worst = costs.max(-1, keepdims=True)
        shares = (costs / worst) ** order
        whole = total(shares)
        return np.log(worst) + np.log(whole) / order, shares / (-whole * gains)

    return loss


def starts(h: np.ndarray, need: np.ndarray, aps: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Starting beams and their total costs. Each sums the channels under fixed random phases, weak clients more."""
    phases = np.exp(2j * np.pi * stream(0, "beam starts").random((DRAWS, h.shape[1])))
    beams = unit(phases @ (h * need[..., None] ** 0.25), aps)
    return beams, (1 / (squared(beams @ h.conj().mT) + TINY)) @ need[..., None]


def least_total(h: np.ndarray, need: np.ndarray, aps: int) -> np.ndarray:
    """Beams of least total cost over all bands. Each AP's power is 1 in the mean over bands."""
    loss = norm_of_costs(need[:, None], 1)
    beams, value = starts(h, need)
    for count, steps in ((8, 5), (3, 12), (1, 20)):
        beams, value = steer(loss, h, best(beams, value, count), steps)
    # The sum of cost / power over bands is least when each power goes with the root of the cost.
    beams = unit(beams * np.exp(value / 4), pooled=True)

    def pooled_loss(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        costs = need[:, None] / gains
        whole = costs.sum(keepdims=True)
        return np.log(whole), costs / (-whole * gains)

    if aps > 1:
        for _ in range(1 + aps.bit_length() // 2):
            beams, _ = steer(pooled_loss, h, beams, 12, aps, pooled=True)
    return beams[:, 0] * np.sqrt(len(h))


def least_worst(h: np.ndarray, need: np.ndarray, aps: int = 1) -> np.ndarray:
    """In each band on its own, the beam of least maximum cost. Each AP's part has norm 1.

    A p-norm of rising order picks the start. The method of multipliers then closes the gap to the maximum.
    """
    beams, value = starts(h, need, aps)
    for count, order in ((16, 2), (8, 6), (4, SHARPNESS)):
        beams, value = steer(norm_of_costs(need[:, None], order), h, best(beams, value, count), 30, aps)
    beams = best(beams, value, 1)
    prices, tried = np.ones_like(need), []
    for _ in range(10):
        costs = need / (power_gains(h, beams[:, 0]) + TINY)
        worst = costs.max(-1, keepdims=True)
        tried.append((beams, worst))
        prices *= np.maximum(costs / worst, 0.5 ** (1 / SHARPNESS))
        beams, _ = steer(norm_of_costs((need * prices)[:, None], SHARPNESS), h, beams, 20, aps)
    beams, value = (np.concatenate(each, 1) for each in zip(*tried, strict=True))
    return best(beams, value[..., None], 1)[:, 0]


def share_power(costs: np.ndarray, prices: np.ndarray, steps: int) -> np.ndarray:
    """Share power between bands: the levels s [bands] of least mean 1/s, with mean(s costs_k) <= 1 for each k.

    For Lagrange multipliers `prices`, s is proportional to (costs @ prices)^(-1/2). Each step moves them towards
    the clients whose limit binds.
    """
    for _ in range(steps):
        levels = (costs @ prices) ** -0.5
        loads = levels @ costs
        prices = prices * (loads / loads.max()) ** 2
        prices /= prices.max()
    return levels * len(costs) / loads.max()


def least_noise(h: np.ndarray, need: np.ndarray) -> np.ndarray:
    """Unit receive beams for the least noise under channel inversion: the mean 1/s that `share_power` leaves.

    With a price on each client's limit, the Lagrangian is the least total cost in each band.
    """
    if len(h) == 1:
        return least_worst(h, need)
    # Few bands average little, and under a plain sum the beams would swing from one client to another.
    order = 1 + 4 / len(h) if len(h) < 16 else 1
    prices = np.ones(h.shape[1])
    beams, value = starts(h, need)
    kept, least = beams[:, 0], np.inf
    for count, steps in STAGES + STAGES[-1:] * (48 // len(h)):
        beams, value = steer(
            norm_of_costs((need * prices)[:, None], order), h, best(beams, value, count), steps
        )
        leaders = best(beams, value, 1)[:, 0]
        costs = need / (power_gains(h, leaders) + TINY)
        levels = np.exp(-value.min((1, 2)) / 2)
        loads = levels @ costs
        if (noise := loads.max() * np.sum(1 / levels)) < least:
            kept, least = leaders, noise
        prices *= np.maximum(loads / loads.max(), 0.25 ** (1 / order)) ** (0.5 + 1 / order)
    return kept
