"""Loads a config: merges its preset, the files that it `extends` and the overrides, and validates the result."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel

import testbed_configs
from otafl_hw.config.keys import by_key, chosen_in, chosen_keys, is_stored
from otafl_hw.config.rules import problems, unread_folder
from otafl_hw.config.schema import Config
from otafl_hw.storage.reading import (
    parse_yaml,
    read_yaml,
    refusal,
    section_in,
    suggestion,
    validate,
    write_yaml,
)
from phy.errors import InputError
from sim_backend.limits import variable_problems
from sim_backend.settings import Network

PRESETS = Path(testbed_configs.__file__).parent
MAX_EXTENDS = 16
_REPLACED_BY = {"power_dbm": "alpha", "pilot_boost_db": "pilot_power_dbm"}
_FILE_KEYS = {"file", "variable", "axes", "level_db"}
_OPTIONS_OF = dict.fromkeys(("scheme", "name", "model"), "options") | {
    part: f"{part}_options"
    for part in (
        "scheduler",
        "partition",
        "optimizer",
        "server_optimizer",
        "lr_schedule",
        "algorithm",
        "loss",
        "loop",
    )
}


def presets() -> dict[str, Path]:
    """The file of each shipped preset, by name."""
    return {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}


@dataclass(frozen=True)
class _Layers:
    """The presets, files and overrides of a config, as merged so far."""

    data: dict[str, Any] = field(default_factory=dict)
    chosen: frozenset[str] = frozenset()
    """The dotted keys that the user set, as opposed to a preset."""
    names_folder: bool = False
    """Whether the user typed `data.dir` in these layers. Only then is it refused if the data set would not read it."""
    preset: str | None = None
    """The name of the preset that the files extend."""

    def under(self, layer: dict[str, Any], folder: Path, shipped: bool = False) -> "_Layers":
        """These layers with another on top. folder: where its paths count from. shipped: it is a preset."""
        chosen = frozenset() if shipped else chosen_in(layer)
        names_folder = self.names_folder or ("data.dir" in chosen and not is_stored(layer))
        layer = anchor_paths(Config, layer, folder)
        data = _counted(_merge(self.data, layer), layer.get("network"))
        return _Layers(data, self.chosen | chosen, names_folder, self.preset)


def load_config(
    source: str | PathLike[str] | Config = "demo", overrides: Mapping[str, Any] | None = None
) -> Config:
    """Load and validate a preset or a file, with overrides such as `{"training.rounds": 10}`. Raises InputError."""
    return load_case(source, overrides or {}, alone=True)


def load_case(source: str | PathLike[str] | Config, overrides: Mapping[str, Any], alone: bool) -> Config:
    """Load a config as `load_config` does.

    alone: False for a study's case. A `data.dir` that it does not read is then allowed, since another case may.
    """
    layers, label = _layered(source, overrides)
    config = validate(Config, layers.data, label)
    config._chosen = layers.chosen
    if config.network.file and config.backend != "replay":
        for key, count in _of_radios(_counts_in(config.network, label), config.network.client_radios).items():
            if (given := getattr(config.network, key)) != count:
                raise InputError(f"{label}: network.{key} is {given}, but network.file has {count}")
    if found := (alone and layers.names_folder and unread_folder(config)) or problems(config):
        raise refusal(label, found)
    return config


def own_keys(source: str, overrides: Mapping[str, Any], with_presets: bool = False) -> dict[str, Any]:
    """Merge a config's files and overrides into the content of one file that extends their preset. Not validated.

    with_presets: spell out the preset's keys too.
    """
    layers = _layered(source, overrides)[0]
    given = by_key(layers.data)
    own = {key: value for key, value in given.items() if with_presets or key in layers.chosen}
    base = {"extends": layers.preset} if layers.preset else {}
    return json.loads(json.dumps(base | {"name": given["name"]} | nested(own), default=str))


def _layered(source: str | PathLike[str] | Config, overrides: Mapping[str, Any]) -> tuple[_Layers, str]:
    """The merged layers of a config, and the name by which messages call it."""
    if isinstance(source, Config):
        layers = _Layers(source.model_dump(mode="json", exclude_unset=True), chosen_keys(source))
        label = source.name
    elif not isinstance(source, str | PathLike):
        raise InputError("a config is a preset's name, a file or a Config; a dict of keys goes second")
    else:
        layers, label = _read(_locate(source, Path.cwd()), ()), str(source)
    return layers.under(nested(overrides), Path.cwd()), label


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested sections: `{"a.b": 1}` gives `{"a": {"b": 1}}`."""
    layer: dict[str, Any] = {}
    for key, value in dotted.items():
        for part in reversed(str(key).split(".")):
            value = {part: value}
        layer = _overlay(layer, value)
    return layer


def parse_settings(settings: Iterable[str] | None) -> dict[str, Any]:
    """Turn `--set` arguments into overrides: `["a.b=1"]` gives `{"a.b": 1}`. Values are YAML."""
    overrides = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not key.strip() or not value.strip():
            raise InputError(f"--set {setting}: expected KEY=VALUE, such as training.rounds=10")
        overrides[key.strip()] = parse_yaml(value, f"--set {key}", in_options="options" in key)
    return overrides


def dump_config(config: Config) -> str:
    """The config as YAML text, with every key spelled out."""
    return write_yaml(config.model_dump(mode="json"))


