"""Decides whether two configs are the same experiment, for resumed runs, continued studies and recordings.

An experiment is its settings and a fingerprint: digests of the data, files, modules and objects that it used.
Light to import.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from otafl_hw import plugins
from otafl_hw.config.keys import defaults
from otafl_hw.config.schema import Config
from otafl_hw.old_formats import OPTIONAL_DIGESTS
from otafl_hw.sources import Sources
from otafl_hw.storage.folders import flatten
from phy.errors import InputError

Fingerprint = dict[str, str]
"""A digest of each input of an experiment, under the name by which messages call that input."""

OPERATIONAL = (
    *("name", "training.on_round", "data.dir", "radios.*.address", "radios.*.key", "usrp.key"),
    *("usrp.lead_time_s", "usrp.*timeout_s", "usrp.rejoin_s", "usrp.virtual_air", "usrp.virtual_environment"),
    *("usrp.nodes.*.limits", "usrp.nodes.*.log", "usrp.nodes.*.environment"),
    *("edge.deadline_s", "tensorboard"),
)
"""The keys with no bearing on results, such as addresses, timeouts and names. They may change during a run."""
ADJUSTABLE = (
    *("hosts", "faults", "clock", "ofdm.burst_symbols"),
    *("radios.*.?x_gain_db", "radios.*.*full_scale_dbm"),  # a calibration holds for one gain
    *("radios.*.channels", "usrp.nodes.*.device", "usrp.nodes.*.?x_antenna"),
)
"""The keys and sections that a failed link advises changing. A resumed run may change them, and records it.

Unlike the OPERATIONAL ones they bear on the results, so for studies and reports they make another experiment.
"""
PER_RUN = ("seed", "name", "data.dir", "tensorboard")
"""The keys in which the runs of one case may differ. Such runs are pooled in reports."""
ADJUSTED = "settings that were changed on resuming"
"""The name of a fingerprint's entry for the ADJUSTABLE settings that a run changed."""
WEIGHTS = "initial weights"
"""The name of a fingerprint's entry for the values of a model that was given as an object."""
CONTENT = "content of "
"""The prefix of a fingerprint's entry for a file that a setting names. The setting's key follows it."""


@dataclass(frozen=True)
class Differences:
    """How a config differs from an earlier one, each difference in words."""

    essential: list[str]
    """The differences that make the config another experiment."""
    operational: list[str]
    """The differences in OPERATIONAL keys, which are allowed."""


def compare(
    old_config: Mapping[str, Any],
    new_config: Mapping[str, Any],
    old_fingerprint: Fingerprint | None = None,
    new_fingerprint: Fingerprint | None = None,
    ignoring: Collection[str] = (),
) -> Differences:
    """Compare two dumped configs, and their fingerprints if both are given. ignoring: as for `is_among`.

    A file whose content is in the old fingerprint counts by that content, and so may have moved.
    """
    changed = changes(*(settings(each, old_fingerprint or {}, ignoring) for each in (old_config, new_config)))
    operational = [changed.pop(key) for key in list(changed) if is_among(key, OPERATIONAL)]
    essential = list(changed.values())
    if old_fingerprint is not None and new_fingerprint is not None:
        essential += differences(old_fingerprint, new_fingerprint)
    return Differences(essential, operational)


