"""The joint design of Zhang, Dong, Liang, Afana and Ahmed: both beams and the powers that minimise

H = (L D / 2) [c sum rho_k d_k + sum rho_k^2 d_k + sigma_u^2 / (2 S^2)].

Client k arrives with amplitude a_k = sqrt(p_k) |h_k^H w_ul|; S = sum a_k, rho_k = a_k / S, and
d_k = sigma_d^2 / |h_k^H w_dl|^2 is the noise in its copy of the model. H bounds what the links' noise adds to a
loss of smoothness L in one round, for a model of D values. c is the argument `drift_weight`.
"""

from dataclasses import dataclass

import numpy as np

from phy.beams.descent import TINY, best, descend, inner, squared, steer, total, unit
from phy.beams.links import full_power
from phy.beams.multicast import norm_of_costs, power_gains
from phy.errors import InputError
from phy.streams import stream

GROUP_SIZES = (1, 2, 3, 4, 6, 8, 16)
"""The numbers of strongest clients at which the starting beams are aimed."""
STAGES = ((24, 6), (8, 12), (2, 10))
"""For each stage of the search: the starting points that are kept, and the sweeps over the beams and powers."""
STEPS = 6
"""The descent steps on each beam, and on the powers, in one sweep."""
LEAST_WEIGHT = 1e-9
"""A client whose share of the aggregate is under this is silenced."""


@dataclass(frozen=True)
class Beams:
    """The downlink's beam, the uplink's receive beam, and the clients' powers."""

    downlink: np.ndarray
    """The multicast beam w_dl: [bands, antennas]."""
    uplink: np.ndarray
    """The receive beam w_ul, of norm 1: [bands, antennas]."""
    powers: np.ndarray
    """The clients' transmit powers p: [bands, clients]."""


def objective(
    rho: np.ndarray,
    downlink_noise_per_client: np.ndarray,
    uplink_noise_in_aggregate: np.ndarray | float,
    drift_weight: float,
) -> np.ndarray:
    """The bound H without its factor L D / 2: [...].

    rho: each client's share of the aggregate, and downlink_noise_per_client: d_k, both [..., clients].
    uplink_noise_in_aggregate: sigma_u^2 / S^2, [...]. A client with rho_k = 0 adds nothing, even if d_k is infinite.
    """
    noise = np.where(rho != 0, downlink_noise_per_client, 0)
    return np.sum((drift_weight + rho) * rho * noise, -1) + uplink_noise_in_aggregate / 2


def joint_beams(
    uplink: np.ndarray,
    downlink: np.ndarray,
    uplink_noise: float,
    downlink_noise: np.ndarray | float,
    uplink_budgets: np.ndarray,
    downlink_budget: float,
    drift_weight: float,
    aps: int,
) -> Beams:
    """Minimise H in each band, by alternating projected gradient descent from several starts.

    Every band gets the whole budget. The result is the same on every call; a silenced client has p = 0.
    """
    budgets = full_power(np.broadcast_to(np.asarray(uplink_budgets, float), uplink.shape[1]))
    up = np.asarray(uplink, complex) * np.sqrt(budgets / uplink_noise)[:, None]
    down = np.asarray(downlink, complex) * np.sqrt(downlink_budget / np.asarray(downlink_noise))[..., None]
    usable = np.logical_and(up.any(-1), down.any(-1))[:, None]
    if not usable.any(-1).all():
        raise InputError("uplink, downlink: no client has a channel on both links")
    # One factor on both links only scales H.
    scale = np.minimum(inner(up, up), inner(down, down)).max(1, keepdims=True) ** -0.5
    up, down = (h * scale * usable.mT for h in (up, down))

    w_down, w_up, amplitudes = _starts(up, down, usable, drift_weight, aps)
    value = np.zeros_like(amplitudes[..., :1])
    for count, sweeps in STAGES:
        w_down, w_up, amplitudes = (best(block, value, count) for block in (w_down, w_up, amplitudes))
        for _ in range(sweeps):
            w_down, w_up, amplitudes, value = _sweep(
                up, down, w_down, w_up, amplitudes, usable, drift_weight, aps
            )
    w_down, w_up, amplitudes = (best(block, value, 1)[:, 0] for block in (w_down, w_up, amplitudes))
    arrivals = amplitudes * np.sqrt(power_gains(up, w_up))
    amplitudes = amplitudes * (arrivals > LEAST_WEIGHT * total(arrivals))
    return Beams(w_down * np.sqrt(downlink_budget), w_up, np.minimum(amplitudes, 1) ** 2 * budgets)


