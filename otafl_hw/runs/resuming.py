"""Whether a folder's run may be continued, and what the new start adds to its manifest."""

from pathlib import Path
from typing import Any

from otafl_hw.runs import forgetting, identity, version1
from otafl_hw.storage import folders as files
from phy.errors import InputError

Manifest = dict[str, Any]
UNVERIFIED = (
    "begun under format version 1, which kept no fingerprint: code, inputs and files were not compared"
)


def earlier_run(folder: Path, manifest: Manifest, resume: bool) -> Manifest:
    """The manifest of the run that `manifest` continues; empty if a run begins in the folder.

    Before the task is built, `manifest` lacks that and the fingerprint, and only the settings are compared.
    """
    if files.is_unused(folder):
        return {}
    try:
        return _continued_run(folder, manifest, resume)
    except InputError:
        if files.is_false_start(folder):
            return {}
        raise


def _continued_run(folder: Path, manifest: Manifest, resume: bool) -> Manifest:
    if not resume:
        raise InputError(f"{folder} is not empty; choose another folder, or continue its run with --resume")
    earlier = files.read_manifest(folder)
    found = [
        text
        for key, text in _changed_settings(earlier, manifest).items()
        if not identity.is_operational(key) and key != "training.rounds"
    ]
    if _rounds(manifest) < _rounds(earlier):
        found.append(f"training.rounds was {_rounds(earlier)}, and may only grow")
    if "task" in manifest:
        old = files.flatten(earlier.get("task", {}), "task.")
        new = files.flatten(manifest["task"], "task.")
        found += identity.changes(old, {key: new.get(key, old[key]) for key in old}).values()
        if "fingerprint" in earlier:
            found += identity.differences(earlier["fingerprint"], manifest["fingerprint"])
    if found:
        raise InputError("\n  ".join([f"cannot resume {folder} as a different experiment:", *found]))
    if "unkept" in earlier and not is_over(earlier, manifest):
        raise InputError(f"cannot resume {folder}: {forgetting.explain(earlier['unkept'])}")
    return earlier


def is_over(earlier: Manifest, manifest: Manifest) -> bool:
    """A finished run has a reason if `training.until` stopped it. More rounds would not let it go on."""
    if earlier.get("status") == "finished":
        return _rounds(earlier) == _rounds(manifest) or bool(earlier.get("reason"))
    return earlier.get("status") == "diverged"


def continued(earlier: Manifest, manifest: Manifest, done: int) -> Manifest:
    """`manifest`, with what the first start fixed, and with what has changed after `done` rounds."""
    if not earlier:
        return manifest
    changes = list(_changed_settings(earlier, manifest).values())
    changes += identity.changes(earlier.get("versions", {}), manifest["versions"]).values()
    kept = {key: earlier[key] for key in ("started", "threads", "fingerprint") if key in earlier}
    if "fingerprint" not in earlier:
        changes.append(UNVERIFIED)
    noted = [{"after_round": done, "change": text} for text in changes]
    return manifest | kept | {"changes": earlier.get("changes", []) + noted}


def _changed_settings(earlier: Manifest, manifest: Manifest) -> dict[str, str]:
    fingerprint = earlier.get("fingerprint", {})
    old = version1.pinned_stored(earlier["config"]) if earlier["format_version"] == 1 else earlier["config"]
    return identity.changes(*(identity.settings(each, fingerprint) for each in (old, manifest["config"])))


def _rounds(manifest: Manifest) -> int:
    return manifest["config"]["training"]["rounds"]
