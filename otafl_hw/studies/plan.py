"""Expands a study file into its cases, each with a validated config. Light to import."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fl.settings import RESERVED
from otafl_hw.config.conditions import unmet_condition
from otafl_hw.config.keys import by_key
from otafl_hw.config.load import anchor_paths, load_case, presets
from otafl_hw.config.rules import unread_folder
from otafl_hw.config.schema import Config
from otafl_hw.identity import leaves
from otafl_hw.reports.settings import PROGRESS, SUMMED, Tables
from otafl_hw.storage.folders import flatten
from otafl_hw.storage.reading import refusal, suggestion, validate
from otafl_hw.studies.settings import (
    LINK_METRICS,
    ROUND_METRICS,
    RUN_METRICS,
    Overrides,
    SearchSettings,
    Study,
    read_study,
    shipped_studies,
)
from phy.errors import InputError

MAX_CASES = 10_000
MAX_RUNS = 100_000
COLUMNS = {*RESERVED, *PROGRESS, *LINK_METRICS, *RUN_METRICS, *ROUND_METRICS}
"""The built-in columns of a study's results. No axis may take one of these names."""
FACTOR, ALTERNATIVE = "search factor", "best of"
"""The names of the axes that a search adds."""

_BY_LABEL = ("reference", "around")
"""The study's keys that name a label for some axes."""
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})(\.0|\.[0-9]*[1-9])?([eE][-+]?[0-9]{1,2})?")

Labels = dict[str, Any]
Points = list[tuple[Any, Overrides]]
"""The values of one axis: each one's label, with the config keys that it sets."""


@dataclass(frozen=True)
class Alternative:
    """One way to play a case, whose settings a search tunes. A case without `best_of` has one, with no name."""

    name: str | None
    base: str
    settings: Overrides
    searched: dict[str, float] = field(default_factory=dict)
    """The keys that are searched, in order, each with the value that the factors multiply."""

    def config(self, values: Mapping[str, float]) -> Config:
        """The alternative's config, with these values for its searched keys."""
        settings = dict(self.settings)
        for key, value in values.items():
            dumped = load_case(self.base, settings, alone=False).model_dump(mode="json")
            settings |= _setting(dumped, key.split("."), value)
        return load_case(self.base, settings, alone=False)


@dataclass(frozen=True)
class Case:
    """One combination of the axes' values, to be run under every seed."""

    labels: Labels
    config: Config
    alternatives: list[Alternative] = field(default_factory=list)
    """What the study's search chooses among. Until it has, `config` is the first one's."""


@dataclass(frozen=True)
class Plan:
    """A validated study: its settings, its cases and seeds, and the cautions for its report."""

    name: str
    study: Study
    cases: list[Case]
    seeds: list[int]
    cautions: list[str]


def describe_labels(labels: Labels) -> str:
    """A case's labels as text, such as `scheme=mrc, clients=4`."""
    return ", ".join(f"{axis}={value}" for axis, value in labels.items())


