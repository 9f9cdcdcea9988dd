"""The pre-flight test of edge clients: each is admitted as for a run, and trains one round that is thrown away."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from fl.clients import Order, Report, Trainers
from fl.link import Link
from fl.schedulers import Scheduler
from fl.server import Federation
from fl.task import Task
from otafl_hw.config.schema import Config
from otafl_hw.edge import agreement
from otafl_hw.edge import messages as m
from otafl_hw.edge.control.hosts import ClientHosts
from otafl_hw.edge.control.opening import ClientSetup, refuse_objects
from otafl_hw.edge.control.replies import MALFORMED
from otafl_hw.edge.control.roster import Roster
from otafl_hw.hardware.control.controller import Controller
from otafl_hw.links import checked_parts
from otafl_hw.parts import as_input_errors
from otafl_hw.preflight.result import Preflight
from otafl_hw.runs import notices
from otafl_hw.tasks import build_task
from phy.seams.air import client_name
from phy.streams import stream

TIGHT = 0.5
"""Training for this share of the deadline gets a note."""


class ClientCheck:
    def __init__(self, config: Config) -> None:
        """Refuses what a run would refuse before it opens the lab."""
        refuse_objects(config)
        self._config = config.model_copy(update={"record": False})  # a recording would stay on the hosts
        task = build_task(self._config)
        self._setup = ClientSetup(self._config, task, checked_parts(self._config))
        self._size = task.learner.payload.size
        self._vectors, self._order = _first_round(config, task)

    def virtual_files(self, folder: Path) -> dict[str, dict[str, Any]]:
        return self._setup.virtual_files(folder)

    def run(self, lab: Controller, result: Preflight) -> None:
        """Adds `clients` to the result. A client whose radio cannot be opened is not asked."""
        config = self._config
        setups = self._setup.setups(secrets.token_hex(8), lab)
        asked = [n for n in range(len(setups)) if client_name(n) not in lab.faults]
        with closing(ClientHosts(lab, len(setups))) as hosts:
            roster = Roster(hosts, config, setups, self._setup.shared, self._size)
            faults = roster.set_up(asked)
            seconds = self._train(hosts, sorted(roster.ready), faults)
        for client in range(len(setups)):
            name, ready = client_name(client), roster.ready.get(client)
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
        theirs = {client_name(client): ready.versions for client, ready in sorted(roster.ready.items())}
        result.notes += notices.of_versions(agreement.versions(), theirs)

    def _train(self, hosts: ClientHosts, clients: list[int], faults: dict[int, str]) -> dict[int, float]:
        """Each one's seconds. They train at once, as in a run, since some may share a host."""
        order, deadline_s = self._order, self._config.edge.deadline_s

        def ask(some: list[int], command: m.Command, tensors: dict[str, Tensor]) -> int:
            commands = {client: command for client in some if client not in faults}
            number, replies = hosts.ask(commands, tensors, deadline_s)
            for client, (reply, _) in replies.items():
                if reply.fault or not reply.done:
                    why = reply.fault.message if reply.fault else MALFORMED
                    faults[client] = f"it did not train a round: {why}"
            return number

        ask(clients, m.Begin(round=1, kept=0, retain=None), {})
        copies = {name: f"{ask(clients, m.Give(), {m.ONE: v})}/{m.ONE}" for name, v in self._vectors.items()}
        tensors = {"scales": order.scales} | {m.COUNTER + name: each for name, each in order.counters.items()}

        def timed(client: int) -> float:
            start = time.monotonic()
            ask([client], m.Train(learning_rate=order.learning_rate, copies=copies), tensors)
            return time.monotonic() - start

        with ThreadPoolExecutor(len(clients) or 1) as pool:
            seconds = dict(zip(clients, pool.map(timed, clients), strict=True))
        return {client: each for client, each in seconds.items() if client not in faults}


def _not_asked(lab: Controller, name: str) -> str:
    if lab.faults[name].kind == "silent":
        return "its client was not reached: `otafl client` must run at that address, in front of the node"
    return "its client was not asked, because its radio is not ready"


def _first_round(config: Config, task: Task) -> tuple[dict[str, Tensor], Order]:
    """What the server broadcasts and orders in round 1. An algorithm may broadcast more than the model."""
    streams, clients = partial(stream, config.seed), config.network.clients
    shares = dict.fromkeys(range(clients), np.arange(len(task.train)))
    group = _Listener(task.learner.twin(), task.train, shares, task.method, streams)
    server = Federation(
        task.learner, task.test, [group], replace(task.policy, scheduler=Scheduler()), streams
    )
    with as_input_errors(), suppress(_Ordered):
        server.play(1, cast(Link, _Cable(clients)))
    return {name: copies[0] for name, copies in group.copies.items()}, group.order


class _Ordered(Exception):
    """The round has got as far as the training."""


class _Listener(Trainers):
    def train(self, order: Order) -> dict[int, Report]:
        self.copies, self.order = self._copies, order
        raise _Ordered


class _Cable:
    """An exact link, for the part of a round that comes before the training."""

    def __init__(self, clients: int) -> None:
        self._clients = clients

    def start_round(self, index: int, weights: np.ndarray | None = None) -> None: ...

    def sound(self, index: int, like: Tensor) -> None: ...

    def collect(self, name: str, rows: Tensor, weights: np.ndarray) -> tuple[Tensor, np.ndarray]:
        return rows.mean(0), np.arange(self._clients)

    def broadcast(self, model: Tensor) -> Tensor:
        return model.expand(self._clients, -1)

    def reached(self) -> np.ndarray:
        return np.ones(self._clients, bool)
