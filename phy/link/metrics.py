"""The figures of a sum: what the server knows of it, and what an observer adds who holds the truth."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy.beams import objective
from phy.link.reassembly import Reassembly
from phy.settings import BeamSettings
from phy.units import EXACT_DB, ratio_db

ROUNDING = 1e-12
"""An error under this share of the energy that was carried is float32's rounding: the link was exact."""


def energy(values: Tensor) -> Tensor:
    """The sum of squares of each row, in float64."""
    if values.ndim > 1:  # a row at a time, since each is converted
        return torch.stack([energy(row) for row in values])
    return torch.linalg.vector_norm(values, dtype=torch.float64).square()


def is_seen(rows: Tensor) -> bool:
    """Rows that stay on the clients' hosts are NaN here."""
    return not rows[0, 0].isnan()


@dataclass(frozen=True)
class Broadcast:
    model: Tensor
    copies: Tensor | None
    """[clients, d]. They and the model are kept only where they go back up."""
    mse: np.ndarray | None = None
    """[clients]: predicted, per complex symbol. None for exact copies."""


@dataclass(frozen=True)
class Aggregate:
    """What `link.aggregate` returns."""

    estimate: Tensor
    """[d]: the weighted mean of the updates, as received."""
    target: Tensor
    """[d]: the exact weighted mean over those who sent. NaN where their updates stay on their hosts."""
    weights: np.ndarray
    """[clients]: each one's actual weight in the estimate. NaN for a sender whose scheme reports no gains."""
    status: list[str]
    """For each client `sent`, or why not."""
    predicted_error: float | None
    """The squared norm of the error that the receiver expects."""
    metrics: dict[str, Any]
    beside: dict[str, Tensor]
    """The weighted means of what was sent beside the updates."""


@dataclass(frozen=True)
class Sum:
    """All that the server knows of one."""

    estimate: Tensor
    intended: np.ndarray
    """[clients]: the weights of all that were scheduled, summing to 1."""
    due: np.ndarray
    """[clients]: the same over those that were ordered to send."""
    transmitted: np.ndarray
    """[clients] bool"""
    gains: np.ndarray
    """[clients]; NaN where they are not known."""
    predicted_error: float | None
    """The error's squared norm, as the receiver expects it. None if it expects none in the estimate's units."""
    figures: dict[str, Any]


def summarise(
    received: Reassembly,
    estimate: Tensor,
    intended: np.ndarray,
    broadcast: Broadcast | None,
    beams: BeamSettings,
) -> Sum:
    """estimate: of the received values, less the model if the broadcast's copies came back up in them."""
    senders, symbols = received.order.senders, len(estimate) / 2
    due, gains, transmitted = np.zeros_like(intended), np.zeros_like(intended), np.zeros(len(intended), bool)
    due[senders] = intended[senders] / intended[senders].sum()
    gains[senders], transmitted[senders] = received.gains * received.transmitted, received.transmitted
    noise, known = float(received.noise[0]), bool(np.isfinite(gains).all())
    echo, objective_h = 0.0, None
    if broadcast and broadcast.mse is not None:
        if broadcast.copies is not None:
            echo = float(due**2 @ broadcast.mse)
        if known and np.isfinite(noise + broadcast.mse).all():
            objective_h = (
                beams.smoothness * symbols * float(objective(gains, broadcast.mse, noise, beams.drift_weight))
            )
    predicted, checked = (symbols * (float(mse) + echo) for mse in (received.mse[0], received.checked_mse))
    signal = float(energy(estimate)) - checked
    figures = {
        "estimated_nmse_db": ratio_db(checked, signal) if signal > 0 else None,
        "missing_weight": float(intended[~transmitted].sum()),
        "objective_h": objective_h,
        "uplink_noise": noise if np.isfinite(noise) else None,
        "participants": np.flatnonzero(transmitted).tolist(),
        "intended_weights": intended.tolist(),
        "client_weights": gains.tolist() if known else None,
        "effective_clients": float(gains.sum() ** 2 / ((gains**2).sum() or 1)) if known else None,
    }
    return Sum(
        estimate, intended, due, transmitted, gains, predicted if np.isfinite(predicted) else None, figures
    )


class Truth:
    """What the clients had to send. No receiver, check or scheduler sees it."""

    def __init__(self, rows: Tensor, trained: np.ndarray, model: Tensor | None = None) -> None:
        """rows: [clients, d]. trained: [clients] bool, whose rows are known. model: what travels with them."""
        self.rows, self.seen = rows, is_seen(rows)
        self.trained = trained & self.seen
        self._beside = 0.0 if model is None else float(energy(model).sqrt())

    def mean(self, weights: np.ndarray) -> Tensor:
        if not self.seen:
            return self.rows[0]
        return torch.from_numpy(weights / (weights.sum() or 1)).to(self.rows) @ self.rows

    def knows(self, weights: np.ndarray) -> bool:
        return bool(weights.any() and self.trained[weights > 0].all())

    def nmse_db(self, estimate: Tensor, weights: np.ndarray) -> float | None:
        """Against the mean with these weights. None where that is unknown."""
        if not self.knows(weights):
            return None
        mean = self.mean(weights)
        error, signal = float(energy(estimate - mean)), float(energy(mean))
        return EXACT_DB if error <= ROUNDING * (signal**0.5 + self._beside) ** 2 else ratio_db(error, signal)

    def figures(self, summed: Sum) -> dict[str, float | None]:
        """The predicted error is over the same mean as the measured one, and also counts those who are missing.

        It is unknown where the scheme left clients out, since its own prediction need not cover them.
        """
        predicted_db = None
        if not self.seen:  # the estimate's own energy stands in, which says nothing of those who are missing
            signal = float(energy(summed.estimate)) - (summed.predicted_error or np.inf)
            if summed.predicted_error and signal > 0 and summed.transmitted[summed.intended > 0].all():
                predicted_db = ratio_db(summed.predicted_error, signal)
        elif summed.predicted_error is not None and summed.transmitted[summed.due > 0].all():
            wanted = self.mean(summed.intended if self.knows(summed.intended) else summed.due)
            lost = float(energy(self.mean(summed.due) - wanted))
            predicted_db = ratio_db(summed.predicted_error + lost, float(energy(wanted)))
        return {
            "uplink_nmse_db": self.nmse_db(summed.estimate, summed.intended),
            "senders_nmse_db": self.nmse_db(summed.estimate, summed.intended * summed.transmitted),
            "predicted_nmse_db": predicted_db,
        }
