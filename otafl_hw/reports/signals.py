"""Figures of a sample-level link's last uplink burst."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from otafl_hw.reports.style import new_axes

LEGEND_ENTRIES = 8
_PER_RADIO = {
    "Peak-to-average power ratio": ("papr_db", "dB", 1),
    "Clipped when sending": ("clipped_share", "Share of I and Q values (%)", 100),
    "Highest captured sample": ("capture_peak_dbfs", "dBFS", 1),
    "Timing offset": ("timing_offset_samples", "Samples", 1),
    "Frequency offset, as corrected": ("frequency_offset_hz", "Hz", 1),
}


def figures(diagnostics: dict[str, Any]) -> dict[str, Figure]:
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
