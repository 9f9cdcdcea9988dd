"""A whole lab on one host: the shared air, a node for each radio, and the real controller."""

import socket
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from otafl_hw.hardware.control.controller import Controller, QueuedExchange
from otafl_hw.hardware.control.peer import NodeAnswer, NodeCall, Peer
from otafl_hw.hardware.node.radio import MIN_LEAD_S
from otafl_hw.hardware.settings import LabSettings, Radio
from otafl_hw.virtual_lab.air import SharedAir, Turn
from otafl_hw.virtual_lab.board import MODELS
from otafl_hw.virtual_lab.nodes import Files, Nodes
from phy.errors import InputError
from phy.seams.air import BeaconWatch, Emission, Order, Window, guard_ticks
from sim_backend.waveform.medium import Medium


class VirtualLab(Controller):
    """The real controller on virtual nodes, which it starts. Time is simulated, with the latencies in `hosts`."""

    def __init__(self, settings: LabSettings, medium: Medium, clients: Files | None = None) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise InputError(
                "usrp.virtual: virtual radios need Unix sockets, which Python lacks on Windows. Use WSL, or "
                "simulate the same radios with `backend: sionna-waveform`"
            )
        usrp, nominal_db = settings.usrp, MODELS[settings.usrp.virtual_model].nominal_gain_db
        gains = {f"{way}_gain_db": gain for way, gain in nominal_db.items()}
        radios = {
            name: Radio.model_validate(gains | radio.model_dump(exclude_none=True))
            for name, radio in settings.radios.items()
        }
        self._ends: dict[tuple[str, str], int] = {}
        """The end tick of each radio's latest order of each kind: `tx`, `rx` or `watch`."""
        with ExitStack() as stack:
            if usrp.virtual_air is None:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="otafl-")))
                self.nodes = Nodes(settings, folder, clients or {})
                stack.callback(self.nodes.close)
                for name, address in self.nodes.addresses.items():
                    radios[name] = radios[name].model_copy(update={"address": address, "key": None})
                for name in self.nodes.names:
                    self.nodes.start(name)
                for name in self.nodes.names:
                    self.nodes.await_listening(name)
            self.medium = medium
            self.air = SharedAir(settings, medium, usrp.virtual_air or self.nodes.air)
            stack.callback(self.air.close)
            nominal = {
                name: replace(levels, rx_full_scale_dbm=levels.rx_full_scale_dbm + nominal_db["rx"])
                for name, levels in medium.levels.items()
            }
            super().__init__(replace(settings, radios=radios), self.air, nominal)
            self._lab = stack.pop_all()

    def start_round(self, index: int) -> set[str]:
        self.air.start_round(index)
        return super().start_round(index)

    def _await(self, queued: QueuedExchange, calls: list[NodeCall]) -> dict[Peer, NodeAnswer]:
        """Give the senders and then the listeners their turn at the queued orders, and advance the air's time."""
        origin = self.now() - self.air.tick
        answers: dict[Peer, NodeAnswer] = {}
        first = min((order.tick for order in queued.orders.values()), default=queued.end)
        for sends in (True, False):
            group = [call for call in calls if isinstance(queued.orders[call.peer.name], Emission) == sends]
            turns = {call.peer.name: self._turn(queued, call, origin) for call in group}
            with self.air.turns(turns, first - origin - guard_ticks(self._rate)):
                for call in group:
                    call.expect_in(0)
                answers |= self._collect(group, self._usrp.timeout_s)
        known = self._cable.known(queued.end, [answer.samples.size for answer in answers.values()])
        if any(peer.missed for peer in answers):
            known += round(self._usrp.timeout_s * self._rate)
        self.air.tick = max(self.air.tick, known - origin)
        self.answered_at = known - round(self.settings.hosts.planning_s * self._rate)
        return answers

    def _turn(self, queued: QueuedExchange, call: NodeCall, origin: int) -> Turn:
        """When a node is ready for an order: a turnaround after it came, and after the orders it waits for ended."""
        name, pad = call.peer.name, guard_ticks(self._rate) // 2
        order, arrival = queued.orders[name], queued.arrivals[name]
        awaited, kinds = _kinds(order)
        ready = max(arrival, *(self._ends.get((name, kind), arrival) for kind in awaited))
        ready += round(self.settings.hosts.turnaround_s * self._rate)
        if ready <= order.tick:
            self._ends |= {(name, kind): order.tick + order.count for kind in kinds}
            ready = min(ready, order.tick - pad)  # A radio's own count may be a few ticks off the lab's.
        # The turnaround includes the padding, and the lead that a node demands.
        ready -= pad + round(MIN_LEAD_S * self._rate)
        return Turn(call.id, arrival - origin, ready - origin, isinstance(order, BeaconWatch))

    def recover(self) -> set[str]:
        """Drop the queued orders, but let their time pass: real radios would have most of a short queue already."""
        for queued in self._queued.values():
            orders = queued.orders.items()
            sizes = [
                self._roles[name].antennas * one.count for name, one in orders if isinstance(one, Window)
            ]
            self.air.tick += max(self._cable.known(queued.end, sizes) - self.now(), 0)
        self._ends.clear()
        return super().recover()

    def spend_round_trip(self, size: int) -> None:
        hosts = self.settings.hosts
        self.air.tick += round(
            (2 * hosts.message_s + hosts.planning_s + 8 * size / hosts.network_bits_s) * self._rate
        )

    def close(self) -> None:
        with self._lab:
            super().close()


def _kinds(order: Order) -> tuple[list[str], list[str]]:
    """The kinds of earlier order that this order must wait for, and the kinds that it counts as."""
    if isinstance(order, Emission):
        return ["tx", *["watch"] * order.follows], ["tx"]
    return ["rx"], ["rx", *["watch"] * isinstance(order, BeaconWatch)]
