"""The figure of a study with `around`: the cost of reaching an accuracy, as one axis at a time is varied."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from otafl_hw.reports.budgets import CostToReach
from otafl_hw.reports.charts import line_names, line_styles
from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.statistics import counted, grouped, interval
from otafl_hw.reports.style import label_axes, literal

TITLE = "The cost of reaching an accuracy, along each axis"
CROSS_HEIGHT = 0.96
"""The height of the crosses that mark an accuracy as not reached, as a fraction of the panel's height."""


def draw(results: ResultSet) -> Figure | None:
    """Draw a row for each cost and a column for each axis. None unless the study has `around` and `cost_to_reach`."""
    centre = results.tables.around
    costs = [each for each in results.budget_metrics.values() if isinstance(each, CostToReach)]
    if not (centre and costs):
        return None
    lines = grouped(results.entries, centre)
    styles, names = line_styles(list(lines)), line_names(list(lines))
    figure = Figure(figsize=(0.6 + 3 * len(centre), 0.5 + 2.4 * len(costs)), layout="constrained")
    grid = figure.subplots(len(costs), len(centre), sharex="col", sharey="row", squeeze=False)
    for cost, row in zip(costs, grid, strict=True):
        for axis, axes in zip(centre, row, strict=True):
            held = {other: label for other, label in centre.items() if other != axis}
            for place, (key, entries) in enumerate(lines.items()):
                along = [entry for entry in entries if held.items() <= entry.labels.items()]
                style = styles[key] | {"label": literal(names[key])}
                _line(axes, axis, cost.name, along, style, CROSS_HEIGHT - 0.06 * place)
            label_axes(axes, axis, cost.title)
            axes.yaxis.label.set_fontsize(9)
            _scale(axes, list({entry.labels[axis]: None for entry in results.entries}))
            axes.label_outer()
    handles, labels = grid[0, 0].get_legend_handles_labels()
    title = "Geometric means. A cross at the top: not reached under some seed"
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, title=title)
    return figure


def _line(
    axes: Axes, axis: str, metric: str, entries: list[Entry], style: dict[str, str], top: float
) -> None:
    """Draw one case's geometric means with their intervals, and a cross at the height `top` where there is none."""
    points = []
    for members in grouped(entries).values():
        values = [each.summary.get(metric) for each in counted(members, with_diverged=True)]
        label, known = members[0].labels[axis], [value for value in values if value is not None]
        label = literal(label) if isinstance(label, str) else label
        if len(known) < len(values):
            axes.plot([label], [top], "x", color=style["color"], transform=axes.get_xaxis_transform())
        has_mean = known and len(known) == len(values) and min(known) > 0
        points.append((label, *(interval(np.log(known).tolist()) if has_mean else (np.nan, np.nan))))
    x, means, halves = zip(*(points if isinstance(points[0][0], str) else sorted(points)), strict=True)
    mean, half = np.array(means), np.array(halves)
    axes.vlines(x, np.exp(mean - half), np.exp(mean + half), style["color"], linewidth=0.8, alpha=0.6)
    axes.plot(x, np.exp(mean), markersize=4, linewidth=1.3, **style)  # type: ignore[arg-type]
    if not np.isnan(mean).all():
        axes.set_yscale("log")


def _scale(axes: Axes, labels: list[object]) -> None:
    """Put a tick at each number of an axis, on a logarithmic scale if they span a factor of ten."""
    numbers = [label for label in labels if isinstance(label, int | float)]
    if len(numbers) < len(labels):
        return
    if 0 < 10 * min(numbers) <= max(numbers):
        axes.set_xscale("log")
    axes.set_xticks(numbers, [f"{number:g}" for number in numbers])
    axes.xaxis.set_minor_locator(NullLocator())
