"""What a round gave, measured against the truth that the controller holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy.beams import objective
from phy.link.segmentation import Delivery
from phy.schemes.transfer import RoundCosts
from phy.seams.air import client_name
from phy.settings import BeamSettings
from phy.units import ratio_db, to_db

DROWNED_DB = 10
"""Above this predicted NMSE, the round's notes name the weakest client."""


def energy(values: Tensor) -> Tensor:
    """The sum of squares of each row, in float64."""
    return torch.linalg.vector_norm(values, dim=-1, dtype=torch.float64).square()


@dataclass(frozen=True)
class Broadcast:
    model: Tensor
    copies: Tensor
    reached: np.ndarray
    mse: np.ndarray | None = None
    """[clients]: predicted, per complex symbol. None for the ideal downlink."""


@dataclass(frozen=True)
class Aggregate:
    estimate: Tensor
    """[d]: the weighted mean of the updates, as received."""
    target: Tensor
    """[d]: the exact weighted mean over those who sent."""
    weights: np.ndarray
    """[clients]: each one's actual weight in the estimate, as far as the receiver knows."""
    status: list[str]
    """For each client `sent`, or why not."""
    predicted_error: float | None
    """The squared norm of estimate - target that the receiver expects."""
    metrics: dict[str, Any]


def summarise(
    estimate: Tensor,
    updates: Tensor,
    intended: np.ndarray,
    senders: np.ndarray,
    status: list[str],
    delivery: Delivery,
    broadcast: Broadcast | None,
    ledger: RoundCosts,
    attempts: int,
    beams: BeamSettings,
    whole_models: bool,
) -> Aggregate:
    shares, weights = np.zeros((2, len(intended)))
    shares[senders], weights[senders] = intended[senders] / intended[senders].sum(), delivery.gains
    target = (torch.from_numpy(shares).to(updates) @ updates).to(estimate)
    signal, size = float(energy(target)), len(target)
    predicted = float(delivery.mse[0]) * size / 2
    downlink_nmse_db = objective_h = None
    if broadcast and broadcast.mse is not None:
        errors = energy(broadcast.copies[broadcast.reached] - broadcast.model).cpu().numpy()
        downlink_nmse_db = ratio_db(float(errors.max()), float(energy(broadcast.model)))
        if downlink_nmse_db > 0:
            worst = np.flatnonzero(broadcast.reached)[errors.argmax()]
            ledger.note(f"the copy of the model at {client_name(worst)} is more noise than model")
        if whole_models:  # the copies' noise comes back up
            predicted += float(shares**2 @ broadcast.mse) * size / 2
        if np.isfinite(delivery.noise[0]):
            bracket = objective(weights, broadcast.mse, float(delivery.noise[0]), beams.drift_weight)
            objective_h = beams.smoothness * size / 2 * float(bracket)
    predicted_nmse_db = ratio_db(predicted, signal) if np.isfinite(predicted) else None
    strength = delivery.transfers[0].strength if delivery.transfers else None
    if strength is not None and predicted_nmse_db is not None and predicted_nmse_db > DROWNED_DB:
        weakest = client_name(senders[strength.argmin()])
        ledger.note(f"the error is far above the signal; the weakest client is {weakest}")
    wanted = (torch.from_numpy(intended).to(updates) @ updates).to(estimate)
    known = broadcast is None or broadcast.reached[intended > 0].all()
    metrics = {
        "uplink_nmse_db": ratio_db(float(energy(estimate - wanted)), float(energy(wanted)))
        if known
        else None,
        "senders_nmse_db": ratio_db(float(energy(estimate - target)), signal),
        "missing_weight": float(intended[shares == 0].sum()),
        "predicted_nmse_db": predicted_nmse_db,
        "downlink_nmse_db": downlink_nmse_db,
        "objective_h": objective_h,
        "uplink_noise": float(delivery.noise[0]) if np.isfinite(delivery.noise[0]) else None,
        "downlink_noise": None if broadcast is None or broadcast.mse is None else broadcast.mse.tolist(),
        "participants": senders.tolist(),
        "client_status": status,
        "intended_weights": intended.tolist(),
        "client_weights": weights.tolist(),
        "effective_clients": float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0,
        "tx_power_dbm": to_db(float(ledger.client_power_mw.max())),
        "client_power_mw": ledger.client_power_mw.tolist(),
        "energy_mj": ledger.energy_mj,
        "pilot_energy_mj": ledger.pilot_energy_mj,
        "airtime_s": ledger.airtime_s,
        "pilot_airtime_s": ledger.pilot_airtime_s,
        "side_channel_bytes": ledger.side_channel_bytes,
        "attempts": attempts,
        "notes": list(ledger.notes),
        **ledger.metrics,
    }
    return Aggregate(
        estimate, target, weights, status, predicted if np.isfinite(predicted) else None, metrics
    )
