"""Runs and studies, read into one labelled collection."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fl.settings import CHARGED, LOGGED
from otafl_hw import identity, old_formats
from otafl_hw.reports import labels as labelling
from otafl_hw.reports.budgets import BudgetMetric, budget_metrics
from otafl_hw.reports.settings import PROGRESS, SUMMED, Chart, Tables, total_of
from otafl_hw.runs import notices
from otafl_hw.runs.figures import numbers
from otafl_hw.runs.record import RunRecord, read_run
from otafl_hw.storage import folders as files
from otafl_hw.storage.reading import validate
from phy.errors import InputError

_OTHER_OUTPUTS = (files.COMPARISON, "check.html", "link.html")
"""Files that mark a folder as another command's output. It is skipped, so that `otafl report runs/*` works."""


@dataclass(frozen=True)
class Entry:
    """One run or link measurement. Entries with equal labels differ only in their seeds."""

    labels: dict[str, Any]
    seed: int
    folder: Path
    on: str
    status: str
    reason: str | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    rounds: list[dict[str, Any]] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    fingerprint: dict[str, str] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)
    """The names of the metrics that the run's parts logged."""
    charged: list[str] = field(default_factory=list)
    """The names of the costs that the run's parts charged."""


@dataclass(frozen=True)
class ResultSet:
    """The runs of some folders, labelled for comparison. `Results` adds the display in a notebook."""

    folders: list[Path]
    entries: list[Entry] = field(repr=False)
    title: str
    description: str = ""
    cautions: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    tables: Tables = field(default_factory=Tables)
    searched: list[dict[str, Any]] = field(default_factory=list)
    """The values that a study's search tried and chose, one row for each case."""

    @cached_property
    def budget_metrics(self) -> dict[str, BudgetMetric]:
        """The budget and target columns of the tables, by name."""
        return budget_metrics(self.tables)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run: its labels, seed and status, and its final or mean figures."""
        return pd.DataFrame(
            self._key(each)
            | {"on": each.on, **each.summary, "reason": each.reason, "folder": str(each.folder)}
            | self._key(each)
            for each in self.entries
        )

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each round of each run."""
        return pd.DataFrame(
            self._key(each) | record | self._key(each) for each in self.entries for record in each.rounds
        )

    @cached_property
    def axes(self) -> list[str]:
        """The names of all labels by which the entries differ."""
        return list({axis: None for entry in self.entries for axis in entry.labels})

    @cached_property
    def logged(self) -> list[str]:
        """The names of the metrics that parts logged, except any that is also the name of an axis."""
        return list({name: None for entry in self.entries for name in entry.logged if name not in self.axes})

    @cached_property
    def charged(self) -> list[str]:
        """The names of the costs that parts charged, except any that is also the name of an axis."""
        return list({name: None for entry in self.entries for name in entry.charged if name not in self.axes})

    @cached_property
    def progress(self) -> list[str]:
        """The quantities that a training curve can have on its x axis."""
        return [*PROGRESS, *map(total_of, self.charged)]

    def _key(self, entry: Entry) -> dict[str, Any]:
        return dict.fromkeys(self.axes) | entry.labels | {"seed": entry.seed, "status": entry.status}


def setting_of(config: Mapping[str, Any]) -> str:
    """The kind of backend that a config runs on, in words: simulation, a recording, virtual radios or radios."""
    if config["backend"] == "usrp":
        return "virtual radios" if config["usrp"]["virtual"] else "radios"
    return "a recording" if config["backend"] == "replay" else "simulation"


def read_results(*folders: str | Path) -> ResultSet:
    """Read runs and studies, finished or not. With several, the label `source` tells them apart."""
    paths = list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in folders))
    paths = [path for path in paths if not any((path / page).exists() for page in _OTHER_OUTPUTS)]
    if not paths:
        raise InputError("name at least one folder of a run or a study")
    studies = {path: files.read_json(path / files.STUDY) for path in paths if (path / files.STUDY).exists()}
    if len(paths) == 1 and studies:
        path, study = studies.popitem()
        entries, cautions = _study_entries(path, study)
        charts = [validate(Chart, chart, path / files.STUDY) for chart in study["figures"]]
        tables = validate(Tables, study.get("tables", {}), path / files.STUDY)
        searched = study.get("searched", [])
        entries = [_with_budget_metrics(entry, budget_metrics(tables)) for entry in entries]
        return ResultSet(
            paths, entries, study["name"], study["description"], cautions, charts, tables, searched
        )
    runs = [read_run(path) for path in paths if path not in studies]
    names = Counter([*(path.name for path in studies), *{run.manifest["config"]["name"] for run in runs}])
    entries, cautions = _loose_entries(runs)
    for path, study in studies.items():
        source = path.name if names[path.name] == 1 else str(path)
        own, notes = _study_entries(path, study)
        entries += [replace(entry, labels={"source": source} | entry.labels) for entry in own]
        cautions += [f"{source}: {caution}" for caution in notes]
    return ResultSet(paths, entries, "Comparison", cautions=cautions)


