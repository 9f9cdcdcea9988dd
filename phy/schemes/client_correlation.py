"""How alike the clients' symbols are, as far as a receiver can tell.

A receiver's error depends on the symbols' correlation, and nobody reports that. So all pairs of clients are taken
to share one coefficient rho, which is read off the energy of what was received. With gains g and reported
energies E, a sum's energy is then

    (1 - rho) sum_k |g_k|^2 E_k  +  rho |sum_k g_k sqrt(E_k)|^2
"""

import numpy as np
from torch import Tensor

from phy.energy import mean_square


def extremes(gains: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """A weighted sum's energy at rho = 0 and at rho = 1: for independent symbols, and for identical ones.

    gains: [..., clients], and energy: each client's mean |x|^2, [clients]. Returns [..., 2].
    """
    return np.stack([abs(gains) ** 2 @ energy, abs(gains @ np.sqrt(energy)) ** 2], axis=-1)


def client_correlation(received: Tensor, expected: np.ndarray, clients: int) -> np.ndarray:
    """Estimate the clients' correlation rho from the received energy, and return (1 - rho, rho).

    expected: [2], the mean |received|^2 for independent symbols and for identical ones, noise included.
    """
    apart, alike = expected
    rho = 0.0
    if clients > 1 and abs(alike - apart) > 1e-9 * apart:
        rho = float(np.clip((mean_square(received) - apart) / (alike - apart), -1 / (clients - 1), 1))
    return np.array([1 - rho, rho])
