"""Figures that compare runs: curves, one figure against another, and distributions over seeds."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl.settings import COSTS
from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.settings import PROGRESS, Chart
from otafl_hw.reports.single import MAX_OTHER_CURVES
from otafl_hw.reports.statistics import Key, finished, grouped, pooled, shortfall
from otafl_hw.reports.style import COLOURS, TITLES, label_axes, literal, scale
from otafl_hw.runs.figures import NMSE_NAMES, is_exact, repeats_another

POWER_AXES = ("uplink.power_dbm", "uplink.alpha")
USUAL_PROGRESS = ("round", "total_uplink_symbols", "total_airtime_s", "total_energy_mj", "total_wall_s")
DASHES = ("-", "--", "-.", ":")
MARKERS = "os^Dv"
MAX_LINES = len(COLOURS) * len(DASHES)
"""The most lines in one panel: more could not be told apart by colour and dashes."""
MAX_PANELS = 24


def usual_charts(results: ResultSet) -> Iterator[Chart]:
    """The charts of a comparison or study that names none. Those that would repeat another are left out."""
    entries = results.entries
    quality = (
        "test_accuracy" if any(e.summary.get("test_accuracy") is not None for e in entries) else "test_loss"
    )
    yield from (Chart(x=x, y=quality) for x in USUAL_PROGRESS)
    records = [record for entry in entries for record in entry.rounds or [entry.summary]]
    errors = ("uplink_nmse_db", "senders_nmse_db", "missing_weight", "update_nmse_db")
    for y in (*errors, "statistics_nmse_db", "payload_nmse_db"):
        if not repeats_another(y, records):
            yield Chart(y=y)
            if y in errors:
                yield Chart(x="power_dbm", y=y)
    if any(r.get("senders_nmse_db") is None and r.get("estimated_nmse_db") is not None for r in records):
        yield from (Chart(x=x, y="estimated_nmse_db") for x in ("round", "power_dbm"))
    yield from (Chart(y=y) for y in results.logged[:MAX_OTHER_CURVES])
    if max(map(len, grouped(entries).values())) > 1:
        yield from (Chart(x=x, y="cdf") for x in ("uplink_nmse_db", quality))


def chart_title(chart: Chart) -> str:
    x, y = (TITLES.get(key, key).partition(" (")[0] for key in (chart.x, chart.y))
    against = x[0].lower() + x[1:] if chart.x in TITLES else x
    if chart.compute_s:
        against += " and computing"
    return chart.title or (f"{x}: distribution over seeds" if chart.y == "cdf" else f"{y} against {against}")


def _joined(chart: Chart, results: ResultSet) -> tuple[str, ...]:
    """The study's axes whose values one line of the chart joins."""
    if chart.y == "cdf" or chart.x in results.progress:
        return ()
    if chart.x in results.axes:
        return (chart.x,)
    return (chart.along,) if chart.along else POWER_AXES


def too_crowded(chart: Chart, results: ResultSet) -> str | None:
    """The notice that a chart is not drawn, if it would have more lines or panels than can be read."""
    lines = grouped(results.entries, (chart.panels, *_joined(chart, results)))
    if len(lines) <= MAX_LINES and len(_panels(chart, results)) <= MAX_PANELS:
        return None
    return (
        f"Not drawn: {chart_title(chart)}. A figure takes {MAX_LINES} lines in each of {MAX_PANELS} panels at most; "
        "the CSV files have all the data."
    )


def _panels(chart: Chart, results: ResultSet) -> dict[Any, list[Entry]]:
    panels = defaultdict(list)
    for entry in results.entries:
        panels[entry.labels.get(chart.panels or "")].append(entry)
    return panels


