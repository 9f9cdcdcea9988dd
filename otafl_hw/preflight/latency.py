"""Measures a lab's values for the config's `hosts` section: turnaround time, message delay and network rate."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from otafl_hw.preflight.survey import Prober
from phy.errors import LinkError
from phy.seams.air import BeaconWatch, Emission, Order, Window
from phy.seams.cable import SAMPLE_BITS

TURNAROUNDS_S = (5e-4, 1e-3, 1.5e-3, 2e-3, 3e-3, 4e-3, 5e-3, 7e-3, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2)
TRIES = 10
BEACON, BURST_S = 512, 0.01
"""The lengths of a trial's captures, in samples, and of its bursts, in seconds."""
SHORT, LONG = 16, 2**16
"""The lengths, in samples, of the two captures whose return to the controller is timed."""


@dataclass(frozen=True)
class Turnaround:
    """The time that a node needs between two orders, as measured."""

    seconds: float
    """The shortest turnaround that every radio met in every try."""
    too_slow: set[str]
    """The radios that did not meet the configured turnaround."""


def measure_turnaround(prober: Prober) -> Turnaround:
    """Find the shortest turnaround by trial, since no host clock shows how long samples take to reach a radio."""
    planned_s = prober.config.hosts.turnaround_s
    steps_s = sorted({*TURNAROUNDS_S, planned_s})
    faults = _try(prober, planned_s)
    too_slow, place = set(faults), steps_s.index(planned_s)
    low, high = (place + 1, len(steps_s)) if faults else (0, place)
    found = bisect_left(steps_s, True, low, high, key=lambda gap_s: not _try(prober, gap_s))
    if found == len(steps_s):
        lines = "; ".join(f"{name}: {why}" for name, why in faults.items())
        raise LinkError(f"no turnaround up to {steps_s[-1]:g} s is enough for every node: {lines}")
    return Turnaround(steps_s[found], too_slow)


def _try(prober: Prober, gap_s: float) -> dict[str, str]:
    """Try one turnaround: all radios listen twice and send silence twice, `gap_s` apart. Returns the first faults.

    Without a shared clock they listen for a beacon, which their bursts then follow.
    """
    follows = prober.config.clock != "shared"
    lab, gap, count = prober.lab, round(gap_s * prober.rate), round(BURST_S * prober.rate)
    silence = {
        name: prober.silence(name, count) for name in prober.aps + prober.clients if prober.transmits(name)
    }
    for _ in range(TRIES):
        tick = lab.next_tick(dict.fromkeys(silence, 3 * (count + gap)))
        tick += round(prober.config.hosts.turnaround_s * prober.rate)
        exchanges: list[dict[str, Order]] = []
        for _ in range(2):
            watch = BeaconWatch(tick, np.ones(BEACON, np.complex64), True, (0, 0))
            exchanges.append(dict.fromkeys(prober.listeners, watch if follows else Window(tick, BEACON)))
            tick += BEACON + gap
        for _ in range(2):
            exchanges.append({name: Emission(tick, samples, follows) for name, samples in silence.items()})
            tick += count + gap
        tickets = [lab.order(orders) for orders in exchanges]
        if faults := {name: why for ticket in tickets for name, why in lab.result(ticket).faults.items()}:
            lab.recover()
            return faults
    return {}


def measure_network(prober: Prober) -> dict[str, float]:
    """Measure the message delay and the bit rate, by timing captures from their end to their arrival.

    The delay is the slowest radio's time for a short capture. The rate follows from the extra time for a long one.
    """
    short_s = {name: _way_back_s(prober, name, SHORT) for name in prober.listeners}
    ap, long = prober.aps[0], min(LONG, round(0.1 * prober.rate))
    bits = (long - SHORT) * prober.roles[ap].antennas * SAMPLE_BITS
    extra_s = max(_way_back_s(prober, ap, long) - short_s[ap], bits / 1e12)
    return {"message_s": min(max(*short_s.values(), 0), 0.5), "network_bits_s": max(bits / extra_s, 1e6)}


def _way_back_s(prober: Prober, name: str, count: int) -> float:
    """The median time from the end of a radio's capture of `count` samples to its arrival at the controller."""
    lab, ticks = prober.lab, []
    for _ in range(5):
        tick = lab.next_tick({})
        if faults := lab.result(lab.order({name: Window(tick, count)})).faults:
            raise LinkError(f"the network could not be timed: {name}: {faults[name]}")
        ticks.append((lab.answered_at or 0) - tick - count)
    return float(np.median(ticks)) / prober.rate
