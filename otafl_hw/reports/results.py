"""Runs and studies, read into one labelled collection."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from otafl_hw.reports.single import link_cautions
from otafl_hw.runs.record import Run, load_run, shown
from otafl_hw.storage import folders as files
from otafl_hw.studies.settings import Chart
from phy.errors import InputError

_NOT_A_DIFFERENCE = ("seed", "name", "data.dir")
_OTHER_OUTPUTS = (files.COMPARISON, "check.html", "link.html")
"""What other commands leave under ./runs, so that `otafl report runs/*` works."""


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


@dataclass(frozen=True)
class Results:
    folders: list[Path]
    entries: list[Entry] = field(repr=False)
    title: str
    description: str = ""
    cautions: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run: its labels, seed and status, and its final or mean figures."""
        return pd.DataFrame(
            self._key(each)
            | {"on": each.on, **each.summary, "reason": each.reason, "folder": str(each.folder)}
            for each in self.entries
        )

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each round of each run."""
        return pd.DataFrame(self._key(each) | record for each in self.entries for record in each.rounds)

    @cached_property
    def axes(self) -> list[str]:
        return list({axis: None for entry in self.entries for axis in entry.labels})

    def _key(self, entry: Entry) -> dict[str, Any]:
        return dict.fromkeys(self.axes) | entry.labels | {"seed": entry.seed, "status": entry.status}


def setting_of(config: Mapping[str, Any]) -> str:
    """In words, whether a config's figures are simulated or measured."""
    if config["backend"] == "usrp":
        return "virtual radios" if config["usrp"]["virtual"] else "radios"
    return "a recording" if config["backend"] == "replay" else "simulation"


def load_results(*folders: str | Path) -> Results:
    """Read runs and studies, finished or not. With several, the label `source` tells them apart."""
    paths = list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in folders))
    paths = [path for path in paths if not any((path / page).exists() for page in _OTHER_OUTPUTS)]
    if not paths:
        raise InputError("name at least one folder of a run or a study")
    studies = {
        path: files.read_json(path / files.STUDY, "name", "description", "cautions", "figures", "runs")
        for path in paths
        if (path / files.STUDY).exists()
    }
    if len(paths) == 1 and studies:
        path, study = studies.popitem()
        entries, charts = list(_study_entries(path, study)), [Chart(**chart) for chart in study["figures"]]
        return Results(paths, entries, study["name"], study["description"], study["cautions"], charts)
    runs = [load_run(path) for path in paths if path not in studies]
    names = Counter([*(path.name for path in studies), *{run.manifest["config"]["name"] for run in runs}])
    entries, cautions = list(_loose_entries(runs)), []
    for path, study in studies.items():
        source = path.name if names[path.name] == 1 else str(path)
        entries += [replace(e, labels={"source": source} | e.labels) for e in _study_entries(path, study)]
        cautions += [f"{source}: {caution}" for caution in study["cautions"]]
    return Results(paths, entries, "Comparison", cautions=cautions)


def _study_entries(path: Path, study: dict[str, Any]) -> Iterator[Entry]:
    failures = files.read_json(path / files.FAILURES) if (path / files.FAILURES).exists() else {}
    for planned in study["runs"]:
        folder = path / "runs" / planned["id"]
        entry = Entry(planned["labels"], planned["seed"], folder, planned["on"], "pending")
        if (folder / files.MANIFEST).exists():
            entry = _run_entry(load_run(folder), entry.labels)
        elif (folder / files.MEASUREMENT).exists():
            entry = _link_entry(entry)
        if planned["id"] in failures:
            entry = replace(entry, status="failed", reason=failures[planned["id"]])
        yield entry


def _loose_entries(runs: list[Run]) -> Iterator[Entry]:
    """Runs of one name are labelled by the keys in which they differ, and repeats by their folders."""
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.manifest["config"]["name"]].append(run)
    for name, namesakes in by_name.items():
        configs = [{key: _label(value) for key, value in _experiment(run).items()} for run in namesakes]
        keys = {key: None for config in configs for key in config if key not in _NOT_A_DIFFERENCE}
        differing = [key for key in keys if len({config.get(key) for config in configs}) > 1]
        labels = [{key: config.get(key, "null") for key in differing} for config in configs]
        identities = [(*own.values(), config["seed"]) for own, config in zip(labels, configs, strict=True)]
        repeats, folders = Counter(identities), Counter(run.folder.name for run in namesakes)
        for run, own, identity in zip(namesakes, labels, identities, strict=True):
            if repeats[identity] > 1:
                own["run"] = run.folder.name if folders[run.folder.name] == 1 else str(run.folder)
            yield _run_entry(run, {"source": name} | own)


def _experiment(run: Run) -> dict[str, Any]:
    """The config, and what it cannot show: the classes of parts that were Python objects, and their sizes."""
    task = run.manifest.get("task", {})
    sizes = (
        {key: task.get(key) for key in ("parameters", "train_samples")} if run.manifest.get("objects") else {}
    )
    return files.flatten(run.manifest["config"]) | run.manifest.get("objects", {}) | sizes


def _label(value: Any) -> Any:
    return value if type(value) in (str, int, float) else json.dumps(value)


def _numbers(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: shown(record, key) for key, value in record.items() if isinstance(value, int | float | None)}


def _run_entry(run: Run, labels: dict[str, Any]) -> Entry:
    rounds, totals = [], dict.fromkeys(("airtime_s", "energy_mj", "wall_s"), 0.0)
    for index, metrics in enumerate(run.metrics):
        record = _numbers(metrics) | {"wall_s": run.wall_s[index] if index < len(run.wall_s) else None}
        totals = {key: total + (record.get(key) or 0) for key, total in totals.items()}
        rounds.append(record | {f"total_{key}": total for key, total in totals.items()})
    config, cautions = run.manifest["config"], link_cautions(run.manifest.get("link", {}))
    reason, summary = run.manifest.get("reason"), _numbers(run.summary())
    return Entry(
        labels, config["seed"], run.folder, setting_of(config), run.status, reason, summary, rounds, cautions
    )


def _link_entry(entry: Entry) -> Entry:
    result = files.read_json(entry.folder / files.MEASUREMENT, "client_gains")
    summary = _numbers(result)
    deviations = [abs(gain - 1) for gain in result["client_gains"] if gain is not None]
    summary["power_dbm"] = summary.pop("tx_power_dbm", None)
    summary["gain_deviation"] = max(deviations, default=None)
    return replace(entry, status="finished", summary=summary, cautions=link_cautions(result.get("link", {})))
