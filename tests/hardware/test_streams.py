"""Exchanges that are ordered ahead. `make test-radio` repeats these on the real libraries."""

import numpy as np
import pytest

from phy.seams.air import BeaconWatch, Emission, Window, guard_ticks
from tests.hardware.labs import MARGIN, RATE, burst, fit, stream_bursts
from tests.hardware.test_exchanges import WHOLE, healthy  # noqa: F401

TURNAROUND, GUARD = 5000, guard_ticks(RATE)
BEACON = np.concatenate([burst(300), np.zeros((1, 300), np.complex64)])


def beacon(tick, turn=0.0, fresh=False):
    watch = BeaconWatch(tick, np.pad(BEACON[0], 50), fresh, (1e-3, 0))
    return {"ap0": Emission(tick + 50, BEACON * np.complex64(np.exp(1j * turn))), "ue0": watch}


def data(tick, follows=True):
    return {"ue0": Emission(tick, burst(), follows), "ap0": Window(tick - MARGIN, 2000 + 2 * MARGIN)}


def cycles(air, turns):
    """A beacon with each phase, and then a burst that follows it, as closely as the rules allow."""
    tick, tickets = air.next_tick({"ue0": 2000}), []
    for place, turn in enumerate(turns):
        tickets += [air.order(beacon(tick, turn, place == 0)), air.order(data(tick + 400 + TURNAROUND))]
        tick += 400 + TURNAROUND + 2000 + MARGIN + GUARD - 50
    return tickets


def phases(exchanges):
    gains = np.array([fit(each.captures["ap0"], burst())[0][0] for each in exchanges if each.captures])
    return np.angle(gains / gains[0])


def test_each_burst_is_turned_by_the_beacons_before_it_and_by_no_later_one(lab):
    turns = [0, 1.0, -0.5, 2.0]
    exchanges = [lab.result(ticket) for ticket in cycles(lab, turns)]
    assert not any(each.faults or each.missed for each in exchanges)
    assert phases(exchanges) == pytest.approx(turns, abs=0.1)
    plain = lab.result(lab.order(data(lab.next_tick({}) + MARGIN, follows=False)))
    assert phases([exchanges[1], plain])[1] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("fault", ["lost-beacon", "overflow"])
def test_a_lost_beacon_is_reported_and_bridged(lab, fault):
    exchanges = []
    for place, ticket in enumerate(cycles(lab, [0, 1.0, 2.5, 1.0])):
        lab.air.faults["ue0"] = {fault} if place == 4 else set()
        exchanges.append(lab.result(ticket))
    assert [place for place, each in enumerate(exchanges) if each.missed or each.faults] == [4]
    assert (exchanges[4].missed if fault == "lost-beacon" else exchanges[4].faults.keys()) == {"ue0"}
    assert phases(exchanges) == pytest.approx([0, 1, 1, 1], abs=0.15)


@pytest.mark.parametrize(("name", "fault"), [("ue0", "underflow"), ("ue0", "late"), ("ap0", "overflow")])
def test_a_fault_in_mid_stream_spoils_only_its_exchange(lab, name, fault):
    for place, ticket in enumerate(stream_bursts(lab, 5)):
        lab.air.faults[name] = {fault} if place == 2 else set()
        exchange = lab.result(ticket)
        assert exchange.faults.keys() == ({name} if place == 2 else set())
        assert place == 2 or fit(exchange.captures["ap0"], burst())[1] < WHOLE


def test_nothing_that_is_queued_outlives_a_recovery(lab, monkeypatch):
    sent, emit = [], lab.medium.emit
    monkeypatch.setattr(lab.medium, "emit", lambda *order: sent.append(order) or emit(*order))
    lab.result(stream_bursts(lab, 6)[0])
    assert not lab.recover() - {"ap0", "ue0", "ue1"}
    assert not lab.result(stream_bursts(lab, 1)[0]).faults and len(sent) == 2
