"""A config as dotted keys, and which of them a user chose."""

from collections.abc import Mapping
from functools import cache
from typing import Any, get_origin

from pydantic import BaseModel

from otafl_hw.config.schema import Config
from otafl_hw.storage.reading import section_in

STORED_KEYS = 110
"""A config with more keys than this was written by a run. Every format version has stored more."""


def by_key(data: Mapping[str, Any], model: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Flatten nested config data to the dotted keys of docs/config.md. Options and lists stay whole."""
    found: dict[str, Any] = {}
    for name, value in data.items():
        annotation = model.model_fields[name].annotation if name in model.model_fields else None
        section = section_in(annotation)
        if not section or not isinstance(value, Mapping):
            found[f"{prefix}{name}"] = value
        elif get_origin(annotation) is dict:
            for item, keys in value.items():
                found |= by_key(keys, section, f"{prefix}{name}.{item}.") if isinstance(keys, Mapping) else {}
        else:
            found |= by_key(value, section, f"{prefix}{name}.")
    return found


@cache
def defaults() -> dict[str, Any]:
    """The default of every dotted config key."""
    return by_key(Config().model_dump(mode="json"))


def is_stored(data: Mapping[str, Any]) -> bool:
    """Whether config data spells out most keys, as the config in a run's folder does in every format version."""
    return len(by_key(data).keys() & defaults().keys()) > STORED_KEYS


def chosen_in(data: Mapping[str, Any]) -> frozenset[str]:
    """The dotted keys that config data sets. For a stored config, only those that differ from their defaults."""
    stored = is_stored(data)
    return frozenset(key for key, value in by_key(data).items() if not stored or value != defaults().get(key))


def chosen_keys(config: Config) -> frozenset[str]:
    """The keys that came from the user's files and overrides, and not from a preset."""
    if config._chosen is None:
        return chosen_in(config.model_dump(mode="json", exclude_unset=True))
    return config._chosen