def load_plan(source: str | Path, quick: bool = False, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Read a shipped study or a study file, and validate every case. Raises InputError with all the problems."""
    path = shipped_studies().get(source) if isinstance(source, str) else None
    path = path or Path(source).expanduser()
    if not path.exists() and not path.suffix:
        raise InputError(f"{source}: no such file or study; {suggestion(str(source), shipped_studies())}")
    study, name, cautions = validate(Study, read_study(path), source), path.stem, []
    typed = read_study(path, as_typed=True)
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
        given = study.quick.model_fields_set & {"search", *Tables.model_fields}
        study = study.model_copy(update=changes | {key: getattr(study.quick, key) for key in given})
        typed_axes = typed_axes | typed["quick"].get("vary", {})
    seeds = list(range(study.seeds)) if isinstance(study.seeds, int) else study.seeds
    count = math.prod(len(values) for axis, values in study.vary.items() if axis not in study.around)
    count *= 1 + sum(len(values) - 1 for axis, values in study.vary.items() if axis in study.around)
    tried = count * len(study.search.factors) if study.search else 0
    runs = count * len(seeds) + (tried * len(study.search.seeds) if study.search else 0)
    if max(count, tried) > MAX_CASES or runs > MAX_RUNS:
        raise InputError(f"{source}: over the limit of {MAX_CASES:,} combinations, or of {MAX_RUNS:,} runs")

    extra, folder = flatten(overrides or {}), path.resolve().parent
    if extra:
        cautions.append(f"Changed from the study file: {describe_labels(extra)}.")
    axes = {axis: _points(axis, values, typed_axes[axis], folder) for axis, values in study.vary.items()}
    shared = {"base": _base(study.base, folder)} | _anchored(study.set, folder) | extra
    study = study.model_copy(update={key: _as_labels(getattr(study, key), axes) for key in _BY_LABEL})
    problems = [*_axis_problems(axes, shared, extra, seeds), *_table_problems(study, axes)]
    cases, found = [], dict.fromkeys(problems, "")
    for points in _combinations(axes, study.around) if not problems else ():
        labels = {axis: label for axis, (label, _) in zip(axes, points, strict=True)}
        settings = shared | {key: value for _, layer in points for key, value in layer.items()}
        settings["name"] = ": ".join(filter(None, [name, describe_labels(labels)]))[:200]
        try:
            case = _case(labels, settings, study.search)
            if case.config.backend == "replay" and study.measure == "training":
                raise InputError("`backend: replay` cannot train; set `measure: link`")
            cases.append(case)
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
    if study.search and len({*seeds, *study.search.seeds}) < len(seeds) + len(study.search.seeds):
        raise InputError(
            f"{source}: search.seeds: each must differ from the others, and from the study's seeds"
        )
    return Plan(name, study, cases, seeds, cautions)


def _combinations(axes: dict[str, Points], centre: Labels) -> Iterator[tuple[tuple[Any, Overrides], ...]]:
    """Every combination of the axes' values in which at most one of the centre's axes is off it."""
    seen = set()
    for free in centre or [None]:
        held = {axis: label for axis, label in centre.items() if axis != free}
        choices = [
            [each for each in points if held.get(axis, each[0]) == each[0]] for axis, points in axes.items()
        ]
        for points in itertools.product(*choices):
            if (labels := tuple(label for label, _ in points)) not in seen:
                seen.add(labels)
                yield points


def _case(labels: Labels, settings: Overrides, search: SearchSettings | None) -> Case:
    if not search:
        if "best_of" in settings:
            raise InputError("best_of: needs the study's `search`, whose seeds choose among them")
        settings.pop("search", None)
        return Case(labels, load_case(settings.pop("base"), settings, alone=False))
    layers = settings.pop("best_of", [{}])
    alternatives = [
        _alternative(layer.get("name"), settings | layer | {"name": settings["name"]}, search)
        for layer in layers
    ]
    return Case(labels, alternatives[0].config({}), alternatives)


def _alternative(name: str | None, settings: Overrides, search: SearchSettings) -> Alternative:
    base, keys = settings.pop("base"), settings.pop("search", None)
    config = load_case(base, settings, alone=False)
    if search.cost and "test_accuracy" not in config.training.until:
        raise InputError("search.cost: needs a target, training.until.test_accuracy")
    values, searched = dict(leaves(config.model_dump(mode="json"))), {}
    for key in map(str, keys if isinstance(keys, list) else [keys or search.key]):
        value = values.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value:
            raise InputError(
                f"search: {key} should be set to a number other than 0, which the factors multiply"
            )
        if condition := unmet_condition(config, key):
            raise InputError(f"search: {key} needs {condition.text}")
        searched[key] = value
    return Alternative(name, base, settings, searched)


def _setting(dumped: dict[str, Any], path: list[str], value: float) -> Overrides:
    """The override that sets one value. A value in a list, as in `uplink.codecs.0.options.step`, replaces the list."""
    holder: Any = deepcopy(dumped)
    found: Overrides = {}
    for depth, name in enumerate(path, 1):
        place = int(name) if isinstance(holder, list) else name
        if depth == len(path):
            holder[place] = value
        holder = holder[place]
        if not found and not isinstance(holder, dict):
            found = {".".join(path[:depth]): holder}
    return found


def _as_labels(reference: Labels, axes: dict[str, Points]) -> Labels:
    """Match a `reference` or a centre to the axes' labels. One such as `true` or `007` is text, however it was read."""
    found = dict(reference)
    for axis in reference.keys() & axes.keys():
        for label, layer in axes[axis]:
            if reference[axis] in (label, layer.get(axis, label)) or str(reference[axis]) == str(label):
                found[axis] = label
    return found


def _table_problems(study: Study, axes: dict[str, Points]) -> Iterator[str]:
    for key in _BY_LABEL:
        for axis, label in getattr(study, key).items():
            if axis not in axes:
                yield f"{key}.{axis}: is no axis of `vary`; {suggestion(axis, axes)}"
            elif label not in (labels := [each for each, _ in axes[axis]]):
                yield f"{key}.{axis}: has no case {label!r}; {suggestion(str(label), map(str, labels))}"
    for key in ("accuracy_at", "cost_to_reach", "search"):
        if getattr(study, key) and study.measure != "training":
            yield f"{key}: needs `measure: training`"


def _points(axis: str, values: Any, typed: Any, folder: Path) -> Points:
    """The labelled values of one axis. typed: the same values, as the text that was typed."""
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
    """Turn an axis's labels into numbers, so that they are drawn to scale, if all of them are numbers.

    `007` and `1.10` would not come back as typed, so they count as names.
    """
    if all(_NUMBER.fullmatch(label) for label in labels):
        numbers = [json.loads(label.removeprefix("+")) for label in labels]
        if len(set(numbers)) == len(labels):
            return numbers
    return labels


def _idle_axes(axes: dict[str, Points], cases: list[Case], trains: bool) -> Iterator[str]:
    """A message for each axis with no effect: with the other axes held, it changes no key that has an effect."""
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
    """A study's settings as dotted keys, with paths counted from the study's folder."""
    anchored: Overrides = {}
    for key, value in flatten(settings).items():
        if key == "base":
            value = _base(str(value), folder)
        if key == "best_of":
            value = _named_alternatives(value, folder)
        for part in reversed(key.split(".")):
            value = {part: value}
        anchored |= flatten(anchor_paths(Config, value, folder))
    return anchored


def _named_alternatives(given: Any, folder: Path) -> list[Overrides]:
    """A case's `best_of`, each entry as dotted keys."""
    entries = given if isinstance(given, list) else []
    names = {
        each.get("name") for each in entries if isinstance(each, dict) and isinstance(each.get("name"), str)
    }
    if not entries or len(names - {""}) < len(entries):
        raise InputError("best_of: should be a list of settings, each with a `name` of its own")
    return [_anchored(each, folder) for each in entries]


def _base(name: str, folder: Path) -> str:
    return name if name in presets() else str(folder / Path(name).expanduser())


def _axis_problems(
    axes: dict[str, Points], shared: Overrides, extra: Overrides, seeds: list[int]
) -> Iterator[str]:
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


def _may_log(config: Config) -> bool:
    return config.has_own_code or bool(config.uplink.codecs) or config.training.algorithm != "fedavg"


def _figure_problems(study: Study, cases: list[Case]) -> Iterator[str]:
    trains = study.measure == "training"
    own = {name for case in cases for name in case.config.training.metrics if trains}
    if any(_may_log(case.config) for case in cases):  # only a run can tell under which names
        own |= {name for chart in study.figures for name in (chart.x, chart.y)} - COLUMNS
    costs = ("rounds", *SUMMED)
    if cases and not any(case.config.has_own_code for case in cases):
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
