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

from otafl_hw.config.conditions import unmet_condition
from otafl_hw.config.load import anchor_paths, load_case, nested, presets
from otafl_hw.config.schema import Config
from otafl_hw.identity import leaves
from otafl_hw.reports.settings import Tables
from otafl_hw.storage.folders import flatten
from otafl_hw.storage.reading import refusal, suggestion, validate
from otafl_hw.studies import rules
from otafl_hw.studies.settings import (
    BY_LABEL,
    Labels,
    Overrides,
    Points,
    Quick,
    SearchSettings,
    Study,
    read_study,
    shipped_studies,
)
from phy.errors import InputError

MAX_CASES = 10_000
MAX_RUNS = 100_000
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})(\.0|\.[0-9]*[1-9])?([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class Alternative:
    """An entry of a case's `best_of`: settings that a search tunes. A case without `best_of` has one, unnamed."""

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
    """The alternatives among which the study's search chooses. Before the search, `config` is the first one's."""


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


def in_case(message: str, labels: Labels) -> str:
    """An error's message, followed by the labels of the case that it is about."""
    return f"{message} (with {describe_labels(labels)})" if labels else message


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
        study = _quick_form(study, study.quick)
        typed_axes = typed_axes | typed["quick"].get("vary", {})
    seeds = list(range(study.seeds)) if isinstance(study.seeds, int) else study.seeds
    if _is_too_large(study, len(seeds)):
        raise InputError(f"{source}: over the limit of {MAX_CASES:,} combinations, or of {MAX_RUNS:,} runs")

    extra, folder = flatten(overrides or {}), path.resolve().parent
    if extra:
        cautions.append(f"Changed from the study file: {describe_labels(extra)}.")
    axes = {axis: _points(axis, values, typed_axes[axis], folder) for axis, values in study.vary.items()}
    shared = {"base": _base(study.base, folder)} | _anchored(study.set, folder) | extra
    study = study.model_copy(update={key: _as_labels(getattr(study, key), axes) for key in BY_LABEL})
    cases: list[Case] = []
    problems = [*rules.axis_problems(axes, shared, extra, seeds), *rules.table_problems(study, axes)]
    if not problems:
        cases, problems = _cases(name, study, axes, shared)
    configs = [case.config for case in cases]
    if problems := list(dict.fromkeys([*problems, *rules.figure_problems(study, configs)])):
        raise refusal(source, problems)
    labelled, trains = [(case.labels, case.config) for case in cases], study.measure == "training"
    if problems := rules.unread_folders(configs) or list(rules.idle_axes(axes, labelled, trains)):
        raise refusal(source, problems)

    starts = {config.seed for config in configs}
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


def _quick_form(study: Study, quick: Quick) -> Study:
    """The study with its `quick` section applied."""
    changes = {
        "set": flatten(study.set) | flatten(quick.set),
        "vary": study.vary | quick.vary,
        "seeds": quick.seeds or study.seeds,
        "trials": quick.trials or study.trials,
    }
    given = quick.model_fields_set & {"search", *Tables.model_fields}
    return study.model_copy(update=changes | {key: getattr(quick, key) for key in given})


def _is_too_large(study: Study, seeds: int) -> bool:
    """Whether the study, with the first pass of its search, has more than MAX_CASES cases or MAX_RUNS runs."""
    count = math.prod(len(values) for axis, values in study.vary.items() if axis not in study.around)
    count *= 1 + sum(len(values) - 1 for axis, values in study.vary.items() if axis in study.around)
    tried = count * len(study.search.factors) if study.search else 0
    runs = count * seeds + (tried * len(study.search.seeds) if study.search else 0)
    return max(count, tried) > MAX_CASES or runs > MAX_RUNS


def _cases(
    name: str, study: Study, axes: dict[str, Points], shared: Overrides
) -> tuple[list[Case], list[str]]:
    """The cases whose configs load, and the errors of the others. Each error is given once, with its first case."""
    cases: list[Case] = []
    errors: dict[str, str] = {}
    for points in _combinations(axes, study.around):
        labels = {axis: label for axis, (label, _) in zip(axes, points, strict=True)}
        settings = shared | {key: value for _, layer in points for key, value in layer.items()}
        settings["name"] = ": ".join(filter(None, [name, describe_labels(labels)]))[:200]
        try:
            case = _case(labels, settings, study.search)
            if case.config.backend == "replay" and study.measure == "training":
                raise InputError("`backend: replay` cannot train; set `measure: link`")
            cases.append(case)
        except InputError as error:
            errors.setdefault(str(error), in_case(str(error), labels))
    return cases, list(errors.values())


def _combinations(axes: dict[str, Points], centre: Labels) -> Iterator[tuple[tuple[Any, Overrides], ...]]:
    """Yield each combination of the axes' values. centre: the study's `around`, whose axes vary one at a time."""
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
    """Replace the values in `reference` or `around` by the axes' labels, in which `true` or `007` is text."""
    found = dict(reference)
    for axis in reference.keys() & axes.keys():
        for label, layer in axes[axis]:
            if reference[axis] in (label, layer.get(axis, label)) or str(reference[axis]) == str(label):
                found[axis] = label
    return found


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


def _anchored(settings: Overrides, folder: Path) -> Overrides:
    """A study's settings as dotted keys, with paths counted from the study's folder."""
    anchored: Overrides = {}
    for key, value in flatten(settings).items():
        if key == "base":
            value = _base(str(value), folder)
        if key == "best_of":
            value = _named_alternatives(value, folder)
        anchored |= flatten(anchor_paths(Config, nested({key: value}), folder))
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
