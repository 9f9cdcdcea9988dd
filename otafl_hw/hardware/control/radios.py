"""The radios of a lab: claiming, opening and synchronising them, and bringing back those that fail."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import zmq

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import HostClock, LabClock
from otafl_hw.hardware.control.peer import LeaseKeeper, NodeAnswer, NodeCall, Peer, explain_silence, gather
from otafl_hw.hardware.control.timing import LabTime
from otafl_hw.hardware.node.limits import Airtime
from otafl_hw.hardware.node.settings import NodeLimits
from otafl_hw.hardware.settings import LabSettings, Radio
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
DUTY_SHARE = 0.98
"""The share of a node's duty cycle that is used, since the node counts it on another host's clock."""


class RadioPool:
    """Holds the leases of a lab's nodes, and keeps their radios open and on one time."""

    def __init__(
        self,
        settings: LabSettings,
        clock: LabClock | None = None,
        nominal: Mapping[str, Levels] | None = None,
    ) -> None:
        self.settings, self._usrp, self._clock = settings, settings.usrp, clock or HostClock()
        self._roles, self._rate = settings.roles, settings.sample_rate_hz
        self.levels = {
            name: _levels(settings.radios[name], nominal[name] if nominal else NOMINAL)
            for name in self._roles
        }
        self.time = LabTime(self._rate, self._clock, self._ask)
        self._limits: dict[str, NodeLimits] = {}
        self._airtime: dict[str, Airtime] = {}
        self._token = secrets.token_hex(16)
        self._reset: set[str] = set()
        self._fault_counts: dict[str, Counter[str]] = {name: Counter() for name in self._roles}
        with ExitStack() as stack:
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            self.peers: dict[str, Peer] = {}
            for name in self._roles:
                radio = settings.radios[name]
                self.peers[name] = Peer(name, radio.address or "", context, radio.key, self._usrp.key)
                stack.enter_context(self.peers[name].socket)
            stack.callback(self._release)
            stack.callback(LeaseKeeper(self.peers.values()).close)
            self._stack = stack.pop_all()

    @property
    def faults(self) -> dict[str, Fault]:
        """The faults of the radios that cannot be used now, by name."""
        return {name: fault for name, peer in self.peers.items() if (fault := self._fault_of(peer))}

    def _silent(self, peer: Peer) -> bool:
        return peer.missed and time.monotonic() - peer.heard_at >= self._usrp.timeout_s

    def _fault_of(self, peer: Peer) -> Fault | None:
        return peer.fault or (peer.silence() if self._silent(peer) else None)

    def _ready(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if not self._fault_of(peer)]

    def _collect(self, calls: Iterable[NodeCall], timeout_s: float) -> dict[Peer, NodeAnswer]:
        answers = gather(calls, timeout_s)
        for peer, answer in answers.items():
            if fault := answer.fault:
                self._fault_counts[peer.name][fault.kind] += 1
                if peer.fault or fault.kind not in PASSING_FAULTS:
                    peer.drop(fault)
        return answers

    def _ask(self, peers: Sequence[Peer], command: Command) -> dict[Peer, Reply]:
        timeout_s = self._usrp.timeout_s + wire.PPS_WAIT_S * isinstance(command, wire.AwaitPps)
        return self._replies([NodeCall(peer, command) for peer in peers], timeout_s)

    def _replies(self, calls: Iterable[NodeCall], timeout_s: float) -> dict[Peer, Reply]:
        answers = self._collect(calls, timeout_s)
        self._clock.catch_up()
        return {peer: answer.reply for peer, answer in answers.items() if not answer.fault}

    def join(self, names: Iterable[str] | None = None) -> None:
        """Claim, open and synchronise these radios, or all. Those that fail stay in `faults`."""
        peers = [self.peers[name] for name in (self.peers if names is None else names)]
        running = [peer for peer in self._ready() if peer not in peers]
        for peer in peers:
            peer.drop(Fault(kind="time", message="it could not be synchronised"))
        calls = [NodeCall(peer, self._opening(peer.name)) for peer in self._claim(peers)]
        opened = self._replies(calls, self._usrp.setup_timeout_s)
        for peer, reply in opened.items():
            peer.facts |= reply.facts or {}
            peer.rate_hz = peer.facts.get("sample_rate_hz", {}).get("got", self._rate)
            self._note_limits(peer, *(reply.airtime_s or (0, 0)))
        if self.settings.clock == "free":
            self._read_time()
            joined = self.time.set_roughly(list(opened))
        else:
            joined = self.time.set_on_pps(list(opened), running)
            self.time.keep_step([*running, *joined])
        for peer in joined:
            peer.fault, peer.gained = None, 0
            self._reset.add(peer.name)
        for peer in peers:
            peer.tried_at = time.monotonic()
        self._read_time()

    def _note_limits(self, peer: Peer, on_air_s: float, ago_s: float) -> None:
        """Store a node's limits. Its airtime before this opening is booked as one burst, as late as possible."""
        limits = self._limits[peer.name] = NodeLimits.model_validate(peer.facts["limits"])
        window_s, now_s = limits.duty_window_s, self._clock.now()
        self._airtime[peer.name] = Airtime(DUTY_SHARE * limits.max_duty_cycle * window_s, window_s)
        self._airtime[peer.name].book(now_s - ago_s - on_air_s, on_air_s, now_s)

    def _claim(self, peers: list[Peer]) -> list[Peer]:
        claim, timeout_s = wire.Claim(controller=self._token), self._usrp.timeout_s
        answers = self._collect([NodeCall(peer, claim) for peer in peers], timeout_s)
        # The lease of a controller that was killed runs out by itself.
        if busy := {peer: wait_s for peer, answer in answers.items() if (wait_s := answer.reply.retry_s)}:
            time.sleep(min(max(busy.values()) + 0.3, self._usrp.setup_timeout_s))
            answers |= self._collect([NodeCall(peer, claim) for peer in busy], timeout_s)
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

    def _opening(self, name: str) -> wire.Open:
        radio = self.settings.radios[name]
        return wire.Open(
            driver=radio.driver or self._usrp.driver,
            clock=self.settings.clock,
            antennas=self._roles[name].antennas,
            carrier_hz=self.settings.carrier_hz,
            sample_rate_hz=self._rate,
            tx_gain_db=radio.tx_gain_db,
            rx_gain_db=radio.rx_gain_db or 0.0,
        )

    def _keeps_lab_time(self, peer: Peer) -> bool:
        """Whether this radio's clock shows the lab's time. Of free-running clocks, only the first AP's does."""
        return self.settings.clock != "free" or peer.name == ap_name(0)

    def _read_time(self) -> None:
        for peer in filter(self._keeps_lab_time, self._ready()[:1]):
            self.time.read(peer)

    def start_round(self, index: int) -> set[str]:
        return self.recover()

    def recover(self) -> set[str]:
        """Check every radio, which drops its orders, and reopen those that failed. Returns the names of those reset."""
        checked: list[Peer] = []
        while True:
            unchecked = [peer for peer in self._ready() if peer not in checked]
            for peer, reply in self._ask(unchecked, wire.Status()).items():
                if self.settings.clock == "free":
                    peer.gained = (reply.now or 0) - peer.offset - self.time.now()
                elif slip := self.time.slip(peer, reply):
                    peer.drop(slip)
            checked += unchecked
            if retried := [peer.name for peer in self.peers.values() if self._worth_a_try(peer)]:
                self.join(retried)
            if any(map(self._awaited, self.peers.values())):
                time.sleep(0.05)
            elif set(self._ready()) <= set(checked):
                break
        if self.settings.clock != "free":
            self.time.keep_step(self._ready())
        reset, self._reset = self._reset, set()
        return reset

    def _worth_a_try(self, peer: Peer) -> bool:
        """Whether to reopen a failed radio now. That takes seconds, so the pauses between tries grow."""
        pause_s = min(peer.tried_at - peer.dropped_at, MAX_PAUSE_S)
        return bool(peer.fault) and not self._silent(peer) and time.monotonic() - peer.tried_at >= pause_s

    def _awaited(self, peer: Peer) -> bool:
        """Whether `recover` should still wait for this lost radio to come back."""
        if not self._fault_of(peer) or (
            self._roles[peer.name].is_client and not self.settings.awaits_clients
        ):
            return False
        lost_at = peer.dropped_at if peer.fault else peer.heard_at + self._usrp.timeout_s
        return time.monotonic() < lost_at + self._usrp.rejoin_s

    def describe(self) -> dict[str, Any]:
        radios = {
            name: {"address": peer.address, **peer.facts, "calibrated": self.levels[name].calibrated}
            | {"faults": dict(self._fault_counts[name])}
            for name, peer in self.peers.items()
        }
        plan = {"lead_time_s": self._usrp.lead_time_s, "hosts": self.settings.hosts.model_dump()}
        return {"virtual": self._usrp.virtual, **plan, "radios": radios}

    def _release(self) -> None:
        """Give up the leases. A node that does not hear this stops sending when its lease lapses."""
        transmitters = [peer for peer in self.peers.values() if peer.session and not self._silent(peer)]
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
