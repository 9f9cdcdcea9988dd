"""Schedules frames and beacons over an `Air`, with one modem for each radio. Bursts are ordered ahead."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from phy.seams.air import MAX_QUEUED, Air, Emission, ExchangeResult, Order, client_name, guard_ticks, roles_of
from phy.seams.grid import Arrival, FrameJob, PendingFrame
from phy.seams.phy import Interfered, Overhead, Size
from phy.settings import Clock, Direction, Ofdm
from phy.units import to_db
from phy.waveform.beacons import (
    ACQUISITION_AGE_S,
    LONG_WARM_UP,
    WARM_UP,
    Acquisition,
    BeaconFollowers,
    HeardBeacon,
    NoBeacon,
)
from phy.waveform.hosted import ModemHost
from phy.waveform.modem import MARGIN, PADDING, Modem, Signals, demodulate_all, spectrum
from phy.waveform.timing import TimingBudget

ACQUISITION_S, TRACKING_S = 10e-3, 1e-3
"""How early or late a long beacon is searched for: on a radio that has not heard one yet, and on one that has."""
WATCH_MARGIN = 48
"""How early or late a short beacon is searched for, in samples, once a long one has shown the delay."""
SLACK = 4
"""Ticks added to each gap between orders, since a radio's own ticks slide against the reference's."""
SPECTRUM_APS, POINTS_PER_BIN = 8, 4


@dataclass
class OrderedFrame:
    """A frame that the radios have been told to carry."""

    direction: Direction
    senders: list[str]
    listeners: list[str]
    symbols: int
    faults: dict[str, str]
    following: BeaconFollowers | None
    warm_up: int
    """The number of short beacons that followed a pause, when the frame was ordered."""
    beacons: list[int] = field(default_factory=list)
    """The `Air` tickets of the short beacons that precede it."""
    ticket: int = 0
    number: int = 0
    """The index of its exchange within the round, by which a recording finds its samples."""
    tick: int = 0
    end: int = 0
    arrival: Arrival | None = None


class Coordinator:
    """Carries frames of resource elements as samples over an `Air`. It is a `GridChannel` with `RadioControl`."""

    def __init__(
        self,
        air: Air,
        size: Size,
        ofdm: Ofdm,
        clock: Clock,
        power_dbm: dict[Direction, float],
        timing: TimingBudget,
        hosts: Mapping[str, ModemHost] | None = None,
    ) -> None:
        """power_dbm: each link's limit, at which preambles and beacons are sent.

        hosts: one for every client, by radio name, if the clients' modems run on their own hosts.
        """
        self._hosts = hosts or {}
        self.air, self._size, self._ofdm, self._clock, self._timing = air, size, ofdm, clock, timing
        self._signals, self._rate = Signals(ofdm), ofdm.sample_rate_hz
        roles = roles_of(size.clients, size.aps, size.antennas)
        self._aps = [name for name, role in roles.items() if not role.is_client]
        self.modems = {
            name: Modem(
                name,
                role.antennas,
                air.levels[name],
                power_dbm[role.sends],
                self._signals,
                self._hosts.get(name),
            )
            for name, role in roles.items()
        }
        self._acquisition = Acquisition(self.modems, self._aps, self._long_beacon)
        self.correct({}, [])
        self._captures: dict[str, np.ndarray] = {}  # of the last uplink frame, for its spectrum
        self._overhead = Overhead(0, 0)  # since the last frame
        self._failed: set[str] = set()  # as sources of beacons, in this round
        self._exchanges, self._warm_up = 0, WARM_UP
        self._restarted = False
        self._restart(set())

    def correct(self, advances: Mapping[str, int], findings: list[str]) -> None:
        """Take the result of ranging: how many samples early each radio must send, and the faults to report."""
        self._advances, self._findings = advances, findings
        self._earliest = max([0, *advances.values()])
        # The roles of one device share its gaps, though each takes its time from its own strongest path.
        slack = SLACK + self._ofdm.cyclic_prefix * (self._clock == "free")
        slack += self._earliest - min([0, *advances.values()])
        self._guard = guard_ticks(self._rate) + slack
        self._turnaround = max(round(self._timing.turnaround_s * self._rate) + slack, self._guard)
        if self._timing.duplex:  # it sends and captures in every exchange, so each must wait a turnaround
            self._guard = self._turnaround

    def synchronise(self) -> set[str]:
        """Give all radios their time and frequency, if their clocks run free. Returns those that have them."""
        self._acquire([name for name in self.modems if name not in self._aps])
        return set(self._acquisition.acquired_at if self._clock == "free" else self.modems)

    def search_margin(self, known: bool) -> int:
        """How early or late a long beacon may come, in samples. known: whether the radios have heard one before."""
        return max(MARGIN, int((TRACKING_S if known else ACQUISITION_S + self.air.time_doubt_s) * self._rate))

    @property
    def preamble_symbols(self) -> int:
        return len(self._signals.preamble)

    def now_s(self) -> float:
        return self.air.now() / self._rate

    def has_room(self) -> bool:
        """Whether the queue would run dry before the oldest frame's result could refill it."""
        if (
            not (self._queue and self._timing.pipelined)
            or len(self._queue) >= MAX_QUEUED // (self._warm_up + 1) - 1
        ):
            return False
        oldest = self._queue[0]
        return (
            self._queue[-1].end - oldest.end
            < self._timing.round_trip_s * self._rate + oldest.end - oldest.tick
        )

    def has_slipped(self, direction: Direction) -> bool:
        return direction in self._slipped

    def take_restart(self) -> bool:
        restarted, self._restarted = self._restarted, False
        return restarted

    def start_round(self, index: int) -> None:
        self._exchanges, self._failed, self._warm_up = 0, set(), WARM_UP
        self._restart(self.air.start_round(index))
        for modem in self.modems.values():
            modem.forget_preamble()

    def recover(self) -> None:
        self._acquisition.expire()
        self._restart(self.air.recover())

    def carry(
        self,
        direction: Direction,
        clients: np.ndarray,
        grid: np.ndarray,
        sounding: bool,
        job: FrameJob | None = None,
    ) -> PendingFrame:
        names = [client_name(client) for client in clients]
        senders, listeners = (names, self._aps) if direction == "uplink" else (self._aps, names)
        faults = self._acquire(names) if sounding or direction not in self._following else {}
        if sounding:
            self._slipped.discard(direction)
        shares = job is not None and job.burst.sharing is not None and direction not in self._following
        if (sounding or shares) and self._clock != "shared" and len(senders) > 1:
            self._choose_source(direction, [name for name in listeners if name not in faults] or listeners)
        grids = {
            name: own
            for name, own in zip(senders, np.split(grid, len(senders)), strict=True)
            if self._clock != "free" or name in self._acquisition.acquired_at
        }
        symbols, following = self.preamble_symbols + grid.shape[1], self._following.get(direction)
        frame = OrderedFrame(
            direction, list(grids), listeners, grid.shape[1], faults, following, self._warm_up
        )
        self._charge(self.preamble_symbols, frame.senders)
        frame.tick = self._slot(frame, symbols * self._signals.waveform.length + 2 * PADDING)
        orders: dict[str, Order] = {
            name: self.modems[name].send(own, frame.tick, following is not None, job)
            for name, own in grids.items()
        }
        orders |= {name: self.modems[name].window(frame.tick, symbols, MARGIN, job) for name in listeners}
        frame.number, frame.ticket = self._exchanges, self._order(orders)
        self._end = frame.end = frame.tick + (symbols + 1) * self._signals.waveform.length + MARGIN
        self._queue.append(frame)
        overhead, self._overhead = self._overhead, Overhead(0, 0)
        return PendingFrame(overhead, partial(self._arrival, frame))

    def describe(self) -> dict[str, Any]:
        facts = self.air.describe()
        radios = {
            name: asdict(levels) | facts.get("radios", {}).get(name, {})
            for name, levels in self.air.levels.items()
        }
        for name, advance in self._advances.items():
            radios[name]["advance_samples"] = advance
        return facts | {"radios": radios} | ({"notes": self._findings} if self._findings else {})

    def diagnostics(self) -> dict[str, Any]:
        """Each radio's clock and signal levels, and the spectrum of the last uplink captures."""
        bins, size = self._ofdm.fft_size, POINTS_PER_BIN * self._ofdm.fft_size
        clients_first = sorted(self.modems, key=lambda name: name in self._aps)
        return {
            "radios": {name: self.modems[name].diagnostics() for name in clients_first},
            "spectrum_hz": np.fft.fftshift(np.fft.fftfreq(size, 1 / self._rate)).tolist(),
            "spectrum_dbfs": {
                name: [round(to_db(level / bins), 2) for level in spectrum(capture, size).tolist()]
                for name, capture in self._captures.items()
            },
        }

    def close(self) -> None:
        self.air.close()

    def _restart(self, reset: set[str]) -> None:
        self._since = object()  # a restart or a long beacon, after which bursts are searched for again
        self._queue: deque[OrderedFrame] = deque()
        self._following: dict[Direction, BeaconFollowers] = {}
        self._slipped: set[Direction] = set()
        self._end = -(2**62)  # of the last order
        # Without a shared clock, only the beacons since the last restart hold the phases.
        self._restarted |= bool(reset) or self._clock != "shared"
        for name in reset:
            self.modems[name].reset()
            self._acquisition.acquired_at.pop(name, None)

    def _acquire(self, clients: list[str]) -> dict[str, str]:
        """Send long beacons if free-running clocks need them. Returns the faults of the radios that heard none."""
        since = self.air.now() - round(ACQUISITION_AGE_S * self._rate)
        if self._clock != "free" or not self._acquisition.needs_beacon(clients, since):
            return {}
        if self._queue:  # their captures are read with the clocks as they were ordered
            self._arrival(self._queue[-1])
        self._slipped.update(self._following)
        self._following, self._since = {}, object()
        return self._acquisition.acquire(clients)

    def _choose_source(self, direction: Direction, candidates: list[str]) -> None:
        heard = self._acquisition.sources.get(direction)
        source = min(candidates, key=lambda name: (name in self._failed, name != heard))
        if direction not in self._following or self._following[direction].source != source:
            self._following[direction] = BeaconFollowers(source)

    def _slot(self, frame: OrderedFrame, count: int) -> int:
        """Choose the frame's start tick. Where its senders follow short beacons, these are ordered first."""
        following, sending = frame.following, dict.fromkeys(frame.senders, count)
        start = self._end + self._turnaround + MARGIN
        if following is None:
            return max(self._next_tick(sending) + MARGIN, start)
        source, symbols = following.source, len(self._signals.short_beacon)
        margin = WATCH_MARGIN if self._clock == "free" else MARGIN
        length = (symbols + 1) * self._signals.waveform.length + 2 * margin
        lag = max(0, *(self.modems[name].beacon_lag for name in (source, *frame.senders)))
        earliest = self._next_tick(sending | {source: self._warm_up * length})
        tick = max(earliest, self._end + self._guard) + margin
        fresh, wander = following.add_senders(frame.senders, self._warm_up), self._wander()
        paused = bool(fresh) or tick - margin - self._end > self._turnaround
        for _ in range(self._warm_up if paused else 1):
            orders: dict[str, Order] = {source: self.modems[source].beacon(True, tick)}
            orders |= {
                name: self.modems[name].watch(tick, margin, name in fresh, wander) for name in frame.senders
            }
            frame.beacons.append(self._order(orders))
            self._charge(symbols, [source])
            fresh, end = set(), tick + lag + length - margin
            tick = end + self._turnaround + margin
        return max(end + self._turnaround + PADDING, end + self._guard + MARGIN, start)

    def _wander(self) -> tuple[float, float]:
        """The variances of a beacon's phase walk and frequency walk per tick. Two oscillators add to each."""
        return 2 * self._timing.phase_walk / self._rate, 2 * self._timing.frequency_walk / self._rate**3

    def _arrival(self, frame: OrderedFrame) -> Arrival:
        """Wait for a frame, receiving all that were ordered before it first."""
        while frame.arrival is None:
            oldest = self._queue.popleft()
            oldest.arrival = self._receive(oldest)
        return frame.arrival

    def _receive(self, frame: OrderedFrame) -> Arrival:
        beacons = [self.air.result(ticket) for ticket in frame.beacons]
        exchange = self.air.result(frame.ticket)
        notes: list[str] = []
        faults = {
            name: why for each in (*beacons, exchange) for name, why in each.faults.items()
        } | frame.faults
        if frame.following:
            lost, notes = frame.following.judge(frame.senders, beacons, frame.warm_up)
            if lost or frame.following.source in faults:
                self._failed.add(frame.following.source)
            if self._clock == "free" and frame.direction == "uplink":
                faults = faults if frame.following.source in faults else lost | faults
            else:  # its phase drifts slowly, or the clients' pilots take it in: the receivers will judge
                notes += [f"{name}: {why}" for name, why in lost.items()]
        if self._hosts and frame.direction == "downlink":
            reports = {name: self._hosts[name].reading(report) for name, report in exchange.reports.items()}
            arrival = Arrival(
                np.zeros(0, np.complex64), frame.tick / self._rate, faults, notes=notes, reports=reports
            )
        else:
            arrival = self._demodulate(frame, exchange, faults, notes)
        if arrival.interfered:
            self._warm_up = LONG_WARM_UP
        return self._amid_interference(frame, beacons, arrival) if self._warm_up > WARM_UP else arrival

    def _amid_interference(
        self, frame: OrderedFrame, beacons: list[ExchangeResult], arrival: Arrival
    ) -> Arrival:
        """Put the beacons that were not heard down to the interference that this round has shown.

        A free client that missed a whole warm-up has had none since the pause, so its frame had better go again.
        """
        unheard = {name for name, why in arrival.faults.items() if isinstance(why, NoBeacon)}
        if self._clock == "free" and frame.direction == "uplink" and len(beacons) > 1 and not arrival.faults:
            unheard = {name for name in frame.senders if all(name in each.missed for each in beacons)}
        faults = arrival.faults | dict.fromkeys(sorted(unheard), Interfered("interference hit its beacons"))
        return replace(arrival, faults=faults, bridged=any(each.missed for each in beacons))

    def _demodulate(
        self, frame: OrderedFrame, exchange: ExchangeResult, faults: dict[str, str], notes: list[str]
    ) -> Arrival:
        found = {
            name: self.modems[name].detect(exchange.captures[name], frame.tick, (self._since, frame.senders))
            for name in frame.listeners
            if name not in faults
        }
        self._captures |= {
            name: exchange.captures[name] for name in self._aps[:SPECTRUM_APS] if name in found
        }
        record = {"exchange": frame.number, "symbols": frame.symbols, "radios": found}
        antennas = self._size.antennas if frame.direction == "uplink" else 1
        grid, hits = demodulate_all(
            self._signals.waveform, record, exchange.captures, frame.listeners, antennas
        )
        return Arrival(grid, frame.tick / self._rate, faults, None, record, notes, hits=hits)

    def _long_beacon(self, source: str, listeners: list[str], known: bool) -> Callable[[], HeardBeacon]:
        symbols, length = len(self._signals.beacon.symbols), self._signals.waveform.length
        margin = self.search_margin(known)
        self._charge(symbols, [source])
        earliest = self._next_tick({source: symbols * length + 2 * PADDING})
        tick = max(earliest, self._end + self._turnaround) + margin
        orders: dict[str, Order] = {source: self.modems[source].beacon(False, tick)}
        orders |= {name: self.modems[name].beacon_window(tick, margin) for name in listeners}
        self._end = tick + (symbols + 1) * length + 2 * margin
        return partial(self._heard_beacon, self._order(orders), tick, margin)

    def _heard_beacon(self, ticket: int, tick: int, margin: int) -> HeardBeacon:
        """Wait for a long beacon, and find it in the listeners' captures or their hosts' reports."""
        exchange, estimates = self.air.result(ticket), {}
        for name, capture in exchange.captures.items():
            if estimate := self.modems[name].find_beacon(capture, tick, margin):
                estimates[name] = estimate
        for name, report in exchange.reports.items():
            estimate = self._hosts[name].beacon_estimate(report)
            if estimate and abs(estimate.samples) <= 2 * margin:  # or it was outside the capture
                estimates[name] = estimate
        return HeardBeacon(tick, estimates, dict(exchange.faults))

    def _charge(self, symbols: int, senders: list[str]) -> None:
        """Add a preamble's or a beacon's airtime and energy to the next frame's overhead."""
        self._overhead += Overhead(1, sum(self.modems[name].symbol_mw for name in senders)) * symbols

    def _order(self, orders: dict[str, Order]) -> int:
        self._exchanges += 1
        for name, order in orders.items():
            if isinstance(order, Emission) and name in self._advances:
                orders[name] = replace(order, tick=order.tick - self._advances[name])
        return self.air.order(orders)

    def _next_tick(self, sending: Mapping[str, int]) -> int:
        return self.air.next_tick(sending) + self._earliest
