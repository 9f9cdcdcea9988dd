"""Channel estimation from known statistics, with shared pilots."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from phy.settings import Csi


def hermitian(matrices: np.ndarray) -> np.ndarray:
    """The conjugate transpose over the last two axes."""
    return matrices.conj().swapaxes(-1, -2)


def trace(matrices: np.ndarray) -> np.ndarray:
    """The real part of the trace over the last two axes."""
    return np.einsum("...aa->...", matrices).real


def members_of(labels: np.ndarray) -> list[np.ndarray]:
    """The indices that share each label, in the labels' order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


@dataclass(frozen=True)
class Estimator:
    """A linear channel estimator with its statistics, under correlated Rayleigh fading.

    hhat_nl = T_nl r_tl, where r_tl, of covariance Psi_tl, is what AP l observes of client n's group t.

    mmse      a group is a pilot: r = the sum of its channels + noise, T = R Psi^-1
    additive  a group is a client: r = h + an independent error of covariance C, T = I (the paper's eq. 9)
    perfect   a group is a client: r = h, T = I
    """

    correlation: np.ndarray
    """R, each link's correlation matrix: [clients, aps, antennas, antennas]."""
    serve: np.ndarray
    """Whether each AP serves each client: [clients, aps]."""
    pilot: np.ndarray
    """The index of each client's pilot: [clients]."""
    noise_mw: float
    pilot_noise: float
    """The noise power over a pilot's energy."""
    csi: Csi
    static: bool = False
    """Whether the fading is one draw for all rounds, so that nothing averages out to these statistics."""

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """The clients that each observation holds: those of one pilot under `mmse`, and else one client."""
        return members_of(self.pilot if self.csi == "mmse" else np.arange(len(self.pilot)))

    @cached_property
    def sharers(self) -> list[np.ndarray]:
        """The groups of clients that share a pilot."""
        return [members for members in self.groups if len(members) > 1]

    @cached_property
    def matrices(self) -> np.ndarray:
        """T, which turns an observation into an estimate: [clients, aps, antennas, antennas]."""
        if self.csi == "mmse":
            return self._mmse
        return np.broadcast_to(np.eye(self.correlation.shape[-1], dtype=complex), self.correlation.shape)

    @cached_property
    def error(self) -> np.ndarray:
        """The estimate's error covariance, C = R - R Psi^-1 R: [clients, aps, antennas, antennas]."""
        if self.csi == "perfect":
            return np.zeros_like(self.correlation)
        return self.correlation - self._known

    def shared_error(self, gram: np.ndarray) -> np.ndarray:
        """The covariance between the errors of clients that share a pilot, weighted by `gram`.

        sum over m != n of gram[m, n] E[e_m e_n^H], which is -R_m Psi^-1 R_n on one pilot: [aps, a, b].
        """
        total = np.zeros_like(self.correlation[0])
        for members in self.sharers:
            pairs = gram[np.ix_(members, members)] * (1 - np.eye(len(members)))
            total -= (self.matrices[members] @ np.tensordot(pairs, self.correlation[members], 1)).sum(0)
        return total

    @cached_property
    def cross(self) -> np.ndarray:
        """The observation's covariance with the estimate, E[r hhat^H] = Psi T^H: [clients, aps, antennas, antennas]."""
        return self.correlation + self.error if self.csi == "additive" else self.correlation

    @property
    def overlap(self) -> np.ndarray:
        """The channel's covariance with the estimate, E[h hhat^H] = R T^H: [clients, aps, antennas, antennas]."""
        return self._known if self.csi == "mmse" else self.correlation

    @property
    def covariance(self) -> np.ndarray:
        """The estimate's covariance, E[hhat hhat^H]: [clients, aps, antennas, antennas]."""
        return self._known if self.csi == "mmse" else self.cross

    @cached_property
    def _known(self) -> np.ndarray:
        return self._mmse @ self.correlation

    @cached_property
    def _mmse(self) -> np.ndarray:
        matrices = np.empty_like(self.correlation)
        noise = self.pilot_noise * np.eye(self.correlation.shape[-1])
        for members in members_of(self.pilot):
            shared = self.correlation[members]
            matrices[members] = shared @ np.linalg.inv(shared.sum(0) + noise)
        return matrices
