"""Mean gains and error of the combiners v_l = F_l sum_n a_nl hhat_nl, in correlated Rayleigh fading.

Client m sends b_m x_m. With Q_l = E[v_l v_l^H] and K_ml = E[h_ml v_l^H], per complex symbol:

    g_m = b_m sum_l tr K_ml
    MSE = mean |sum_m (g_m - q_m) x_m|^2 + sum_m b_m^2 mean |x_m|^2 sum_l tr(Q_l R_ml) + noise sum_l tr Q_l
"""

from dataclasses import dataclass

import numpy as np

from phy.estimation import Estimator, hermitian, trace
from phy.seams.phy import Combiner


@dataclass(frozen=True)
class Prediction:
    """A combiner's mean gains, and the terms of its error per complex symbol."""

    gains: np.ndarray
    """g, each client's mean gain: [clients]."""
    fading: np.ndarray
    """The error that the fading of each client's signal causes: [clients]."""
    noise: float
    """The error that the receivers' noise causes."""

    @property
    def variance(self) -> float:
        """The MSE without its bias."""
        return float(self.fading.sum() + self.noise)


def predict(
    estimator: Estimator, combiner: Combiner, amplitudes: np.ndarray, energy: np.ndarray
) -> Prediction:
    """A combiner's mean gains and error. amplitudes: b, and energy: mean |x|^2, both [clients]."""
    covariance = combiner_covariance(estimator, combiner)
    gains = amplitudes * np.einsum("nlaa->n", channel_covariance(estimator, combiner))
    fading = amplitudes**2 * energy * inner(estimator.correlation, covariance).real
    return Prediction(gains, fading, estimator.noise_mw * trace(covariance).sum())


def combiner_covariance(estimator: Estimator, combiner: Combiner) -> np.ndarray:
    """Q, the covariance of each AP's combining vector: [aps, antennas, antennas]."""
    alone, covariance = abs(combiner.weights) ** 2, np.zeros_like(estimator.correlation[0])
    for members in estimator.sharers:
        weights, alone[members] = combiner.weights[members], 0
        covariance += weigh(weights, estimator.matrices[members]) @ weigh(
            weights.conj(), estimator.cross[members]
        )
    covariance += weigh(alone, estimator.covariance)
    return (
        covariance
        if combiner.filters is None
        else combiner.filters @ covariance @ hermitian(combiner.filters)
    )


def channel_covariance(estimator: Estimator, combiner: Combiner) -> np.ndarray:
    """K, the covariance of each channel with its AP's combining vector: [clients, aps, antennas, antennas]."""
    covariance = combiner.weights.conj()[..., None, None] * estimator.overlap
    for members in estimator.sharers:
        summed = weigh(combiner.weights[members], estimator.matrices[members])
        covariance[members] = estimator.correlation[members] @ hermitian(summed)
    return covariance if combiner.filters is None else covariance @ hermitian(combiner.filters)


def weigh(weights: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Sum over clients, sum_n weights_nl matrices_nl: [clients, aps] and [clients, aps, a, b] -> [aps, a, b]."""
    return np.einsum("nl,nlab->lab", weights, matrices)


def inner(each: np.ndarray, one: np.ndarray) -> np.ndarray:
    """The inner products sum_l tr(each_nl one_l^H): [clients, aps, a, b] and [aps, a, b] -> [clients]."""
    return each.reshape(len(each), -1) @ one.conj().ravel()


def served_gain(estimator: Estimator) -> np.ndarray:
    """Each client's mean gain to the APs that serve it, the paper's c_n = sum_l serve_nl tr R_nl: [clients]."""
    return (estimator.serve * trace(estimator.correlation)).sum(1)


def paper_constants(estimator: Estimator) -> dict[str, float]:
    """The constants gamma, gamma~, kappa and kappa~ of Sifaou and Li's bound, as `bounds.MrcUplink` takes them."""
    c = served_gain(estimator)
    flat = estimator.correlation.reshape(len(c), -1)

    def largest_overlap(matrices: np.ndarray) -> float:
        served = (estimator.serve[..., None, None] * matrices).reshape(len(c), -1)
        return float(((served @ flat.conj().T).real / c[:, None] ** 2).max())

    return {
        "gamma": largest_overlap(estimator.correlation),
        "gamma_tilde": largest_overlap(estimator.error),
        "kappa": float(np.mean(1 / c)),
        "kappa_tilde": float(np.mean((estimator.serve * trace(estimator.error)).sum(1) / c**2)),
    }
