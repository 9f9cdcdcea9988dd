"""Each impairment alone, against its closed form."""

import numpy as np
import pytest

from phy.settings import Ofdm
from phy.streams import complex_normal, stream
from sim_backend.settings import OSCILLATORS, Impairments
from sim_backend.waveform.medium import Medium
from sim_backend.waveform.radio import Reference
from tests.channels.bench import (
    BENCH,
    RATE_HZ,
    Wire,
    clock_error,
    error_db,
    frequency_error_hz,
    multitone,
    only,
    scene,
)

GPS_TICK = 1_400_000_000 * 10**6


def wired(clock="shared", network=BENCH, **impairments):
    return Medium(scene(network=network), only(**impairments), clock, Wire())


def through(medium, samples, tick=0, **gains):
    medium.emit("ue0", tick, np.atleast_2d(samples), **gains)
    return medium.capture("ap0", tick, len(samples))[0]


def link_truth(medium, sender, receiver, tick):
    return np.subtract(clock_error(medium, sender, tick), clock_error(medium, receiver, tick))


def references(count, clock="shared", **figures):
    figures = only(**figures).oscillator(clock, 915e6)
    return [Reference(figures, Ofdm(), 0, clock == "free", stream(n, "test")) for n in range(count)]


@pytest.mark.parametrize("tick", [0, GPS_TICK])
def test_timing_offsets_subtract_and_latency_adds(tick):
    medium, ticks = wired(timing_offset_samples=3, latency_samples=40.25), np.arange(500)
    delay = link_truth(medium, "ue0", "ap0", tick)[0]
    assert 0.1 < abs(delay) <= 6
    got = through(medium, multitone(ticks), tick)
    assert error_db(got[70:], multitone(ticks - delay - 40.25)[70:]) < -55


@pytest.mark.parametrize(("sender", "receiver"), [("ue1", "ap0"), ("ap0", "ue1")])
@pytest.mark.parametrize("tick", [0, 10**9])
def test_one_reference_moves_the_carrier_and_the_sample_clock(sender, receiver, tick):
    medium, ticks = wired("free", BENCH | {"antennas": 1}, frequency_offset_ppm=50), np.arange(40_000)
    fast_tx, fast_rx = (1 + clock_error(medium, name).frequency_hz / 915e6 for name in (sender, receiver))
    assert abs(fast_tx - fast_rx) * len(ticks) > 0.3
    heard_at = round(tick * fast_rx / fast_tx)
    medium.emit(
        sender, tick, multitone(ticks)[None] * np.exp(-2j * np.pi * (fast_tx - 1) * 915 * ticks / fast_tx)
    )
    got = medium.capture(receiver, heard_at, len(ticks))[0]
    true_time = (heard_at + ticks) / fast_rx
    turns = 915 * ((fast_tx - 1) * tick / fast_tx - (fast_rx - 1) * true_time)
    wanted = multitone(true_time * fast_tx - tick) * np.exp(2j * np.pi * turns)
    assert error_db(got[20:-20], wanted[20:-20]) < -55


def test_a_locked_clock_keeps_its_time_and_a_continuous_phase():
    medium = wired("gpsdo", frequency_offset_ppm=1e-3, drift_deg_s=3)
    offset_hz = link_truth(medium, "ue0", "ap0", 0)[1]
    assert 0.05 < abs(offset_hz) < 2 * (0.915 + 3 / 360)
    first, second = (through(medium, np.ones(100), GPS_TICK + gap)[50] for gap in (0, 50_000))
    assert second / first == pytest.approx(np.exp(2j * np.pi * offset_hz * 0.05), abs=1e-5)


@pytest.mark.parametrize("clock", OSCILLATORS)
def test_offsets_fill_the_clocks_range(clock):
    table = OSCILLATORS[clock]
    impairments = Impairments(
        timing_offset_samples=0,
        phase_walk_deg_sqrt_s=0,
        frequency_walk_hz_sqrt_s=0,
        leakage_dbfs=None,
        iq_gain_db=0,
        iq_phase_deg=0,
    )
    medium = Medium(scene(network=BENCH | {"clients": 200}), impairments, clock)
    timing, frequency = np.abs([clock_error(medium, name, 0) for name in medium.levels]).max(0)
    most_hz = table.frequency_offset_ppm * 915 + table.drift_deg_s / 360
    assert 0.9 * table.clock_offset_s <= timing / RATE_HZ <= table.clock_offset_s
    assert 0.9 * most_hz <= frequency <= most_hz


