"""The virtual lab keeps the simulator's schedule, and the controller keeps to the nodes' limits."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otafl_hw.build.backends import air_of, open_ready_lab, scene_of
from otafl_hw.config.load import load_config
from otafl_hw.hardware.node.limits import Airtime
from phy.seams.air import BeaconWatch, Emission, Window
from phy.streams import stream
from tests.hardware.labs import RATE, burst, bursts_in, flat, stream_bursts
from tests.hardware.rig import Rig
from tests.hardware.test_streams import GUARD


def schedule(air):
    """Random orders that come near every spacing rule. Returns who was late, and the times."""
    rng, seen = stream(0, "schedule"), []
    air.start_round(1)
    origin = air.now()
    for _ in range(60):
        tick, tickets = air.next_tick({"ue0": 1000}) - int(rng.choice([0, 0, 40_400, 40_900])), []
        for _ in range(2):
            kinds = [
                Emission(tick, burst(1000), bool(rng.integers(2))),
                BeaconWatch(tick, burst(1000)[0], False, (0, 0)),
                Window(tick, 1000),
            ]
            tickets.append(air.order({"ue0": kinds[rng.integers(3)]}))
            tick += 1000 + int(rng.choice([GUARD, 6999, 7000, 9000]))
        seen += [(bool(air.result(ticket).faults), air.now() - origin) for ticket in tickets]
    return np.array(seen).T


def test_an_order_is_late_and_a_result_known_exactly_when_the_simulator_says():
    hosts = {"turnaround_s": 7e-3, "planning_s": 0.02, "message_s": 2e-3, "network_bits_s": 1e8}
    config = flat({"hosts": hosts, "network.clients": 1})
    simulated = load_config(config, {"backend": "sionna-waveform"})
    with closing(open_ready_lab(config)) as lab:
        (late, times), expected = schedule(lab), schedule(air_of(simulated, scene_of(simulated), None))
    assert 0.2 < late.mean() < 0.6 and late.tolist() == expected[0].tolist()
    assert times == pytest.approx(expected[1], abs=2)


def test_the_controller_uses_a_duty_cycle_and_a_horizon_without_running_into_them():
    """The second controller finds the first one's bursts still counted."""
    limits = {"max_duty_cycle": 0.2, "duty_window_s": 1, "max_ahead_s": 0.3}
    with Rig(flat({"network.clients": 1, "clock": "free"}), **limits) as rig:
        with closing(open_ready_lab(rig.config)) as lab:
            began = lab.now()
            tickets = stream_bursts(lab, 18, samples=burst(30_000))
            assert [lab.result(ticket).faults for ticket in tickets] == [{}] * 18
            assert 2 < (lab.now() - began) / RATE < 2.5
        with closing(open_ready_lab(rig.config)) as lab:
            assert not any(lab.result(each).faults for each in stream_bursts(lab, 3, samples=burst(30_000)))
        assert len(bursts_in(rig.log("ue0"))) == 21


@given(st.lists(st.tuples(st.floats(0, 0.5), st.floats(0.001, 0.3)), max_size=40))
def test_bursts_at_their_earliest_fill_the_duty_cycle_and_never_pass_it(wishes):
    airtime, sent, now_s = Airtime(0.4, 1), [], 0.0
    for pause_s, duration_s in wishes:
        start_s = max(now_s + pause_s, airtime.earliest(duration_s))
        waited, now_s = start_s > now_s + pause_s, start_s + duration_s
        airtime.book(start_s, duration_s, start_s)
        sent.append((start_s, now_s))
        on_air_s = sum(end - max(start, now_s - 1) for start, end in sent if end > now_s - 1)
        assert on_air_s < 0.4 + 1e-6 and (not waited or on_air_s > 0.4 - 1e-6)
