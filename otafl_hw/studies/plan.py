"""From a study file to its runs, each with a validated config. Light to import."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otafl_hw.config.conditions import unmet_condition
from otafl_hw.config.keys import by_key
from otafl_hw.config.load import PRESETS, anchor_paths, load_case, presets
from otafl_hw.config.rules import unread_folder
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

_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})(\.0|\.[0-9]*[1-9])?([eE][-+]?[0-9]{1,2})?")

Labels = dict[str, Any]
Points = list[tuple[Any, Overrides]]
"""An axis: each label, with the keys that it sets."""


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
    typed = read_yaml(path, as_typed=True)
    typed_axes = typed.get("vary", {})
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
        typed_axes = typed_axes | typed["quick"].get("vary", {})
    seeds = list(range(study.seeds)) if isinstance(study.seeds, int) else study.seeds
    count = math.prod(map(len, study.vary.values()))
    if count > MAX_CASES or count * len(seeds) > MAX_RUNS:
        raise InputError(f"{source}: over the limit of {MAX_CASES:,} combinations, or of {MAX_RUNS:,} runs")

    extra, folder = flatten(overrides or {}), path.resolve().parent
    if extra:
        cautions.append(f"Changed from the study file: {describe_labels(extra)}.")
    axes = {axis: _points(axis, values, typed_axes[axis], folder) for axis, values in study.vary.items()}
    shared = {"base": _base(study.base, folder)} | _anchored(study.set, folder) | extra
    problems = list(_axis_problems(axes, shared, extra, seeds))
    cases, found = [], dict.fromkeys(problems, "")
    for points in itertools.product(*axes.values()) if not problems else ():
        labels = {axis: label for axis, (label, _) in zip(axes, points, strict=True)}
        settings = shared | {key: value for _, layer in points for key, value in layer.items()}
        settings["name"] = ": ".join(filter(None, [name, describe_labels(labels)]))[:200]
        try:
            config = load_case(settings.pop("base"), settings, alone=False)
            if config.backend == "replay" and study.measure == "training":
                raise InputError("`backend: replay` cannot train; set `measure: link`")
            cases.append(Case(labels, config))
        except InputError as error:
            found.setdefault(str(error), f" (with {describe_labels(labels)})" if labels else "")
    found |= dict.fromkeys(_figure_problems(study, cases), "")
    if found:
        raise refusal(source, [problem + where for problem, where in found.items()])
    trains = study.measure == "training"
    if problems := _unread_folder(cases) or list(_idle_axes(axes, cases, trains)):
        raise refusal(source, problems)
    starts = {case.config.seed for case in cases}
    if isinstance(study.seeds, int):
        if len(starts) > 1:
            raise InputError(
                f"{source}: seeds: the bases' seeds differ, {sorted(starts)}; give a list of seeds"
            )
        seeds = [min(starts) + seed for seed in seeds]
    elif starts - {0, *seeds}:
        cautions.append("The study's list of seeds replaces the base config's `seed`.")
    return Plan(name, study, cases, seeds, cautions)


def _points(axis: str, values: Any, typed: Any, folder: Path) -> Points:
    """typed: the same values, as the text that they were typed as."""
    if isinstance(values, dict):
        layers = [_anchored(settings or {}, folder) for settings in values.values()]
        return list(zip(_numbers_if_all_are(list(values)), layers, strict=True))
    return [
        (_label(value, text), _anchored({axis: value}, folder))
        for value, text in zip(values, typed, strict=True)
    ]


def _label(value: Any, text: Any) -> Any:
    if type(value) in (int, float) and not re.match(r"0\d", text):
        return value
    return text if text and isinstance(text, str) else json.dumps(value, default=str)


def _numbers_if_all_are(labels: list[str]) -> list[Any]:
    """Numbers are drawn to scale. But `007` and `1.10` would not come back as typed, so they are names."""
    if all(_NUMBER.fullmatch(label) for label in labels):
        numbers = [json.loads(label.removeprefix("+")) for label in labels]
        if len(set(numbers)) == len(labels):
            return numbers
    return labels


def _idle_axes(axes: dict[str, Points], cases: list[Case], trains: bool) -> Iterator[str]:
    """An axis has an effect if, with the others held, it changes a key that has one."""
    settings = [by_key(case.config.model_dump(exclude={"name"})) for case in cases]
    for axis, points in axes.items():
        firsts: dict[tuple[Any, ...], dict[str, Any]] = {}
        reasons: dict[str, str] = {}
        for case, own in zip(cases, settings, strict=True):
            first = firsts.setdefault(tuple(v for other, v in case.labels.items() if other != axis), own)
            keys = [key for key in first | own if first.get(key) != own.get(key)]
            unmet = {key: unmet_condition(case.config, key, trains) for key in keys}
            if len(points) == 1:
                unmet = {key: unmet_condition(case.config, key, trains) for key in points[0][1] if key in own}
            if None in unmet.values() or (len(points) == 1 and not unmet.keys() >= points[0][1].keys()):
                break
            reasons |= {key: f"{key} needs {condition.text}" for key, condition in unmet.items() if condition}
        else:
            if reasons or len(points) > 1:
                why = "; ".join(reasons.values()) or "its cases give the same config"
                yield f"vary.{axis}: has no effect on any case, since {why}"


def _unread_folder(cases: list[Case]) -> list[str]:
    read = {case.config.data.dir for case in cases if case.config.data.reads_folder}
    others = [case.config for case in cases if case.config.data.dir not in read]
    return list(dict.fromkeys(problem for config in others for problem in unread_folder(config)))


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
    axes: dict[str, Points], shared: Overrides, extra: Overrides, seeds: list[int]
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


def _may_log(config: Config) -> bool:
    training = config.training
    named = (training.scheduler, config.uplink.scheme, config.downlink.scheme)
    return bool(config.uplink.codecs) or training.algorithm != "fedavg" or any(":" in name for name in named)


def _figure_problems(study: Study, cases: list[Case]) -> Iterator[str]:
    trains = study.measure == "training"
    own = {name for case in cases for name in case.config.training.metrics if trains}
    if trains and any(_may_log(case.config) for case in cases):  # only a run can tell under which names
        own |= {name for chart in study.figures for name in (chart.x, chart.y)} - RESERVED
    metrics = (*(RUN_METRICS if trains else LINK_METRICS), *own)
    for index, chart in enumerate(study.figures):
        heights = (*ROUND_METRICS, *own) if chart.x in PROGRESS else metrics
        allowed = {
            "x": metrics if chart.y == "cdf" else (*(PROGRESS if trains else ()), *study.vary, *metrics),
            "y": (*heights, "cdf"),
            "panels": tuple(study.vary),
            "along": tuple(study.vary),
        }
        for key, names in allowed.items():
            if (value := getattr(chart, key)) is not None and value not in names:
                yield f"figures.{index}.{key}: {value!r} cannot be drawn here; {suggestion(value, names)}"
