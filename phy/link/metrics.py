"""The figures of a sum: what the server knows of it, and what an observer adds who holds the truth."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy.beams import objective
from phy.energy import sum_of_squares
from phy.errors import InputError
from phy.link.reassembly import Reassembly
from phy.schemes.base import Scheme
from phy.settings import BeamSettings
from phy.units import EXACT_DB, ratio_db

ROUNDING = 1e-12
"""An error under this share of the energy that was carried is float32's rounding: the link was exact."""


def energy(values: Tensor) -> Tensor:
    """The sum of squares of each row, in float64."""
    if values.ndim > 1:
        return torch.stack([energy(row) for row in values])
    return torch.tensor(sum_of_squares(values), dtype=torch.float64, device=values.device)


@dataclass(frozen=True)
class CopyErrors:
    """The predicted errors in the clients' copies of the model from which their updates start."""

    mse: np.ndarray
    """Each copy's predicted error, per complex symbol: [clients]."""
    echoed: bool
    """Whether the copies go back up in the sum, with their errors."""


@dataclass(frozen=True)
class Sum:
    """One over-the-air sum: the estimate [d], each client's weight [clients], and the predicted error."""

    estimate: Tensor
    intended: np.ndarray
    """The weights of all scheduled clients, summing to 1: [clients]."""
    target_weights: np.ndarray
    """The weights of the clients that were ordered to send, summing to 1: [clients]."""
    transmitted: np.ndarray
    """Which clients transmitted: [clients] bool."""
    gains: np.ndarray
    """Each client's actual weight in the estimate: [clients]. NaN where it is not known."""
    predicted_error: float | None
    """The error's squared norm, as the receiver expects it. None if it expects none in the estimate's units."""
    estimated_nmse_db: float | None
    """The NMSE that the check values show."""
    noise: float | None
    """The receiver's noise in the estimate, per complex symbol."""
    objective_h: float | None
    """H, the bound that the joint design minimises."""

    @property
    def figures(self) -> dict[str, Any]:
        """What the server knows of the sum, under the names in a round's record."""
        gains, known = self.gains, bool(np.isfinite(self.gains).all())
        return {
            "estimated_nmse_db": self.estimated_nmse_db,
            "missing_weight": float(self.intended[~self.transmitted].sum()),
            "objective_h": self.objective_h,
            "uplink_noise": self.noise,
            "participants": np.flatnonzero(self.transmitted).tolist(),
            "intended_weights": self.intended.tolist(),
            "client_weights": gains.tolist() if known else None,
            "effective_clients": float(gains.sum() ** 2 / ((gains**2).sum() or 1)) if known else None,
        }


def summarise(
    received: Reassembly,
    estimate: Tensor,
    intended: np.ndarray,
    copies: CopyErrors | None,
    beams: BeamSettings,
) -> Sum:
    """Collect what the server knows of a sum. estimate: the received values, less the model if it came up in them."""
    senders, symbols = received.segmentation.senders, len(estimate) / 2
    target_weights, gains = np.zeros_like(intended), np.zeros_like(intended)
    transmitted = np.zeros(len(intended), bool)
    target_weights[senders] = intended[senders] / intended[senders].sum()
    gains[senders], transmitted[senders] = received.gains * received.transmitted, received.transmitted
    noise, known = float(received.noise[0]), bool(np.isfinite(gains).all())
    echo, objective_h = 0.0, None
    if copies:
        if copies.echoed:
            echo = float(target_weights**2 @ copies.mse)
        if known and np.isfinite(noise + copies.mse).all():
            objective_h = (
                beams.smoothness * symbols * float(objective(gains, copies.mse, noise, beams.drift_weight))
            )
    predicted, checked = (symbols * (float(mse) + echo) for mse in (received.mse[0], received.checked_mse))
    signal = float(energy(estimate)) - checked
    return Sum(
        estimate,
        intended,
        target_weights,
        transmitted,
        gains,
        predicted if np.isfinite(predicted) else None,
        ratio_db(checked, signal) if signal > 0 else None,
        noise if np.isfinite(noise) else None,
        objective_h,
    )


