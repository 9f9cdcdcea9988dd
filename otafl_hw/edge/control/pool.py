"""The pool of edge clients: it sets them up, sends them the round's orders, and tracks their stored states."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fl.errors import Diverged
from fl.state import Memory
from fl.vectors import Rows
from otafl_hw.config.schema import Config
from otafl_hw.edge import messages as m
from otafl_hw.edge.agreement import difference
from otafl_hw.edge.control.bursts import HostedListeners, cutting_of, expected_energies, hosted_loader
from otafl_hw.edge.control.hosts import ClientHosts, Replies
from otafl_hw.edge.control.replies import MALFORMED, flaw, outvoted
from otafl_hw.round.messages import NOTHING, VALUES, Expected, Order, label
from otafl_hw.round.pool import Answers, CopyListeners, Handle, label_of
from otafl_hw.round.radios import Mixing
from otafl_hw.storage.tensors import Tensors
from phy.link.round import AirRound
from phy.link.segmentation import Segmentation
from phy.link.senders import Load
from phy.schemes.downlink import Downlink
from phy.seams.air import client_name

GROWTH, ANY_LENGTH = 64, 2**20
"""The limit on a client's vector: GROWTH times the model's length, or ANY_LENGTH values if that is more."""
KEPT, HEARD = "edge/kept", "edge/heard"


class RemotePool:
    """The server's interface to edge clients, a `ClientPool`. Orders go over ZeroMQ, and each report is checked."""

    in_process = False

    def __init__(
        self,
        hosts: ClientHosts,
        config: Config,
        setups: list[m.Setup],
        shared: Callable[[bool], dict[str, str]],
        size: int,
    ) -> None:
        """shared: gives the fingerprints that a client must match, by whether it has data of its own.

        size: the number of values in the model's vector.
        """
        self._hosts, self._config, self._setups, self._shared = hosts, config, setups, shared
        self._longest = max(GROWTH * size, ANY_LENGTH)
        self.count = len(setups)
        self.members = np.arange(len(setups))
        """The indices of the clients that are asked to take part."""
        self.faults: dict[int, str] = {}
        """The reason for each client that has failed in this round."""
        self.ready: dict[int, m.Ready] = {}
        """Each client's first valid answer to `Setup`."""
        self._unfit: set[int] = set()
        """The clients whose latest set-up failed. Each round tries them again."""
        self.kept = np.zeros(len(setups), int)
        """For each client, the round whose stored state counts; 0 for none."""
        self.heard = np.ones(len(setups), bool)
        """For each client, which of that round's two states counts: the one for being heard, or the other."""
        self._untold: set[int] = set()
        """The clients that were heard in this round, and do not know it yet."""
        self.memory = Memory()
        self.busy_s: dict[int, float] = {}
        """How long each client's latest training took."""
        self._audited: WeakKeyDictionary[Handle, Rows] = WeakKeyDictionary()

    def set_up(self, clients: Sequence[int]) -> dict[int, str]:
        """Tell these clients the experiment, and check their answers. Returns who failed, and why."""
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

    def begin(self, air: AirRound, retain: Handle | None) -> np.ndarray:
        """Start a round, and set up again those that were restarted. Returns [clients] bool: who holds `retain`."""
        self._air, self._stateful, self.faults = air, set[int](), {}
        self._untold.clear()
        commands = {
            client: m.Begin(
                round=air.index,
                kept=int(self.kept[client]),
                heard=bool(self.heard[client]),
                retain=label_of(retain),
            )
            for client in self.members.tolist()
        }
        replies = self._hosts.ask(commands, {}, self._config.edge.deadline_s)[1]
        faults: dict[int, str] = {}
        lacking = {n for n, (reply, _) in replies.items() if reply.fault and reply.fault.kind == "no_run"}
        if restarted := sorted(lacking | self._unfit.intersection(commands)):
            faults = self.set_up(restarted)
            again = {client: commands[client] for client in restarted if client not in faults}
            replies |= self._hosts.ask(again, {}, self._config.edge.deadline_s)[1]
        self._leave_out(self._flaws(replies, NOTHING) | faults, self.members)
        retaining = [client for client, (reply, _) in replies.items() if reply.done and reply.done.retained]
        return np.isin(np.arange(len(self.kept)), retaining)

    def ask(
        self, clients: np.ndarray, order: Order, tensors: Tensors | None = None, expected: Expected = NOTHING
    ) -> Answers:
        if untold := self._untold.intersection(clients.tolist()):
            self._untold -= untold
            self._command(np.array(sorted(untold)), m.Settle())
        return self._command(clients, order, tensors, expected)[1]  # type: ignore[arg-type]

    def prepare(self, payload: Handle, segmentation: Segmentation, mixing: Mixing) -> Load:
        assert not mixing.radios.are_shared, "an edge client has a radio of its own"
        command = m.Prepare(label=payload.label, cutting=cutting_of(segmentation))
        number, answers = self._command(segmentation.senders, command, None, expected_energies(segmentation))
        return hosted_loader(number, segmentation, answers.reports, self.rows(payload))

    def listen(
        self, downlink: Downlink, base: Handle | None, segmentation: Segmentation, clients: np.ndarray
    ) -> CopyListeners:
        number, _ = self._command(clients, m.Expect(cutting=cutting_of(segmentation), base=label_of(base)))
        copies = partial(self._copies, label(number), segmentation.length)
        return HostedListeners(number, downlink, segmentation, len(self.kept), copies)

    def rows(self, handle: Handle) -> Rows | None:
        return self._audited.get(handle)

    def settle(self, heard: Container[int]) -> None:
        """Note that the new states of the clients in `heard` count.

        The next `Begin` tells them, after the checkpoint; or a `Settle`, if they get another order in this round.
        """
        for client in filter(heard.__contains__, self.members.tolist()):
            self.kept[client], self.heard[client] = self._air.index * (client in self._stateful), True
            self._untold.add(client)

    def state_dict(self) -> Tensors:
        return {KEPT: torch.tensor(self.kept), HEARD: torch.tensor(self.heard)}

    def load_state_dict(self, tensors: Tensors) -> None:
        self.kept[:] = tensors[KEPT].numpy()
        self.heard[:] = tensors[HEARD].numpy() if HEARD in tensors else True

    def _command(
        self,
        clients: np.ndarray,
        command: m.Command,
        tensors: Tensors | None = None,
        expected: Expected = NOTHING,
    ) -> tuple[int, Answers]:
        """Send a command to those of `clients` that are present, and leave out of the round any that fail.

        Returns the command's number, and the answers of the others.
        """
        policy, absent = self._config.faults, self._air.retries.absent
        asked = [n for n in np.intersect1d(clients, self.members).tolist() if client_name(n) not in absent]
        deadline_s = self._config.edge.deadline_s * (1 + policy.retries * (policy.on_missing == "retry"))
        number, replies = self._hosts.ask(dict.fromkeys(asked, command), tensors or {}, deadline_s)
        faults = self._flaws(replies, expected)
        if {reply.fault and reply.fault.kind for reply, _ in replies.values()} == {"diverged"}:
            self.faults |= faults
            raise Diverged(faults[asked[0]])
        done = {n: reply.done for n, (reply, _) in replies.items() if reply.done and n not in faults}
        faults |= outvoted(done)
        self._leave_out(faults, np.array(asked))
        done = {client: each for client, each in done.items() if client not in faults}
        self._stateful |= {client for client, each in done.items() if each.stateful}
        persisting = [client for client, each in done.items() if each.persists]
        self.kept[persisting], self.heard[persisting] = self._air.index, False
        self.busy_s |= {client: each.busy_s for client, each in done.items() if each.busy_s}
        answers = Answers.of(number, {client: (each, replies[client][1]) for client, each in done.items()})
        for name, handle in answers.vectors.items() if self._config.edge.audit else ():
            values = torch.stack([replies[client][1].pop(m.ROW + name) for client in done])
            self._audited[handle] = Rows(handle.clients, values.to(self._config.device))
        return number, answers

    def _copies(self, label: str, length: int, clients: np.ndarray) -> Handle:
        """The handle of these clients' copies of a broadcast. Under an audit, their values are fetched too."""
        if not self._config.edge.audit:
            return Handle(label, clients, length)
        answers = self._command(clients, m.Reveal(label=label), None, Expected(lengths={VALUES: length}))[1]
        handle = Handle(label, answers.vectors[VALUES].clients, length)
        self._audited[handle] = self._audited[answers.vectors[VALUES]]
        return handle

    def _flaws(self, replies: Replies, expected: Expected) -> dict[int, str]:
        limits = self._config.edge.audit, self._longest
        return {client: why for client, each in replies.items() if (why := flaw(*each, expected, *limits))}

    def _leave_out(self, faults: dict[int, str], asked: np.ndarray) -> None:
        self.faults |= faults
        self._air.reached[list(faults)] = False
        self._air.retries.leave_out({client_name(client): why for client, why in faults.items()})
        self._air.retries.present(asked)


def _data_of(ready: m.Ready) -> tuple[str, str, int]:
    return ready.data, ready.items, ready.size