def _with_budget_metrics(entry: Entry, wanted: dict[str, BudgetMetric]) -> Entry:
    found = {name: each.of(entry.rounds, entry.status == "finished") for name, each in wanted.items()}
    return replace(entry, summary=entry.summary | found)


def _study_entries(path: Path, study: dict[str, Any]) -> tuple[list[Entry], list[str]]:
    """A study's entries and cautions. The runs' own fingerprints are compared, since a file may have changed midway."""
    entries = list(_planned_entries(path, study))
    labels, why = labelling.by_content([e.labels for e in entries], [e.fingerprint for e in entries])
    return [replace(e, labels=own) for e, own in zip(entries, labels, strict=True)], study["cautions"] + why


def _planned_entries(path: Path, study: dict[str, Any]) -> Iterator[Entry]:
    failures = files.read_json(path / files.FAILURES) if (path / files.FAILURES).exists() else {}
    for planned in study["runs"]:
        folder = path / files.STUDY_RUNS / planned["id"]
        entry = Entry(planned["labels"], planned["seed"], folder, planned["on"], "pending")
        if (folder / files.MANIFEST).exists():
            entry = _run_entry(read_run(folder), entry.labels, in_study=True)
        elif (folder / files.MEASUREMENT).exists():
            entry = _link_entry(entry)
        if planned["id"] in failures:
            entry = replace(entry, status="failed", reason=failures[planned["id"]])
        of_case = study.get("fingerprints", {}).get(planned["id"].partition("-")[0], {})
        yield replace(entry, fingerprint=of_case | entry.fingerprint)


def _loose_entries(runs: list[RunRecord]) -> tuple[list[Entry], list[str]]:
    """The entries and cautions of runs outside any study. Runs of one name are labelled by how they differ."""
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.manifest["config"]["name"]].append(run)
    entries: list[Entry] = []
    cautions = []
    for name, namesakes in by_name.items():
        labels = [{"source": name} | own for own in labelling.by_settings(namesakes)]
        labels, why = labelling.by_content(labels, list(map(labelling.fingerprint_of, namesakes)))
        entries += map(_run_entry, namesakes, labelling.by_folder(labels, namesakes))
        cautions += [f"{name}: {text}" for text in why]
    return entries, cautions


def _run_entry(run: RunRecord, labels: dict[str, Any], in_study: bool = False) -> Entry:
    """The entry of one run, with running totals of its costs. A total ends at the first round that lacks its cost."""
    rounds = []
    totals: dict[str, Any] = dict.fromkeys([*SUMMED, *run.charged], 0)
    for index, metrics in enumerate(run.metrics):
        record = dict.fromkeys(run.charged, 0) | numbers(metrics)
        record |= {"wall_s": run.wall_s[index] if index < len(run.wall_s) else None}
        costs = record | {"wall_s": record["wall_s"] or 0}
        totals = {key: total + costs[key] for key, total in totals.items() if costs.get(key) is not None}
        rounds.append(record | {f"total_{key}": total for key, total in totals.items()})
    manifest, config = run.manifest, run.manifest["config"]
    cautions = notices.of_link(manifest.get("link", {}))
    cautions += notices.of_run(manifest | {"unused": {}} if in_study else manifest, run.metrics)
    cautions += old_formats.comparison_cautions(manifest)
    entry = Entry(labels, config["seed"], run.folder, setting_of(config), run.status, manifest.get("reason"))
    summary, used = numbers(run.summary()), manifest.get("fingerprint", {}) | labelling.of_clients(run)
    used |= identity.of_adjustments(manifest)
    return replace(
        entry,
        summary=summary,
        rounds=rounds,
        cautions=cautions,
        fingerprint=used,
        logged=run.logged,
        charged=run.charged,
    )


def _link_entry(entry: Entry) -> Entry:
    result, config = files.read_measurement(entry.folder)
    cautions = notices.of_link(result.get("link", {})) + notices.of_checks(config, [result])
    result, of_format = old_formats.upgraded_measurement(result, config)
    summary = numbers(result)
    deviations = [abs(gain - 1) for gain in result["client_gains"] if gain is not None]
    summary["power_dbm"] = summary.pop("tx_power_dbm", None)
    summary["gain_deviation"] = max(deviations, default=None)
    logged, charged = result.get(LOGGED, []), result.get(CHARGED, [])
    entry = replace(entry, logged=[name for name in logged if name in summary], charged=charged)
    return replace(entry, status="finished", summary=summary, cautions=cautions + of_format)
