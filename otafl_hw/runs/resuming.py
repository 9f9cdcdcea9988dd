"""Decides whether the run in a folder may be resumed, and carries its manifest over to the new start."""

import shlex
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from otafl_hw import fingerprint, identity, old_formats
from otafl_hw.config.conditions import unused_settings
from otafl_hw.config.keys import by_key
from otafl_hw.config.schema import Config
from otafl_hw.storage import folders as files
from phy.errors import InputError

Manifest = dict[str, Any]
_ROUNDS = "training.rounds"
_MAY_CHANGE = (
    "A resumed run may change `hosts`, `faults`, `clock`, ofdm.burst_symbols, and the radios' gains, channels, "
    "addresses, limits and timeouts. Another experiment needs a new folder"
)


def earlier_run(folder: Path, manifest: Manifest, resume: bool) -> Manifest:
    """The stored manifest of the run that `manifest` resumes, or {} if a new run may begin in the folder.

    Raises InputError if the folder holds another experiment. Before the task is built, `manifest` has no task and no
    fingerprint, and only the settings are compared.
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
    found = _compared(earlier, manifest).essential
    if _rounds(manifest) < _rounds(earlier):
        found.append(f"{_ROUNDS} was {_rounds(earlier)}, and may only grow")
    if "task" in manifest:
        old = files.flatten(earlier.get("task", {}), "task.")
        new = files.flatten(manifest["task"], "task.")
        found += identity.changes(old, {key: new.get(key, old[key]) for key in old}).values()
    if found:
        head = f"cannot resume {folder} as a different experiment:"
        raise InputError("\n  ".join([head, *found]) + f"\n{_MAY_CHANGE}")
    if adjusted := _adjustments(earlier, manifest):
        if files.is_false_start(folder):
            return {}  # no round was played under the old settings, so the run begins anew
        if is_over(earlier, manifest):
            head = f"the run in {folder} has ended, and no round is left to play under the changed settings:"
            raise InputError("\n  ".join([head, *adjusted.values()]) + "\nChoose another folder")
    if "unkept" in earlier and not is_over(earlier, manifest):
        raise InputError(f"cannot resume {folder}: {explain_unsaved(earlier['unkept'])}")
    return earlier


def still_unused(folder: Path, config: Config) -> dict[str, str]:
    """The unused settings that a resumed run reports: those that its last start reported, and those changed since.

    A stored config spells out every key, so it cannot tell the user's keys from the preset's. The manifest can.
    """
    unused = unused_settings(config)
    if not (folder / files.MANIFEST).is_file():
        return unused
    earlier = files.read_manifest(folder)
    changed = identity.changes(by_key(earlier["config"]), by_key(config.model_dump(mode="json")))
    chosen = earlier.get("unused", {}).keys() | changed.keys()
    return {key: reason for key, reason in unused.items() if key in chosen}


def how_to_resume(folder: Path) -> str:
    """The advice that follows the message of a run whose link failed."""
    return f"Continue it with: otafl run --resume --out {shlex.quote(str(folder))} [--set KEY=VALUE]\n{_MAY_CHANGE}"


def is_over(earlier: Manifest, manifest: Manifest) -> bool:
    """Whether the stored run has no round left: it diverged, played all its rounds, or met `training.until`."""
    if earlier.get("status") == "finished":
        return _rounds(earlier) == _rounds(manifest) or bool(earlier.get("reason"))
    return earlier.get("status") == "diverged"


def continued(earlier: Manifest, manifest: Manifest, done: int) -> Manifest:
    """The manifest of a resumed run: it keeps what the first start fixed, and notes what changed after round `done`."""
    if not earlier:
        return manifest
    changes = _compared(earlier, manifest).operational
    changes += identity.changes({_ROUNDS: _rounds(earlier)}, {_ROUNDS: _rounds(manifest)}).values()
    changes += identity.changes(earlier.get("versions", {}), manifest["versions"]).values()
    kept = {key: earlier[key] for key in ("started", "threads", "fingerprint") if key in earlier}
    changes += old_formats.resume_notes(earlier)
    noted = [{"after_round": done, "change": text} for text in changes]
    noted += [
        {"after_round": done, "change": text, "adjusted": key}
        for key, text in _adjustments(earlier, manifest).items()
    ]
    return manifest | kept | {"changes": earlier.get("changes", []) + noted}


def _compared(earlier: Manifest, manifest: Manifest) -> identity.Differences:
    """The differences between two starts of a run, apart from the number of rounds and the adjustable settings."""
    fingerprints = earlier.get("fingerprint"), manifest.get("fingerprint")
    ignoring = [_ROUNDS, *identity.ADJUSTABLE]
    return identity.compare(_stored_settings(earlier), manifest["config"], *fingerprints, ignoring=ignoring)


def _adjustments(earlier: Manifest, manifest: Manifest) -> dict[str, str]:
    return identity.adjustments(_stored_settings(earlier), manifest["config"])


def _stored_settings(earlier: Manifest) -> dict[str, Any]:
    return old_formats.stored_settings(earlier["config"], earlier["format_version"])


def _rounds(manifest: Manifest) -> int:
    return manifest["config"]["training"]["rounds"]


class UnsavedStateCheck:
    """Detects parts that keep their memory outside `state`, where no checkpoint would save it."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._before = self._digests()

    def changed(self) -> list[str]:
        """The attributes of the parts that have changed since this check was made."""
        now = self._digests()
        return [name for name in self._before | now if self._before.get(name) != now.get(name)]

    def _digests(self) -> dict[str, str]:
        found = {}
        for role, part in self._parts.items():
            kind = type(part)
            found[f"{role}: the class {kind.__name__}"] = fingerprint.digest(kind)
            for name, digest in fingerprint.attributes(part).items():
                if not isinstance(getattr(kind, name, None), cached_property):
                    found[f"{role}: {kind.__name__}.{name}"] = digest
        return found


def explain_unsaved(changed: list[str]) -> str:
    """The message for attributes that `UnsavedStateCheck` found changed."""
    return (
        f"{'; '.join(changed)} changed during the run, and is in no checkpoint. "
        "To resume, a part must keep its memory in `state`"
    )
