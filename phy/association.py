"""Pilot assignment and AP selection in a cell-free network: which pilot each client uses, and which APs serve it."""

from dataclasses import dataclass

import numpy as np

SWEEPS = 6
"""The most passes over all clients in `by_interference`."""


@dataclass(frozen=True)
class Association:
    """The pilot of each client, and the APs that serve it."""

    pilot: np.ndarray
    """The index of each client's pilot: [clients]."""
    serve: np.ndarray
    """Whether each AP serves each client: [clients, aps]."""


def scalable(gain: np.ndarray, pilots: int, threshold: float) -> Association:
    """Assign pilots and APs by Bjornson and Sanguinetti's scheme. gain: [clients, aps], and threshold: linear.

    Clients join in turn, each on the pilot with the least power at its best AP, its master. An AP that is
    nobody's master on a pilot serves that pilot's strongest client, if within `threshold` of its master.
    """
    master = gain.argmax(1)
    pilot, load = np.zeros(len(gain), int), np.zeros((pilots, gain.shape[1]))
    for client in range(len(gain)):
        pilot[client] = client if client < pilots else load[:, master[client]].argmin()
        load[pilot[client]] += gain[client]
    serve = np.zeros(gain.shape, bool)
    for index in np.unique(pilot):
        shared = gain[pilot == index]
        serve[pilot == index] = _serving(shared, shared, threshold)
    return Association(pilot, serve)


def _serving(gain: np.ndarray, claim: np.ndarray, threshold: float) -> np.ndarray:
    """Which APs serve the clients of one pilot: [clients, aps].

    Each client has its best AP. Any other AP serves the client with the highest `claim` on it, within `threshold`.
    """
    mastered = np.arange(gain.shape[1]) == gain.argmax(1)[:, None]
    best = np.arange(len(gain))[:, None] == claim.argmax(0)
    return mastered | (best & ~mastered.any(0) & (gain >= threshold * gain.max(1, keepdims=True)))


@dataclass(frozen=True)
class OperatingPoint:
    """The powers and the receiver for which an association's error is computed."""

    data: float
    """A client's data power over the noise, per subcarrier."""
    pilot: float
    """A pilot's energy over the noise."""
    antennas: int
    unbiased: bool
    """Whether the receiver is whitened, unbiased MRC, and not plain MRC."""


def by_interference(gain: np.ndarray, pilots: int, threshold: float, load: OperatingPoint) -> Association:
    """Improve on `scalable` by moving clients between pilots and APs while the closed-form error falls.

    An AP still serves one client a pilot, besides those that it is master of. The error is that of
    uncorrelated antennas, where it is a sum over pilots, so a move costs two small evaluations.
    """
    pilot = scalable(gain, pilots, threshold).pilot
    received = 1 + load.data * gain.sum(0)

    def judge(members: np.ndarray) -> tuple[float, np.ndarray]:
        return (
            _best_service(gain[members], received, threshold, load) if members.any() else (0.0, members[:0])
        )

    errors = [judge(pilot == index)[0] for index in range(pilots)]
    for _ in range(SWEEPS if pilots < len(gain) else 0):
        moved = False
        for client in np.argsort(gain.sum(1)):
            home, alone = pilot[client], np.arange(len(gain)) == client
            without = judge((pilot == home) & ~alone)[0]
            joined = {index: judge((pilot == index) | alone)[0] for index in range(pilots) if index != home}
            target = min(joined, key=lambda index: joined[index] - errors[index], default=None)
            if target is not None and without + joined[target] < 0.999 * (errors[home] + errors[target]):
                pilot[client], errors[home], errors[target], moved = target, without, joined[target], True
        if not moved:
            break
    serve = np.zeros(gain.shape, bool)
    for index in np.unique(pilot):
        serve[pilot == index] = judge(pilot == index)[1]
    return Association(pilot, serve)


def _best_service(
    gain: np.ndarray, received: np.ndarray, threshold: float, load: OperatingPoint
) -> tuple[float, np.ndarray]:
    """Try a few choices of serving APs for one pilot's clients. Returns the lowest error, and that choice.

    received: each AP's total received power over the noise, [aps].
    """
    observed = gain.sum(0) + 1 / load.pilot
    worth = gain**2 / (observed * received)
    total = worth.sum(1, keepdims=True).clip(1e-300)
    claims = [gain] if len(gain) == 1 else [gain, worth / total, worth / total / total]
    options = [_serving(gain, claim, threshold) for claim in claims]
    errors = [_error(gain, serve, observed, received, load) for serve in options]
    return min(errors), options[int(np.argmin(errors))]


def _error(
    gain: np.ndarray, serve: np.ndarray, observed: np.ndarray, received: np.ndarray, load: OperatingPoint
) -> float:
    """The closed-form MSE of MRC for one pilot's clients, with unit weights and independent unit symbols.

    AP l combines with its pilot observation times one number. observed: that observation's power, [aps].
    """
    shapes = serve * gain / observed / (received if load.unbiased else 1)
    if load.unbiased:
        try:
            weights = np.linalg.solve(load.antennas * gain @ shapes.T, np.ones(len(gain)))
        except np.linalg.LinAlgError:
            return np.inf
    else:  # each client at its own full gain: the paper's weights would reward drowning out a weak one
        weights = 1 / (load.antennas * (shapes * gain).sum(1)).clip(1e-100)
    filters = weights @ shapes
    bias = load.antennas * gain @ filters - 1
    return float(bias @ bias + load.antennas * (filters**2 * observed * received).sum() / load.data)


def associate(
    rule: str, gain: np.ndarray, pilots: int, threshold: float, load: OperatingPoint
) -> Association:
    """Assign pilots and APs by the rule that `network.association` names."""
    if rule == "interference":
        return by_interference(gain, pilots, threshold, load)
    chosen = scalable(gain, pilots, threshold)
    return Association(chosen.pilot, chosen.serve | (rule == "all"))
