"""One edge client in one run: a `ClientGroup` of one, with its states on disk and its own modem."""

import time
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fl.clients import Trainers
from fl.state import PERSISTENT, Memory, State
from otafl_hw.edge import messages as m
from otafl_hw.edge.client.admission import Admitted
from otafl_hw.edge.client.signals import Transceiver
from otafl_hw.edge.client.snapshots import Snapshots
from otafl_hw.round.client import ClientGroup, Membership
from otafl_hw.round.messages import (
    VALUES,
    Answer,
    Give,
    Join,
    Offer,
    Order,
    Rewind,
    Train,
    VectorReport,
    label,
)
from otafl_hw.storage.tensors import Tensors
from phy.link.reassembly import Reassembly
from phy.streams import stream


class Participant:
    """Carries out the controller's commands for one client: it trains, stores its states, and prepares its bursts."""

    def __init__(self, admitted: Admitted, setup: m.Setup, folder: Path) -> None:
        config, parts = admitted.config, admitted.parts
        self._config, self._parts, self._index = config, parts, setup.index
        streams, shares = partial(stream, config.seed), {setup.index: admitted.share}
        trainers = Trainers(admitted.learner, admitted.samples, shares, admitted.method, streams)
        membership = Membership(np.array([setup.index]), config.network.clients, streams)
        self._group = ClientGroup(membership, parts, Memory(), trainers)
        self._snapshots = Snapshots(folder / setup.run, setup)
        self.transceiver = Transceiver(config, parts.downlink, setup, folder / setup.run)
        self._incoming: tuple[str, Reassembly, str | None] | None = None
        """The broadcast that is on air: its label, its receiver, and the label of any earlier copy that it adds to."""
        self._round, self._persists = 0, False

    def carry_out(self, number: int, command: m.Command, given: Tensors) -> tuple[m.Done, Tensors]:
        """Carry out command `number`. Returns the report, and the tensors that go with it."""
        self._keep_broadcast()
        match command:
            case m.Begin():
                return m.Done(retained=self._begin(command)), {}
            case m.Settle():
                self._group.settle({self._index})
                self._persists = True
                return m.Done(persists=self._store_unheard()), {}
            case m.Expect():
                self._incoming = label(number), self.transceiver.expect(number, command.cutting), command.base
                return m.Done(), {}
            case m.Reveal():
                if not self._config.edge.audit:
                    raise m.EdgeError("refused", "its vectors stay on its host, since the run has no audit")
                rows = self._audited({VALUES: command.label})
                return m.Done(vectors={VALUES: VectorReport(length=len(rows[m.ROW + VALUES]))}), rows
            case m.Prepare():
                segmentation = self.transceiver.segmentation(number, command.cutting)
                return m.Done(), self.transceiver.prepare(
                    segmentation, self._group.symbols(command.label, segmentation)
                )
            case m.Setup() | m.Poll():
                raise m.EdgeError("malformed", f"`{command.op}` is no command of a run")
        return self._pass_on(number, command, given)

    def _pass_on(self, number: int, order: Order, given: Tensors) -> tuple[m.Done, Tensors]:
        """Hand an order to the group. A changed state is stored on disk before its signal can go on air."""
        given, began = {name: each.to(self._config.device) for name, each in given.items()}, time.monotonic()
        report, tensors = self._group.carry_out(number, order, self._group.members, given)[self._index]
        facts: dict[str, Any] = report.model_dump(warnings=False)
        if isinstance(order, Train):
            facts["busy_s"] = time.monotonic() - began
        if isinstance(order, Offer | Answer | Rewind):
            facts["stateful"] = self._snapshots.store(
                self._round, self._group.pending_states() | self._own_states()
            )
        if not isinstance(order, Give | Join):
            facts["persists"] = self._store_unheard()
        rows = self._audited({name: label(number, name) for name in report.vectors})
        return m.Done.model_validate(facts, strict=False), tensors | rows

    def _store_unheard(self) -> bool:
        """Store the states to go on from if this client is not heard. Returns whether there is such a file.

        None is needed while they are still those that the round began with.
        """
        self._persists |= self._has_persistent()
        states = self._group.memory.states | self._own_states()
        return self._persists and self._snapshots.store(self._round, states, heard=False)

    def _has_persistent(self) -> bool:
        """Whether the client holds a state that lasts even if it is not heard."""
        return any(
            each and part.endswith(PERSISTENT) for (_, part), each in self._group.memory.states.items()
        )

    def _begin(self, command: m.Begin) -> bool:
        """Restore the stored states that count, and start the round. Returns whether `retain` is still held."""
        states = self._snapshots.go_on_from(command.kept, command.heard)
        self._group.memory.restore(states, [self._index])
        self._persists = self._has_persistent()
        for key, own in self._own_states().items():
            own.clear()
            own.update(states.get(key, {}))
        self._round = command.round
        self.transceiver.begin(command.round)
        return self._group.begin(command.round, command.retain)

    def _keep_broadcast(self) -> None:
        """Hand a received broadcast to the group. The next command shows that it has ended, which saves a message."""
        incoming, self._incoming = self._incoming, None
        if incoming:
            name, received, base = incoming
            self._group.receive(name, received, {self._index: 0}, base)

    def _audited(self, labels: dict[str, str]) -> Tensors:
        """The vectors of these labels, by name; none without an audit."""
        found = {name: self._group.rows(each) for name, each in labels.items() if self._config.edge.audit}
        return {m.ROW + name: rows[self._index] for name, rows in found.items() if rows}

    def _own_states(self) -> dict[tuple[Hashable, str], State]:
        """The states of the client's uplink and downlink schemes, keyed for storing with the group's."""
        return {("scheme", ""): self._parts.scheme.state, ("downlink", ""): self._parts.downlink.state}
