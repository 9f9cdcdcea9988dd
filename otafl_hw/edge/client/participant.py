"""One client in one run: it carries out the controller's commands, and holds the vectors that they make."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fl.algorithms import UPDATE
from fl.clients import Call, Order, Trainers
from fl.codecs.clients import Encoders, Step, Terms
from fl.state import State
from fl.vectors import Rows
from otafl_hw.edge import messages as m
from otafl_hw.edge.client.admission import Admitted
from otafl_hw.edge.client.signals import Transceiver
from otafl_hw.edge.client.snapshots import Snapshots
from otafl_hw.storage.tensors import Tensors
from phy.link.air_link import encoded
from phy.link.metrics import energy
from phy.streams import stream


class _OwnRow(Rows):
    def put(self, client: int, row: Tensor | None) -> None:
        self.values = row


class Participant:
    def __init__(self, admitted: Admitted, setup: m.Setup, folder: Path) -> None:
        self._config, self._parts, self._index = admitted.config, admitted.parts, setup.index
        self._payload, self._me = admitted.learner.payload, np.array([setup.index])
        self._streams = partial(stream, admitted.config.seed)
        shares = {setup.index: admitted.share}
        self._trainers = Trainers(admitted.learner, admitted.samples, shares, admitted.method, self._streams)
        self._encoders = Encoders(self._me, admitted.parts.codecs)
        self._snapshots = Snapshots(folder / setup.run, setup)
        self.transceiver = Transceiver(admitted.config, admitted.parts.downlink, setup, folder / setup.run)
        self._held: Tensors = {}
        self._terms: Terms | None = None
        self._round = 0

    def carry_out(self, number: int, command: m.Command, given: Tensors) -> tuple[m.Done, Tensors]:
        given = {name: each.to(self._config.device) for name, each in given.items()}
        made, facts, tensors = self._act(number, command, given)
        self._held |= {f"{number}/{name}": each for name, each in made.items()}
        if isinstance(command, m.Collect | m.Train | m.Offer):
            facts["logs"] = _numbers(self._trainers.logged())
        if isinstance(command, m.Encode | m.Answer | m.Rewind):
            facts["logs"] = _numbers(self._encoders.logged())
        if isinstance(command, m.Offer | m.Encode | m.Answer | m.Rewind | m.Load):
            facts["stateful"] = self._store(command)
        if self._config.edge.audit:
            tensors |= {m.ROW + name: each for name, each in made.items()}
        return m.Done(lengths={name: len(each) for name, each in made.items()}, **facts), tensors

    def _act(
        self, number: int, command: m.Command, given: Tensors
    ) -> tuple[Tensors, dict[str, Any], Tensors]:
        """Returns the vectors to hold, and the facts and tensors to report."""
        match command:
            case m.Begin():
                return {}, {"retained": self._begin(command)}, {}
            case m.Give():
                self._held[f"{number}/{m.ONE}"] = given[m.ONE]
            case m.Expect():
                self.transceiver.expect(number, command.cutting)
            case m.Keep():
                return {m.ONE: self._plus(self.transceiver.received(), command.base)}, {}, {}
            case m.Collect():
                return {m.ONE: self._trainers.answer(command.name)[0]}, {}, {}
            case m.Train():
                return self._train(command, given)
            case m.Offer():
                rows = self._trainers.send(Call(np.array(command.senders), given["scales"]))
                return {name: each[0] for name, each in rows.items()}, {}, {}
            case m.Encode() | m.Answer():
                return self._code(command), {}, {}
            case m.Rewind():
                self._encoders.rewind()
            case m.Load():
                values = self._plus(self._held[command.label], command.base)
                if not command.plain:
                    values = encoded(self._parts.scheme, values[None], np.ones(1, bool))[0]
                return (
                    {m.ONE: values},
                    {"peak": float(values.abs().max()), "energy": float(energy(values))},
                    {},
                )
            case m.Prepare():
                return {}, {}, self.transceiver.prepare(number, command.cutting, self._held[command.label])
        return {}, {}, {}

    def _begin(self, command: m.Begin) -> bool:
        states = self._snapshots.go_on_from(command.kept)
        self._trainers.memory.restore({k: v for k, v in states.items() if not _of_codec(k)}, [self._index])
        self._encoders.memory.restore({k: v for k, v in states.items() if _of_codec(k)}, [self._index])
        for key, own in self._own_states().items():
            own.clear()
            own.update(states.get(key, {}))
        self._round, self._terms = command.round, None
        self._held = {label: each for label, each in self._held.items() if label == command.retain}
        self._trainers.begin(command.round, self._config.network.clients)
        self.transceiver.begin(command.round)
        return bool(self._held)

    def _train(self, command: m.Train, given: Tensors) -> tuple[Tensors, dict[str, Any], Tensors]:
        for name, label in command.copies.items():
            self._trainers.receive(name, self._held[label][None].clone())
        counters = {name: given[m.COUNTER + name] for name in self._payload.counters()}
        report = self._trainers.train(Order(self._me, command.learning_rate, counters, given["scales"]))[
            self._index
        ]
        tensors = {"levels": report.levels} | {
            m.COUNTER + name: each for name, each in report.counters.items()
        }
        return {UPDATE: self._trainers.updates[0]}, {"loss": report.loss, "energy": report.norm**2}, tensors

    def _code(self, command: m.Encode | m.Answer) -> Tensors:
        clients = self._config.network.clients
        rows, sent = self._held[command.label].expand(clients, -1), _OwnRow(clients)
        if isinstance(command, m.Encode):
            sizes, shapes = np.full(clients, self._trainers.sizes[0]), self._payload.shapes
            self._terms = Terms(self._round, command.slot, sizes, shapes, self._streams, command.serial)
            self._encoders.encode(self._terms, rows, self._me, sent)
            self._encoders.rewind()
        else:
            assert self._terms is not None
            self._encoders.answer(self._terms, Step(command.stages), rows, self._me, sent)
        return {} if sent.values is None else {m.ONE: sent.values}

    def _plus(self, values: Tensor, base: str | None) -> Tensor:
        return values if base is None else self._held[base] + values

    def _own_states(self) -> dict[tuple[Hashable, str], State]:
        return {("scheme", ""): self._parts.scheme.state, ("downlink", ""): self._parts.downlink.state}

    def _store(self, command: m.Command) -> bool:
        """The state that is to count if this client's signal is in the round's sum."""
        codecs = self._encoders.pending if self._terms else self._encoders.memory
        states = self._trainers.pending.whole() | codecs.whole() | self._own_states()
        if isinstance(command, m.Load) and (command.plain or not self._parts.scheme.encodes):  # no change
            return any(states.values())
        return self._snapshots.store(self._round, states)


def _of_codec(key: tuple[Hashable, str]) -> bool:
    return key[1].startswith("codec")


def _numbers(logs: dict[int, dict[str, float]]) -> dict[str, float]:
    return {name: float(value) for log in logs.values() for name, value in log.items()}
