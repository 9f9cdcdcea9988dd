"""From a study file to its runs, each with a validated config. Light to import."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otafl_hw.config.load import PRESETS, anchor_paths, load_config, presets
from otafl_hw.config.schema import Config
from otafl_hw.reports.settings import PROGRESS
from otafl_hw.storage.folders import flatten
from otafl_hw.storage.reading import read_yaml, refusal, suggestion, validate
from otafl_hw.studies.settings import LINK_METRICS, ROUND_METRICS, RUN_METRICS, Overrides, Study
from phy.errors import InputError

MAX_CASES = 10_000
MAX_RUNS = 100_000
RESERVED = {"seed", "source", "status", "reason", "folder", "on", "rounds", "cdf", "runs", "left_out"}
RESERVED |= {*PROGRESS, *LINK_METRICS, *RUN_METRICS, *ROUND_METRICS}

Labels = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """One combination of the axes' values, to be run under every seed."""

    labels: Labels
    config: Config


@dataclass(frozen=True)
class Plan:
    name: str
    study: Study
    cases: list[Case]
    seeds: list[int]
    cautions: list[str]


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted((PRESETS / "studies").glob("*.yaml"))}


def describe_labels(labels: Labels) -> str:
    return ", ".join(f"{axis}={value}" for axis, value in labels.items())


def load_plan(source: str | Path, quick: bool = False, overrides: Mapping[str, Any] | None = None) -> Plan:
    path = shipped_studies().get(source) if isinstance(source, str) else None
    path = path or Path(source).expanduser()
    if not path.exists() and not path.suffix:
        raise InputError(f"{source}: no such file or study; {suggestion(str(source), shipped_studies())}")
    study, name, cautions = validate(Study, read_yaml(path), source), path.stem, []
    if quick:
        if study.quick is None:
            raise InputError(f"{source} has no `quick` section")
        name += "-quick"
        cautions.append(study.quick.note or "This is the study's quick form, not its full size.")
        changes = {
            "set": flatten(study.set) | flatten(study.quick.set),
            "vary": study.vary | study.quick.vary,
            "seeds": study.quick.seeds or study.seeds,
            "trials": study.quick.trials or study.trials,
        }
        study = study.model_copy(update=changes)
    seeds = list(range(study.seeds)) if isinstance(study.seeds, int) else study.seeds
    count = math.prod(map(len, study.vary.values()))
    if count > MAX_CASES or count * len(seeds) > MAX_RUNS:
        raise InputError(f"{source}: over the limit of {MAX_CASES:,} combinations, or of {MAX_RUNS:,} runs")

    extra, folder = flatten(overrides or {}), path.resolve().parent
    if extra:
        cautions.append(f"Changed from the study file: {describe_labels(extra)}.")
    axes = {axis: list(_points(axis, values, folder)) for axis, values in study.vary.items()}
    shared = {"base": _base(study.base, folder)} | _anchored(study.set, folder) | extra
    problems = [*_axis_problems(axes, shared, extra, seeds), *_figure_problems(study)]
    cases, found = [], dict.fromkeys(problems, "")
    for points in itertools.product(*axes.values()) if not problems else ():
        labels = {axis: label for axis, (label, _) in zip(axes, points, strict=True)}
        settings = shared | {key: value for _, layer in points for key, value in layer.items()}
        settings["name"] = ": ".join(filter(None, [name, describe_labels(labels)]))[:200]
        try:
            config = load_config(settings.pop("base"), settings)
            if config.backend == "replay" and study.measure == "training":
                raise InputError("`backend: replay` cannot train; set `measure: link`")
            cases.append(Case(labels, config))
        except InputError as error:
            found.setdefault(str(error), f" (with {describe_labels(labels)})" if labels else "")
    if found:
        raise refusal(source, [problem + where for problem, where in found.items()])
    return Plan(name, study, cases, seeds, cautions)


def _points(axis: str, values: Any, folder: Path) -> Iterator[tuple[Any, Overrides]]:
    if isinstance(values, dict):
        for label, settings in values.items():
            yield label, _anchored(settings or {}, folder)
    else:
        for value in values:
            plain = isinstance(value, str | int | float) and not isinstance(value, bool)
            yield value if plain else json.dumps(value, default=str), _anchored({axis: value}, folder)


def _anchored(settings: Overrides, folder: Path) -> Overrides:
    """As dotted keys, with paths taken from the study's folder."""
    anchored: Overrides = {}
    for key, value in flatten(settings).items():
        if key == "base":
            value = _base(str(value), folder)
        for part in reversed(key.split(".")):
            value = {part: value}
        anchored |= flatten(anchor_paths(Config, value, folder))
    return anchored


def _base(name: str, folder: Path) -> str:
    return name if name in presets() else str(folder / Path(name).expanduser())


def _axis_problems(
    axes: dict[str, list[tuple[Any, Overrides]]], shared: Overrides, extra: Overrides, seeds: list[int]
) -> Iterator[str]:
    if len(set(seeds)) < len(seeds):
        yield "seeds: a seed is given twice"
    owners = dict.fromkeys(extra, "--set")
    for axis, points in axes.items():
        if axis in RESERVED:
            yield f"vary.{axis}: this name is taken by a column of the results"
        if len({label for label, _ in points}) < len(points):
            yield f"vary.{axis}: a value is given twice"
        for key in {key for _, layer in points for key in layer}:
            if key in owners:
                yield f"vary.{axis}: {key} is also set by {owners[key]}"
            owners[key] = f"vary.{axis}"
    keys = shared.keys() | owners.keys()
    if "seed" in keys:
        yield "seed: a study's seeds are given by `seeds`"
    if "uplink.power_dbm" in axes and shared.get("uplink.alpha") is not None:
        yield "vary.uplink.power_dbm: has no effect, since uplink.alpha is set"


def _figure_problems(study: Study) -> Iterator[str]:
    trains = study.measure == "training"
    metrics = RUN_METRICS if trains else LINK_METRICS
    for index, chart in enumerate(study.figures):
        heights = ROUND_METRICS if chart.x in PROGRESS else metrics
        allowed = {
            "x": metrics if chart.y == "cdf" else (*(PROGRESS if trains else ()), *study.vary, *metrics),
            "y": (*heights, "cdf"),
            "panels": tuple(study.vary),
            "along": tuple(study.vary),
        }
        for key, names in allowed.items():
            if (value := getattr(chart, key)) is not None and value not in names:
                yield f"figures.{index}.{key}: {value!r} cannot be drawn here; {suggestion(value, names)}"