@pytest.mark.parametrize("gap_s", [0.01, 0.05, 0.5])
def test_the_phase_walks_with_the_root_of_time(gap_s):
    steps = [
        360 * (clock.turns(GPS_TICK + round(gap_s * RATE_HZ), 1)[0] - clock.turns(GPS_TICK, 1)[0])
        for clock in references(800, phase_walk_deg_sqrt_s=10)
    ]
    assert np.mean(np.square(steps)) == pytest.approx(100 * gap_s, rel=4 * (2 / 800) ** 0.5)


def test_the_frequency_walks_with_the_root_of_time():
    clocks = references(800, frequency_walk_hz_sqrt_s=2)
    steps = [frequency_error_hz(clock, 500_000) - frequency_error_hz(clock, 0) for clock in clocks]
    assert np.mean(np.square(steps)) == pytest.approx(4 * 0.5, rel=4 * (2 / 800) ** 0.5)


def test_both_ends_add_jitter_that_is_correlated_over_a_few_samples():
    degrees = np.angle(through(wired(jitter_deg=0.5), np.ones(160_000)), deg=True)
    error = (2 / 20_000) ** 0.5
    assert degrees.var() == pytest.approx(2 * 0.25, rel=4 * error)
    after = {lag: np.corrcoef(degrees[lag:], degrees[:-lag])[0, 1] for lag in (1, 8, 16)}
    assert after[1] > 0.95
    assert after[8] == pytest.approx(0.25, abs=4 * error)
    assert abs(after[16]) < 4 * error


def test_phase_noise_grows_with_the_carrier_unless_it_is_set():
    low, high = (Impairments().oscillator("free", hz) for hz in (915e6, 3 * 915e6))
    assert high.jitter_deg == pytest.approx(3 * low.jitter_deg)
    assert high.phase_walk_deg_sqrt_s == pytest.approx(3 * low.phase_walk_deg_sqrt_s)
    assert Impairments(jitter_deg=2).oscillator("free", 5e9).jitter_deg == 2


def test_a_named_radios_pipeline_delays_both_of_its_directions():
    medium, ticks = wired(network=BENCH | {"antennas": 1}, pipeline_samples={"ue0": 150}), np.arange(500)
    for sender, receiver, delay in (("ue0", "ap0", 150), ("ap0", "ue0", 150), ("ue1", "ap0", 0)):
        medium.reset(0)
        medium.emit(sender, 0, multitone(ticks)[None])
        assert error_db(medium.capture(receiver, delay, 500)[0], multitone(ticks)) < -100


def test_radios_of_one_device_share_its_clock_and_hear_its_own_leak():
    impairments = only(frequency_offset_ppm=20, timing_offset_samples=3)
    medium = Medium(scene(), impairments, "free", Wire(), {"ue0": "ap0", "ue1": "ap0"})
    assert (
        clock_error(medium, "ue0", 10**6)
        == clock_error(medium, "ue1", 10**6)
        == clock_error(medium, "ap0", 10**6)
    )
    assert clock_error(medium, "ue2", 10**6) != clock_error(medium, "ap0", 10**6)
    assert through(medium, np.ones(100))[50] == pytest.approx(1 + 10 ** (-75 / 20), abs=2e-5)


def test_interference_has_its_share_its_level_and_the_same_times_at_every_receiver():
    interference = {"share": 0.2, "burst_s": 3e-4, "level_db": 35}
    medium = wired(interference=interference, noise_dbm={"ap0": -60, "ap1": -70, "ue0": -60})
    slots = 2000
    powers = [
        np.mean(abs(medium.capture(name, 0, 300 * slots)[0].reshape(slots, 300)) ** 2, axis=1)
        for name in ("ap0", "ap1", "ue0")
    ]
    hit = powers[0] > 10 * powers[0].min()
    assert hit.mean() == pytest.approx(0.2, abs=4 * (0.2 * 0.8 / slots) ** 0.5)
    for power in powers:
        assert np.array_equal(power > 10 * power.min(), hit)
        assert 10 * np.log10(power[hit].mean() / power[~hit].mean()) == pytest.approx(35, abs=0.1)


