"""Ranging, when a link opens: each radio sends a probe alone, which shows how early it must send from then on.

Radios differ in the delay of their pipelines, and signals add up only if they arrive within one cyclic prefix. The
probes also show the faults that no correction mends, so that these are named by their cause.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from phy.seams.air import Order, Role
from phy.settings import Clock, Direction, Ofdm
from phy.units import from_db, to_db
from phy.waveform.clocks import SEARCH_PPM, LongBeacon
from phy.waveform.coordinator import Coordinator
from phy.waveform.modem import MARGIN
from phy.waveform.ofdm import Waveform
from phy.waveform.probe import LinkProfile, Probe

SEARCH = 1024
"""How early or late a probe is searched for, in samples. With free clocks, both radios' delays count twice."""
WIDEST_OFFSET = 0.25
"""The largest frequency offset that is searched for, as a share of the sample rate."""
LOCKED_PPM = 0.05
"""Radios on one reference are no further apart than this. It is also the Doppler shift at 15 m/s."""
CROWDED = 0.75
"""Senders are moved against each other only if their paths fill this share of the cyclic prefix."""
ECHO_DB, DISTORTION_DB = -25, -35
"""The shares of a signal from which late echoes, and an amplifier's distortion, are named."""
TRIES = 3
"""How often a probe or the first beacon is sent, until it is heard. A radio's first bursts are often spoiled."""
MAX_NOTES = 8

Link = tuple[str, str]
"""A sender's and a listener's name."""


@dataclass
class Ranging:
    """The result of ranging: each radio's timing, each link's delay profile, and the faults that were found."""

    advances: dict[str, int] = field(default_factory=dict)
    """By how many samples each radio must send early."""
    ahead: dict[str, int] = field(default_factory=dict)
    """How many ticks each free-running clock is ahead of the first AP's."""
    profiles: dict[Link, LinkProfile] = field(default_factory=dict)
    findings: dict[str, list[str]] = field(default_factory=dict)
    """For each radio that has a fault, its cause and what to do about it."""

    @property
    def notes(self) -> list[str]:
        return [f"{name}: {line}" for name, lines in self.findings.items() for line in lines][:MAX_NOTES]


def range_radios(
    coordinator: Coordinator,
    roles: dict[str, Role],
    ofdm: Ofdm,
    clock: Clock,
    directions: Collection[Direction],
) -> Ranging:
    """Probe each sender of these directions. coordinator: one that serves nothing else, and has no advances."""
    found, waveform = Ranging(), Waveform(ofdm)
    probe = Probe(waveform)
    finder = LongBeacon(waveform, probe.symbols)
    for _ in range(TRIES):
        if (in_time := coordinator.synchronise()) == roles.keys():
            break
    found.ahead = {name: round(coordinator.modems[name].track.ahead) for name in in_time}
    for direction in directions:
        senders = [name for name, role in roles.items() if role.sends == direction]
        listeners = [name for name in roles if name not in senders]
        profiles: dict[Link, LinkProfile] = {}
        for sender in senders:
            for _ in range(TRIES):
                offset, own, fault = _hear(coordinator, probe, finder, sender, listeners, in_time)
                if own or offset:
                    break
            profiles |= {(sender, name): profile for name, profile in own.items()}
            lines = [*_wrong_frequency(offset, ofdm, clock), *_spoiled(own, direction, ofdm)]
            if fault:
                lines.append(f"its delay could not be measured, and is taken to be like the others': {fault}")
            if lines:
                found.findings[sender] = lines
        found.profiles |= profiles
        found.advances |= advances(profiles, senders, ofdm.cyclic_prefix)
    return found


@dataclass(frozen=True)
class Offset:
    """A sender's frequency as the listener that hears it best found it, with a bound on the error."""

    listener: str
    hz: float
    error_hz: float


