"""The pre-flight test of edge clients: each is admitted as for a run, and trains one round that is thrown away."""

import secrets
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fl.errors import Diverged
from otafl_hw.build.parts import as_input_errors
from otafl_hw.build.tasks import build_task
from otafl_hw.config.schema import Config
from otafl_hw.edge import agreement
from otafl_hw.edge.control.hosts import ClientHosts
from otafl_hw.edge.control.opening import ClientSetup, refuse_objects
from otafl_hw.edge.control.pool import RemotePool
from otafl_hw.hardware.control.controller import Controller
from otafl_hw.links import checked_parts
from otafl_hw.preflight.result import Preflight
from otafl_hw.round.dry import DrySum, dry_link
from otafl_hw.round.loop import Round
from otafl_hw.runs import notices
from phy.errors import LinkError
from phy.seams.air import client_name
from phy.streams import stream

TIGHT = 0.5
"""A client whose training takes over this share of the deadline gets a note."""


class ClientCheck:
    """The edge clients' part of `otafl check`."""

    def __init__(self, config: Config) -> None:
        """Builds the task and its parts, so that a config which cannot run is refused before the lab opens."""
        refuse_objects(config)
        # Each client is judged alone, by one deadline. A recording would stay on the hosts.
        faults = config.faults.model_copy(update={"min_clients": 1, "on_missing": "proceed"})
        self._config = config.model_copy(update={"record": False, "faults": faults})
        self._task, self._parts = build_task(self._config), checked_parts(self._config)
        self._setup = ClientSetup(self._config, self._task, self._parts)

    def local_files(self, folder: Path) -> dict[str, dict[str, Any]]:
        """The client file for each device with clients, for a lab that starts them itself."""
        return self._setup.local_files(folder)

    def run(self, lab: Controller, result: Preflight) -> None:
        """Set each client up, have it train, and add `clients` to the result. One whose radio failed is not asked."""
        config = self._config
        setups = self._setup.setups(secrets.token_hex(8), lab)
        asked = [n for n in range(len(setups)) if client_name(n) not in lab.faults]
        with closing(ClientHosts(lab, len(setups))) as hosts:
            pool = RemotePool(hosts, config, setups, self._setup.shared, self._task.learner.payload.size)
            faults = pool.set_up(asked)
            faults |= self._train(pool, [client for client in asked if client not in faults])
        seconds = {client: each for client, each in pool.busy_s.items() if client not in faults}
        for client in range(len(setups)):
            name, ready = client_name(client), pool.ready.get(client)
            why = faults.get(client) if client in asked else _not_asked(lab, name)
            result.clients[name] = {
                "problems": [why] if why else [],
                "admitted": ready is not None,
                **(ready.model_dump(include={"size", "own_data", "versions"}) if ready else {}),
                "training_s": seconds.get(client),
                "deadline_s": config.edge.deadline_s,
            }
            if seconds.get(client, 0) > TIGHT * config.edge.deadline_s:
                result.notes.append(f"{name} trains for over {TIGHT:.0%} of edge.deadline_s: raise that.")
        theirs = {client_name(client): ready.versions for client, ready in sorted(pool.ready.items())}
        result.notes += notices.of_versions(agreement.versions(), theirs)

    def _train(self, pool: RemotePool, clients: list[int]) -> dict[int, str]:
        """Play round 1 by cable, as far as the training. Returns who failed, and why."""
        config, count = self._config, self._config.network.clients
        pool.members = np.array(clients, int)
        link = dry_link(config, replace(self._parts, scheme=DrySum(sees_symbols=False)), pool)
        sizes = np.array([pool.ready[client].size if client in clients else 0 for client in range(count)])
        model = self._task.global_model(sizes, partial(stream, config.seed))
        with as_input_errors(), suppress(LinkError, Diverged):
            if clients:
                round = Round(link.start_round(1, sizes), model)
                round.train(round.broadcast(round.model))
        return {client: f"it did not train a round: {why}" for client, why in pool.faults.items()}


def _not_asked(lab: Controller, name: str) -> str:
    if lab.faults[name].kind == "silent":
        return "its client was not reached: `otafl client` must run at that address, in front of the node"
    return "its client was not asked, because its radio is not ready"
