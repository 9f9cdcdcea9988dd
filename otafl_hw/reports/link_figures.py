"""Figures of a link: the map of its radios, and the signals of its last uplink burst."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from otafl_hw.reports.style import COLOURS, new_axes

LEGEND_ENTRIES = 8
_PER_RADIO = {
    "Peak-to-average power ratio": ("papr_db", "dB", 1),
    "Clipped when sending": ("clipped_share", "Share of I and Q values (%)", 100),
    "Highest captured sample": ("capture_peak_dbfs", "dBFS", 1),
    "Timing offset": ("timing_offset_samples", "Samples", 1),
    "Frequency offset, as corrected": ("frequency_offset_hz", "Hz", 1),
}


def network_map(link: Mapping[str, Any]) -> Figure | None:
    """Draw the clients, the APs, who serves whom, and any buildings. None if the radios have no positions."""
    if link.get("client_positions_m") is None or link.get("ap_positions_m") is None:
        return None
    clients, aps = np.array(link["client_positions_m"])[:, :2], np.array(link["ap_positions_m"])[:, :2]
    figure, axes = new_axes("x (m)", "y (m)")
    if site := link.get("site_map"):
        built = np.array([list(row) for row in site["rows"]]) == "#"
        (left, bottom), (height, width) = site["corner_m"], site["cell_m"] * np.array(built.shape)
        extent = left, left + width, bottom, bottom + height
        axes.imshow(built, "Greys", vmin=0, vmax=3, extent=extent, interpolation="nearest")
        axes.fill([], [], color="0.78", label="building")
        axes.grid(False)
    pairs = [(clients[n], aps[ap]) for n, serving in enumerate(link.get("serving") or []) for ap in serving]
    if pairs:
        opacity = float(np.clip(40 / len(pairs), 0.08, 0.6))
        lines = LineCollection(pairs, colors="grey", linewidths=0.5, alpha=opacity, label="serves")
        lines.set_rasterized(len(pairs) > 2000)
        axes.add_collection(lines)
    size = float(np.clip(1500 / (len(clients) + len(aps)), 3, 30))
    axes.scatter(aps[:, 0], aps[:, 1], s=size, marker="^", color=COLOURS[1], label="AP", zorder=2)
    axes.scatter(clients[:, 0], clients[:, 1], s=size, color=COLOURS[0], label="client", zorder=3)
    if len(clients) <= 30:
        for index, position in enumerate(clients):
            axes.annotate(str(index), position, xytext=(3, 3), textcoords="offset points", fontsize=7)
    axes.set_aspect("equal", adjustable="box" if site else "datalim")
    for line in axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1)).get_lines():
        line.set_alpha(1)
    return figure


def signal_figures(diagnostics: dict[str, Any]) -> dict[str, Figure]:
    """Draw a sample-level link's spectrum, channels and per-radio figures, by title, from its diagnostics."""
    if not diagnostics:
        return {}
    channels = {f"{link['client']} to {link['ap']}": link["gain_db"] for link in diagnostics["links"]}
    drawn = {
        "Received spectrum": _lines(
            diagnostics["spectrum_hz"], diagnostics["spectrum_dbfs"], "dBFS a subcarrier"
        ),
        "Channel of each link": _lines(diagnostics["tones_hz"], channels, "Gain (dB)"),
    }
    if "sent" in diagnostics:
        drawn["Sent against received"], axes = new_axes("The true weighted mean", "As received")
        axes.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
        axes.plot(diagnostics["sent"], diagnostics["received"], ".", markersize=3)
    for title, (key, unit, scale) in _PER_RADIO.items():
        values = {name: scale * radio[key] for name, radio in diagnostics["radios"].items() if key in radio}
        drawn[title], axes = new_axes("Radio", unit)
        axes.plot(list(values), list(values.values()), "o")
        axes.set_xticks(range(0, len(values), -(-len(values) // LEGEND_ENTRIES) or 1))
    return drawn


def _lines(frequencies_hz: list[float], curves: dict[str, list[float]], unit: str) -> Figure:
    figure, axes = new_axes("From the carrier (kHz)", unit)
    for label, levels in curves.items():
        axes.plot(np.array(frequencies_hz) / 1e3, levels, linewidth=1, label=label)
    if 0 < len(curves) <= LEGEND_ENTRIES:
        axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
