"""The common style of figures and tables: sizes, colours and the titles of quantities."""

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from otafl_hw.reports.settings import SUMMED
from otafl_hw.runs.figures import is_exact, repeats_another
from otafl_hw.runs.notices import one_line

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
"""Okabe and Ito's palette, whose colours colour-blind readers can tell apart."""

TITLES = {
    "round": "Round",
    "rounds": "Rounds",
    "test_accuracy": "Test accuracy (%)",
    "test_loss": "Test loss",
    "train_loss": "Training loss",
    "uplink_nmse_db": "Uplink NMSE (dB)",
    "senders_nmse_db": "Senders' NMSE (dB)",
    "missing_weight": "Missing weight (%)",
    "update_nmse_db": "Update NMSE (dB)",
    "statistics_nmse_db": "Statistics' NMSE (dB)",
    "payload_nmse_db": "NMSE with statistics (dB)",
    "estimated_nmse_db": "Estimated NMSE (dB)",
    "predicted_nmse_db": "Predicted NMSE (dB)",
    "downlink_nmse_db": "Downlink NMSE (dB)",
    "power_dbm": "Mean power P (dBm)",
    "tx_power_dbm": "Transmit power (dBm)",
    "uplink.power_dbm": "Power limit (dBm)",
    "network.clients": "Clients",
    "network.antennas": "Antennas at each AP",
    "effective_clients": "Effective clients",
    "signals_added": "Signals that the air added",
    "objective_h": "Objective H",
    "airtime_s": "Airtime (s)",
    "elapsed_s": "Elapsed time (s)",
    "link_time_s": "Link time (s)",
    "pilot_airtime_s": "Pilots' airtime (s)",
    "energy_mj": "Energy (mJ)",
    "pilot_energy_mj": "Pilots' energy (mJ)",
    "uplink_symbols": "Uplink symbols",
    "downlink_symbols": "Downlink symbols",
    "channel_uses": "Channel uses",
    "side_channel_bytes": "Side channel (bytes)",
    "client_network_bytes": "Clients' cable traffic (bytes)",
    "wall_s": "Wall time (s)",
    "uplink_airtime_s": "Uplink airtime (s)",
    "downlink_airtime_s": "Downlink airtime (s)",
    "uplink_energy_mj": "Uplink energy (mJ)",
    "downlink_energy_mj": "Downlink energy (mJ)",
    "gain_deviation": "Largest |client gain - 1|",
    "cdf": "Fraction of seeds",
}
TITLES |= {f"total_{cost}": TITLES[cost] for cost in SUMMED}
ALWAYS_SHOWN = ("uplink_nmse_db", "effective_clients")
"""The metrics that a table shows as `unknown`, and does not leave out, when they have no value."""


def scale(quantity: str) -> float:
    """The factor by which a quantity is shown: 100 for a share, which is given in percent, and otherwise 1."""
    is_share = quantity in ("test_accuracy", "missing_weight") or quantity.startswith("test_accuracy_at_")
    return 100 if is_share else 1


def literal(text: object) -> str:
    """Escape users' text for matplotlib, which reads `$` as maths and hides labels that begin with `_`."""
    escaped = one_line(str(text)).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def label_axes(axes: Axes, x: str, y: str) -> None:
    """Give axes their titles and the reports' common style. x, y: keys of TITLES, or titles."""
    axes.set_xlabel(literal(TITLES.get(x, x)))
    axes.set_ylabel(literal(TITLES.get(y, y)))
    axes.set_prop_cycle(color=COLOURS)
    axes.grid(alpha=0.3, linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    if x == "round":
        axes.locator_params(axis="x", integer=True)


def new_axes(x: str, y: str) -> tuple[Figure, Axes]:
    """A new figure with one pair of styled axes. x, y: keys of TITLES, or titles."""
    figure = Figure(figsize=(4.4, 3.1))
    axes = figure.subplots()
    label_axes(axes, x, y)
    return figure, axes


def summary_row(figures: Mapping[str, Any], titles: Mapping[str, str] = TITLES) -> dict[str, Any]:
    """One table row of metrics under their titles. Those that are absent, or repeat another, are left out."""
    row = {}
    for key in filter(figures.__contains__, titles):
        if (value := figures[key]) is None:
            if key in ALWAYS_SHOWN:
                row[titles[key]] = "unknown"
        elif not repeats_another(key, [figures]):
            row[titles[key]] = "exact" if is_exact(key, value) else value * scale(key)
    return row
