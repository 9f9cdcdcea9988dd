"""Checks for a study's axes, tables and figures that cannot work. `load_plan` runs them. Light to import."""

from collections.abc import Iterator
from typing import Any

from fl.settings import RESERVED
from otafl_hw.config.conditions import unmet_condition
from otafl_hw.config.keys import by_key
from otafl_hw.config.rules import unread_folder
from otafl_hw.config.schema import Config
from otafl_hw.reports.settings import PROGRESS, SUMMED
from otafl_hw.storage.reading import suggestion
from otafl_hw.studies.settings import (
    ALTERNATIVE,
    BY_LABEL,
    FACTOR,
    LINK_METRICS,
    ROUND_METRICS,
    RUN_METRICS,
    Labels,
    Overrides,
    Points,
    Study,
)

COLUMNS = {*RESERVED, *PROGRESS, *LINK_METRICS, *RUN_METRICS, *ROUND_METRICS}
"""The built-in columns of a study's results. No axis may take one of these names."""


def axis_problems(
    axes: dict[str, Points], shared: Overrides, extra: Overrides, seeds: list[int]
) -> Iterator[str]:
    """A message for each seed, axis value or config key that is given twice, and for each reserved name.

    shared: the settings of all cases. extra: those among them that came from `--set`.
    """
    if len(set(seeds)) < len(seeds):
        yield "seeds: a seed is given twice"
    owners = dict.fromkeys(extra, "--set")
    for axis, points in axes.items():
        if axis in (*COLUMNS, FACTOR, ALTERNATIVE):
            yield f"vary.{axis}: this name is taken by a column of the results"
        if len({label for label, _ in points}) < len(points):
            yield f"vary.{axis}: a value is given twice"
        inner = {key for _, layer in points for each in layer.get("best_of", ()) for key in each} - {"name"}
        for key in inner.union(*(layer for _, layer in points)):
            if key in owners:
                yield f"vary.{axis}: {key} is also set by {owners[key]}"
            owners[key] = f"vary.{axis}"
    keys = shared.keys() | owners.keys()
    if "seed" in keys:
        yield "seed: a study's seeds are given by `seeds`"


def table_problems(study: Study, axes: dict[str, Points]) -> Iterator[str]:
    """A message for each table setting that names no case, or that needs training in a study of links."""
    for key in BY_LABEL:
        for axis, label in getattr(study, key).items():
            if axis not in axes:
                yield f"{key}.{axis}: is no axis of `vary`; {suggestion(axis, axes)}"
            elif label not in (labels := [each for each, _ in axes[axis]]):
                yield f"{key}.{axis}: has no case {label!r}; {suggestion(str(label), map(str, labels))}"
    for key in ("accuracy_at", "cost_to_reach", "search"):
        if getattr(study, key) and study.measure != "training":
            yield f"{key}: needs `measure: training`"


def idle_axes(axes: dict[str, Points], cases: list[tuple[Labels, Config]], trains: bool) -> Iterator[str]:
    """A message for each axis with no effect: with the other axes held, it changes no key that has an effect."""
    settings = [by_key(config.model_dump(exclude={"name"})) for _, config in cases]
    for axis, points in axes.items():
        firsts: dict[tuple[Any, ...], dict[str, Any]] = {}
        reasons: dict[str, str] = {}
        for (labels, config), own in zip(cases, settings, strict=True):
            first = firsts.setdefault(tuple(v for other, v in labels.items() if other != axis), own)
            keys = [key for key in first | own if first.get(key) != own.get(key)]
            unmet = {key: unmet_condition(config, key, trains) for key in keys}
            if len(points) == 1:
                unmet = {key: unmet_condition(config, key, trains) for key in points[0][1] if key in own}
            if None in unmet.values() or (len(points) == 1 and not unmet.keys() >= points[0][1].keys()):
                break
            reasons |= {key: f"{key} needs {condition.text}" for key, condition in unmet.items() if condition}
        else:
            if reasons or len(points) > 1:
                why = "; ".join(reasons.values()) or "its cases give the same config"
                yield f"vary.{axis}: has no effect on any case, since {why}"


def unread_folders(configs: list[Config]) -> list[str]:
    """A message for each `data.dir` that none of the cases would read."""
    read = {config.data.dir for config in configs if config.data.reads_folder}
    others = [config for config in configs if config.data.dir not in read]
    return list(dict.fromkeys(problem for config in others for problem in unread_folder(config)))


def _may_log(config: Config) -> bool:
    """Whether a part of this config may log metrics under names of its own."""
    return config.has_own_code or bool(config.uplink.codecs) or config.training.algorithm != "fedavg"


def figure_problems(study: Study, configs: list[Config]) -> Iterator[str]:
    """A message for each quantity in the study's figures and budgets that the cases' runs will not give."""
    trains = study.measure == "training"
    own = {name for config in configs for name in config.training.metrics if trains}
    if any(_may_log(config) for config in configs):  # only a run can tell under which names
        own |= {name for chart in study.figures for name in (chart.x, chart.y)} - COLUMNS
    costs = ("rounds", *SUMMED)
    if configs and not any(config.has_own_code for config in configs):
        for key in ("accuracy_at", "cost_to_reach"):
            for cost in getattr(study, key).keys() - costs:
                yield f"{key}: {cost!r} is no cost that these runs charge; {suggestion(cost, costs)}"
    metrics = (*(RUN_METRICS if trains else LINK_METRICS), *own)
    for index, chart in enumerate(study.figures):
        is_curve = chart.x in PROGRESS or (trains and chart.x in own and chart.x.startswith("total_"))
        heights = (*ROUND_METRICS, *own) if is_curve else metrics
        allowed = {
            "x": metrics if chart.y == "cdf" else (*(PROGRESS if trains else ()), *study.vary, *metrics),
            "y": (*heights, "cdf"),
            "panels": tuple(study.vary),
            "along": tuple(study.vary),
        }
        for key, names in allowed.items():
            if (value := getattr(chart, key)) is not None and value not in names:
                yield f"figures.{index}.{key}: {value!r} cannot be drawn here; {suggestion(value, names)}"
