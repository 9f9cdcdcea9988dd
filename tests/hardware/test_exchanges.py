"""Bursts and captures through real node processes. `make test-radio` repeats these on the real libraries."""

import numpy as np
import pytest

from tests.hardware.labs import MARGIN, burst, fit, kinds, send

WHOLE = 1e-4
"""The error that 70 dB of SNR and the air's interpolation leave, with room for a weak fade."""


@pytest.fixture(autouse=True)
def healthy(lab):
    yield
    for faults in lab.air.faults.values():
        faults.clear()
    lab.join(list(lab.faults))
    assert not lab.faults


@pytest.mark.parametrize("count", [300, 2000, 40_000])
def test_a_first_lone_burst_arrives_whole_and_on_time(lab, count):
    lab.join()
    samples = burst(count)
    captures, faults = send(lab, samples=samples)
    assert not faults and captures["ap0"].shape == (2, count + 2 * MARGIN)
    assert fit(captures["ap0"], samples)[1] < WHOLE


def test_bursts_add_in_the_air(lab):
    alone = [fit(send(lab, [name])[0]["ap0"], burst())[0] for name in ("ue0", "ue1")]
    together, error = fit(send(lab, ["ue0", "ue1"])[0]["ap0"], burst())
    assert error < WHOLE and together == pytest.approx(sum(alone), rel=0.01)


def test_each_antenna_sends_its_own_samples(lab):
    samples = burst(antennas=2)
    capture = send(lab, ["ap0"], ["ue1"], samples)[0]["ue1"][0]
    gains, residual, *_ = np.linalg.lstsq(np.pad(samples, ((0, 0), (MARGIN, MARGIN))).T, capture)
    assert residual < WHOLE * np.vdot(capture, capture).real and abs(gains).min() > 0.01 * abs(gains).max()


@pytest.mark.parametrize(
    ("name", "fault"),
    [("ue0", "late"), ("ue0", "underflow"), ("ap0", "late"), ("ap0", "overflow"), ("ap0", "clipping")],
)
def test_a_fault_is_typed_and_spoils_only_its_exchange(lab, name, fault):
    """After an error, a B210 acknowledges nothing."""
    lab.air.faults[name].add(fault)
    captures, faults = send(lab)
    assert kinds(faults) == {name: fault} and ("ap0" in captures) == (name != "ap0")
    lab.air.faults[name].clear()
    captures, faults = send(lab)
    assert not faults and fit(captures["ap0"], burst())[1] < WHOLE


def test_a_lost_lock_takes_the_radio_out_until_it_is_synchronised_again(lab):
    lab.start_round(1)
    lab.air.faults["ue0"].add("no-reference")
    assert kinds(send(lab)[1]) == {"ue0": "unlocked"}
    lab.air.faults["ue0"].clear()
    assert kinds(send(lab)[1]) == {"ue0": "unlocked"}
    assert lab.start_round(2) == {"ue0"}
    assert fit(send(lab)[0]["ap0"], burst())[1] < WHOLE


def test_a_radio_whose_time_slipped_is_synchronised_again(lab):
    lab.start_round(1)
    lab.air.faults["ue1"].add("slip")
    lab.start_round(2)
    assert kinds(lab.faults) == {"ue1": "time"}


def test_three_hundred_captures_need_one_streamer_and_one_time_setting(lab):
    """The virtual device breaks at a second of either."""
    assert not any(send(lab, [], samples=burst(16))[1] for _ in range(300))
