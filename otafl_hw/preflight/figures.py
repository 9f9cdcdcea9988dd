"""The figures on the pre-flight test's page."""

import numpy as np
from matplotlib.figure import Figure

from otafl_hw.preflight.result import Row
from otafl_hw.preflight.sounding import Sounding
from otafl_hw.preflight.stability import Stability
from otafl_hw.reports.style import COLOURS, new_axes
from phy.seams.air import ap_name, client_name
from phy.seams.grid import used_bins
from phy.settings import Ofdm

LEGEND: Row = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}


def snr_figure(links: list[Row]) -> Figure:
    """Draw each client's uplink SNR at each AP."""
    figure, axes = new_axes("Client", "Uplink SNR (dB)")
    for ap in dict.fromkeys(link["ap"] for link in links):
        own = [link for link in links if link["ap"] == ap]
        axes.plot([link["client"] for link in own], [link["uplink_snr_db"] for link in own], "o", label=ap)
    axes.legend(**LEGEND)
    return figure


def response_figure(sounding: Sounding, ofdm: Ofdm) -> Figure:
    """Draw the frequency response from each client to its best AP."""
    figure, axes = new_axes("Offset from the carrier (kHz)", "Gain to the best AP (dB)")
    for client, links in enumerate((abs(sounding.response[0, : len(COLOURS)]) ** 2).mean(2)):
        ap, tones_khz = int(links.sum(1).argmax()), used_bins(ofdm) * ofdm.subcarrier_spacing_hz / 1e3
        axes.plot(tones_khz, 10 * np.log10(links[ap]), label=f"{client_name(client)}, {ap_name(ap)}")
    axes.legend(**LEGEND)
    return figure


def phase_figure(stability: Stability) -> Figure:
    """Draw how each client's phase wanders over time."""
    figure, axes = new_axes("Time (s)", "Phase, less its steady turn (degrees)")
    for name, phases in list(stability.phases_rad.items())[: len(COLOURS)]:
        axes.plot(stability.period_s * np.arange(len(phases)), np.degrees(phases), label=name)
    axes.legend(**LEGEND)
    return figure
