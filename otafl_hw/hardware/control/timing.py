"""Sets the radios' clocks to the lab's time, on a PPS edge or over the network, and verifies them."""

import math
from collections.abc import Callable, Iterable, Sequence

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import LabClock
from otafl_hw.hardware.control.peer import Peer
from otafl_hw.hardware.settings import MAX_TIME_DOUBT_S
from otafl_hw.hardware.wire import Command, Fault, Reply

Ask = Callable[[Sequence[Peer], Command], dict[Peer, Reply]]
"""Sends a command to some nodes, and returns the replies that have no fault."""

PROBES = 8


class LabTime:
    """The lab's common time in ticks, which the controller keeps on its host's clock between readings of a radio."""

    def __init__(self, rate_hz: float, clock: LabClock, ask: Ask) -> None:
        self._rate, self._clock, self._ask = rate_hz, clock, ask
        self._tolerance = max(2, 2e-6 * rate_hz)
        self._origin = rate_hz * (1 - clock.now())
        self.read_at = clock.now()

    def now(self) -> int:
        """The lab's tick, from the last reading and the time since."""
        return round(self._origin + self._clock.now() * self._rate)

    def passed(self, tick: int) -> None:
        """Advance the lab's time to a tick that a radio has already seen, in case the host's clock runs slow."""
        self._origin += max(tick - self.now(), 0)

    def read(self, peer: Peer) -> None:
        """Correct the lab's time by reading this radio's clock."""
        if reading := self._probe(peer, 2):
            self._origin += reading[0] - peer.offset
        self.read_at = self._clock.now()

    def _probe(self, peer: Peer, tries: int) -> tuple[int, float] | None:
        """The ticks by which a radio's clock leads `now`, and the uncertainty in seconds, from the quickest try."""
        readings = []
        for _ in range(tries):
            before = self.now()
            if (reply := self._ask([peer], wire.Status()).get(peer)) is None or reply.now is None:
                return None
            after = self.now()
            readings.append((reply.now - (before + after) // 2, (after - before) / 2 / self._rate))
        return min(readings, key=lambda reading: reading[1])

    def set_roughly(self, joining: Sequence[Peer]) -> list[Peer]:
        """Set free-running clocks over the network. Returns the radios whose time is now within MAX_TIME_DOUBT_S."""
        good = []
        for peer in self._ask(joining, wire.SetTime(tick=self.now(), at_pps=False)):
            if reading := self._probe(peer, PROBES):
                peer.offset, peer.doubt_s = reading
                peer.facts["time"] = {"set": "over the network", "within_s": peer.doubt_s}
                if peer.doubt_s <= MAX_TIME_DOUBT_S:
                    good.append(peer)
                else:
                    words = f"the network sets its time only to {peer.doubt_s:.2g} s"
                    advice = f"use one that answers within {2 * MAX_TIME_DOUBT_S:g} s"
                    peer.drop(Fault(kind="time", message=f"{words}: {advice}"))
        return good

    def set_on_pps(self, joining: Sequence[Peer], running: Sequence[Peer]) -> list[Peer]:
        """Set the joining radios' time on a PPS edge, to match the running ones. Returns those that now agree.

        Every step begins just after an edge, so that no request straddles one.
        """
        joining = list(self._ask(joining, wire.AwaitPps()))
        if not joining:
            return []
        witnesses = [*running, *joining]
        edge = self._await_edge(witnesses)
        if edge is not None and edge[0] in running:
            second = round(edge[1] / edge[0].rate_hz) + 1
        else:
            second = math.ceil(self.now() / self._rate) + 1
        joining = [
            peer
            for rate_hz in dict.fromkeys(peer.rate_hz for peer in joining)
            for peer in self._ask(
                [peer for peer in joining if peer.rate_hz == rate_hz],
                wire.SetTime(tick=round(second * rate_hz), at_pps=True),
            )
        ]
        # Some radios show the new time only at the edge after the one that set it.
        self._await_edge(witnesses)
        self._await_edge(witnesses)
        replies = self._ask([peer for peer in witnesses if peer in running or peer in joining], wire.Status())
        edges = {peer: (reply.last_pps or 0) / peer.rate_hz for peer, reply in replies.items()}
        trusted = [edge_s for peer, edge_s in edges.items() if peer in running] or edges.values()
        truth = min(trusted, key=lambda edge_s: abs(edge_s - second - 1), default=0)
        good = []
        for peer in (peer for peer in joining if peer in edges):
            error_s = edges[peer] - truth
            peer.facts["time"] = {"set": "on a PPS edge", "error_s": error_s}
            if abs(error_s) * self._rate <= self._tolerance:
                good.append(peer)
            else:
                words = f"its time is {error_s:+.6g} s off the other radios'"
                peer.drop(Fault(kind="time", message=f"{words}: check its PPS cable, and its host's load"))
        return good

    def _await_edge(self, witnesses: list[Peer]) -> tuple[Peer, int] | None:
        """Wait for a PPS edge, and return the radio that saw it and its tick. Radios that see none leave the list."""
        while witnesses:
            if reply := self._ask(witnesses[:1], wire.AwaitPps()).get(witnesses[0]):
                return witnesses[0], reply.last_pps or 0
            del witnesses[0]
        return None

    def keep_step(self, peers: Iterable[Peer]) -> None:
        """Update each radio's offset, which grows since its sample rate differs slightly from the one asked for."""
        now = self.now()
        for peer in peers:
            peer.offset = round(now * (peer.rate_hz / self._rate - 1))

    def slip(self, peer: Peer, reply: Reply) -> Fault | None:
        """A fault if the radio's latest PPS edge was not on a whole second of its time, and else None."""
        ticks = math.remainder(reply.last_pps or 0, peer.rate_hz)
        if abs(ticks) <= self._tolerance:
            return None
        return Fault(kind="time", message=f"its time slipped by {ticks:.0f} samples: check the 10 MHz cable")
