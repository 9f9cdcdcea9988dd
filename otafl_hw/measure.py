"""Measuring a link without training: its error, and the weight that each client really gets."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.schedulers import LinkAccess, Schedule, Scheduler
from fl.settings import CHARGED, LOGGED
from fl.vectors import Shapes, length_of
from otafl_hw.build.parts import as_input_errors
from otafl_hw.build.task_data import client_sizes
from otafl_hw.build.tasks import make_scheduler, payload_shapes
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import open_link
from otafl_hw.recordings.replay import Recording, replay
from otafl_hw.round.aggregation import Broadcast, Origin
from otafl_hw.round.figures import merged
from otafl_hw.round.link import Link
from otafl_hw.round.server import Aggregate, Round, Updates
from phy.errors import InputError
from phy.link.metrics import energy
from phy.streams import stream
from phy.units import from_db, ratio_db, to_db

MAX_TRIALS = 1_000_000
FIT_VALUES = 1 << 18
"""The number of an update's values that `Fit.of` converts to float64 at a time."""
_ERRORS = ("uplink_nmse_db", "senders_nmse_db", "update_nmse_db", "predicted_nmse_db", "estimated_nmse_db")
_COUNTED = ("spoiled_bursts", "unchecked_bursts", "interfered_bursts")
_AVERAGED = (
    "missing_weight",
    "uplink_symbols",
    "downlink_symbols",
    "effective_clients",
    "signals_added",
    "energy_mj",
    "airtime_s",
    "pilot_airtime_s",
    "link_time_s",
    "sounding_delay_s",
    "phase_drift_deg",
    "interference_db",
)


@dataclass(frozen=True)
class Trial:
    """One round of a link measurement: the random probes that stood for the updates, and their sum."""

    updates: Tensor
    """The probes, [clients, d]."""
    result: Aggregate
    copy_errors: np.ndarray | None = None
    """The NMSE of each client's copy of the model, as a ratio: [clients]. NaN for a client that got none."""


def measure_link(
    config: Config | str | PathLike[str], trials: int = 20, *, size: int | None = None, **parts: Any
) -> dict[str, Any]:
    """Measure a link's error and each client's gain, without training. Returns what `otafl link --json` prints.

    size: the length of the updates, if not the model's. parts: as for `open_link`.
    """
    config = load_config(config)
    if not isinstance(trials, Integral) or not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"trials: should be a whole number from 1 to {MAX_TRIALS:,}, not {trials}")
    if config.backend == "replay":
        return _measure_recording(config)
    shapes = payload_shapes(config) if size is None else [(size,)]
    size = length_of(shapes)
    if size <= config.network.clients:
        raise InputError(f"the gains of {config.network.clients} clients cannot be fitted from {size} values")
    sizes, scheduler = client_sizes(config), make_scheduler(config)
    with open_link(config, size=size, **{"secret_seed": 0} | parts) as link:
        figures = summarise(run_trials(link, trials, shapes, sizes, scheduler))
        return figures | {"link": link.describe(), "diagnostics": link.diagnostics()}


def _measure_recording(config: Config) -> dict[str, Any]:
    differences = []

    def trials() -> Iterator[Trial]:
        for each in replay(config):
            change = energy(each.estimate - each.recorded_estimate)
            differences.append(ratio_db(float(change), float(energy(each.recorded_estimate))))
            yield Trial(each.updates, each.result)

    figures, facts = summarise(trials()), {"backend": "replay", "virtual": Recording(config).virtual}
    return figures | {"difference_from_recorded_db": max(differences), "link": facts, "diagnostics": {}}


def probe_updates(rng: np.random.Generator, clients: int, size: int) -> Tensor:
    """Random updates [clients, size] of unit variance: half of it common to all clients, and half each one's own."""
    draws = torch.from_numpy(rng.standard_normal((clients + 1, size), dtype=np.float32))
    return (draws[1:] + draws[0]) * 0.5**0.5


def run_trials(
    link: Link,
    count: int,
    shapes: int | Shapes,
    sizes: np.ndarray | None = None,
    scheduler: Scheduler | None = None,
) -> Iterator[Trial]:
    """Play `count` rounds with random probes for updates, scheduled as a run would be, and yield each.

    Every client has a probe, so the wanted mean is always known. shapes: of an update's tensors, or its length.
    sizes: [clients], their numbers of samples.
    """
    clients, device = link.radios.clients, link.settings.device
    streams = partial(stream, link.settings.seed)
    shapes = [(shapes,)] if isinstance(shapes, int) else shapes
    size, everyone = length_of(shapes), np.ones(clients, bool)
    shares, previous = np.ones(clients) if sizes is None else sizes, None
    for index in range(1, count + 1):
        rng, round = streams("probe", index), link.start_round(index)
        probes, origin, copy_errors = probe_updates(rng, clients, size), Origin(), None
        with as_input_errors():
            access = LinkAccess(partial(round.sound, probes[0]), round.air.steer, link.radios.of_client)
            schedule = Schedule(scheduler or Scheduler(), index, shares, streams, round.log, access, previous)
            if not schedule.invited.any():
                previous = round.metrics(merged([], clients))
                continue
            round.cohort.invite(schedule.invited.astype(float))
            if not link.downlink.exact:
                model = round.broadcast(probe_updates(rng, 1, size)[0].to(device), is_model=True)
                origin, copy_errors = round.origin(model), _copy_errors(round, model)
            trained = (schedule.invited > 0) & round.cohort.reached
            seen = probes if trained.all() else probes * torch.from_numpy(trained)[:, None]
            weights = schedule.selected(trained, seen.norm(dim=1).numpy(), partial(torch.as_tensor, seen))
            if not weights.any():
                previous = round.metrics(merged([], clients))
                continue
            updates = Updates(round.give(probes.to(device)), shapes, everyone, origin)
            result = round.aggregate(updates, weights.astype(float))
        link.end_round()
        previous = result.metrics
        yield Trial(probes, result.to(probes.device), copy_errors)


