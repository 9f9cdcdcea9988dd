"""A run's clients: who is set up, whose state counts, and which replies are to be believed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fl.errors import Diverged
from otafl_hw.config.schema import Config
from otafl_hw.edge import messages as m
from otafl_hw.edge.control.hosts import Hosts, Tensors
from phy.errors import InputError
from phy.link.round import Round
from phy.seams.air import client_name

GROWTH, ANY_LENGTH = 64, 2**20
"""A client's vector may be this many times as long as the model, or this long."""


class Held(Tensor):
    """Rows [clients, n] that stay on the hosts, under a label. They are NaN here, unless the run is audited."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    label: str

    @classmethod
    def of(cls, label: str, rows: Tensor) -> Self:
        held = rows.as_subclass(cls)
        held.label = label
        return held

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    def clone(self, **_: Any) -> Self:
        return self

    def split(self, *_: Any) -> tuple[Self]:
        return (self,)


def label_of(rows: Tensor) -> str:
    assert isinstance(rows, Held)
    return rows.label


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
        hosts: Hosts,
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
        if faults := self._set_up(self.members.tolist()):
            lines = [f"  {client_name(client):<5} {why}" for client, why in faults.items()]
            raise InputError("\n".join([f"{len(faults)} of {len(setups)} clients are not ready", *lines]))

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
            faults = self._set_up(restarted)
            again = {client: commands[client] for client in restarted if client not in faults}
            replies |= self._hosts.ask(again, {}, self._config.edge.deadline_s)[1]
        faults = {n: why for n, each in replies.items() if (why := faults.get(n) or _flaw(*each, {}))}
        self._leave_out(faults, self.members)
        return np.array([bool(reply.done and reply.done.retained) for reply, _ in replies.values()])

    def ask(
        self,
        clients: Iterable[int],
        command: m.Command,
        tensors: Tensors | None = None,
        like: Mapping[str, Tensor] | None = None,
        lengths: Mapping[str, int | None] | None = None,
        check: Callable[[Tensors], bool] = lambda tensors: True,
    ) -> Answers:
        """Those of `clients` that are present carry it out. Whoever fails is left out for the round.

        like: the shape and type of each tensor that is to come back. lengths: vectors that it must make, of these
        lengths where they are known. In all else, the majority of the replies decides.
        """
        policy, absent = self._config.faults, self._now.attendance.absent
        asked = [int(client) for client in clients if client_name(client) not in absent]
        deadline_s = self._config.edge.deadline_s * (1 + policy.retries * (policy.on_missing == "retry"))
        number, replies = self._hosts.ask(dict.fromkeys(asked, command), tensors or {}, deadline_s)
        faults, done = {}, {}
        for client, (reply, got) in replies.items():
            made = reply.done.lengths if reply.done else {}
            rows = {f"row/{name}": torch.empty(n, device="meta") for name, n in made.items()}
            if why := _flaw(reply, got, dict(like or {}) | (rows if self._config.edge.audit else {})):
                faults[client] = why
            elif any(name not in made or n not in (None, made[name]) for name, n in (lengths or {}).items()):
                faults[client] = "its report is malformed: a vector is missing, or of the wrong length"
            elif max(made.values(), default=0) > self._longest:
                faults[client] = f"it has a vector over the limit of {self._longest:,} values"
            elif not check(got) or any(
                each.is_floating_point() and (each.abs() > 1e30).any() for each in got.values()
            ):
                faults[client] = "its report is malformed: a figure is out of range"
            elif reply.done:
                done[client] = reply.done
        votes = Counter(frozenset(each.lengths.items()) for each in done.values())
        usual = dict(max(votes, key=lambda vectors: (votes[vectors], -len(vectors)), default=()))
        for client in [client for client, each in done.items() if each.lengths != usual]:
            theirs = list(done.pop(client).lengths.values())
            faults[client] = f"its vectors have {theirs} values, and the others' {list(usual.values())}"
        if {reply.fault and reply.fault.kind for reply, _ in replies.values()} == {"diverged"}:
            raise Diverged(faults[asked[0]])
        self._leave_out(faults, np.array(asked))
        self._stateful |= {client for client, each in done.items() if each.stateful}
        got_by = {client: replies[client][1] for client in done}
        made_by = {name: self._held(number, name, length, got_by) for name, length in usual.items()}
        return Answers(number, done, got_by, made_by)

    def settle(self, heard: Iterable[int]) -> None:
        """The verdict needs no message: the next `Begin` carries it, once the checkpoint holds it."""
        for client in heard:
            self.kept[client] = self._now.index * (client in self._stateful)

    def _held(self, number: int, name: str, length: int, tensors: dict[int, Tensors]) -> Held:
        shape, device = (len(self.members), length), self._config.device
        if not self._config.edge.audit:
            return Held.of(f"{number}/{name}", torch.full((), torch.nan, device=device).expand(shape))
        rows = torch.zeros(shape, device=device)
        for client, each in tensors.items():
            rows[client] = each.pop(f"row/{name}")
        return Held.of(f"{number}/{name}", rows)

    def _leave_out(self, faults: dict[int, str], asked: np.ndarray) -> None:
        for client, why in faults.items():
            self._now.attendance.absent[client_name(client)], self._now.reached[client] = why, False
            self._now.costs.note(f"went on without {client_name(client)}: {why}")
        self._now.attendance.present(asked)

    def _set_up(self, clients: list[int]) -> dict[int, str]:
        """Returns who failed, and why."""
        deadline_s = max(self._config.edge.deadline_s, self._config.usrp.setup_timeout_s)
        faults = {}
        _, replies = self._hosts.ask({n: self._setups[n] for n in clients}, {}, deadline_s)
        for client, (reply, _) in replies.items():
            if not (ready := reply.ready) or reply.fault:
                faults[client] = reply.fault.message if reply.fault else "its report is malformed"
            elif why := _difference(ready.shared, self._shared(ready.own_data)):
                faults[client] = why
            elif (
                before := self.ready.setdefault(client, ready)
            ).data != ready.data or before.size != ready.size:
                faults[client] = "its data has changed since the run began"
        self._unfit = self._unfit.difference(clients) | faults.keys()
        return faults


def _flaw(reply: m.Reply, tensors: Tensors, like: Mapping[str, Tensor]) -> str | None:
    if reply.fault:
        return reply.fault.message
    got, due = ({name: (each.shape, each.dtype) for name, each in one.items()} for one in (tensors, like))
    return None if reply.done and got == due else "its report is malformed: it has other tensors than are due"


def _difference(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    for name in ours | theirs:
        if name in ours and theirs.get(name) != ours[name]:
            told = f": {theirs.get(name, 'none'):.100} there, and {ours[name]} here" * name.startswith(
                "the model's `"
            )
            return f"{name} differs from the controller's{told}"
        if name.startswith("the model's `") and name not in ours:
            return f"{name:.200} is not in the controller's model"
    return None