def _hear(
    coordinator: Coordinator,
    probe: Probe,
    finder: LongBeacon,
    sender: str,
    listeners: list[str],
    in_time: set[str],
) -> tuple[Offset | None, dict[str, LinkProfile], str]:
    """Send one probe. Returns its frequency offset, its profile at each listener in time with it, and any fault."""
    air, modems, waveform = coordinator.air, coordinator.modems, finder.waveform
    timed = [name for name in listeners if {sender, name} <= in_time]
    margin = SEARCH if timed else max(SEARCH, coordinator.search_margin(known=False))
    tick = air.next_tick({sender: (len(probe.symbols) + 1) * waveform.length}) + margin
    orders: dict[str, Order] = {sender: modems[sender].known_burst(probe.symbols, tick)}
    orders |= {name: modems[name].window(tick, len(probe.symbols), margin) for name in listeners}
    result = air.result(air.order(orders))
    if sender in result.faults or not result.captures:
        name = sender if sender in result.faults else min(result.faults)
        return None, {}, f"{name}: {result.faults[name]}"
    captures, syncs = result.captures, {name: modems[name].track.place(tick, margin)[1] for name in listeners}
    loudest = max(captures, key=lambda name: (name in timed, captures[name].var()))
    offset = None
    if seen := finder.find(captures[loudest], syncs[loudest], WIDEST_OFFSET):
        # The Cramer-Rao bound of a tone, with its peak over the spectrum's mean for the SNR of all its samples
        error_hz = np.sqrt(6 / seen.quality) / (2 * np.pi * len(probe.symbols) * waveform.ofdm.symbol_s)
        offset = Offset(loudest, -seen.hz, 5 * float(error_hz))
        syncs = {name: replace(sync, offset_hz=sync.offset_hz + seen.hz) for name, sync in syncs.items()}
    profiles = {
        name: probe.profile(waveform.derotate(captures[name], syncs[name]), syncs[name].delay)
        for name in timed
        if name in captures
    }
    return offset, {name: profile for name, profile in profiles.items() if profile}, ""


def advances(profiles: dict[Link, LinkProfile], senders: list[str], prefix: int) -> dict[str, int]:
    """How early each sender must send, for all to arrive together and about when they are due.

    A link's delay is its sender's plus its listener's. Small delays are left alone, since fading moves the first path
    that is seen. A sender that was not heard is taken to be like the others.
    """
    if not profiles:
        return {}
    own, at = {sender: 0.0 for sender, _ in profiles}, {listener: 0.0 for _, listener in profiles}
    for _ in range(3):
        at = {name: median(p.first - own[s] for (s, n), p in profiles.items() if n == name) for name in at}
        own = {name: median(p.first - at[n] for (s, n), p in profiles.items() if s == name) for name in own}
    unmoved = dict.fromkeys(own, 0.0)
    if _widest(profiles, unmoved) <= max(CROWDED * prefix, _widest(profiles, own) + 1):
        own = unmoved
    arrivals = [profile.first - own[sender] for (sender, _), profile in profiles.items()]
    common = (min(arrivals) + max(arrivals)) / 2
    if own is unmoved and abs(common) < MARGIN / 4:
        return {}
    return {name: round(own.get(name, median(own.values())) + common) for name in senders}


def _widest(profiles: dict[Link, LinkProfile], early: dict[str, float]) -> float:
    """The longest time from the first main path to the last at any listener, if the senders send so much earlier."""
    arrivals: dict[str, list[float]] = {}
    for (sender, listener), profile in profiles.items():
        arrivals.setdefault(listener, []).extend(
            (profile.first - early[sender], profile.last - early[sender])
        )
    return max(max(own) - min(own) for own in arrivals.values())


def _wrong_frequency(offset: Offset | None, ofdm: Ofdm, clock: Clock) -> Iterator[str]:
    """Name an offset that the clocks should not have. With free ones, the long beacon has removed any in its reach."""
    allowed_ppm = SEARCH_PPM if clock == "free" else LOCKED_PPM
    if offset and abs(offset.hz) > 1e-6 * allowed_ppm * ofdm.carrier_hz + offset.error_hz:
        advice = "check that both lock to their reference, or set clock: free"
        if clock == "free":
            advice = f"beacons mend only {SEARCH_PPM} ppm, so trim their oscillators, or share a clock"
        ppm = 1e6 * offset.hz / ofdm.carrier_hz
        yield f"it has a frequency offset of {offset.hz:+,.0f} Hz ({ppm:+.3g} ppm) from {offset.listener}: {advice}"


def _spoiled(profiles: dict[str, LinkProfile], direction: Direction, ofdm: Ofdm) -> Iterator[str]:
    """Name a saturating amplifier, and echoes that outlast the prefix, as the sender's best listener finds them."""
    if not profiles:
        return
    listener = max(profiles, key=lambda name: profiles[name].powers.sum())
    if (distortion := profiles[listener].distortion) > from_db(DISTORTION_DB):
        yield (
            f"its amplifier saturates, and turns {to_db(distortion):.0f} dB of its signal into distortion: "
            f"lower its tx_gain_db, or {direction}.power_dbm"
        )
    if (span := profiles[listener].span(from_db(ECHO_DB))) > ofdm.cyclic_prefix:
        times = 2 ** math.ceil(math.log2(span / CROWDED / ofdm.cyclic_prefix))
        yield (
            f"its echoes at {listener} last {span} samples, and outlast the cyclic prefix of {ofdm.cyclic_prefix}: "
            f"set ofdm: {{fft_size: {times * ofdm.fft_size}, cyclic_prefix: {times * ofdm.cyclic_prefix}, "
            f"tones: {times * int(ofdm.tones)}, subcarrier_spacing_hz: {ofdm.subcarrier_spacing_hz / times:.10g}}}"
        )
