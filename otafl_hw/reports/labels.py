"""Labels runs for a comparison: seeds of one experiment get equal labels, and other runs different ones."""

import hashlib
import json
from collections import Counter, defaultdict
from typing import Any

from otafl_hw import identity, old_formats
from otafl_hw.runs.record import RunRecord
from phy.seams.air import client_name

_DATA = ("training ", "test ", "targets ")
"""The prefixes of a fingerprint's entries that describe data, as opposed to code."""
_AT_CLIENT = "training data of "


def by_settings(namesakes: list[RunRecord]) -> list[dict[str, Any]]:
    """Label runs of one name by the settings in which they differ. Files of equal content get the same path."""
    paths: dict[tuple[str, str], Any] = {}
    configs = []
    for run in namesakes:
        config, task = identity.all_settings(run.manifest["config"]), run.manifest.get("task", {})
        for name, content in run.manifest.get("fingerprint", {}).items():
            if name.startswith(identity.CONTENT) and (key := name.removeprefix(identity.CONTENT)) in config:
                config[key] = paths.setdefault((key, content), config[key])
        if objects := run.manifest.get("objects"):
            config |= objects | {key: task.get(key) for key in ("parameters", "train_samples")}
        configs.append({key: _label(value) for key, value in config.items()})
    keys = {key: None for config in configs for key in config if key not in identity.PER_RUN}
    differing = [key for key in keys if len({config.get(key, "null") for config in configs}) > 1]
    return [{key: config.get(key, "null") for key in differing} for config in configs]


def fingerprint_of(run: RunRecord) -> identity.Fingerprint:
    """The digests of all that a run used, with its edge clients' data and the settings that it changed midway."""
    return old_formats.run_fingerprint(run.manifest) | of_clients(run) | identity.of_adjustments(run.manifest)


def of_clients(run: RunRecord) -> identity.Fingerprint:
    """The digests of an edge run's training data, as its clients reported them."""
    clients = run.manifest.get("edge", {}).get("clients", ())
    return {_AT_CLIENT + client_name(n): client["data"] for n, client in enumerate(clients)}


def by_content(
    labels: list[dict[str, Any]], fingerprints: list[identity.Fingerprint]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Add `data used`, `code used` or `settings used` to equal labels whose runs' fingerprints differ.

    Returns the new labels, and a caution that names the differences.
    """
    groups = defaultdict(list)
    for index, own in enumerate(labels):
        groups[tuple(own.items())].append(index)
    labels = [dict(own) for own in labels]
    found: dict[str, None] = {}
    for members in groups.values():
        names = _differing([fingerprints[index] for index in members])
        found |= dict.fromkeys(names)
        for kind in ("data", "code", "settings"):
            if chosen := [name for name in names if _kind(name) == kind]:
                for index in members:
                    digests = [fingerprints[index].get(name) for name in chosen]
                    short = hashlib.sha256(repr(digests).encode()).hexdigest()[:6]
                    labels[index][f"{kind} used"] = f"{kind} {short}"
    why = f"Runs with equal settings are not pooled where they differ in: {', '.join(found)}."
    return labels, [why] if found else []


def _kind(name: str) -> str:
    """What a fingerprint's entry describes: `data`, `code` or `settings`."""
    if name == identity.ADJUSTED:
        return "settings"
    return "data" if name.startswith(_DATA) else "code"


def _differing(fingerprints: list[identity.Fingerprint]) -> list[str]:
    found = []
    for name in {name: None for each in fingerprints for name in each}:
        values = {each.get(name) for each in fingerprints}
        # A study's run that has not begun has met no client.
        if name.startswith(_AT_CLIENT) or name in old_formats.OPTIONAL_DIGESTS:
            values.discard(None)
        drawn_by_seed = name == identity.WEIGHTS and len(values) == len(fingerprints)
        written_by_a_run = name.startswith(identity.CONTENT) and None in values
        if len(values) > 1 and not drawn_by_seed and not written_by_a_run:
            found.append(name)
    return found


def by_folder(labels: list[dict[str, Any]], runs: list[RunRecord]) -> list[dict[str, Any]]:
    """Add the folder as the label `run` where runs repeat a seed, so that they are not pooled as independent seeds."""
    keys = [(*own.items(), run.manifest["config"]["seed"]) for own, run in zip(labels, runs, strict=True)]
    repeats = Counter(keys)
    names = Counter((key, run.folder.name) for key, run in zip(keys, runs, strict=True))
    return [
        own | {"run": run.folder.name if names[key, run.folder.name] == 1 else str(run.folder)}
        if repeats[key] > 1
        else own
        for own, key, run in zip(labels, keys, runs, strict=True)
    ]


def _label(value: Any) -> Any:
    return value if type(value) in (str, int, float) else json.dumps(value)
