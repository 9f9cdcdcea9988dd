"""The conformance suite: checks that a backend and its schemes deliver the weights and errors that they report."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
import torch

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import open_link
from otafl_hw.measure import Fit, Trial, mean_and_error, probe_updates, run_trials, summarise
from otafl_hw.round.link import Link, local_clients
from otafl_hw.round.pool import LocalPool
from phy.link.metrics import energy
from phy.streams import stream
from phy.units import from_db, ratio_db, to_db

SIZE = 4001
"""The length of the test updates."""
SECRET_SEED = 0
"""The seed of the codecs' secret noise, where a check needs the same noise twice."""
BATCH, MAX_TRIALS = 8, 256
RESOLUTION = 0.25
"""The smallest error in a client's gain that the suite aims to detect. Trials go on, in batches, until it would."""
BLIND = 0.75
"""The largest error in a client's gain that may go undetected. Beyond it, the check fails as too noisy."""
AGREEMENT_DB = -80
"""The relative difference under which two estimates count as equal."""
SIGMAS = 6
"""The standard errors that a check allows. They are many, since those from few trials are themselves uncertain."""
GAIN_FLOOR = 0.03
"""The error in a client's gain that is allowed on top of the standard errors."""
ERROR_FLOOR_DB = -24
"""The NMSE allowed for what no receiver predicts: phase noise, converters and amplifiers."""


@dataclass(frozen=True)
class Finding:
    """The result of one check of `check_conformance`."""

    name: str
    passed: bool
    detail: str


def check_conformance(config: Config | str | PathLike[str], **parts: Any) -> list[Finding]:
    """Run the suite on a config's backend and schemes. parts: as for `open_link`."""
    config = load_config(config, {"record": False})
    bare: dict[str, Any] = deepcopy(parts) | {"codecs": []}
    with open_link(config, **bare) as link:
        findings = check_link(link)
    # Radios never give the same noise twice, and a converter's steps magnify float32's rounding.
    repeatable = {"backend": "sionna-waveform", "impairments.converter_bits": None}
    simulated = load_config(config, repeatable) if config.sample_level else config
    return findings + _check_sides(simulated, parts, link.scheme.oracle)


def check_link(link: Link) -> list[Finding]:
    """Run the checks that need only one open link, which must have no codecs."""
    clients, scheme = link.radios.clients, link.scheme
    weights = _unequal_weights(link)
    weights[-1] *= clients == 1
    source = run_trials(link, MAX_TRIALS, SIZE, weights)
    trials: list[Trial] = []
    fits: list[Fit] = []
    while batch := list(islice(source, BATCH)):
        trials += batch
        fits += map(Fit.of, batch)
        miss, allowed = _misses(trials, fits)
        if not scheme.linear or allowed.max() <= RESOLUTION:
            break
    figures, idle = summarise(trials), slice(-1, None)
    checks: list[tuple[bool, Callable[[], Finding]]] = [
        (True, lambda: _sizes(link)),
        (link.settings.uplink.alpha is None, lambda: _power(link, figures)),
        (
            clients > 1,
            lambda: _gains("a client that sits out adds nothing", miss[idle], allowed[idle], np.inf),
        ),
        (scheme.unbiased, lambda: _nobody_is_left_out(trials)),
        (scheme.linear, lambda: _gains("each client has the weight reported", miss, allowed, BLIND)),
        (not scheme.linear, lambda: _direction(figures)),
        (figures["predicted_nmse_db"] is not None, lambda: _prediction(figures)),
        (scheme.linear and link.settings.uplink.alpha is None, lambda: _scales(link, figures)),
        (not link.downlink.exact, lambda: _downlink(link)),
    ]
    return [run() for applies, run in checks if applies]


def _check_sides(config: Config, parts: dict[str, Any], oracle: bool) -> list[Finding]:
    """Check that the estimates stay the same when each client is in a group of its own, or its symbols are hidden."""
    parts = {"secret_seed": SECRET_SEED, **parts}

    def estimates(prepare: Callable[[Link], None]) -> torch.Tensor:
        with open_link(config, size=SIZE, **deepcopy(parts)) as link:
            prepare(link)
            results = [trial.result for trial in run_trials(link, 2, SIZE, _unequal_weights(link))]
        predicted = [torch.tensor([(result.predicted_error or 0) ** 0.5]) for result in results]
        return torch.cat([result.estimate.cpu() for result in results] + predicted)

    def finding(name: str, prepare: Callable[[Link], None], hint: str) -> Finding:
        try:
            change_db = ratio_db(float(energy(estimates(prepare) - usual)), float(energy(usual)))
        except Exception as error:  # whatever a part makes of values that are withheld
            return Finding(name, False, f"{error}; {hint}")
        passed = change_db < AGREEMENT_DB
        return Finding(name, passed, f"a change of {change_db:.0f} dB" + ("" if passed else f"; {hint}"))

    usual = estimates(lambda link: None)
    apart = finding(
        "K groups of one client equal one group of K", _separate, "a part mixes the clients' values"
    )
    if oracle:
        return [apart]
    hint = "a scheme that reads `transfer.symbols` must declare `oracle = True`"
    return [
        apart,
        finding("the server needs no true symbols", _hide_symbols, hint),
    ]


