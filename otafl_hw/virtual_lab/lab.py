"""A whole lab on one host: the shared air, a node for each device, and the real controller."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from otafl_hw.hardware.control.controller import Controller, QueuedExchange
from otafl_hw.hardware.control.peer import NodeAnswer, NodeCall
from otafl_hw.hardware.control.processes import Files, Launch, Nodes
from otafl_hw.hardware.node.radio import MIN_LEAD_S
from otafl_hw.hardware.node_file import NodeLimits
from otafl_hw.hardware.settings import Device, LabSettings, Radio
from otafl_hw.virtual_lab.air import SharedAir, Turn
from otafl_hw.virtual_lab.models import MODELS
from phy.seams.air import BeaconWatch, Emission, Order, Window, guard_ticks
from phy.seams.cable import size_in_samples
from sim_backend.scene import Scene
from sim_backend.settings import Impairments
from sim_backend.waveform.medium import Medium

AIR = "air"
"""The name of the shared air's socket in the nodes' folder."""
LEASE_S = 60.0
"""The shortest lease of a virtual node. A lease runs in the host's time, which a busy host stretches."""


def medium_for(settings: LabSettings, scene: Scene, impairments: Impairments, channel: Any = None) -> Medium:
    """The simulated air of a virtual lab, in which a device's roles share its oscillator and its model's delay."""
    delays = {
        name: MODELS[device.virtual_model].pipeline_samples(settings.sample_rate_hz)
        + impairments.pipeline_samples.get(name, 0)
        for name, device in settings.device_of.items()
    }
    devices = {name: device.name for name, device in settings.device_of.items()}
    delayed = impairments.model_copy(update={"pipeline_samples": delays})
    return Medium(scene, delayed, settings.clock, channel, devices)


def _limits_of(settings: LabSettings, device: Device) -> NodeLimits:
    """A virtual device's limits: those under `usrp.nodes` once a band is typed there, and else generous ones."""
    entry = settings.usrp.nodes.get(device.local_node or "")
    if entry and entry.limits.bands_hz:
        return entry.limits.model_copy(update={"lease_s": max(entry.limits.lease_s, LEASE_S)})
    carrier_hz, rate_hz = settings.carrier_hz, settings.sample_rate_hz
    return NodeLimits(
        bands_hz=[(max(carrier_hz - rate_hz, 1), carrier_hz + rate_hz)],
        max_tx_gain_db=MODELS[device.virtual_model].nominal_gain_db["tx"] + 20,
        max_burst_s=1,
        lease_s=LEASE_S,
    )


def virtual_nodes(settings: LabSettings, clients: Files) -> Nodes:
    """The nodes of a virtual lab, not yet started. clients: the files of the edge clients, by their devices' names."""
    usrp = settings.usrp
    nodes = Nodes(usrp.setup_timeout_s)
    for name, device in settings.devices.items():
        limits = _limits_of(settings, device).model_dump(mode="json")
        virtual = {"air": str(nodes.folder / AIR), "name": name, "bindings": bool(usrp.virtual_environment)}
        launch = Launch(
            {"limits": limits, "virtual": virtual}, ("otafl_hw.virtual_lab",), usrp.virtual_environment
        )
        nodes.add(name, launch, clients.get(name))
    return nodes


class VirtualLab(Controller):
    """The real controller on virtual nodes, which it starts. Time is simulated, with the latencies in `hosts`."""

    def __init__(self, settings: LabSettings, medium: Medium, clients: Files | None = None) -> None:
        radios, nominal = {}, {}
        for name, radio in settings.radios.items():
            device = settings.device_of[name]
            gains_db = MODELS[device.virtual_model].nominal_gain_db
            tx_gain_db = min(gains_db["tx"], _limits_of(settings, device).max_tx_gain_db)
            gains = {"tx_gain_db": tx_gain_db, "rx_gain_db": gains_db["rx"]}
            radios[name] = Radio.model_validate(gains | radio.model_dump(exclude_none=True))
            levels = medium.levels[name]
            nominal[name] = replace(levels, rx_full_scale_dbm=levels.rx_full_scale_dbm + gains_db["rx"])
        settings, self.medium = replace(settings, radios=radios), medium
        self._ends: dict[tuple[str, str], int] = {}
        """The end tick of each device's latest order of each kind: `tx`, `rx` or `watch`."""
        with ExitStack() as stack:
            path, nodes = settings.usrp.virtual_air, None
            if path is None:
                nodes = virtual_nodes(settings, clients or {})
                stack.callback(nodes.close)
                path = nodes.folder / AIR
            self.air = SharedAir(settings, medium, path)
            (nodes.before_closing if nodes else stack.callback)(self.air.close)
            super().__init__(settings, self.air, nominal, nodes)
            self._lab = stack.pop_all()

    def start_round(self, index: int) -> set[str]:
        self.air.start_round(index)
        return super().start_round(index)

    def _await(self, queued: QueuedExchange, calls: list[NodeCall]) -> dict[NodeCall, NodeAnswer]:
        """Give the senders and then the listeners their turn at the queued orders, and advance the air's time."""
        origin = self.now() - self.air.tick
        answers: dict[NodeCall, NodeAnswer] = {}
        first = min((order.tick for order in queued.orders.values()), default=queued.end)
        for sends in (True, False):
            group = [call for call in calls if isinstance(queued.orders[call.roles[0]], Emission) == sends]
            turns = {call.peer.name: self._turn(queued, call, origin) for call in group}
            with self.air.turns(turns, first - origin - guard_ticks(self._rate)):
                for call in group:
                    call.expect_in(0)
                answers |= self._collect(group, self._usrp.timeout_s)
        sizes = [
            answer.samples.size + sum(map(size_in_samples, answer.reports)) for answer in answers.values()
        ]
        known = self._cable.known(queued.end, sizes)
        waited = round(self._usrp.timeout_s * self._rate) * any(call.peer.missed for call in answers)
        self.air.tick = max(self.air.tick, known + waited - origin)
        self.answered_at = self._cable.arrived + waited
        return answers

    def _turn(self, queued: QueuedExchange, call: NodeCall, origin: int) -> Turn:
        """A node's turn at an order. It is ready a turnaround after the order came and those it waits for ended."""
        name, pad = call.peer.name, guard_ticks(self._rate) // 2
        orders = [queued.orders[role] for role in call.roles]
        start, end = min(each.tick for each in orders), max(each.tick + each.count for each in orders)
        arrival = max(queued.arrivals[role] for role in call.roles)
        awaited, kinds = _kinds(orders[0])
        ready = max(arrival, *(self._ends.get((name, kind), arrival) for kind in awaited))
        ready += round(self.settings.hosts.turnaround_s * self._rate)
        if ready <= start:
            self._ends |= {(name, kind): end for kind in kinds}
            ready = min(ready, start - pad)  # A radio's own count may be a few ticks off the lab's.
        # The turnaround includes the padding, and the lead that a node demands.
        ready -= pad + round(MIN_LEAD_S * self._rate)
        return Turn(call.id, arrival - origin, ready - origin, isinstance(orders[0], BeaconWatch))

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
