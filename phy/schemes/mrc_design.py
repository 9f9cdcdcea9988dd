"""Unbiased MRC from long-term statistics: weights, whitening filters and client powers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from phy.estimation import Estimator, hermitian, trace
from phy.seams.phy import Combiner
from phy.theory.closed_form import combiner_covariance, inner

POWER_STEPS = 12
"""The most iterations of power control."""
CONTAMINATION_LIMIT = 10
"""Separating the clients on a shared pilot may raise the error by this factor, and no more."""


@dataclass(frozen=True)
class Goal:
    """The inputs of an MRC design: the channel's statistics, the target weights and the symbols' energies."""

    estimator: Estimator
    weights: np.ndarray
    """q, each client's target weight: [clients]."""
    energy: np.ndarray
    """Each client's mean |x|^2: [clients]."""
    whiten: bool

    @cached_property
    def served_overlap(self) -> np.ndarray:
        """The matrices serve_nl R_nl T_nl^H, as one row for each client. `design` forms G's diagonal from them."""
        return (self.estimator.serve[..., None, None] * self.estimator.overlap).reshape(len(self.weights), -1)


@dataclass(frozen=True)
class MrcDesign:
    """The clients' powers and the combiner of an MRC design, with its predicted error."""

    powers: np.ndarray
    """b^2, each client's squared amplitude: [clients]."""
    combiner: Combiner
    mse: float
    balance: np.ndarray
    """For each client, the error that more power would save it, over the error that it would add for all.

    It is [clients], and 1 at an optimum.
    """


def design(goal: Goal, powers: np.ndarray, separate: bool = True) -> MrcDesign:
    """The unbiased combiner for these powers, with its error.

    It solves G conj(w) = q / b, with G[m, n] = [same pilot] sum_l serve_nl tr(R_ml (F_l T_nl)^H). F_l is the inverse
    of Y_l, the covariance of all that AP l receives, or I without whitening. Without `separate`, G is taken as
    diagonal, which leaves the bias of shared pilots in.
    """
    estimator, load = goal.estimator, powers * goal.energy
    correlation = estimator.correlation
    received = np.tensordot(load, correlation, 1) + estimator.noise_mw * np.eye(correlation.shape[-1])
    filters = np.linalg.inv(received) if goal.whiten else None
    wanted = goal.weights / np.sqrt(powers)
    shape = np.broadcast_to(np.eye(correlation.shape[-1]), received.shape) if filters is None else filters
    solution = wanted / (goal.served_overlap @ shape.conj().ravel())
    for members in estimator.sharers if separate else ():
        served = (estimator.serve[members, :, None, None] * (shape @ estimator.matrices[members])).reshape(
            len(members), -1
        )
        solution[members] = solve_scaled(
            correlation[members].reshape(len(members), -1) @ served.conj().T, wanted[members]
        )
    combiner = Combiner(estimator.serve * solution.conj()[:, None], filters)
    covariance = combiner_covariance(estimator, combiner)
    fading = load * inner(correlation, covariance).real
    mse = float(fading.sum() + estimator.noise_mw * trace(covariance).sum())
    # Each client's share of the error: exact for whitened weights with all APs serving, and close otherwise.
    share = abs(solution * wanted) if goal.whiten else _own_error(estimator, combiner, received)
    return MrcDesign(powers, combiner, mse, share * (mse / share.sum()) / fading)


def control_power(goal: Goal, budgets: np.ndarray) -> MrcDesign:
    """Search for the clients' powers of least error within `budgets`, by moving each towards a `balance` of 1."""
    best = current = design(goal, budgets)
    for _ in range(POWER_STEPS):
        powers = np.minimum(current.powers * current.balance.clip(1e-3, 1e3) ** 0.7, budgets)
        previous, current = current, design(goal, powers / (powers / budgets).max())
        best = min(best, current, key=lambda candidate: candidate.mse)
        if abs(current.mse / previous.mse - 1) < 2e-3:
            break
    return best


def contaminated(goal: Goal, powers: np.ndarray) -> bool:
    """Whether clients on one pilot look too much alike to be told apart, as they do at a single station."""
    if not goal.estimator.sharers:
        return False
    try:
        return not design(goal, powers).mse < CONTAMINATION_LIMIT * design(goal, powers, separate=False).mse
    except np.linalg.LinAlgError:
        return True


def solve_scaled(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve matrix x = target, for a matrix whose diagonal spans many orders of magnitude."""
    scale = abs(matrix.diagonal()) ** -0.5
    scaled = scale[:, None] * matrix * scale
    if np.linalg.cond(scaled) > 1e10:
        raise np.linalg.LinAlgError("the clients' channels are linearly dependent")
    return scale * np.linalg.solve(scaled, scale * target)


def _own_error(estimator: Estimator, combiner: Combiner, received: np.ndarray) -> np.ndarray:
    """The part of the error that passes through each client's own term of an unwhitened combiner: [clients]."""
    weighted = abs(combiner.weights[..., None, None]) ** 2 * estimator.covariance
    return inner(weighted, hermitian(received)).real
