"""What real USRPs do on a lab's first day. `make test-radio` repeats those that need a whole lab."""

import re
from contextlib import closing

import numpy as np
import pytest

from otafl_hw.build.backends import open_ready_lab
from otafl_hw.virtual_lab.connection import AirConnection
from tests.hardware.labs import MARGIN, burst, bursts_in, fit, flat, kinds, send
from tests.hardware.rig import Rig

X310 = {"usrp.virtual_model": "x310"}


@pytest.mark.parametrize(
    ("overrides", "fault", "words"),
    [
        ({}, "no-images", "No devices found.*uhd_images_downloader"),
        (X310, "no-images", "FPGA.*uhd_images_downloader.*uhd_image_loader"),
        ({}, "gpsdo-fitted", "cannot use REF IN while its GPSDO is fitted"),
        ({}, "no-reference", "check the cable to REF IN"),
        ({"clock": "gpsdo"}, "gpsdo-unpowered", "no GPSDO.*DC supply"),
        ({}, "b200mini", "B200mini.*clock: free"),
        (X310, "no-lo", "synthesiser does not lock"),
    ],
)
def test_a_radio_that_cannot_open_names_the_cause(make_bench, overrides, fault, words):
    bench = make_bench(overrides=overrides)
    bench.air.faults["ue0"].add(fault)
    bench.claim()
    assert re.search(words, bench.open(tx_gain_db=5, clock=overrides.get("clock", "shared")).fault.message)


@pytest.mark.parametrize(
    ("overrides", "fault", "clock"),
    [
        (X310, "gpsdo-fitted", "shared"),
        ({}, "gpsdo-fitted", "gpsdo"),
        ({}, "b200mini", "free"),
        (X310, "lo-misses-once", "shared"),
    ],
)
def test_these_work(make_bench, overrides, fault, clock):
    bench = make_bench(overrides=overrides)
    bench.air.faults["ue0"].add(fault)
    assert bench.arm(tx_gain_db=5, clock=clock).send() is None


@pytest.mark.parametrize(
    ("device", "carrier_hz", "clock_hz"),
    [
        ("", 915e6, 20e6),
        ("addr=virtual,master_clock_rate=200e6", 915e6, 20e6),
        ("dboard_clock_rate=25e6", 915e6, 25e6),
        ("", 2.44e9, 50e6),
    ],
)
def test_a_ubx_under_a_gigahertz_gets_its_slow_clock_unless_the_operator_chose(
    make_bench, device, carrier_hz, clock_hz
):
    bench = make_bench(overrides=X310, device=device)
    bench.claim()
    facts, step_hz = bench.open(tx_gain_db=None, carrier_hz=carrier_hz).facts, clock_hz / 4095
    assert facts["roles"]["ue0"]["rx_carrier_hz"]["got"] == pytest.approx(
        round(carrier_hz / step_hz) * step_hz, abs=0.01
    )
    assert facts["device"].startswith(device) and ("=20000000" in facts["device"]) == (clock_hz == 20e6)


def test_a_false_reading_of_a_ubxs_lock_costs_nothing_and_a_lost_lock_still_counts(make_bench):
    bench = make_bench(overrides=X310).arm(tx_gain_db=5)
    assert [bench.send() for _ in range(10)] == [None] * 10
    number = bench.queue(bench.now() + 50_000)
    bench.air.faults["ue0"].add("no-lo")
    assert bench.run(number).fault.kind == "unlocked"
    assert len(bursts_in(bench.log)) == 10


def test_a_ubxs_coarse_step_is_no_wrong_carrier_at_a_low_rate(make_bench):
    carrier_hz, rate_hz = 200_000.49 * 50e6 / 4095, 400e3
    ofdm = {"ofdm.carrier_hz": carrier_hz, "ofdm.subcarrier_spacing_hz": rate_hz / 64}
    bench = make_bench(overrides=X310 | ofdm)
    bench.claim()
    facts = bench.open(tx_gain_db=None, carrier_hz=carrier_hz, sample_rate_hz=rate_hz).facts
    assert carrier_hz - facts["roles"]["ue0"]["rx_carrier_hz"]["got"] == pytest.approx(6000, abs=50)


def test_a_late_burst_that_an_x310_sends_in_part_and_acknowledges_is_lost(driver):
    with closing(open_ready_lab(flat(X310 | driver | {"network.clients": 1}))) as lab:
        lab.air.faults["ue0"].add("late")
        captures, faults = send(lab, samples=burst(6000))
        assert kinds(faults) == {"ue0": "late"} and "a part" in faults["ue0"].message
        assert 0.2 < fit(captures["ap0"], burst(6000))[1] < 0.5
        lab.air.faults["ue0"].clear()
        captures, faults = send(lab)
        assert not faults and fit(captures["ap0"], burst())[1] < 1e-4


def test_radios_that_round_their_master_clocks_keep_step_for_hours(driver):
    """In three hours, these two count 8 and 76 samples more than they were asked to."""
    with Rig(flat(driver | {"network.clients": 1, "ofdm.subcarrier_spacing_hz": 15e3})) as rig:
        rig.restart("ue0", device="master_clock_rate=30.72e6")
        rig.restart("ap0", device="master_clock_rate=23.04e6")
        with closing(open_ready_lab(rig.config)) as lab:
            lab.start_round(1)
            hours = AirConnection(rig.air, "ue0")
            hours.attach()
            hours.sleep(3 * 3600)
            lab.air.catch_up()
            assert lab.start_round(2) == set() and not lab.faults
            assert lag(lab) <= 1
            lab.join(["ap0"])
            assert not lab.faults and lag(lab) <= 1


def lag(lab):
    capture = send(lab)[0]["ap0"][0]
    return abs(abs(np.correlate(capture, burst()[0])).argmax() - MARGIN)
