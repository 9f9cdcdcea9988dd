"""The devices of a lab: claiming, opening and synchronising them, and bringing back those that fail."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import zmq

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import HostClock, LabClock
from otafl_hw.hardware.control.peer import LeaseKeeper, NodeAnswer, NodeCall, Peer, explain_silence, gather
from otafl_hw.hardware.control.processes import Nodes
from otafl_hw.hardware.control.timing import LabTime
from otafl_hw.hardware.node.limits import Airtime
from otafl_hw.hardware.node_file import NodeLimits
from otafl_hw.hardware.settings import Device, LabSettings, Radio
from otafl_hw.hardware.wire import Command, Fault, Reply
from phy.seams.air import Levels, ap_name

NOMINAL = Levels(full_scale_dbm=22, rx_full_scale_dbm=10)
"""The levels assumed for a radio that is not calibrated. The receiver's is for a gain of 0 dB."""
PASSING_FAULTS = {
    "silent", "late", "too_far", "underflow", "overflow", "clipping",
    "limit", "bad_samples", "oversized", "malformed", "stale", "queue_full", "dropped", "no_run",
}  # fmt: skip
"""The faults that spoil only one exchange. After any other, the radio is opened and synchronised again."""
MAX_PAUSE_S = 60.0
ROUGH_S = 0.002
"""Clocks that the network set no better than this are corrected by the first long beacon."""
DUTY_SHARE = 0.98
"""The share of a node's duty cycle that is used, since the node counts it on another host's clock."""


