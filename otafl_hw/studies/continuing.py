"""Continuing a study in its folder: matches the stored runs to the cases of the study as it is now."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from otafl_hw import identity, old_formats
from otafl_hw.storage import folders as files
from otafl_hw.studies.jobs import is_done
from otafl_hw.studies.plan import Case, describe_labels
from phy.errors import InputError


@dataclass
class Experiment:
    """A study's case, with the fingerprint of its inputs. Its runs are in the folders `<id>-seed<seed>`."""

    case: Case
    fingerprint: identity.Fingerprint
    trials: int | None
    id: str = field(init=False)

    def __post_init__(self) -> None:
        settings = identity.settings(self.dumped(), self.fingerprint, ignoring=identity.PER_RUN)
        self.id = _short([settings, self.fingerprint, self.trials])

    def dumped(self) -> dict[str, Any]:
        """The case's config in JSON's types."""
        return self.case.config.model_dump(mode="json")


@dataclass(frozen=True)
class _StoredCase:
    """A case that has runs in the study's folder."""

    id: str
    labels: dict[str, Any]
    config: dict[str, Any]
    settings: dict[str, Any]
    """The config as dotted keys, with the defaults that it ran with."""
    ended: list[int]
    """The seeds whose runs have ended."""
    fingerprint: identity.Fingerprint | None
    """The fingerprint of the case's inputs, or None if the study's record has none."""
    trials: int | None


def adopt(folder: Path, experiments: list[Experiment], seeds: list[int]) -> list[str]:
    """Give each experiment the id of its stored runs in `folder`. Returns all operational changes so far, in words.

    Ids are only names: what is compared is each case's stored config and fingerprint. Raises InputError if the folder
    holds results that belong to no case.
    """
    if not (folder / files.STUDY).exists():
        return []
    record = files.read_json(folder / files.STUDY)
    alike = defaultdict(list)
    for each in {each.id: each for each in experiments}.values():
        alike[identity.outline(each.dumped())].append(each)
    earlier, notes = _stored_cases(folder, record), list(record.get("changes", []))
    ids: dict[str, str] = {}
    for exactly in (True, False):  # so that cases which differ in an operational setting keep their own runs
        for old in list(earlier):
            candidates = alike[identity.outline(old.settings)]
            for new in sorted(candidates, key=lambda each: each.case.labels != old.labels):
                found = _compared(old, new)
                matches = not found.essential and not (exactly and found.operational)
                if matches and set(old.ended) <= set(seeds):
                    ids[new.id] = old.id
                    new.fingerprint = old.fingerprint or new.fingerprint
                    notes += [f"Changed since some runs were made: {text}" for text in found.operational]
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


def _stored_cases(folder: Path, record: dict[str, Any]) -> list[_StoredCase]:
    started = defaultdict(list)
    for entry in record["runs"]:
        run = folder / files.STUDY_RUNS / entry["id"]
        _refuse_if_adjusted(run)
        if (run / files.MANIFEST).exists() or (run / files.MEASUREMENT).exists():
            started[entry["id"].partition("-")[0]].append((entry, run))
    found, began = [], old_formats.first_version(folder / files.STUDY)
    for id, runs in started.items():
        entry, run = runs[0]
        trains = (run / files.MANIFEST).exists()
        config = files.read_manifest(run)["config"] if trains else files.read_measurement(run)[1]
        ended = [entry["seed"] for entry, run in runs if is_done(run)]
        fingerprint = record.get("fingerprints", {}).get(id)
        settings = old_formats.stored_settings(config, began)
        found.append(
            _StoredCase(id, entry["labels"], config, settings, ended, fingerprint, record.get("trials"))
        )
    return found


def _refuse_if_adjusted(run: Path) -> None:
    """Refuse a study's run that was resumed by hand under other settings, since it is no result of its case."""
    if (run / files.MANIFEST).exists() and (found := identity.of_adjustments(files.read_manifest(run))):
        raise InputError(
            f"{run} was resumed under other settings than the study's: {found[identity.ADJUSTED]}\n"
            "Move it out of the study's folder, and the study makes that run again"
        )


def _compared(old: _StoredCase, new: Experiment) -> identity.Differences:
    """The differences between a case in the folder and a case of the study as it is now."""
    if old.fingerprint is None:
        fingerprint, changed = old_formats.case_fingerprint(
            old.id, old.config, new.case.config, new.fingerprint, new.trials
        )
        found = identity.compare(old.settings, new.dumped(), fingerprint, ignoring=identity.PER_RUN)
    else:
        changed = list(identity.changes({"trials": old.trials}, {"trials": new.trials}).values())
        found = identity.compare(
            old.settings, new.dumped(), old.fingerprint, new.fingerprint, identity.PER_RUN
        )
    return replace(found, essential=found.essential + changed)


def _refusal(folder: Path, old: _StoredCase, experiments: list[Experiment], seeds: list[int]) -> InputError:
    namesakes = [each for each in experiments if each.case.labels == old.labels]
    found = min((_compared(old, each).essential for each in namesakes or experiments), key=len)
    found += [f"seed {seed} is gone" for seed in old.ended if seed not in seeds][:5]
    case = f" ({describe_labels(old.labels)})" if old.labels else ""
    head = f"{folder} holds results that this study would not give, such as runs/{old.id}-seed{old.ended[0]}"
    tail = "A study may only grow; choose another folder with --out"
    return InputError("\n  ".join([f"{head}{case}:", *(found or ["this case is gone"])]) + f"\n{tail}")


def _short(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