def _copy_errors(round: Round, model: Broadcast) -> np.ndarray:
    """The NMSE of each client's copy of the model, [clients]. NaN for a client that got none."""
    errors, copies = np.full(len(round.cohort.weights), np.nan), round.clients.rows(model.copies)
    assert copies is not None
    errors[copies.clients] = (energy(copies.values - model.values) / energy(model.values)).numpy(force=True)
    return errors


@dataclass(frozen=True)
class Fit:
    """Each client's weight in one trial, by a least-squares fit of the estimate to the updates."""

    weights: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, trial: Trial) -> "Fit":
        """Fit the weights of one trial. It works on a part of the values at a time, since it needs float64."""
        estimates = trial.result.estimate.cpu().split(FIT_VALUES)
        pairs = list(zip(trial.updates.split(FIT_VALUES, 1), estimates, strict=True))
        gram = sum(updates.double() @ updates.double().T for updates, _ in pairs)
        inverse = torch.linalg.pinv(gram, hermitian=True)
        fitted = inverse @ sum(updates.double() @ estimate.double() for updates, estimate in pairs)
        residual = sum(float(energy(estimate - fitted @ updates.double())) for updates, estimate in pairs)
        freedom = max(1, trial.updates.shape[1] - len(trial.updates))
        return cls(fitted.numpy(), residual / freedom * inverse.diagonal().numpy())


def mean_and_error(values: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each client's mean over values [trials, clients], and its standard error. NaN values are left out.

    A client with no trial gets NaN. Fading varies the values between trials. Few trials show that badly, so the fits'
    variances are the floor.
    """
    counted, floor = np.ma.masked_invalid(values), np.ma.masked_invalid(variances).mean(0)
    variance = np.ma.maximum(counted.var(0, ddof=1).filled(0), floor) / counted.count(0)
    return counted.mean(0).filled(np.nan), np.sqrt(variance.filled(np.nan))


def summarise(trials: Iterable[Trial]) -> dict[str, Any]:
    """Average the trials into a link's figures. A client's gain is its mean over the trials that scheduled it."""
    if not (rows := [_score(trial) for trial in trials]):
        raise InputError("training.scheduler: it let nobody send in any trial, so there is no sum to measure")
    column: dict[str, Any] = {key: [row.get(key) for row in rows] for row in rows for key in row}
    gains, errors = mean_and_error(np.array(column["gains"]), np.array(column["gain_variances"]))
    predicted = np.ma.masked_invalid(column["predicted_gains"]).mean(0).filled(np.nan)
    figures: dict[str, Any] = {"trials": len(rows)} | {
        key: _mean_db(column[key]) for key in _ERRORS if key in column
    }
    figures |= {
        "trial_nmse_db": column["uplink_nmse_db"],
        "client_gains": _listed(gains),
        "client_gain_errors": _listed(errors),
        "predicted_client_gains": _listed(predicted) if all(column["gains_known"]) else None,
        "tx_power_dbm": max(column["tx_power_dbm"]),
    }
    if copy_errors := [each for each in column["copy_errors"] if each is not None]:
        masked = np.ma.masked_invalid(copy_errors)
        figures["downlink_nmse_db"] = ratio_db(float(masked.mean(0).max()), 1)
        figures["trial_downlink_nmse_db"] = [ratio_db(float(worst), 1) for worst in masked.max(1)]
    for key in _AVERAGED:
        if values := [each for each in column.get(key, ()) if each is not None]:
            figures[key] = float(np.mean(values))
    figures |= {key: sum(filter(None, column[key])) for key in _COUNTED if key in column}
    figures["notes"] = list(dict.fromkeys(note for notes in column["notes"] for note in notes))[:50]
    return figures | _of_parts(column, figures.keys())


def _of_parts(column: dict[str, Any], taken: Container[str]) -> dict[str, Any]:
    """The mean of each number that parts logged or charged, and their names. A trial that charged none costs 0."""
    figures: dict[str, Any] = {}
    for kind in (LOGGED, CHARGED):
        for name in {name: None for trial in column[kind] for name in trial if name not in taken}:
            values = [trial.get(name, 0) for trial in column[kind] if name in trial or kind == CHARGED]
            figures[name] = np.mean(values, axis=0).tolist()
            figures.setdefault(kind, []).append(name)
    return figures


def _score(trial: Trial) -> dict[str, Any]:
    metrics, fit = trial.result.metrics, Fit.of(trial)
    target_weights = np.array(metrics["intended_weights"])
    target_weights[target_weights == 0] = np.nan
    return {
        key: metrics[key]
        for key in (*_ERRORS, *_AVERAGED, *_COUNTED, "tx_power_dbm", "notes")
        if key in metrics
    } | {
        "gains": fit.weights / target_weights,
        "gain_variances": fit.variances / target_weights**2,
        "predicted_gains": trial.result.weights / target_weights,
        "gains_known": metrics["client_weights"] is not None,
        "copy_errors": trial.copy_errors,
        **{kind: {name: metrics[name] for name in metrics.get(kind, ())} for kind in (LOGGED, CHARGED)},
    }


def _mean_db(levels: list[Any]) -> float | None:
    return None if None in levels else to_db(float(np.mean([from_db(level) for level in levels])))


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]
