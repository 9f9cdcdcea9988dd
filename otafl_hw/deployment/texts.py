"""The files of a host's folder. Their comments tell the operator what is left to type."""

import math
import re
from typing import Any

from otafl_hw.config.schema import Config
from otafl_hw.deployment.places import Place
from otafl_hw.hardware.settings import Device
from otafl_hw.storage.reading import write_yaml
from otafl_hw.virtual_lab.models import MODELS
from phy.errors import InputError

KEYS = {"key": "keys/host.key_secret", "allow": ["keys/controller.key"]}
HOST_KEY = "keys/host.key"
ENVIRONMENTS = {"node": ".venv-node", "client": ".venv"}
"""The Python environment of each kind of process, within the checkout, as docs/lab.md installs them."""


def node_file(config: Config, device: Device, place: Place) -> str:
    """The text of a device's node file. It allows no band, so the node sends nothing until that is typed."""
    usrp, name, gains_db = config.usrp, device.name, [role.tx_gain_db for role in device.roles.values()]
    if usrp.virtual:
        radio = write_yaml({"virtual": {"air": str(usrp.virtual_air), "name": name}})
        nominal_db = MODELS[device.virtual_model].nominal_gain_db["tx"]
        gains_db = [nominal_db if gain_db is None else gain_db for gain_db in gains_db]
    else:
        radio = (
            "# TYPE THE DEVICE, as `uhd_find_devices` shows it, with a master clock that the sample rate divides:\n"
            "# serial=0000000,master_clock_rate=16e6 for a B210,\n"
            "# addr=192.168.40.2,master_clock_rate=200e6 for an X310.\n"
            'device: ""\n'
        )
    access: dict[str, Any] = {"listen": place.listen} | KEYS
    if place.inner:  # only its client, which has the host's key, may connect
        access |= {"listen": place.inner, "allow": [HOST_KEY]}
    highest_db = math.ceil(max(gain_db or 0 for gain_db in gains_db))
    centre, half = config.ofdm.carrier_hz / 1e6, config.ofdm.sample_rate_hz / 2e6
    return (
        f"# The node of {', '.join(device.roles)}. Run it with: otafl node {name}-node.yaml\n"
        f"{write_yaml(access)}{radio}"
        "limits:\n"
        "  # TYPE WHERE YOU MAY TRANSMIT, as [[lowest, highest]] in Hz. Until then the node sends nothing.\n"
        f"  # The experiment occupies {centre - half:.9g} to {centre + half:.9g} MHz.\n"
        "  bands_hz: []\n"
        f"  max_tx_gain_db: {highest_db}  # the experiment's; `otafl check` says if it needs more\n"
    )


def client_file(name: str, place: Place, parts: list[str], paths: list[str]) -> str:
    """The text of an edge client's file, which allows these parts and paths, and no audit."""
    return (
        f"# The client of {name}. Run it beside its node, with: otafl client {name}-client.yaml\n"
        + write_yaml({"listen": place.listen, **KEYS, "node": place.inner, "node_key": HOST_KEY})
        + "# It takes its share of the experiment's data. For data of its own, name a function that returns it:\n"
        "# data: {name: my_data:load, options: {}}\n"
        "# If its device has several clients, give each its own: data_of: {ue0: {name: ...}, ue1: {name: ...}}\n"
        "# Or say where a built-in set's files are on this host, as data: {dir: /srv/mnist}\n"
        "# What the experiment has it import, and open. Put those modules in this folder, and read them first.\n"
        + write_yaml({"parts": parts, "paths": paths})
        + "audit: false  # true lets an experiment with edge.audit fetch the updates by cable\n"
        "device: cpu\n"
    )


def unit_path(checkout: str) -> str:
    """Check the checkout's path, and escape it for a systemd unit, in which the home folder is `%h`."""
    if not re.match(r"/|~/|~$", checkout) or not checkout.isprintable() or set(checkout) & set("\"'\\"):
        raise InputError(
            f"--checkout: {checkout!r} should begin with / or ~/, and systemd runs no program whose path has a "
            "quote, a backslash or a control character"
        )
    return re.sub("^~", "%h", checkout.replace("%", "%%")).rstrip("/")


def unit(checkout: str, folder: str, name: str, kind: str) -> str:
    """The text of a systemd user unit, which needs no root. checkout: from `unit_path`. kind: node or client."""
    return f"""[Unit]
Description=otafl {kind} of {name}

[Service]
WorkingDirectory={checkout}/{folder}
ExecStart="{checkout}/{ENVIRONMENTS[kind]}/bin/otafl" {kind} {name}-{kind}.yaml
Restart=on-failure
RestartSec=5
NoNewPrivileges=yes

[Install]
WantedBy=default.target
"""
