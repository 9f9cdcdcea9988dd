"""Opens the link of an edge run: it opens the lab, sets each client up, and refuses what edge clients cannot do."""

import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fl.errors import TaskError
from fl.logs import Log
from fl.schedulers import LinkAccess, Schedule, Scheduler
from fl.task import Task
from otafl_hw.build import tasks
from otafl_hw.build.backends import open_ready_lab, ranging_over, scene_of
from otafl_hw.build.parts import Parts, link_settings
from otafl_hw.config.schema import Config
from otafl_hw.edge import agreement
from otafl_hw.edge import messages as m
from otafl_hw.edge.control.hosts import ClientHosts
from otafl_hw.edge.control.pool import RemotePool
from otafl_hw.edge.control.radio import hosted_modem
from otafl_hw.hardware.settings import LabSettings
from otafl_hw.links import checked_parts, facts_of
from otafl_hw.plugins import OBJECT
from otafl_hw.recordings.writer import Recorder
from otafl_hw.round.link import Link
from otafl_hw.round.pool import NEEDS_AUDIT
from otafl_hw.round.server import LinkState
from otafl_hw.storage.folders import CLIENTS, RECORDINGS
from phy.errors import InputError, with_faults
from phy.seams.air import Air, client_name
from phy.streams import stream
from sim_backend.channels.propagation import steering_of


def refuse_objects(config: Config) -> None:
    """Refuse a part that edge clients cannot import by name: a Python object, or one defined in the script."""
    for key, name in agreement.parts_in(config, own_data=False).items():
        if name == OBJECT or name.startswith("__main__:"):
            raise InputError(
                f"{key}: with edge.enabled, each client imports this part on its own host, and no code is sent. "
                f"Put it in a module other than the script, and name it as `{key}: module:name`"
            )


class ClientSetup:
    """The settings that edge clients are sent, and the fingerprints that their answers must match."""

    def __init__(self, config: Config, task: Task, parts: Parts) -> None:
        _refuse_what_hosts_cannot_do(config, parts, task.policy.scheduler)
        self._task, self._told, self._clients = task, _told(config, parts), range(config.network.clients)
        self._settings = agreement.client_settings(self._told)
        self.shared = cache(self._shared)

    def local_files(self, folder: Path) -> dict[str, dict[str, Any]]:
        """The client file for each device with clients, for a lab that starts them itself. folder: the run's."""
        lab = LabSettings.of(self._told)
        devices = {lab.device_of[client_name(client)].name for client in self._clients}
        return {name: _local_file(self._told, self._settings, folder / CLIENTS / name) for name in devices}

    def setups(self, run: str, lab: Air) -> list[m.Setup]:
        """The `Setup` command of each client, for the run with this id."""
        common: dict[str, Any] = {
            "run": run,
            "settings": self._settings,
            "sizes": tasks.built_in_sizes(self._told, self._task.train, self._task.test),
            "classes": self._task.test.classes,
            "names": self._task.test.names,
        }
        return [m.Setup(index=n, levels=lab.levels[client_name(n)], **common) for n in self._clients]

    def _shared(self, own_data: bool) -> dict[str, str]:
        """The fingerprints that a client must match. One with its own data need not match the data set's."""
        data = {} if own_data else agreement.data_fingerprint(self._task.test)
        return agreement.fingerprints(self._told, self._task.learner, own_data) | data


def open_edge_link(
    config: Config, task: Task, folder: Path, earlier: Mapping[str, Any], channel: Any = None
) -> tuple[Link, dict[str, Any]]:
    """Open the lab and set its clients up. Returns the link, and the manifest's entry `edge`.

    folder: the run's. earlier: the stored entry, if the run has begun before.
    """
    parts, scene, clients = checked_parts(config, channel=channel), scene_of(config), config.network.clients
    client_setup, run = ClientSetup(config, task, parts), earlier.get("run") or secrets.token_hex(8)
    with ExitStack() as stack:
        lab = open_ready_lab(config, scene, parts.channel, client_setup.local_files(folder))
        air: Air = lab
        stack.callback(air.close)
        recorder = None
        if config.record:
            air = recorder = Recorder(lab, config, folder / RECORDINGS, parts.scheme.linear)
        phy = hosted_modem(air, config, ranging_over(lab, config))
        hosts = ClientHosts(lab, clients)
        lab.before_closing(hosts.close)
        history = (*earlier.get("history", ()), secrets.token_hex(8))
        start = {"history": history, "rejoins": "history" in earlier}
        setups = [each.model_copy(update=start) for each in client_setup.setups(run, lab)]
        pool = RemotePool(hosts, config, setups, client_setup.shared, task.learner.payload.size)
        if faults := pool.set_up(range(clients)):
            reasons = {client_name(client): why for client, why in faults.items()}
            raise InputError(with_faults(f"{len(faults)} of {clients} clients are not ready", reasons))
        described = [ready.model_dump(exclude={"shared"}) for _, ready in sorted(pool.ready.items())]
        for client, (old, new) in enumerate(zip(earlier.get("clients", described), described, strict=True)):
            if any(old[key] != new[key] for key in ("data", "items", "size") if key in old):
                raise InputError(f"cannot resume {folder}: the data of {client_name(client)} has changed")
        shared = LinkState(pool, parts, recorder, steering_of(scene, parts.channel), lab.client_bytes)
        link = Link(phy, link_settings(config), shared, facts_of(config, scene, parts))
        stack.pop_all()
    return link, {"run": run, "history": list(history), "clients": described}


def _told(config: Config, parts: Parts) -> Config:
    """The config that clients are sent. It names a user's uplink or downlink scheme only if clients run it."""
    unused: dict[str, Any] = {}
    if not parts.scheme.encodes:
        unused |= {"uplink": config.uplink.model_copy(update={"scheme": "mmse", "options": {}})}
    if not parts.downlink.equalises:
        unused |= {"downlink": config.downlink.model_copy(update={"scheme": "multicast", "options": {}})}
    return config.model_copy(update=unused)


def _local_file(told: Config, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The client file of a client that the controller starts. It allows all that the experiment asks for."""
    return {
        "data": {"dir": told.data.dir and str(told.data.dir.expanduser().resolve())},
        "parts": list(agreement.parts_in(told, own_data=False).values()),
        "paths": list(agreement.paths_in(settings).values()),
        "audit": told.edge.audit,
        "device": told.device,
        "folder": str(folder.resolve()),
    }


def _refuse_what_hosts_cannot_do(config: Config, parts: Parts, scheduler: Scheduler) -> None:
    """Refuse a downlink that receives at the controller, and without an audit any part that reads the updates.

    The scheduler is tried on a made-up round, to see whether it asks for them.
    """
    if not parts.downlink.streams:
        raise InputError(
            "downlink.scheme: its `send` does the clients' receiving at the controller. For edge clients, put the "
            "sending in `beam` or `launch`, and the receiving in `equalise`"
        )
    if config.edge.audit:
        return
    if parts.scheme.oracle:
        raise InputError(NEEDS_AUDIT)
    sizes = np.ones(config.network.clients, int)
    channel = np.ones(
        (int(config.ofdm.tones), len(sizes), config.network.aps * config.network.antennas), complex
    )
    try:
        access = LinkAccess(lambda: (channel, 1e-3, 1.0))
        trial = Schedule(deepcopy(scheduler), 1, sizes, partial(stream, 0), Log(len(sizes)), access)
        trial.selected(trial.invited > 0, sizes / 2, lambda: None)
    except TaskError as error:
        raise InputError(str(error)) from error
    except InputError:
        raise
    except Exception:  # the made-up round may not suit it, and a real one will tell
        return