def _locate(source: str | PathLike[str], folder: Path) -> Path:
    if isinstance(source, str) and source in presets():
        return presets()[source]
    path = _absolute(source, folder)
    if not path.exists():
        hint = "" if path.suffix else f" or preset; {suggestion(str(source), presets())}"
        raise InputError(f"{source}: no such file{hint}")
    return path


def _read(path: Path, children: tuple[Path, ...]) -> _Layers:
    if path in children:
        raise InputError(f"{path}: `extends` leads back to this file")
    if len(children) >= MAX_EXTENDS:
        raise InputError(f"{path}: `extends` goes deeper than the limit of {MAX_EXTENDS} files")
    layer = {"name": path.stem[:200]} | read_yaml(path)
    parent = layer.pop("extends", None)
    if not isinstance(parent, str | None):
        raise InputError(f"{path}: extends: should be one preset's name or one file")
    try:
        base = _locate(parent, path.parent) if parent else None
    except InputError as error:
        raise InputError(f"{path}: extends: {error}") from None
    below = _read(base, (*children, path)) if base else _Layers()
    layers = below.under(layer, path.parent, shipped=path.parent == PRESETS)
    return replace(layers, preset=path.stem) if path.parent == PRESETS else layers


def _merge(base: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    """Put a layer over a config's data, and drop the inherited keys that the layer makes obsolete."""
    for name, section in layer.items():
        if isinstance(base.get(name), dict) and isinstance(section, dict):
            base = base | {name: _still_valid(base[name], section)}
    # A section whose lines are all commented out reads as null.
    sections = {name for name, each in Config.model_fields.items() if section_in(each.annotation)}
    return _overlay(base, {k: v for k, v in layer.items() if v is not None or k not in sections})


def _still_valid(old: dict[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The inherited section without the options of a replaced part, and without keys that would override new ones."""
    outdated = {_REPLACED_BY.get(key) for key in new}
    for part, options in _OPTIONS_OF.items():
        before = old.get(part, "sgd" if part == "optimizer" else None)
        if str(new.get(part, before)).lower() != str(before).lower():
            outdated.add(options)
    return {key: value for key, value in old.items() if key not in outdated}


def _overlay(base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in layer.items():
        old = base.get(key)
        if isinstance(value, Mapping) and isinstance(old, dict):
            value = _overlay(old, value)
        elif isinstance(value, Mapping) and isinstance(old, list) and key == "codecs":
            value = _overlay_codecs(old, value)
        merged[key] = value
    return merged


def _overlay_codecs(codecs: list[Any], changes: Mapping[str, Any]) -> list[Any]:
    """Change single codecs of a list. changes: by index, as `uplink.codecs.0.options.rank` gives them."""
    places = {
        str(place): {"name": item} if isinstance(item, str) else item for place, item in enumerate(codecs)
    }
    for place, change in changes.items():
        if (old := places.get(str(place))) is None:
            raise InputError(
                f"uplink.codecs.{place}: no such place in a list of {len(codecs)}, counted from 0; "
                "give the whole list, as uplink.codecs: [NAME, ...]"
            )
        both = isinstance(old, dict) and isinstance(change, Mapping)
        places[str(place)] = _overlay(_still_valid(old, change), change) if both else change
    return list(places.values())


def _counted(data: dict[str, Any], given: Any) -> dict[str, Any]:
    """Set the counts of clients and APs from the positions or the file in `given`, the latest layer's `network`."""
    if not isinstance(given, dict):
        return data
    network = data["network"]
    counts = {
        count: len(given[key])
        for count, key in (("clients", "client_positions_m"), ("aps", "ap_positions_m"))
        if isinstance(given.get(key), list | tuple)
    }
    if network.get("file") and given.keys() & _FILE_KEYS:
        with suppress(ValueError):  # a later layer may complete it, and the whole is checked again
            counts = _counts_in(Network(**{key: network.get(key) for key in _FILE_KEYS}), "")
    counts = _of_radios(counts, network.get("client_radios"))
    return data | {"network": network | {key: count for key, count in counts.items() if key not in given}}


def _of_radios(counts: dict[str, int], client_radios: Any) -> dict[str, int]:
    """Rename the count `clients` to `client_radios` if clients share radios, since positions and rows are per radio."""
    return {"client_radios" if key == "clients" and client_radios else key: n for key, n in counts.items()}


def anchor_paths(model: type[BaseModel], data: Any, folder: Path) -> Any:
    """Make each path in `data` absolute, counting from `folder`. model: the schema, which says which keys are paths."""
    if not isinstance(data, Mapping):
        return data
    anchored = dict(data)
    for key, value in data.items():
        annotation = model.model_fields[key].annotation if key in model.model_fields else None
        section = section_in(annotation)
        if section and get_origin(annotation) is dict and isinstance(value, Mapping):
            anchored[key] = {name: anchor_paths(section, item, folder) for name, item in value.items()}
        elif section:
            anchored[key] = anchor_paths(section, value, folder)
        elif Path in (annotation, *get_args(annotation)) and isinstance(value, str | PathLike):
            anchored[key] = _absolute(value, folder)
    return anchored


def _absolute(path: str | PathLike[str], folder: Path) -> Path:
    try:
        return (folder / Path(path).expanduser()).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path!r} is not a usable path: {error}") from error


def _counts_in(network: Network, label: str) -> dict[str, int]:
    from sim_backend.layout import counts_in  # needs numpy

    if found := variable_problems(network):
        raise refusal(label, found)
    return counts_in(network)
