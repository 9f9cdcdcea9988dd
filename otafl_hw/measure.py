"""Measuring a link without training: its error, and the weight that each client really gets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import open_link
from phy.errors import InputError
from phy.link.metrics import Aggregate, energy
from phy.link.rounds import Link
from phy.streams import stream
from phy.units import ratio_db

MAX_TRIALS = 1_000_000
_AVERAGED = (
    "effective_clients",
    "energy_mj",
    "airtime_s",
    "pilot_airtime_s",
    "sounding_delay_s",
    "phase_drift_deg",
)


@dataclass(frozen=True)
class Trial:
    updates: Tensor
    """[clients, d]"""
    result: Aggregate
    copy_errors: np.ndarray | None = None
    """[clients]: the error energy in each copy over the model's, NaN for one that got none."""


def measure_link(
    config: Config | str | PathLike[str], trials: int = 20, *, size: int | None = None, **parts: Any
) -> dict[str, Any]:
    """What `otafl link --json` prints. size: of the updates, if not the model's. parts: as for `open_link`."""
    config = load_config(config)
    if not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"trials: should be 1 to {MAX_TRIALS:,}, not {trials}")
    if config.backend == "replay":
        from otafl_hw.recordings.replay import measure_recording

        return measure_recording(config)
    if size is None:
        from otafl_hw.tasks import payload_size

        size = payload_size(config)
    if size <= config.network.clients:
        raise InputError(f"the gains of {config.network.clients} clients cannot be fitted from {size} values")
    with open_link(config, size=size, **parts) as link:
        figures = summarise(run_trials(link, trials, size))
        return figures | {"link": link.describe(), "diagnostics": link.diagnostics()}


def probe_updates(rng: np.random.Generator, clients: int, size: int) -> Tensor:
    """[clients, size] of unit variance: half of it common to all clients, and half each one's own."""
    draws = torch.from_numpy(rng.standard_normal((clients + 1, size), dtype=np.float32))
    return (draws[1:] + draws[0]) * 0.5**0.5


def run_trials(link: Link, count: int, size: int, weights: np.ndarray | None = None) -> Iterator[Trial]:
    for index in range(1, count + 1):
        rng = stream(link.settings.seed, "probe", index)
        updates, copy_errors = probe_updates(rng, link.phy.size.clients, size), None
        link.start_round(index, weights)
        if link.settings.downlink.scheme != "ideal":
            model = probe_updates(rng, 1, size)[0]
            errors = energy(link.broadcast(model) - model) / energy(model)
            copy_errors = np.where(link.reached(), errors.numpy(), np.nan)
        yield Trial(updates, link.aggregate(updates), copy_errors)


def summarise(trials: Iterable[Trial]) -> dict[str, Any]:
    """Errors are against the intended mean, so a client that is dropped counts as error."""
    rows = [_score(trial) for trial in trials]
    column = {key: [row[key] for row in rows if row.get(key) is not None] for row in rows for key in row}
    gains, variances = np.array(column["gains"]), np.array(column["gain_variances"])
    # Fading varies the gains between trials. Few trials show that badly, so noise alone is the floor.
    variance = np.maximum(gains.var(0, ddof=1) if len(rows) > 1 else 0, variances.mean(0))
    signal = sum(column["signal"])
    figures = {
        "trials": len(rows),
        "uplink_nmse_db": ratio_db(sum(column["error"]), signal),
        "predicted_nmse_db": ratio_db(sum(column["predicted"]), signal) if column["predicted"] else None,
        "trial_nmse_db": [ratio_db(row["error"], row["signal"]) for row in rows],
        "client_gains": gains.mean(0).tolist(),
        "client_gain_errors": np.sqrt(variance / len(rows)).tolist(),
        "predicted_client_gains": np.mean(column["predicted_gains"], 0).tolist(),
        "tx_power_dbm": max(column["tx_power_dbm"]),
    }
    if column["copy_errors"]:
        errors = np.ma.masked_invalid(column["copy_errors"])
        figures["downlink_nmse_db"] = ratio_db(float(errors.mean(0).max()), 1)
        figures["trial_downlink_nmse_db"] = [ratio_db(float(worst), 1) for worst in errors.max(1)]
    figures |= {key: float(np.mean(column[key])) for key in _AVERAGED if column.get(key)}
    return figures | {"notes": list(dict.fromkeys(note for notes in column["notes"] for note in notes))[:50]}


def _score(trial: Trial) -> dict[str, Any]:
    """Each client's weight comes from a least-squares fit of the estimate to the updates."""
    result, intended = trial.result, np.array(trial.result.metrics["intended_weights"])
    updates, estimate = trial.updates.double(), result.estimate.double().cpu()
    target = torch.from_numpy(intended) @ updates
    inverse = torch.linalg.pinv(updates @ updates.T, hermitian=True)
    fitted = inverse @ (updates @ estimate)
    residual = float(energy(estimate - fitted @ updates)) / max(1, len(estimate) - len(updates))
    dropped = float(energy(result.target.cpu() - target))
    due = np.where(intended > 0, intended, 1 / len(intended))  # one that sat out should show a gain of 0
    return {key: result.metrics.get(key) for key in (*_AVERAGED, "tx_power_dbm", "notes")} | {
        "error": float(energy(estimate - target)),
        "signal": float(energy(target)),
        "predicted": None if result.predicted_error is None else result.predicted_error + dropped,
        "gains": fitted.numpy() / due,
        "gain_variances": residual * inverse.diagonal().numpy() / due**2,
        "predicted_gains": result.weights / due,
        "copy_errors": trial.copy_errors,
    }
