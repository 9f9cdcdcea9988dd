"""`Air` on radio nodes."""

import secrets
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import zmq

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import HostClock, LabClock
from otafl_hw.hardware.control.leases import LeaseKeeper
from otafl_hw.hardware.control.peer import Answer, Call, Peer, explain_silence, gather
from otafl_hw.hardware.control.timing import LabTime
from otafl_hw.hardware.settings import LabSettings, Radio
from otafl_hw.hardware.wire import Command, Fault, Reply
from phy.errors import InputError
from phy.seams.air import Emission, Exchange, Levels, Window, ap_name

NOMINAL = Levels(full_scale_dbm=22, rx_full_scale_dbm=10)
"""Of a radio that is not calibrated; the receiver's at a gain of 0 dB."""
PASSING_FAULTS = {
    "silent", "late", "too_far", "underflow", "overflow", "clipping",
    "limit", "bad_samples", "oversized", "malformed", "stale",
}  # fmt: skip
"""These spoil one exchange. After any other, the radio is opened and synchronised again."""
MAX_PAUSE_S = 60.0


class Controller:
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
        self.longest_load_s = 0.0
        """The host's time from `next_tick` until all nodes had loaded."""
        self._waits_s = deque([0.0], maxlen=31)
        self._planned_at = time.monotonic()
        self._token = secrets.token_hex(16)
        self._reset: set[str] = set()
        self._fault_counts: dict[str, Counter[str]] = {name: Counter() for name in self._roles}
        with ExitStack() as stack:
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            self._peers: dict[str, Peer] = {}
            for name in self._roles:
                radio = settings.radios[name]
                self._peers[name] = Peer(name, radio.address or "", context, radio.key, self._usrp.key)
                stack.enter_context(self._peers[name].socket)
            stack.callback(self._release)
            stack.callback(LeaseKeeper(self._peers.values()).close)
            self._stack = stack.pop_all()

    @property
    def faults(self) -> dict[str, Fault]:
        """The radios that cannot be used now."""
        return {name: fault for name, peer in self._peers.items() if (fault := self._fault_of(peer))}

    @property
    def gap_s(self) -> float:
        """The usual time between two exchanges: for all nodes to report the first, and then the lead."""
        return float(np.quantile(self._waits_s, 0.9)) + self._usrp.lead_time_s

    def _silent(self, peer: Peer) -> bool:
        return peer.missed and time.monotonic() - peer.heard_at >= self._usrp.timeout_s

    def _fault_of(self, peer: Peer) -> Fault | None:
        return peer.fault or (peer.silence() if self._silent(peer) else None)

    def _ready(self) -> list[Peer]:
        return [peer for peer in self._peers.values() if not self._fault_of(peer)]

    def _collect(self, calls: Iterable[Call], timeout_s: float) -> dict[Peer, Answer]:
        answers = gather(calls, timeout_s)
        for peer, answer in answers.items():
            if fault := answer.fault:
                self._fault_counts[peer.name][fault.kind] += 1
                if peer.fault or fault.kind not in PASSING_FAULTS:
                    peer.drop(fault)
        return answers

    def _ask(self, peers: Sequence[Peer], command: Command) -> dict[Peer, Reply]:
        timeout_s = self._usrp.timeout_s + wire.PPS_WAIT_S * isinstance(command, wire.AwaitPps)
        return self._replies([Call(peer, command) for peer in peers], timeout_s)

    def _replies(self, calls: Iterable[Call], timeout_s: float) -> dict[Peer, Reply]:
        answers = self._collect(calls, timeout_s)
        self._clock.catch_up()
        return {peer: answer.reply for peer, answer in answers.items() if not answer.fault}

    def join(self, names: Iterable[str] | None = None) -> None:
        """Claim, open and synchronise these radios, or all. Those that fail stay in `faults`."""
        peers = [self._peers[name] for name in (self._peers if names is None else names)]
        running = [peer for peer in self._ready() if peer not in peers]
        for peer in peers:
            peer.drop(Fault(kind="time", message="it could not be synchronised"))
        calls = [Call(peer, self._opening(peer.name)) for peer in self._claim(peers)]
        opened = self._replies(calls, self._usrp.setup_timeout_s)
        for peer, reply in opened.items():
            peer.facts |= reply.facts or {}
            peer.rate_hz = peer.facts.get("sample_rate_hz", {}).get("got", self._rate)
        if self.settings.clock == "free":
            self._read_time()
            joined = self.time.set_roughly(list(opened))
        else:
            joined = self.time.set_on_pps(list(opened), running)
            self.time.keep_step([*running, *joined])
        for peer in joined:
            peer.fault = None
            self._reset.add(peer.name)
        for peer in peers:
            peer.tried_at = time.monotonic()
        self._read_time()

    def _claim(self, peers: list[Peer]) -> list[Peer]:
        claim, timeout_s = wire.Claim(controller=self._token), self._usrp.timeout_s
        answers = self._collect([Call(peer, claim) for peer in peers], timeout_s)
        # The lease of a controller that was killed runs out by itself.
        if busy := {peer: wait_s for peer, answer in answers.items() if (wait_s := answer.reply.retry_s)}:
            time.sleep(min(max(busy.values()) + 0.3, self._usrp.setup_timeout_s))
            answers |= self._collect([Call(peer, claim) for peer in busy], timeout_s)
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

    def _read_time(self) -> None:
        """Free-running clocks part ways, and the lab's time is then the first AP's."""
        for peer in self._ready()[:1]:
            if self.settings.clock != "free" or peer.name == ap_name(0):
                self.time.read(peer)

    def start_round(self, index: int) -> set[str]:
        return self.recover()

    def recover(self) -> set[str]:
        """Checks every radio, and brings back those that can be. Returns the ones that were reset."""
        checked: list[Peer] = []
        while True:
            unchecked = [peer for peer in self._ready() if peer not in checked]
            for peer, reply in self._ask(unchecked, wire.Status()).items():
                if self.settings.clock != "free" and (slip := self.time.slip(peer, reply)):
                    peer.drop(slip)
            checked += unchecked
            if due := [peer.name for peer in self._peers.values() if self._worth_a_try(peer)]:
                self.join(due)
            if any(map(self._awaited, self._peers.values())):
                time.sleep(0.05)
            elif set(self._ready()) <= set(checked):
                break
        if self.settings.clock != "free":
            self.time.keep_step(self._ready())
        reset, self._reset = self._reset, set()
        return reset

    def _worth_a_try(self, peer: Peer) -> bool:
        """Opening a radio takes seconds, so one that keeps failing is tried ever less often."""
        pause_s = min(peer.tried_at - peer.dropped_at, MAX_PAUSE_S)
        return bool(peer.fault) and not self._silent(peer) and time.monotonic() - peer.tried_at >= pause_s

    def _awaited(self, peer: Peer) -> bool:
        if not self._fault_of(peer) or (
            self._roles[peer.name].is_client and not self.settings.awaits_clients
        ):
            return False
        lost_at = peer.dropped_at if peer.fault else peer.heard_at + self._usrp.timeout_s
        return time.monotonic() < lost_at + self._usrp.rejoin_s

    def next_tick(self) -> int:
        if self._clock.now() - self.time.read_at > 1:
            self._read_time()
        self._planned_at = time.monotonic()
        return self.time.now() + round(self._usrp.lead_time_s * self._rate)

    def exchange(self, emissions: Mapping[str, Emission], windows: Mapping[str, Window]) -> Exchange:
        captures, faults = self.fire(emissions, windows)
        return Exchange(captures, {name: fault.message for name, fault in faults.items()})

    def fire(
        self, emissions: Mapping[str, Emission], windows: Mapping[str, Window]
    ) -> tuple[dict[str, np.ndarray], dict[str, Fault]]:
        """`exchange`, with typed faults. All load and check their orders, and then all fire."""
        spans = {name: (one.tick, one.samples.shape[-1]) for name, one in emissions.items()}
        spans |= {name: (one.tick, one.count) for name, one in windows.items()}
        if both := emissions.keys() & windows.keys():
            raise ValueError(f"a radio either sends or listens: {', '.join(sorted(both))}")
        if any(count * self._roles[name].antennas > wire.MAX_SAMPLES for name, (_, count) in spans.items()):
            raise InputError(f"a burst is over {wire.MAX_SAMPLES} samples: lower ofdm.burst_symbols")
        faults = {name: fault for name, fault in self.faults.items() if name in spans}
        loads = []
        for name, (tick, count) in spans.items():
            if name not in faults:
                peer, emission = self._peers[name], emissions.get(name)
                load = wire.LoadOrder(
                    way="tx" if emission else "rx", tick=int(tick) + peer.offset, count=int(count)
                )
                loads.append(Call(peer, load, emission.samples if emission else None))
        # A node that is slow to load is left out while the others can still be on time.
        lead_s = (min((tick for tick, _ in spans.values()), default=0) - self.time.now()) / self._rate
        patience_s = self._clock.patience(0.75 * lead_s if lead_s > 0 else self._usrp.lead_time_s)
        answers = self._collect(loads, min(patience_s, self._usrp.timeout_s))
        self.longest_load_s = max(self.longest_load_s, time.monotonic() - self._planned_at)
        timeout_s = (
            self._usrp.timeout_s + lead_s + max((n for _, n in spans.values()), default=0) / self._rate
        )
        with self._clock.sending():
            calls = [
                Call(load.peer, wire.Fire(load=load.id)) for load in loads if not answers[load.peer].fault
            ]
            answers |= self._collect([call for call in calls if call.peer.name in emissions], timeout_s)
        answers |= self._collect([call for call in calls if call.peer.name in windows], timeout_s)
        self._clock.catch_up()
        if calls:
            end = max(tick + count for tick, count in spans.values())
            self._waits_s.append(max(self.time.now() - end, 0) / self._rate)
        captures = {}
        for peer, answer in answers.items():
            name, shape = peer.name, (self._roles[peer.name].antennas, spans[peer.name][1])
            if answer.fault and answer.fault.kind == "silent" and not self._silent(peer):
                words = "its node did not answer in time: raise usrp.lead_time_s, or check the network"
                faults[name] = Fault(kind="late", message=words)
            elif answer.fault:
                faults[name] = answer.fault
            elif name in windows:
                if answer.samples.size == shape[0] * shape[1] and np.isfinite(answer.samples).all():
                    captures[name] = answer.samples.reshape(shape).copy()
                else:
                    faults[name] = Fault(kind="bad_samples", message="its capture is short, or not finite")
        return captures, faults

    def describe(self) -> dict[str, Any]:
        radios = {
            name: {"address": peer.address, **peer.facts, "calibrated": self.levels[name].calibrated}
            | {"faults": dict(self._fault_counts[name])}
            for name, peer in self._peers.items()
        }
        return {"virtual": self._usrp.virtual, "lead_time_s": self._usrp.lead_time_s, "radios": radios}

    def _release(self) -> None:
        """A node that does not hear this disarms when its lease lapses."""
        holders = [peer for peer in self._peers.values() if peer.session and not self._silent(peer)]
        gather([Call(peer, wire.Release()) for peer in holders], min(self._usrp.timeout_s, 2))

    def close(self) -> None:
        self._stack.close()


def _levels(radio: Radio, nominal: Levels) -> Levels:
    tx_dbm, rx_dbm = radio.full_scale_dbm, radio.rx_full_scale_dbm
    return Levels(
        nominal.full_scale_dbm if tx_dbm is None else tx_dbm,
        nominal.rx_full_scale_dbm - (radio.rx_gain_db or 0) if rx_dbm is None else rx_dbm,
        calibrated=tx_dbm is not None and rx_dbm is not None,
    )