class RadioPool:
    """Holds the leases of a lab's nodes, and keeps their devices open and on one time.

    Its callers speak of radios, by the names of their roles. The roles of one device fail and return together.
    """

    def __init__(
        self,
        settings: LabSettings,
        clock: LabClock | None = None,
        nominal: Mapping[str, Levels] | None = None,
        nodes: Nodes | None = None,
    ) -> None:
        """nodes: the processes that are to start and stop with the lab."""
        self.settings, self._usrp, self._clock = settings, settings.usrp, clock or HostClock()
        self._roles, self._rate = settings.roles, settings.sample_rate_hz
        self.levels = {
            name: _levels(settings.radios[name], nominal[name] if nominal else NOMINAL)
            for name in self._roles
        }
        self.time = LabTime(self._rate, self._clock, self._ask)
        self._limits: dict[Peer, NodeLimits] = {}
        self._airtime: dict[Peer, Airtime] = {}
        self._token = secrets.token_hex(16)
        self._reset: set[str] = set()
        self._fault_counts: dict[str, Counter[str]] = {name: Counter() for name in settings.devices}
        self.nodes, self._on_pps = nodes, settings.device_clock != "free"
        with ExitStack() as stack:
            if nodes:
                stack.callback(nodes.close)
                nodes.start_all()
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            self._devices: list[Peer] = []
            for name, device in settings.devices.items():
                if nodes and name in nodes.addresses:
                    device = replace(device, address=nodes.addresses[name], key=None)
                self._devices.append(Peer(device, context, self._usrp.key))
                stack.enter_context(self._devices[-1].socket)
            by_name = {peer.name: peer for peer in self._devices}
            self.peers = {name: by_name[settings.device_of[name].name] for name in self._roles}
            """The connection to each role's node."""
            stack.callback(self._release)
            stack.callback(LeaseKeeper(self._devices).close)
            self._stack = stack.pop_all()

    @property
    def faults(self) -> dict[str, Fault]:
        """The faults of the radios that cannot be used now, by name."""
        return {name: fault for name, peer in self.peers.items() if (fault := self._fault_of(peer))}

    @property
    def time_doubt_s(self) -> float:
        return 2 * max((peer.doubt_s for peer in self._ready()), default=0.0)

    def _silent(self, peer: Peer) -> bool:
        return peer.missed and time.monotonic() - peer.heard_at >= self._usrp.timeout_s

    def _fault_of(self, peer: Peer) -> Fault | None:
        return peer.fault or (peer.silence() if self._silent(peer) else None)

    def _ready(self) -> list[Peer]:
        return [peer for peer in self._devices if not self._fault_of(peer)]

    def _collect(self, calls: Iterable[NodeCall], timeout_s: float) -> dict[NodeCall, NodeAnswer]:
        answers = gather(calls, timeout_s)
        for call, answer in answers.items():
            if fault := answer.fault:
                self._fault_counts[call.peer.name][fault.kind] += 1
                if call.peer.fault or fault.kind not in PASSING_FAULTS:
                    call.peer.drop(fault)
        return answers

    def _ask(self, peers: Sequence[Peer], command: Command) -> dict[Peer, Reply]:
        timeout_s = self._usrp.timeout_s + wire.PPS_WAIT_S * isinstance(command, wire.AwaitPps)
        return self._replies([NodeCall(peer, command) for peer in peers], timeout_s)

    def _replies(self, calls: Iterable[NodeCall], timeout_s: float) -> dict[Peer, Reply]:
        answers = self._collect(calls, timeout_s)
        self._clock.catch_up()
        return {call.peer: answer.reply for call, answer in answers.items() if not answer.fault}

    def join(self, names: Iterable[str] | None = None) -> None:
        """Claim, open and synchronise these radios, or all. Those that fail stay in `faults`."""
        peers = list(dict.fromkeys(self.peers[name] for name in (self.peers if names is None else names)))
        running = [peer for peer in self._ready() if peer not in peers]
        for peer in peers:
            peer.drop(Fault(kind="time", message="it could not be synchronised"))
        calls = [NodeCall(peer, self._opening(peer.device)) for peer in self._claim(peers)]
        opened = self._replies(calls, self._usrp.setup_timeout_s)
        for peer, reply in opened.items():
            peer.facts |= reply.facts or {}
            peer.rate_hz = peer.facts.get("sample_rate_hz", {}).get("got", self._rate)
            self._note_limits(peer, *(reply.airtime_s or (0, 0)))
        if self._on_pps:
            joined = self.time.set_on_pps(list(opened), running)
            self.time.keep_step([*running, *joined])
        else:
            self._read_time()
            joined = self.time.set_roughly(list(opened))
        for peer in joined:
            peer.fault, peer.gained = None, 0
            self._reset.update(peer.device.roles)
        for peer in peers:
            peer.tried_at = time.monotonic()
        self._read_time()

    def _note_limits(self, peer: Peer, on_air_s: float, ago_s: float) -> None:
        """Store a node's limits. Its airtime before this opening is booked as one burst, as late as possible."""
        limits = self._limits[peer] = NodeLimits.model_validate(peer.facts["limits"])
        window_s, now_s = limits.duty_window_s, self._clock.now()
        self._airtime[peer] = Airtime(DUTY_SHARE * limits.max_duty_cycle * window_s, window_s)
        self._airtime[peer].book(now_s - ago_s - on_air_s, on_air_s, now_s)

    def _claim(self, peers: list[Peer]) -> list[Peer]:
        claim, timeout_s = wire.Claim(controller=self._token), self._usrp.timeout_s

        def claims(peers: Iterable[Peer]) -> dict[Peer, NodeAnswer]:
            answers = self._collect([NodeCall(peer, claim) for peer in peers], timeout_s)
            return {call.peer: answer for call, answer in answers.items()}

        answers = claims(peers)
        # The lease of a controller that was killed runs out by itself.
        if busy := {peer: wait_s for peer, answer in answers.items() if (wait_s := answer.reply.retry_s)}:
            time.sleep(min(max(busy.values()) + 0.3, self._usrp.setup_timeout_s))
            answers |= claims(busy)
        for peer, fault in explain_silence([peer for peer in peers if peer.missed]).items():
            peer.drop(fault)
        claimed = []
        for peer, answer in answers.items():
            if answer.fault:
                continue
            peer.session, peer.facts = answer.reply.session or "", dict(answer.reply.facts or {})
            if peer.facts.get("virtual") == self._usrp.virtual:
                claimed.append(peer)
            else:
                kind, flag = ("real", "true") if self._usrp.virtual else ("virtual", "false")
                peer.drop(Fault(kind="mismatch", message=f"its radio is {kind}, but usrp.virtual is {flag}"))
        return claimed

    def _opening(self, device: Device) -> wire.Open:
        return wire.Open(
            driver=device.driver,
            clock=self.settings.device_clock,
            carrier_hz=self.settings.carrier_hz,
            sample_rate_hz=self._rate,
            roles=dict(device.roles),
            duplex=device.duplex,
        )

    def _keeps_lab_time(self, peer: Peer) -> bool:
        """Whether this radio's clock shows the lab's time. Of free-running clocks, only the first AP's does."""
        return self._on_pps or peer.name == ap_name(0)

    def _read_time(self) -> None:
        for peer in filter(self._keeps_lab_time, self._ready()[:1]):
            self.time.read(peer)

    def correct_time(self, ahead: Mapping[str, int]) -> None:
        """Take over how far a beacon showed each radio's clock to be ahead, where the network set it only roughly."""
        if self.time_doubt_s > ROUGH_S:
            for peer in self._devices:
                peer.offset += ahead.get(peer.name, 0)

    def start_round(self, index: int) -> set[str]:
        for peer in self._devices:
            peer.margin_s = None
        return self.recover()

    def recover(self) -> set[str]:
        """Check every radio, which drops its orders, and reopen those that failed. Returns the names of those reset."""
        checked: list[Peer] = []
        while True:
            unchecked = [peer for peer in self._ready() if peer not in checked]
            for peer, reply in self._ask(unchecked, wire.Status()).items():
                if not self._on_pps:
                    peer.gained = (reply.now or 0) - peer.offset - self.time.now()
                elif slip := self.time.slip(peer, reply):
                    peer.drop(slip)
            checked += unchecked
            if retried := [peer.name for peer in self._devices if self._worth_a_try(peer)]:
                self.join(retried)
            if any(map(self._awaited, self._devices)):
                time.sleep(0.05)
            elif set(self._ready()) <= set(checked):
                break
        if self._on_pps:
            self.time.keep_step(self._ready())
        reset, self._reset = self._reset, set()
        return reset

    def _worth_a_try(self, peer: Peer) -> bool:
        """Whether to reopen a failed radio now. That takes seconds, so the pauses between tries grow."""
        pause_s = min(peer.tried_at - peer.dropped_at, MAX_PAUSE_S)
        return bool(peer.fault) and not self._silent(peer) and time.monotonic() - peer.tried_at >= pause_s

    def _awaited(self, peer: Peer) -> bool:
        """Whether `recover` should still wait for this lost radio to come back."""
        has_only_clients = self._roles[peer.name].is_client
        if not self._fault_of(peer) or (has_only_clients and not self.settings.awaits_clients):
            return False
        lost_at = peer.dropped_at if peer.fault else peer.heard_at + self._usrp.timeout_s
        return time.monotonic() < lost_at + self._usrp.rejoin_s

    def describe(self) -> dict[str, Any]:
        radios = {name: self._facts(name, peer) for name, peer in self.peers.items()}
        plan = {"lead_time_s": self._usrp.lead_time_s, "hosts": self.settings.hosts.model_dump()}
        return {"virtual": self._usrp.virtual, **plan, "radios": radios}

    def _facts(self, name: str, peer: Peer) -> dict[str, Any]:
        """The facts of a role and of its device."""
        facts, fault = dict(peer.facts), self._fault_of(peer)
        own = facts.pop("roles", {}).get(name, {})
        return {"address": peer.address, "roles": list(peer.device.roles), **facts, **own} | {
            "calibrated": self.levels[name].calibrated,
            "faults": dict(self._fault_counts[peer.name]),
            "fault": fault and fault.message,
            "timing_margin_s": peer.margin_s,
        }

    def _release(self) -> None:
        """Give up the leases. A node that does not hear this stops sending when its lease lapses."""
        transmitters = [peer for peer in self._devices if peer.session and not self._silent(peer)]
        gather([NodeCall(peer, wire.Release()) for peer in transmitters], min(self._usrp.timeout_s, 2))

    def before_closing(self, callback: Callable[[], object]) -> None:
        """Have `close` call this while the connections are still open."""
        self._stack.callback(callback)

    def close(self) -> None:
        self._stack.close()


def _levels(radio: Radio, nominal: Levels) -> Levels:
    tx_dbm, rx_dbm = radio.full_scale_dbm, radio.rx_full_scale_dbm
    return Levels(
        nominal.full_scale_dbm if tx_dbm is None else tx_dbm,
        nominal.rx_full_scale_dbm - (radio.rx_gain_db or 0) if rx_dbm is None else rx_dbm,
        calibrated=tx_dbm is not None and rx_dbm is not None,
    )
