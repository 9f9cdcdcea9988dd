"""One suite for every backend and scheme: does this link deliver what it says?"""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch

from otafl_hw.config.schema import Config
from otafl_hw.links import open_link
from otafl_hw.measure import probe_updates, run_trials, summarise
from phy.link.metrics import energy
from phy.link.rounds import Link
from phy.streams import stream
from phy.units import from_db, to_db

SIZE = 4001
TRIALS = 8
SIGMAS = 6
"""Wide, since standard errors from so few trials are themselves uncertain."""
GAIN_FLOOR = 0.03
ERROR_FLOOR_DB = -24
"""Room for what no receiver predicts: phase noise, converters and amplifiers."""


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    detail: str


def check_conformance(config: Config | str | PathLike[str], **parts: Any) -> list[Finding]:
    """Run the suite on a config's backend and schemes. parts: as for `open_link`."""
    with open_link(config, **parts) as link:
        return check_link(link)


def check_link(link: Link) -> list[Finding]:
    clients = link.phy.size.clients
    weights = 1.0 + np.arange(clients) % 3
    weights[-1] *= clients == 1
    figures = summarise(run_trials(link, TRIALS, SIZE, weights))
    checks: list[tuple[bool, Callable[[], Finding]]] = [
        (True, lambda: _sizes(link)),
        (link.settings.uplink.alpha is None, lambda: _power(link, figures)),
        (clients > 1, lambda: _gains("a client that sits out adds nothing", figures, slice(-1, None))),
        (link.scheme.linear, lambda: _gains("each client has the weight reported", figures, slice(None))),
        (not link.scheme.linear, lambda: _direction(figures)),
        (figures["predicted_nmse_db"] is not None, lambda: _prediction(figures)),
        (link.scheme.linear and link.settings.uplink.alpha is None, lambda: _scales(link, figures)),
        (link.settings.downlink.scheme != "ideal", lambda: _downlink(link)),
    ]
    return [run() for applies, run in checks if applies]


def _probe(link: Link, size: int) -> torch.Tensor:
    return probe_updates(stream(link.settings.seed, "conformance"), link.phy.size.clients, size)


def _sizes(link: Link) -> Finding:
    band = link.phy.band("uplink", SIZE)
    sizes = [1, 103, 2 * band.tones * (band.max_symbols or 1) + 7]
    shapes = [tuple(link.aggregate(_probe(link, size).numpy()).estimate.shape) for size in sizes]
    return Finding("any length arrives whole", shapes == [(size,) for size in sizes], f"lengths {sizes}")


def _power(link: Link, figures: dict[str, Any]) -> Finding:
    used, limit = figures["tx_power_dbm"], link.settings.uplink.power_dbm
    return Finding("no client exceeds its power", used <= limit + 1e-3, f"{used:.2f} of {limit:g} dBm")


def _gains(name: str, figures: dict[str, Any], clients: slice) -> Finding:
    miss = abs(np.subtract(figures["client_gains"], figures["predicted_client_gains"]))[clients]
    allowed = GAIN_FLOOR + SIGMAS * np.array(figures["client_gain_errors"])[clients]
    worst = (miss / allowed).argmax()
    return Finding(
        name, bool((miss <= allowed).all()), f"off by {miss[worst]:.3f}, of {allowed[worst]:.3f} allowed"
    )


def _direction(figures: dict[str, Any]) -> Finding:
    gain = float(np.sum(figures["client_gains"]))
    error = float(np.linalg.norm(figures["client_gain_errors"]))
    return Finding(
        "the estimate follows the mean", gain > SIGMAS * error, f"summed gain {gain:.3g} +- {error:.2g}"
    )


def _prediction(figures: dict[str, Any]) -> Finding:
    measured, predicted = from_db(figures["uplink_nmse_db"]), from_db(figures["predicted_nmse_db"])
    spread = SIGMAS * np.std([from_db(trial) for trial in figures["trial_nmse_db"]], ddof=1) / TRIALS**0.5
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
    link.start_round(1)
    copies = link.broadcast(model)[link.reached()]
    gains = (copies @ model / energy(model)).numpy()
    nmse = (energy(copies - model) / energy(model)).numpy()
    passed = (abs(gains - 1) <= GAIN_FLOOR + np.sqrt(nmse) / 2).all() and nmse.max() < 1
    return Finding("each client gets the model", bool(passed), f"worst {to_db(nmse.max()):.1f} dB")
