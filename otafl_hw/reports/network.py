"""The map of the radios, and of a ray-traced site."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from otafl_hw.reports.style import COLOURS, new_axes


def network_map(link: Mapping[str, Any]) -> Figure | None:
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
