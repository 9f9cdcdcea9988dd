"""A run's clients: who is set up, who takes part in the round, and whose state counts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fl.errors import Diverged
from otafl_hw.config.schema import Config
from otafl_hw.edge import messages as m
from otafl_hw.edge.agreement import difference
from otafl_hw.edge.control.held import Held
from otafl_hw.edge.control.hosts import ClientHosts, Replies
from otafl_hw.edge.control.replies import MALFORMED, Due, outvoted
from otafl_hw.storage.tensors import Tensors
from phy.link.round import Round
from phy.seams.air import client_name

GROWTH, ANY_LENGTH = 64, 2**20
"""A client's vector may be this many times as long as the model, or this long."""
NOTHING = Due()


@dataclass(frozen=True)
class Answers:
    """Of the clients that carried a command out."""

    number: int
    done: dict[int, m.Done]
    tensors: dict[int, Tensors]
    made: dict[str, Held]

    @property
    def logs(self) -> dict[int, dict[str, float]]:
        return {client: each.logs for client, each in self.done.items()}


class Roster:
    def __init__(
        self,
        hosts: ClientHosts,
        config: Config,
        setups: list[m.Setup],
        shared: Callable[[bool], dict[str, str]],
        size: int,
    ) -> None:
        """shared: what a client must have in common with the controller, with data of its own or without.
        size: of the model's payload."""
        self._hosts, self._config, self._setups, self._shared = hosts, config, setups, shared
        self._longest = max(GROWTH * size, ANY_LENGTH)
        self.members = np.arange(len(setups))
        self.ready: dict[int, m.Ready] = {}
        self._unfit: set[int] = set()
        self.kept = np.zeros(len(setups), int)
        """For each client, the round whose stored state counts; 0 for none."""

    def set_up(self, clients: Sequence[int]) -> dict[int, str]:
        """Returns who failed, and why."""
        deadline_s = max(self._config.edge.deadline_s, self._config.usrp.setup_timeout_s)
        faults = {}
        setups = {n: self._setups[n] for n in clients}
        setups |= {n: setups[n].model_copy(update={"rejoins": True}) for n in clients if n in self.ready}
        _, replies = self._hosts.ask(setups, {}, deadline_s)
        for client, (reply, _) in replies.items():
            if not (ready := reply.ready) or reply.fault:
                faults[client] = reply.fault.message if reply.fault else MALFORMED
            elif why := difference(ready.shared, self._shared(ready.own_data)):
                faults[client] = why
            elif _data_of(self.ready.setdefault(client, ready)) != _data_of(ready):
                faults[client] = "its data has changed since the run began"
        self._unfit = self._unfit.difference(clients) | faults.keys()
        return faults

    def begin(self, now: Round, retain: str | None) -> np.ndarray:
        """Sets up again those that were restarted. Returns [clients] bool: who still holds `retain`."""
        self._now, self._stateful = now, set[int]()
        commands = {
            n: m.Begin(round=now.index, kept=kept, retain=retain) for n, kept in enumerate(self.kept.tolist())
        }
        replies = self._hosts.ask(commands, {}, self._config.edge.deadline_s)[1]
        faults: dict[int, str] = {}
        lacking = {n for n, (reply, _) in replies.items() if reply.fault and reply.fault.kind == "no_run"}
        if restarted := sorted(lacking | self._unfit):
            faults = self.set_up(restarted)
            again = {client: commands[client] for client in restarted if client not in faults}
            replies |= self._hosts.ask(again, {}, self._config.edge.deadline_s)[1]
        self._leave_out(self._flaws(replies, NOTHING) | faults, self.members)
        return np.array([bool(reply.done and reply.done.retained) for reply, _ in replies.values()])

    def ask(
        self, clients: Iterable[int], command: m.Command, due: Due = NOTHING, tensors: Tensors | None = None
    ) -> Answers:
        """Those of `clients` that are present carry it out. Whoever fails is left out for the round."""
        policy, absent = self._config.faults, self._now.retries.absent
        asked = [int(client) for client in clients if client_name(client) not in absent]
        deadline_s = self._config.edge.deadline_s * (1 + policy.retries * (policy.on_missing == "retry"))
        number, replies = self._hosts.ask(dict.fromkeys(asked, command), tensors or {}, deadline_s)
        faults = self._flaws(replies, due)
        if {reply.fault and reply.fault.kind for reply, _ in replies.values()} == {"diverged"}:
            raise Diverged(faults[asked[0]])
        done = {n: reply.done for n, (reply, _) in replies.items() if reply.done and n not in faults}
        faults |= outvoted(done)
        self._leave_out(faults, np.array(asked))
        return self._accepted(number, {n: each for n, each in done.items() if n not in faults}, replies)

    def settle(self, heard: Iterable[int]) -> None:
        """The verdict needs no message: the next `Begin` carries it, once the checkpoint holds it."""
        for client in heard:
            self.kept[client] = self._now.index * (client in self._stateful)

    def _flaws(self, replies: Replies, due: Due) -> dict[int, str]:
        limits = self._config.edge.audit, self._longest
        return {client: why for client, each in replies.items() if (why := due.flaw(*each, *limits))}

    def _accepted(self, number: int, done: dict[int, m.Done], replies: Replies) -> Answers:
        self._stateful |= {client for client, each in done.items() if each.stateful}
        tensors = {client: replies[client][1] for client in done}
        lengths = {name: length for each in done.values() for name, length in each.lengths.items()}
        made = {name: self._held(number, name, length, tensors) for name, length in lengths.items()}
        return Answers(number, done, tensors, made)

    def _held(self, number: int, name: str, length: int, tensors: dict[int, Tensors]) -> Held:
        shape, device = (len(self.members), length), self._config.device
        if not self._config.edge.audit:
            return Held.of(f"{number}/{name}", torch.full((), torch.nan, device=device).expand(shape))
        rows = torch.zeros(shape, device=device)
        for client, each in tensors.items():
            rows[client] = each.pop(m.ROW + name)
        return Held.of(f"{number}/{name}", rows)

    def _leave_out(self, faults: dict[int, str], asked: np.ndarray) -> None:
        for client, why in faults.items():
            self._now.retries.absent[client_name(client)], self._now.reached[client] = why, False
            self._now.costs.note(f"went on without {client_name(client)}: {why}")
        self._now.retries.present(asked)


def _data_of(ready: m.Ready) -> tuple[str, str, int]:
    return ready.data, ready.items, ready.size