def test_chains_differ_by_antenna_and_direction_and_a_restart_turns_them_together():
    medium = wired(network=BENCH | {"antennas": 400}, chain_phase_deg=180, chain_gain_db=1)
    medium.emit("ue0", 0, np.ones((1, 1)))
    medium.emit("ap0", 0, np.eye(400))
    up, down = medium.capture("ap0", 0, 1)[:, 0], medium.capture("ue0", 0, 400)[0]
    for phasors in (up, down, up * down.conj()):
        assert abs(np.mean(phasors / abs(phasors))) < 4 / 400**0.5
    assert 1.9 < np.ptp(20 * np.log10(abs(up))) <= 2
    medium.restart("ap0")
    turn = medium.capture("ap0", 0, 1)[:, 0] / up
    assert turn == pytest.approx(turn[0], abs=1e-4)
    assert abs(turn[0] - 1) > 0.01
    assert np.array_equal(medium.capture("ue0", 0, 400)[0], down)


@pytest.mark.parametrize(
    ("setting", "image"),
    [({"iq_gain_db": 1}, np.tanh(np.log(10) / 40)), ({"iq_phase_deg": 5}, np.tan(np.radians(5) / 2))],
)
def test_iq_imbalance_makes_an_image(setting, image):
    """The image over the tone is |1 - g exp(j phi)| / |1 + g exp(j phi)|, with uniform errors."""
    medium = wired(network=BENCH | {"antennas": 400}, **setting)
    tone = np.exp(2j * np.pi * 5 * np.arange(64) / 64)
    medium.emit("ue0", 0, tone[None])
    spectra = np.fft.fft(medium.capture("ap0", 0, 64))
    ratios = spectra[:, -5] / spectra[:, 5].conj()
    assert abs(ratios[:, None] - ratios).max() == pytest.approx(2 * image, rel=0.04)
    assert abs(np.delete(spectra, [5, -5], axis=1)).max() < 1e-4


def test_the_amplifier_compresses_and_turns_after_the_gain():
    drive = np.linspace(0, 1, 50) * np.exp(0.3j)
    got = through(wired(amplifier_saturation_dbfs=-20, amplifier_smoothness=3), drive, gain_db=-10)
    drive = drive * 10**-0.5
    power = abs(drive / 0.1) ** 2
    turn = np.exp(1j * np.radians(14) * 2 * power / (1 + power))
    assert got == pytest.approx(drive * turn / (1 + power**3) ** (1 / 6), abs=1e-6)


def test_both_converters_clip_i_and_q_separately():
    samples = np.array([3 + 0.5j, -0.2 - 7j, 0.9 + 0.9j])
    at_sender = through(wired(clipping=True), samples, gain_db=-20)
    assert at_sender == pytest.approx([0.1 + 0.05j, -0.02 - 0.1j, 0.09 + 0.09j], abs=1e-6)
    at_receiver = through(wired(clipping=True), samples / 10, gain_db=20)
    assert at_receiver == pytest.approx([1 + 0.5j, -0.2 - 1j, 0.9 + 0.9j], abs=1e-6)


@pytest.mark.parametrize(("gain_db", "converters"), [(0, 1), (-40, 1 + 1e-4), (40, 1e4)])
def test_quantisation_adds_a_sixth_of_a_step_squared(gain_db, converters):
    samples = 0.2 * complex_normal(stream(0, "test"), 20_000)
    error = through(wired(converter_bits=12), samples, gain_db=gain_db) - samples * 10 ** (gain_db / 20)
    assert np.mean(abs(error) ** 2) == pytest.approx(converters * 2.0**-22 / 6, rel=4 / 20_000**0.5)


def test_disabled_impairments_leave_the_samples_alone():
    harsh = Impairments(enabled=False, latency_samples=9, iq_gain_db=3, jitter_deg=9, rx_full_scale_dbm=22)
    medium, samples = Medium(scene(), harsh, "free", Wire()), 5 * complex_normal(stream(0, "test"), 300)
    medium.restart("ue0")
    assert error_db(through(medium, samples, GPS_TICK), samples) < -120
