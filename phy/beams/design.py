"""The public `design_beams`: it checks its arguments, runs one of the four beam designs, and rates the result."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from phy.beams.joint import Beams, joint_beams, objective
from phy.beams.links import downlink_beam, require_channels, uplink_beam
from phy.beams.multicast import power_gains
from phy.errors import InputError
from phy.streams import stream

DESIGNS = ("unbiased", "joint", "separate", "random")
MAX_ENTRIES = 2**24
"""The limit on bands x clients x antennas."""
MAX_UNKNOWNS = 2**20
"""The limit on bands x (clients + antennas). Each starting point of a search holds that many numbers."""
RANGE = 1e30
"""Noises, budgets and channel amplitudes other than zero lie within this factor of 1."""


@dataclass(frozen=True)
class Design(Beams):
    """The beams and powers of a design, and what they achieve. For 2-D channels, no field has the axis of bands."""

    weights: np.ndarray
    """rho, [bands, clients]: each client's actual share of the aggregate."""
    effective_clients: np.ndarray
    """The effective number of clients, 1 / sum rho^2: [bands]."""
    objective: np.ndarray
    """What the joint design minimises, [bands]: a bound on the loss that the links' noise adds in a round.

    The bound H of Zhang et al. is L D / 2 times this, for a loss of smoothness L and a model of D values.
    """
    silenced: tuple[int, ...]
    """The clients that have no share in any band."""


def design_beams(
    design: str,
    *,
    uplink: ArrayLike,
    downlink: ArrayLike,
    uplink_noise: float,
    downlink_noise: ArrayLike,
    uplink_budget: ArrayLike,
    downlink_budget: float,
    drift_weight: float = 0.25,
    weights: ArrayLike | None = None,
    aps: int = 1,
    seed: int = 0,
) -> Design:
    """Design the downlink beam, the uplink beam and the clients' powers. A link's gain is conj(h) @ w.

    design: unbiased, joint, separate or random.
    uplink, downlink: channels, [clients, antennas] or [bands, clients, antennas].
    uplink_noise, downlink_noise: variances per complex symbol; the downlink's may be one a client.
    uplink_budget: the limit on p, for all clients or for each. downlink_budget: each AP's limit on |w_dl|^2.
        Both limit the mean over bands.
    drift_weight: c in the bound H that `joint` minimises. It is x / (1 - x) for x = 2 eta J L, with the learning rate
        eta, J local steps and the loss's smoothness L.
    weights: the clients' data weights, equal by default. Only `unbiased` uses them.
    aps: the antennas form this many equal consecutive groups. seed: for `random`.
    """
    if not isinstance(design, str) or design not in DESIGNS:
        raise InputError(f"design must be one of {', '.join(DESIGNS)}, not {design!r}")
    up, down = _channels("uplink", uplink), _channels("downlink", downlink)
    if up.shape != down.shape:
        raise InputError(f"uplink has shape {up.shape} and downlink {down.shape}: they must agree")
    banded, (clients, antennas) = up.ndim == 3, up.shape[-2:]
    up, down = up.reshape(-1, clients, antennas), down.reshape(-1, clients, antennas)
    up_noise = float(_positive("uplink_noise", uplink_noise))
    down_noise = _positive("downlink_noise", downlink_noise, clients)
    up_budgets = _positive("uplink_budget", uplink_budget, clients, or_else=np.inf)
    down_budget = float(_positive("downlink_budget", downlink_budget))
    drift = float(_positive("drift_weight", drift_weight, or_else=0))
    shares = _positive("weights", 1 if weights is None else weights, clients, or_else=0)
    if not isinstance(aps, Integral) or aps < 1 or antennas % aps:
        raise InputError(f"aps must be a whole number that divides the {antennas} antennas, not {aps!r}")
    if not isinstance(seed, Integral):
        raise InputError(f"seed must be a whole number, not {seed!r}")
    shares, aps = shares / shares.sum(), int(aps)

    if design == "joint":
        beams = joint_beams(up, down, up_noise, down_noise, up_budgets, down_budget, drift, aps)
    else:
        needed = (shares > 0) | (design != "unbiased")
        require_channels(up, needed, "uplink", design)
        require_channels(down, needed, "downlink", design)
        rng = stream(seed, "beams")
        beams = Beams(
            downlink_beam(design, down, (drift + shares) * shares * down_noise, down_budget, aps, rng),
            *uplink_beam(design, up, shares, up_budgets, rng),
        )

    arrivals = np.sqrt(beams.powers * power_gains(up, beams.uplink))
    rho = arrivals / arrivals.sum(-1, keepdims=True)
    copy_noise = down_noise / np.where(rho > 0, power_gains(down, beams.downlink), 1)
    bracket = objective(rho, copy_noise, up_noise / arrivals.sum(-1) ** 2, drift)
    band = slice(None) if banded else 0
    return Design(
        downlink=beams.downlink[band],
        uplink=beams.uplink[band],
        powers=beams.powers[band],
        weights=rho[band],
        effective_clients=1 / np.sum(rho**2, -1)[band],
        objective=bracket[band],
        silenced=tuple(np.flatnonzero(~rho.any(0)).tolist()),
    )


def _numbers(name: str, value: ArrayLike, kinds: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in kinds:
        raise InputError(f"{name} must hold {'' if 'c' in kinds else 'real '}numbers, not {array.dtype}")
    return array


def _channels(name: str, value: ArrayLike) -> np.ndarray:
    h = _numbers(name, value, "iufc")
    if h.ndim not in (2, 3) or not h.size:
        raise InputError(f"{name} must be [clients, antennas] or [bands, clients, antennas], not {h.shape}")
    if h.size > MAX_ENTRIES or h[..., 0].size + h[..., 0, :].size > MAX_UNKNOWNS:
        raise InputError(
            f"{name} has shape {h.shape}: the limits are {MAX_ENTRIES:,} entries, "
            f"and {MAX_UNKNOWNS:,} for bands * (clients + antennas)"
        )
    h = h.astype(complex)
    peak = np.abs(h).max(-1)
    bad = np.unique(np.nonzero((peak != 0) & ~((peak >= 1 / RANGE) & (peak <= RANGE)))[-1])
    if bad.size:
        raise InputError(
            f"{name}: the channel of client {', '.join(map(str, bad))} is not finite, "
            f"or its amplitude is outside {1 / RANGE:g} to {RANGE:g}"
        )
    return h


def _positive(name: str, value: ArrayLike, clients: int = 0, or_else: float = np.nan) -> np.ndarray:
    """Check an argument that is one positive number, or one for each of `clients`.

    or_else: a further value that is allowed, though not for every client.
    """
    array = _numbers(name, value, "iuf").astype(float)
    if array.shape != () and (not clients or array.shape != (clients,)):
        each = f", or one for each of the {clients} clients" if clients else ""
        raise InputError(f"{name} must be one number{each}, not shape {array.shape}")
    special = array == or_else
    bad = ~(((array >= 1 / RANGE) & (array <= RANGE)) | special)
    if bad.any():
        raise InputError(f"{name} must be positive, from {1 / RANGE:g} to {RANGE:g}, not {array[bad][0]:g}")
    if clients and special.all():
        raise InputError(f"{name} cannot be {or_else:g} for every client")
    return np.broadcast_to(array, clients) if clients else array
