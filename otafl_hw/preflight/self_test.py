"""The self-test of each device: a stream of timed bursts and captures, which needs no signal to cross the air."""

from collections import Counter

from otafl_hw.hardware.wire import Fault
from otafl_hw.preflight.result import Row
from otafl_hw.preflight.survey import Prober
from phy.seams.air import Emission, Order, Window

BURSTS, BURST_S = 10, 0.02
GAP_S = 0.02
"""The pause between orders beyond the planned turnaround, so that a slow host does not fail this test."""


def self_test(prober: Prober) -> dict[str, Row]:
    """Have each device send silence and capture, at once if it holds a client and an AP. Returns a row for each.

    A row counts the orders, those that the radio confirmed, and the faults by their kind. Its `problems` name them.
    """
    lab, rows = prober.lab, {}
    count = round(BURST_S * prober.rate)
    period = count + round((prober.config.hosts.turnaround_s + GAP_S) * prober.rate)
    for name, device in lab.settings.devices.items():
        if name in lab.faults:
            continue
        senders = [role for role in device.roles if prober.transmits(role)]
        listeners = [role for role in device.roles if prober.listens(role)]
        tick, exchanges = 0, []
        for _ in range(BURSTS):
            tick = max(tick, lab.next_tick(dict.fromkeys(senders, count)))
            bursts: dict[str, Order] = {role: Emission(tick, prober.silence(role, count)) for role in senders}
            tick += period * (bool(senders) and not device.duplex)
            exchanges.append((lab.order(bursts), lab.order(dict.fromkeys(listeners, Window(tick, count)))))
            tick += period
        outcomes = [[_first(lab.outcome(ticket).faults) for ticket in pair] for pair in exchanges]
        rows[name] = _row(outcomes, bool(senders), bool(listeners))
    return rows


def _first(faults: dict[str, Fault]) -> Fault | None:
    return next(iter(faults.values()), None)


def _row(outcomes: list[list[Fault | None]], sends: bool, listens: bool) -> Row:
    """Count one device's results. outcomes: the fault of each burst, and of the capture that goes with it."""
    faults = [fault for pair in outcomes for fault in pair if fault]
    kinds, messages = Counter(fault.kind for fault in faults), {fault.kind: fault.message for fault in faults}
    return {
        "bursts": BURSTS * sends,
        "acknowledged": sum(sends and not burst for burst, _ in outcomes),
        "captures": BURSTS * listens,
        "whole": sum(listens and not capture for _, capture in outcomes),
        "faults": dict(kinds),
        "problems": [
            f"{messages[kind]} (in {times} orders of its self-test)" for kind, times in kinds.items()
        ],
    }
