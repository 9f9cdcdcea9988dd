"""A sum's cost and error against the number of clients, as means over rounds 2 to 10 and 5 seeds.

python benchmarks/flat_cost.py CASE... [--clients 4 32 200] [--seeds 5] [--set KEY=VALUE]... [--figure FILE]
python benchmarks/flat_cost.py CASE --gains 100     each client's mean gain over so many rounds of a static channel
"""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import otafl_hw as ota
from otafl_hw.config.load import parse_settings
from otafl_hw.measure import run_trials, summarise
from otafl_hw.reports.style import COLOURS
from phy.settings import MAX_FRAMED_INPUTS
from phy.units import from_db, to_db

VALUES, ROUNDS = 13_610, 10
TAPS = {"channel.model": "taps"}
BENCH = {"backend": "sionna-waveform", "channel.reciprocal": True}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "mrc-own": ("demo", TAPS),
    "mrc": ("demo", TAPS),
    "aligned-own": ("virtual-lab", BENCH),
    "aligned": ("virtual-lab", BENCH),
    "reciprocal": ("virtual-lab", BENCH | {"beams.design": "reciprocal"}),
}
"""In the `-own` cases, each client has its own pilot however many there are."""


def config_of(case: str, clients: int, overrides: Mapping[str, Any]) -> ota.Config:
    preset, settings = CASES[case]
    pilots = {"network.pilots": clients} if case.endswith("-own") else {}
    return ota.load_config(preset, settings | pilots | {"network.clients": clients} | dict(overrides))


def measure(case: str, clients: int, seeds: int, overrides: Mapping[str, Any]) -> dict[str, float]:
    records = []
    for seed in range(seeds):
        with ota.open_link(config_of(case, clients, {**overrides, "seed": seed})) as link:
            records += [trial.result.metrics for trial in run_trials(link, ROUNDS, VALUES)][1:]
    figures = {
        name: float(np.mean([record[name] for record in records]))
        for name in ("uplink_symbols", "downlink_symbols", "side_channel_bytes", "attempts")
    }
    for name in ("uplink_nmse_db", "downlink_nmse_db"):
        if records[0].get(name) is not None:
            figures[name] = to_db(float(np.mean([from_db(record[name]) for record in records])))
    return figures


def gains(case: str, clients: int, rounds: int, overrides: Mapping[str, Any]) -> str:
    with ota.open_link(config_of(case, clients, {**overrides, "channel.static": True})) as link:
        figures = summarise(run_trials(link, rounds, VALUES))
    misses, errors = np.array(figures["client_gains"]) - 1, np.array(figures["client_gain_errors"])
    return f"standard error {np.median(errors):.3f}; the worst gain is {abs(misses / errors).max():.1f} of them from 1"


def draw(results: Mapping[str, Mapping[int, Mapping[str, float]]], path: str) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    titles = {
        "uplink_symbols": "Uplink symbols",
        "side_channel_bytes": "Side channel (bytes)",
        "uplink_nmse_db": "Uplink NMSE (dB)",
    }
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for case, rows in results.items():
            colour = COLOURS[[each for each in CASES if "-own" not in each].index(case.removesuffix("-own"))]
            style = ":o" if case.endswith("-own") else "-o"
            axes.plot(
                list(rows),
                [row[name] for row in rows.values()],
                style,
                color=colour,
                label=case,
                markersize=3,
            )
        axes.set(
            xscale="log", yscale="linear" if name.endswith("db") else "log", xlabel="Clients", title=title
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--clients", type=int, nargs="+", default=[4, 32, 200])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--gains", type=int, metavar="ROUNDS")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--figure", help="an SVG file to draw")
    arguments = parser.parse_args()
    overrides, results = parse_settings(arguments.set), {case: {} for case in arguments.cases}
    for case in arguments.cases:
        for clients in arguments.clients:
            if clients > MAX_FRAMED_INPUTS and case != "mrc":
                continue
            if arguments.gains:
                print(case, clients, gains(case, clients, arguments.gains, overrides), flush=True)
                continue
            results[case][clients] = figures = measure(case, clients, arguments.seeds, overrides)
            print(case, clients, {name: round(value, 2) for name, value in figures.items()}, flush=True)
    if arguments.figure:
        draw(results, arguments.figure)