def draw(chart: Chart, results: ResultSet) -> Figure | None:
    """Draw one chart of the results. Returns None if no run has its quantities."""
    panels, ignored = _panels(chart, results), (chart.panels, *_joined(chart, results))
    series = grouped(results.entries, ignored)
    styles, names = line_styles(list(series)), line_names(list(series))
    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(0.6 + 3.8 * columns, 3.1 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    handles, is_curve = {}, chart.x in results.progress
    for axes, (value, entries) in zip(grid, panels.items(), strict=False):
        label_axes(axes, chart.x, chart.y)
        if chart.compute_s:
            axes.set_xlabel(TITLES[chart.x].replace(" (", f" + {chart.compute_s:g} s of computing a round ("))
        if chart.panels:
            axes.set_title(literal(_name(chart.panels, value)), fontsize=10)
        plot = _distribution if chart.y == "cdf" else _curve if is_curve else _points
        for key, members in grouped(entries, ignored).items():
            if handle := plot(axes, chart, members, styles[key]):
                handles[key] = handle
        if _spans_decades(axes, chart.x):
            axes.set_xscale("log")
    for axes in grid[len(panels) :]:
        axes.remove()
    if not handles:
        return None
    remarks = {key: _remarks(chart, members, is_curve) for key, members in series.items()}
    for key in series:
        if key not in handles and _remarks(chart, finished(series[key]), is_curve):  # say why it has no line
            handles[key] = Line2D([], [], linestyle="none")
    labels = [names[key] + (f" ({remarks[key]})" if remarks[key] else "") for key in handles]
    if any(labels):
        across = max(1, min(len(labels), 62 * columns // (max(map(len, labels)) + 8)))
        wrapped = [textwrap.fill(literal(label), 60 * columns) for label in labels]
        # Below the figure's box, so that a long legend does not squeeze the axes; saving widens the box.
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": across}
        figure.legend(list(handles.values()), wrapped, frameon=False, fontsize=8.5, **place)
    return figure


def _remarks(chart: Chart, entries: list[Entry], is_curve: bool) -> str:
    """A legend's remarks on what its line hides: unfinished runs, and errors that are exact, unknown or partial."""
    found, done = [shortfall(entries)], finished(entries)
    records = [r for entry in done for r in (entry.rounds if is_curve else [entry.summary])]
    if is_curve and any(len({len(e.rounds) for e in each}) > 1 for each in grouped(done).values()):
        found.append("until the first seed stopped")
    for metric in NMSE_NAMES.keys() & {chart.x, chart.y} if records else ():
        values = [record.get(metric) for record in records]
        unknown = values.count(None) if metric == "uplink_nmse_db" or any(values) else 0
        for word, count in (("exact", sum(is_exact(metric, x) for x in values)), ("unknown", unknown)):
            share = f" in {count} of {len(values)} {'rounds' if is_curve else 'runs'}"
            found.append(word + share * (count < len(values)) if count else "")
        if metric != "downlink_nmse_db" and (most := max(r.get("missing_weight") or 0 for r in records)):
            found.append(f"up to {100 * most:.3g}% of the weight missing")
    return ", ".join(dict.fromkeys(filter(None, found)))


def _point(metric: str, values: list[float | None]) -> tuple[float, float]:
    """A point's mean over seeds and its interval's half-width. NaN, for an unknown or exact mean, leaves a gap."""
    found = pooled(metric, values)
    if found is None or is_exact(metric, found[0]):
        return np.nan, np.nan
    return found[0] * scale(metric), found[1] * scale(metric)


def _spans_decades(axes: Axes, x: str) -> bool:
    if x == "uplink.alpha":
        return 0 < 30 * axes.dataLim.x0 < axes.dataLim.x1
    ends = [np.asarray(line.get_xdata())[-1] for line in axes.lines]
    return x.removeprefix("total_") in COSTS and x in PROGRESS and bool(ends) and max(ends) > 30 * min(ends)


def _name(axis: str, value: object) -> str:
    speaks_for_itself = isinstance(value, str) and value not in ("null", "true", "false")
    if speaks_for_itself and ("." not in axis or axis in ("uplink.scheme", "beams.design", "data.partition")):
        return str(value)
    return f"{value} dBm" if axis == "uplink.power_dbm" else f"{axis}={value}"


def _varying(keys: list[Key]) -> dict[str, list[object]]:
    axes = {axis: None for key in keys for axis, _ in key}
    values = {axis: list({dict(key).get(axis): None for key in keys}) for axis in axes}
    return {axis: each for axis, each in values.items() if len(each) > 1}


def line_names(keys: list[Key]) -> dict[Key, str]:
    """Each line's name in a legend, from the labels in which the lines differ."""
    shown = _varying(keys)
    return {key: ", ".join(_name(*item) for item in key if item[0] in shown or not shown) for key in keys}


def line_styles(keys: list[Key]) -> dict[Key, dict[str, str]]:
    """The colour, dashes and marker of each line. With two axes, the one with more values picks the colour."""
    axes = sorted(_varying(keys).items(), key=lambda item: -len(item[1]))
    crossed = len(axes) == 2 and len(axes[0][1]) <= len(COLOURS) and len(axes[1][1]) <= len(DASHES)
    styles = {}
    for index, key in enumerate(keys):
        dash, colour = divmod(index, len(COLOURS))
        if crossed:
            colour, dash = (values.index(dict(key).get(axis)) for axis, values in axes)
        marker = MARKERS[(colour + dash) % len(MARKERS)]
        styles[key] = {"color": COLOURS[colour], "linestyle": DASHES[dash], "marker": marker}
    return styles


def _bounded(quantity: str, values: np.ndarray) -> np.ndarray:
    return values.clip(0, 100) if scale(quantity) == 100 else values


def _curve(axes: Axes, chart: Chart, entries: list[Entry], style: dict[str, Any]) -> Any:
    """Draw a mean curve and its band over the finished runs, or else over the rounds that all runs reached."""
    entries = finished(entries) or [entry for entry in entries if entry.rounds]
    points = [
        (
            np.mean([each[chart.x] for each in records]) + chart.compute_s * records[0]["round"],
            *_point(chart.y, [each.get(chart.y) for each in records]),
        )
        for records in zip(*(entry.rounds for entry in entries), strict=False)
        if all(chart.x in each for each in records)
        and (not chart.y.startswith("test_") or all(each.get(chart.y) is not None for each in records))
    ]
    if not points or not points[-1][0] or np.isnan(np.array(points)[:, 1]).all():
        return None
    x, mean, half = np.array(points).T
    band = _bounded(chart.y, np.array([mean - half, mean + half]))
    axes.fill_between(x, band[0], band[1], color=style["color"], alpha=0.12, linewidth=0)
    every = 1 if np.isnan(mean).any() else max(1, len(x) // 8)  # a point between two gaps has no line
    return axes.plot(x, mean, markevery=every, markersize=3.5, linewidth=1.3, **style)[0]


def _points(axes: Axes, chart: Chart, entries: list[Entry], style: dict[str, Any]) -> Any:
    points = []
    for members in grouped(finished(entries)).values():
        x = members[0].labels.get(chart.x)
        if x is None and np.isnan(x := _point(chart.x, [each.summary.get(chart.x) for each in members])[0]):
            continue
        points.append((x, *_point(chart.y, [each.summary.get(chart.y) for each in members])))
    if all(np.isnan(point[1]) for point in points):
        return None
    named = any(isinstance(point[0], str) for point in points)
    x, means, halves = zip(*(points if named else sorted(points)), strict=True)
    mean, half = np.array(means), np.array(halves)
    bars = np.abs(_bounded(chart.y, np.array([mean - half, mean + half])) - mean)
    style = style | ({"linestyle": "none"} if named else {})
    positions = [literal(each) for each in x] if named else x
    axes.errorbar(positions, mean, bars, fmt="none", ecolor=style["color"], elinewidth=0.8, alpha=0.6)
    return axes.plot(positions, mean, markersize=4, linewidth=1.3, **style)[0]


def _distribution(axes: Axes, chart: Chart, entries: list[Entry], style: dict[str, Any]) -> Any:
    """Draw a metric's distribution over seeds. Exact runs lie off the axis, so the line starts at their share."""
    values: list[Any] = [each.summary.get(chart.x) for each in finished(entries)]
    if None in values or not (drawn := sorted(x for x in values if not is_exact(chart.x, x))):
        return None
    shares = np.arange(len(values) - len(drawn), len(values) + 1) / len(values)
    x = np.array([drawn[0], *drawn]) * scale(chart.x)
    axes.set_ylim(0, 1)
    return axes.step(
        x, shares, where="post", linewidth=1.3, color=style["color"], linestyle=style["linestyle"]
    )[0]
