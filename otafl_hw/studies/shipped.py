"""The shipped studies, and study files that extend them. Light to import."""

from pathlib import Path
from typing import Any

from otafl_hw.config.load import PRESETS
from otafl_hw.storage.folders import flatten
from otafl_hw.storage.reading import read_yaml, suggestion
from phy.errors import InputError


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted((PRESETS / "studies").glob("*.yaml"))}


def read_study(path: Path, as_typed: bool = False) -> dict[str, Any]:
    own = read_yaml(path, as_typed)
    if (parent := own.get("extends")) in (None, "null"):
        return own
    if str(parent) not in shipped_studies():
        raise InputError(
            f"{path}: extends: no such shipped study; {suggestion(str(parent), shipped_studies())}"
        )
    return _merged(read_yaml(shipped_studies()[parent], as_typed), own)


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`set` gains keys, `vary` gains axes, and an axis gains labelled cases. All else is replaced."""
    merged = old | new
    for key in old.keys() & new.keys():
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            if key == "set":
                merged[key] = flatten(old[key]) | flatten(new[key])
            elif key == "quick":
                merged[key] = _merged(old[key], new[key])
            elif key == "vary":
                merged[key] = old[key] | new[key]
                for axis, cases in new[key].items():
                    if isinstance(cases, dict) and isinstance(old[key].get(axis), dict):
                        merged[key][axis] = old[key][axis] | cases
    return merged