def adjustments(old_config: Mapping[str, Any], new_config: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each ADJUSTABLE key in which two dumped configs differ."""
    changed = changes(all_settings(old_config), all_settings(new_config))
    return {key: text for key, text in changed.items() if is_among(key, ADJUSTABLE)}


def of_adjustments(manifest: Mapping[str, Any]) -> Fingerprint:
    """A fingerprint's entry for the ADJUSTABLE settings that a run changed midway. Empty if it changed none."""
    made = [each for each in manifest.get("changes", []) if "adjusted" in each]
    text = "; ".join(f"after round {each['after_round']}, {each['change']}" for each in made)
    return {ADJUSTED: text} if made else {}


@cache
def is_among(key: str, patterns: tuple[str, ...]) -> bool:
    """Whether a key matches one of these shell patterns, or lies in a section that does."""
    return any(fnmatchcase(f"{key}.", f"{pattern}.*") for pattern in patterns)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield settings under dotted keys. A list that may name files or parts is split too: `uplink.codecs.0.name`."""
    if isinstance(value, list) and any(isinstance(each, str | Mapping) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else name)
    elif value != []:
        yield key, value


def all_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of a dumped config, by dotted key. A key that is newer than the stored config has its default."""
    return {key: value for key, value in leaves(defaults() | flatten(config)) if value is not None}


def settings(
    config: Mapping[str, Any], fingerprint: Mapping[str, str], ignoring: Collection[str] = ()
) -> dict[str, Any]:
    """The settings that are compared: without paths whose content is in the fingerprint, and without `ignoring`."""
    return {
        key: value
        for key, value in all_settings(config).items()
        if CONTENT + key not in fingerprint and not is_among(key, tuple(ignoring))
    }


def outline(config: Mapping[str, Any]) -> frozenset[tuple[str, Any]]:
    """A hashable summary of a config without its seed, paths and operational keys, to find candidates for `compare`."""
    return frozenset(
        (key, repr(value) if isinstance(value, list) else value)
        for key, value in all_settings(config).items()
        if not is_among(key, ("seed", *OPERATIONAL)) and not (isinstance(value, str) and _may_be_a_path(key))
    )


def references(config: Config) -> tuple[tuple[str, str], ...]:
    """The key and the text of each setting that may name a file, a folder or a module."""
    return tuple(
        (key, value)
        for key, value in leaves(config.model_dump(mode="json"))
        if isinstance(value, str) and (_may_be_a_path(key) or (key != "name" and plugins.is_plugin(value)))
    )


def _may_be_a_path(key: str) -> bool:
    return "options." in key or key in ("network.file", "channel.file")


def of_references(named: tuple[tuple[str, str], ...]) -> Fingerprint:
    """The fingerprint of the files, folders and modules that settings name. named: from `references`."""
    from otafl_hw import fingerprint

    found: Fingerprint = {}
    for key, text in named:
        if _may_be_a_path(key):
            found |= _content(key, text)
    for key, module, part in _plugins(named):
        found |= {f"module {name}": code for name, code in fingerprint.modules(module).items()}
        if module == "__main__":  # the script also holds settings that may change
            found[f"code of {key}"] = fingerprint.digest(part)
    return found


def edited_modules(named: tuple[tuple[str, str], ...]) -> list[str]:
    """The modules behind the named parts whose files were edited after this process imported them."""
    sources = Sources()
    reached = (each for _, module, _ in _plugins(named) for each in sources.reached_from(module).items())
    return sorted({name for name, source in reached if source.edited})


def _plugins(named: tuple[tuple[str, str], ...]) -> list[tuple[str, str, Any]]:
    """The key, the module and the object of each `module:name` that belongs to the experiment."""
    found = []
    for key, text in named:
        if plugins.is_plugin(text) and not is_among(key, OPERATIONAL):
            with suppress(InputError):  # an option may only look like a part's name
                found.append((key, text.partition(":")[0], plugins.find(key, text)))
    return found


def of_objects(parts: Mapping[str, Any]) -> Fingerprint:
    """The fingerprint of the parts that were given as Python objects, by the names of `ota.run`'s arguments.

    The data is left out, since `load_data` takes its fingerprint from its batches.
    """
    from otafl_hw import fingerprint

    found = {}
    for role, part in parts.items():
        if role == "model":
            found["code of model"], found[WEIGHTS] = fingerprint.code_and_weights(part)
        elif role in ("loss", "metrics", "lr_schedule", "partition", "loop"):
            found[role] = fingerprint.digest(part)
        elif role in ("data", "collate"):
            continue
        elif isinstance(part, list | tuple):
            found |= of_objects({f"{role}.{index}": each for index, each in enumerate(part)})
        else:
            found[f"code of {role}"] = fingerprint.digest(part if hasattr(part, "__code__") else type(part))
            found |= {f"{role}.{name}": value for name, value in fingerprint.attributes(part).items()}
            for name, value in fingerprint.fields(part).items():
                if isinstance(value, str | os.PathLike):
                    found |= _content(f"{role}.{name}", os.fspath(value))
    return found


def _content(key: str, text: str) -> Fingerprint:
    """The fingerprint of the file or folder that the text names. Empty for other text, and for the whole project."""
    from otafl_hw import fingerprint

    with suppress(OSError, ValueError, RuntimeError):  # text that is no path
        path = Path(text).expanduser().resolve()
        if path.is_file() or (path.is_dir() and not Path.cwd().is_relative_to(path)):
            return {CONTENT + key: fingerprint.of_path(path)}
    return {}


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each key whose value differs between two flat mappings."""
    return {
        key: f"{key} was {old.get(key)!r:.80}, and is now {new.get(key)!r:.80}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    }


def differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Each entry in which two fingerprints differ, in words.

    A named file that was not there at the first start is left out: a part has written it, as it would its log.
    """
    new = {name: value for name, value in new.items() if name in old or not name.startswith(CONTENT)}
    return [
        f"{name}: {'new' if name not in old else 'changed' if name in new else 'gone'}"
        + ("; build the model under the same torch.manual_seed" if name == WEIGHTS else "")
        for name in old | new
        if old.get(name) != new.get(name) and (name in old or name not in OPTIONAL_DIGESTS)
    ]
