"""Writes a lab's folders, one for each host and one for the controller: all of them, or none."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otafl_hw.config.load import load_config, own_keys
from otafl_hw.config.schema import Config
from otafl_hw.deployment import texts
from otafl_hw.deployment.places import Place, places
from otafl_hw.hardware.keys import make_keys
from otafl_hw.hardware.settings import LabSettings
from otafl_hw.storage.reading import write_yaml
from phy.errors import InputError

CONTROLLER, EXPERIMENT = "controller", "lab.yaml"
CONTROLLER_KEY = "keys/controller.key_secret"


def deploy(source: str, overrides: Mapping[str, Any], out: Path, checkout: str) -> dict[str, list[str]]:
    """Write the folders for the experiment `source` into the new folder `out`, with new keys.

    checkout: where otafl-hw is on the hosts. Returns each host folder's processes, such as `ue0-node`.
    """
    checkout = texts.unit_path(checkout)
    config = load_config(source, {**overrides, **_stand_in_keys(source, overrides)})
    if config.backend != "usrp":
        raise InputError(f"backend: only `usrp` has hosts to deploy to, not `{config.backend}`")
    if config.usrp.virtual and config.usrp.virtual_air is None:
        raise InputError(
            "usrp.virtual: this lab starts its own nodes, and needs no folders. For radios, start from "
            "`otafl presets lab-b210`; to rehearse with nodes started by hand, set usrp.virtual_air"
        )
    lab = LabSettings.of(config)
    devices = {name: device for name, device in lab.devices.items() if not device.local_node}
    if not devices:
        raise InputError("radios: this lab starts its own nodes, and needs no folders. Run it as it is")
    with_client = {
        lab.device_of[name].name for name, role in lab.roles.items() if role.is_client and config.at_edge
    }
    placed = places({name: str(device.address) for name, device in devices.items()}, with_client, source)
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and no folder or key is overwritten: choose a new one with --out")
    experiment = own_keys(source, overrides)
    experiment.setdefault("usrp", {})["key"] = CONTROLLER_KEY
    for name, device in devices.items():
        for role in device.roles:
            experiment.setdefault("radios", {}).setdefault(role, {})["key"] = f"keys/{name}.key"
    allowed = _allowed(config) if with_client else ([], [])
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".otafl-", dir=out.parent) as scratch:
            (root := Path(scratch) / "lab").mkdir(mode=0o700)
            made = _write_hosts(root, config, placed, allowed, checkout)
            (root / CONTROLLER / EXPERIMENT).write_text(write_yaml(experiment), "utf-8")
            root.rename(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    return made


def _stand_in_keys(source: str, overrides: Mapping[str, Any]) -> dict[str, str]:
    """Overrides that name a placeholder for each key file, so that the config loads before its keys are made."""
    radios = own_keys(source, overrides, with_presets=True).get("radios")
    entries = radios.items() if isinstance(radios, dict) else ()
    names = [name for name, radio in entries if isinstance(radio, dict)]
    return dict.fromkeys(["usrp.key", *(f"radios.{name}.key" for name in names)], CONTROLLER_KEY)


def _allowed(config: Config) -> tuple[list[str], list[str]]:
    """The parts and the paths that a client's file must list."""
    from otafl_hw.edge import agreement
    from otafl_hw.validation import check_config

    check_config(config, "deploy")
    parts = agreement.parts_in(config, own_data=False)
    paths = agreement.paths_in(agreement.client_settings(config))
    return sorted(set(parts.values())), sorted(set(paths.values()))


def _write_hosts(
    root: Path, config: Config, placed: dict[str, Place], allowed: tuple[list[str], list[str]], checkout: str
) -> dict[str, list[str]]:
    """Write all keys, and each host's files and systemd units, under `root`. Returns each folder's processes."""
    ((controllers, _),) = make_keys([CONTROLLER], root / CONTROLLER / "keys")
    devices = LabSettings.of(config).devices
    made: dict[str, list[str]] = {}
    for name, place in placed.items():
        folder = root / ("host-" + re.sub(r"[^\w.-]", "_", place.host))  # scp reads a colon as a host's end
        if folder.name not in made:
            make_keys(["host"], folder / "keys")
            shutil.copy(controllers, folder / "keys")
        shutil.copy(folder / "keys" / "host.key", controllers.with_name(f"{name}.key"))
        files = {"node": texts.node_file(config, devices[name], place)}
        if place.inner:
            files["client"] = texts.client_file(name, place, *allowed)
        for kind, text in files.items():
            (folder / f"{name}-{kind}.yaml").write_text(text, "utf-8")
            unit = texts.unit(checkout, folder.name, name, kind)
            (folder / f"otafl-{name}-{kind}.service").write_text(unit, "utf-8")
            made.setdefault(folder.name, []).append(f"{name}-{kind}")
    return made
