"""Which of a folder's runs belong to the study as it is now."""

import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from fl.data import datasets
from otafl_hw.runs import identity, version1
from otafl_hw.storage import folders as files
from otafl_hw.storage.reading import read_yaml
from otafl_hw.studies.jobs import is_done
from otafl_hw.studies.plan import Case, describe_labels
from otafl_hw.studies.worker_files import named_files
from phy.errors import InputError


@dataclass
class Experiment:
    """A case with all that it uses. Its runs are in the folders `<id>-seed<seed>`."""

    case: Case
    fingerprint: identity.Fingerprint
    trials: int | None
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.id = _short([_settings(self.dumped(), self.fingerprint), self.fingerprint, self.trials])

    def dumped(self) -> dict[str, Any]:
        return self.case.config.model_dump(mode="json")


@dataclass(frozen=True)
class _Earlier:
    id: str
    labels: dict[str, Any]
    config: dict[str, Any]
    ended: list[int]
    """Seeds."""
    fingerprint: identity.Fingerprint | None
    """None in format version 1."""
    trials: int | None
    began: int
    """The study's first format version."""

    @property
    def settings(self) -> dict[str, Any]:
        return version1.pinned_stored(self.config) if self.began == 1 else self.config


def adopt(folder: Path, experiments: list[Experiment], seeds: list[int]) -> list[str]:
    """Give each experiment the id that it has in `folder`. Returns the operational changes, old and new.

    Ids are only names: what is compared is each case's stored config and fingerprint.
    """
    if not (folder / files.STUDY).exists():
        return []
    record = files.read_json(folder / files.STUDY, "runs")
    alike = defaultdict(list)
    for each in {each.id: each for each in experiments}.values():
        alike[identity.outline(each.dumped())].append(each)
    earlier, notes = _earlier_cases(folder, record), list(record.get("changes", []))
    ids: dict[str, str] = {}
    for exactly in (True, False):  # so that cases which differ in an operational setting keep their own runs
        for old in list(earlier):
            candidates = alike[identity.outline(old.settings)]
            for new in sorted(candidates, key=lambda each: each.case.labels != old.labels):
                operational, other = _differences(old, new)
                if not other and not (exactly and operational) and set(old.ended) <= set(seeds):
                    ids[new.id] = old.id
                    new.fingerprint = old.fingerprint or new.fingerprint
                    notes += [f"Changed since some runs were made: {text}" for text in operational]
                    candidates.remove(new)
                    earlier.remove(old)
                    break
    for old in earlier:
        if old.ended:
            raise _refusal(folder, old, experiments, seeds)
    taken = {*ids.values(), *(old.id for old in earlier)}
    kept = {each.id: each.fingerprint for each in experiments}
    for each in experiments:
        each.fingerprint = kept[each.id]
        each.id = ids.get(each.id) or (_short([each.id, sorted(taken)]) if each.id in taken else each.id)
    return list(dict.fromkeys(notes))


def _earlier_cases(folder: Path, record: dict[str, Any]) -> list[_Earlier]:
    started = defaultdict(list)
    for entry in record["runs"]:
        run = folder / "runs" / entry["id"]
        if (run / files.MANIFEST).exists() or (run / files.MEASUREMENT).exists():
            started[entry["id"].partition("-")[0]].append((entry, run))
    found = []
    for id, runs in started.items():
        entry, run = runs[0]
        trains = (run / files.MANIFEST).exists()
        config = files.read_manifest(run)["config"] if trains else read_yaml(run / files.CONFIG)
        ended = [entry["seed"] for entry, run in runs if is_done(run)]
        fingerprint = record.get("fingerprints", {}).get(id)
        found.append(
            _Earlier(
                id,
                entry["labels"],
                config,
                ended,
                fingerprint,
                record.get("trials"),
                version1.began_with(record),
            )
        )
    return found


def _settings(config: Mapping[str, Any], fingerprint: identity.Fingerprint) -> dict[str, Any]:
    settings = identity.settings(config, fingerprint)
    return {key: value for key, value in settings.items() if key not in identity.PER_RUN}


def _differences(old: _Earlier, new: Experiment) -> tuple[list[str], list[str]]:
    """In words: those that a study may have, and those that it may not."""
    if old.fingerprint is None:
        by_content = {name: value for name, value in new.fingerprint.items() if "options." not in name}
        same = _version_1_id(old.config, new) == old.id
        other = [] if same else ["`measure`, `trials`, or a file or a module that the config names: changed"]
    else:
        by_content, other = old.fingerprint, identity.differences(old.fingerprint, new.fingerprint)
        other += identity.changes({"trials": old.trials}, {"trials": new.trials}).values()
    changed = identity.changes(_settings(old.settings, by_content), _settings(new.dumped(), by_content))
    operational = [changed.pop(key) for key in list(changed) if identity.is_operational(key)]
    return operational, [*changed.values(), *other]


def _refusal(folder: Path, old: _Earlier, experiments: list[Experiment], seeds: list[int]) -> InputError:
    namesakes = [each for each in experiments if each.case.labels == old.labels]
    found = min((_differences(old, each)[1] for each in namesakes or experiments), key=len)
    found += [f"seed {seed} is gone" for seed in old.ended if seed not in seeds][:5]
    case = f" ({describe_labels(old.labels)})" if old.labels else ""
    head = f"{folder} holds results that this study would not give, such as runs/{old.id}-seed{old.ended[0]}"
    tail = "A study may only grow; choose another folder with --out"
    return InputError("\n  ".join([f"{head}{case}:", *(found or ["this case is gone"])]) + f"\n{tail}")


def _short(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _version_1_id(stored: Mapping[str, Any], new: Experiment) -> str:
    """Version 1 kept no fingerprint but this hash, of the config as stored and of the files as they are now."""
    config, trains = new.case.config, new.trials is None
    settings = {key: value for key, value in files.flatten(stored).items() if key not in ("name", "seed")}
    paths = named_files(config)
    for value in settings.values():
        if isinstance(value, str) and identity.is_plugin(value):
            paths.append(Path(getattr(sys.modules.get(value.partition(":")[0]), "__file__", None) or ""))
    if trains and config.data.reads_folder:
        paths += datasets.locate(config.data.name, config.data.dir)
    if not trains or config.data.reads_folder or not settings["data.dir"]:
        del settings["data.dir"]
    contents = [_sha256(path, path.stat().st_ctime_ns) for path in paths if path.is_file()]
    whole = hashlib.sha256(json.dumps([settings, contents], sort_keys=True).encode()).hexdigest()
    return hashlib.sha256(f"{whole} {new.trials}".encode()).hexdigest()[:12]


@cache
def _sha256(path: Path, changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