def _unequal_weights(link: Link) -> np.ndarray:
    """Weights [clients] of 1, 2 and 3, which differ between neighbouring radios and between the clients of one."""
    turn, transmitter = np.divmod(np.arange(link.radios.clients), link.radios.transmitters)
    return 1.0 + (turn + transmitter) % 3


def _separate(link: Link) -> None:
    """Make each client a group of its own, as on its own host."""
    link.shared.clients = local_clients(
        link.radios.clients, link.parts, link.settings, None, SECRET_SEED, True
    )


def _hide_symbols(link: Link) -> None:
    assert isinstance(link.shared.clients, LocalPool)
    link.shared.clients.hides_symbols = True


def _probe(link: Link, size: int) -> torch.Tensor:
    return probe_updates(stream(link.settings.seed, "conformance"), link.radios.clients, size)


def _sizes(link: Link) -> Finding:
    band = link.phy.band("uplink", SIZE)
    sizes = [1, 103, 2 * band.tones * (band.max_symbols or 1) + 7]
    shapes = [tuple(link.aggregate(_probe(link, size).numpy()).estimate.shape) for size in sizes]
    return Finding("any length arrives whole", shapes == [(size,) for size in sizes], f"lengths {sizes}")


def _power(link: Link, figures: dict[str, Any]) -> Finding:
    used, limit = figures["tx_power_dbm"], link.settings.uplink.power_dbm
    return Finding("no client exceeds its power", used <= limit + 1e-3, f"{used:.2f} of {limit:g} dBm")


def _misses(trials: list[Trial], fits: list[Fit]) -> tuple[np.ndarray, np.ndarray]:
    """By how much each client's gain differs from the reported one, and by how much it may. Both [clients].

    A scheme that reports none is held to the target weights of the clients that are present.
    """
    misses, variances = [], []
    for trial, fit in zip(trials, fits, strict=True):
        reported, intended = trial.result.weights, np.array(trial.result.metrics["intended_weights"])
        target_weights = intended * [
            status in ("sent", "silenced by the scheme") for status in trial.result.status
        ]
        reported = np.where(np.isnan(reported), target_weights / target_weights.sum(), reported)
        unit = np.maximum(abs(reported), np.where(intended > 0, intended, 1 / len(intended)))
        misses.append((fit.weights - reported) / unit)
        variances.append(fit.variances / unit**2)
    miss, error = mean_and_error(np.array(misses), np.array(variances))
    return abs(miss), GAIN_FLOOR + SIGMAS * error


def _gains(name: str, miss: np.ndarray, allowed: np.ndarray, blind: float) -> Finding:
    if (miss <= allowed).all() and allowed.max() > blind:
        return Finding(name, False, f"too noisy to tell, to within {allowed.max():.2g}: raise the power")
    worst = (miss / allowed).argmax()
    return Finding(
        name, bool((miss <= allowed).all()), f"off by {miss[worst]:.3f}, of {allowed[worst]:.3f} allowed"
    )


def _nobody_is_left_out(trials: list[Trial]) -> Finding:
    most = max(trial.result.status.count("silenced by the scheme") for trial in trials)
    detail = (
        f"it silenced up to {most}; if it means to, declare `unbiased = False`" if most else "all transmitted"
    )
    return Finding("the scheme leaves no client out", not most, detail)


def _direction(figures: dict[str, Any]) -> Finding:
    gain = float(np.nansum(np.array(figures["client_gains"], float)))
    error = float(np.linalg.norm([each for each in figures["client_gain_errors"] if each is not None]))
    return Finding(
        "the estimate follows the mean", gain > SIGMAS * error, f"summed gain {gain:.3g} +- {error:.2g}"
    )


def _prediction(figures: dict[str, Any]) -> Finding:
    measured, predicted = from_db(figures["uplink_nmse_db"]), from_db(figures["predicted_nmse_db"])
    spread = (
        SIGMAS
        * np.std([from_db(trial) for trial in figures["trial_nmse_db"]], ddof=1)
        / figures["trials"] ** 0.5
    )
    passed = abs(measured - predicted) <= 0.3 * predicted + spread + from_db(ERROR_FLOOR_DB)
    detail = f"{to_db(measured):.1f} dB, predicted {to_db(predicted):.1f} dB"
    return Finding("the error is as predicted", bool(passed), detail)


def _scales(link: Link, figures: dict[str, Any]) -> Finding:
    updates = _probe(link, SIZE)
    errors = [link.aggregate(updates * scale).metrics["uplink_nmse_db"] for scale in (1e-20, 1e20)]
    silent = not link.aggregate(0 * updates).estimate.any()
    passed = silent and max(errors) < max(figures["trial_nmse_db"]) + 15
    return Finding("tiny, huge and zero updates work", passed, f"{errors[0]:.1f} and {errors[1]:.1f} dB")


def _downlink(link: Link) -> Finding:
    model = _probe(link, SIZE)[0]
    copies = link.broadcast(model)[link.reached()]
    gains = (copies @ model / energy(model)).numpy()
    nmse = (energy(copies - model) / energy(model)).numpy()
    passed = (abs(gains - 1) <= GAIN_FLOOR + np.sqrt(nmse) / 2).all() and nmse.max() < 1
    return Finding("each client gets the model", bool(passed), f"worst {to_db(nmse.max()):.1f} dB")