def decoded_sum(
    scheme: Scheme | None,
    received: Reassembly,
    length: int,
    weights: np.ndarray,
    model: Tensor | None,
    copies: CopyErrors | None,
    beams: BeamSettings,
) -> Sum:
    """Unscramble the received values, apply the scheme's `decode`, and summarise the sum [length].

    scheme: None skips the `decode`. weights: of all scheduled clients. model: subtracted, if whole models came up.
    """
    values = received.values(0)
    estimate = scheme.decode(values.clone()) if scheme else values
    if not isinstance(estimate, Tensor) or estimate.shape != (length,):
        raise InputError(f"the scheme's `decode` must return a tensor of {length} values")
    if not estimate.isfinite().all():
        raise InputError("the scheme's `decode` returned NaN or infinite values")
    changed, estimate = not torch.equal(estimate, values), estimate.to(values)
    summed = summarise(
        received, estimate if model is None else estimate - model, weights / weights.sum(), copies, beams
    )
    if changed:  # the receiver's errors are in other units than the estimate
        return replace(summed, predicted_error=None, estimated_nmse_db=None)
    return summed


class Truth:
    """What the clients really had to send, to measure a sum's error by. No receiver or check sees it."""

    def __init__(
        self, clients: np.ndarray, rows: Tensor, known: np.ndarray, model: Tensor | None = None
    ) -> None:
        """rows: [len(clients), d]. known: [all clients] bool, whose rows are real. model: what travels with them."""
        self.clients, self.rows, self.known = clients, rows, known
        self._model_norm = 0.0 if model is None else float(energy(model).sqrt())

    def mean(self, weights: np.ndarray) -> Tensor:
        """The exact mean [d] under weights [all clients]."""
        return torch.from_numpy(weights[self.clients] / (weights.sum() or 1)).to(self.rows) @ self.rows

    def knows(self, weights: np.ndarray) -> bool:
        """Whether the true rows of all clients with a weight are known."""
        return bool(weights.any() and self.known[weights > 0].all())

    def nmse_db(self, estimate: Tensor, weights: np.ndarray) -> float | None:
        """An estimate's error against the mean with these weights. None where that is unknown."""
        if not self.knows(weights):
            return None
        mean = self.mean(weights)
        error, signal = float(energy(estimate - mean)), float(energy(mean))
        return (
            EXACT_DB if error <= ROUNDING * (signal**0.5 + self._model_norm) ** 2 else ratio_db(error, signal)
        )


def errors_of(summed: Sum, truth: Truth | None) -> dict[str, float | None]:
    """A sum's measured and predicted NMSE. truth: None where the clients' rows stay on their hosts."""
    senders = summed.intended * summed.transmitted
    return {
        "uplink_nmse_db": truth.nmse_db(summed.estimate, summed.intended) if truth else None,
        "senders_nmse_db": truth.nmse_db(summed.estimate, senders) if truth else None,
        "predicted_nmse_db": _predicted_db(summed, truth),
    }


def _predicted_db(summed: Sum, truth: Truth | None) -> float | None:
    """The predicted error over the same mean as the measured one, with the part of the clients that are missing.

    It is unknown where the scheme left clients out, since its own prediction need not cover them.
    """
    if summed.predicted_error is None or not summed.transmitted[summed.target_weights > 0].all():
        return None
    if truth is None:  # the estimate's own energy stands in, which says nothing of those who are missing
        signal = float(energy(summed.estimate)) - summed.predicted_error
        usable = summed.predicted_error and signal > 0 and summed.transmitted[summed.intended > 0].all()
        return ratio_db(summed.predicted_error, signal) if usable else None
    wanted = truth.mean(summed.intended if truth.knows(summed.intended) else summed.target_weights)
    lost = float(energy(truth.mean(summed.target_weights) - wanted))
    return ratio_db(summed.predicted_error + lost, float(energy(wanted)))