def _starts(
    up: np.ndarray, down: np.ndarray, usable: np.ndarray, drift_weight: float, aps: int
) -> tuple[np.ndarray, ...]:
    """The search's starting points: both beams aimed at the 1, 2, 3, ... and all strongest clients.

    Further points do the same under randomly perturbed rankings of the clients.
    """
    clients = up.shape[1]
    sizes = [size for size in GROUP_SIZES if size < clients] + [clients]
    rng = stream(0, "beam starts")
    blur = rng.lognormal(0, 0.5, (3 * len(sizes), clients))
    blur[: len(sizes)] = 1
    alone = (1 + drift_weight) / (inner(down, down) + TINY) + 0.5 / (inner(up, up) + TINY)
    rank = (alone.mT * blur).argsort(-1).argsort(-1)
    amplitudes = ((rank < np.tile(sizes, 3)[:, None]) & usable).astype(float)
    phases = np.exp(2j * np.pi * rng.random(blur.shape))
    w_down, w_up = (unit((amplitudes * phases) @ unit(h), groups) for h, groups in ((down, aps), (up, 1)))
    return w_down, w_up, amplitudes


def _log_h(arrivals: np.ndarray, noise: np.ndarray, drift_weight: float) -> tuple[np.ndarray, np.ndarray]:
    """The log of `objective`, and its gradient in the amplitudes a_k. The uplink's noise is 1."""
    inverse = 1 / (total(arrivals) + TINY)
    rho = arrivals * inverse
    weighted = rho * noise
    drift = drift_weight * total(weighted)
    direct = total(rho * weighted) + inverse**2 / 2
    slope = drift_weight * noise + 2 * weighted - (drift + 2 * direct)
    return np.log(drift + direct), slope * (inverse / (drift + direct))


def _sweep(
    up: np.ndarray,
    down: np.ndarray,
    w_down: np.ndarray,
    w_up: np.ndarray,
    amplitudes: np.ndarray,
    usable: np.ndarray,
    drift_weight: float,
    aps: int,
) -> tuple[np.ndarray, ...]:
    """Take a few descent steps on w_dl, then on w_ul, then on sqrt(p / budget). Returns the three, and log H."""
    arrivals = amplitudes * np.abs(w_up @ up.conj().mT)
    rho = arrivals / (total(arrivals) + TINY)
    w_down, _ = steer(norm_of_costs((drift_weight + rho) * rho, 1), down, w_down, STEPS, aps)
    noise = 1 / (squared(w_down @ down.conj().mT) + TINY)

    def of_gains(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        magnitudes = np.sqrt(gains)
        value, slope = _log_h(amplitudes * magnitudes, noise, drift_weight)
        return value, slope * amplitudes / (2 * magnitudes)

    w_up, value = steer(of_gains, up, w_up, STEPS)

    # In these units of a_k, log H curves alike for all clients, however unequal their channels.
    reach = np.abs(w_up @ up.conj().mT) + TINY
    units = total(amplitudes * reach) * np.sqrt(np.exp(value) / noise)

    def of_arrivals(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, slope = _log_h(x * units, noise, drift_weight)
        return value, slope * units

    x, value = descend(of_arrivals, amplitudes * reach / units, STEPS, ceiling=usable * reach / units)
    return w_down, w_up, x * units / reach, value
