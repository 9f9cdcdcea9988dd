import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phy.errors import InputError
from phy.seams.air import Emission, Window
from phy.streams import complex_normal, stream
from sim_backend.channels.propagation import Propagation
from sim_backend.settings import Impairments
from sim_backend.waveform.medium import Medium
from tests.channels.bench import (
    RATE_HZ,
    TONES_HZ,
    Wire,
    air_of,
    clock_error,
    error_db,
    multitone,
    only,
    scene,
)

SENDERS = {"uplink": {f"ue{n}": 1 for n in range(4)}, "downlink": {"ap0": 2, "ap1": 2}}
OTHER = {"uplink": "downlink", "downlink": "uplink"}


def noise_like(antennas, count, key=0):
    return 0.2 * complex_normal(stream(key, "test"), antennas, count)


def exchange(air, direction="uplink", count=1000):
    tick = air.next_tick({})
    sent = {name: Emission(tick, noise_like(n, count, name)) for name, n in SENDERS[direction].items()}
    windows = {name: Window(tick - 50, count + 100) for name in SENDERS[OTHER[direction]]}
    return np.concatenate(list(air.result(air.order(sent | windows)).captures.values()))


@given(st.floats(0, 8), st.sampled_from([(64, 52), (64, 60), (256, 208), (1024, 896)]))
def test_a_fractional_delay_is_accurate_on_every_used_tone(delay, sizes):
    size, tones = sizes
    medium = Medium(
        scene(ofdm={"fft_size": size, "tones": tones}), only(), "shared", Wire(delay / size / 15625)
    )
    medium.emit("ue0", 100, np.ones((1, 1)))
    bins = np.arange(-tones // 2, tones // 2 + 1) / size
    response = np.exp(-2j * np.pi * np.outer(bins, np.arange(-100, 100))) @ medium.capture("ap0", 0, 200)[0]
    assert 20 * np.log10(abs(response - np.exp(-2j * np.pi * bins * delay)).max()) < -55


@pytest.mark.parametrize("direction", SENDERS)
@pytest.mark.parametrize(
    "channel",
    [{}, {"model": "rayleigh"}, {"speed_m_s": 30}, {"model": "tdl", "delay_spread_s": 3e-7, "speed_m_s": 3}],
)
def test_samples_see_the_frequency_domain_backends_channel(direction, channel):
    world, ticks = scene(**channel), np.arange(1500)
    air, propagation = air_of(world, Impairments(enabled=False), "free"), Propagation(world)
    air.start_round(3)
    propagation.start_round(3)
    symbols = complex_normal(stream(0, "symbols"), len(TONES_HZ), 4)
    tones = np.exp(2j * np.pi * np.outer(ticks, TONES_HZ / RATE_HZ))
    parts = np.split((tones @ symbols).T, len(SENDERS[direction]))
    tick, late = air.now(), 60_000
    sent = {name: Emission(tick + late, part) for name, part in zip(SENDERS[direction], parts, strict=True)}
    windows = {name: Window(tick + late, len(ticks)) for name in SENDERS[OTHER[direction]]}
    got = np.concatenate(
        [
            samples * 10 ** ((air.levels[name].rx_full_scale_dbm - 22) / 20)
            for name, samples in air.result(air.order(sent | windows)).captures.items()
        ]
    )
    h = propagation.response(direction, (late + ticks) / RATE_HZ, TONES_HZ)
    h = h if direction == "uplink" else h.swapaxes(2, 3)
    wanted = ((h * symbols[:, None]).sum(-1) * tones[..., None]).sum(1).T
    assert error_db(got[:, 30:-30], wanted[:, 30:-30]) < -55


@pytest.mark.parametrize("direction", SENDERS)
@pytest.mark.parametrize(("clock", "speed_m_s"), [("shared", 0), ("free", 0), ("free", 20)])
@pytest.mark.parametrize("delays", [[0, 1, 2], [0.3, 1, 2.6]])
def test_the_fast_filter_equals_sionnas(direction, clock, speed_m_s, delays, monkeypatch):
    monkeypatch.setattr("sim_backend.waveform.medium.REFERENCE_VALUES", 2**15)
    impairments = Impairments(converter_bits=None, clock_offset_s=0)
    fast, full = (
        exchange(
            air_of(
                scene(speed_m_s=speed_m_s, tap_delays_samples=delays, shortcuts=shortcuts), impairments, clock
            ),
            direction,
        )
        for shortcuts in (True, False)
    )
    assert -300 < error_db(fast, full) < -100


def test_each_subcarrier_has_the_stated_noise():
    world = scene(snr_db=30)
    medium = Medium(world, Impairments(enabled=False, noise_dbm={"ap1": -80}), "shared")
    noise_mw = 10 * world.layout.gain[:, 0].sum() / 52 / 1000
    for name, wanted_mw in {"ap0": noise_mw, "ue2": noise_mw, "ap1": 1e-8}.items():
        field = medium.capture(name, 0, 64_000) * 10 ** (medium.levels[name].rx_full_scale_dbm / 20)
        power = abs(np.fft.fft(field.reshape(-1, 64), norm="forward")) ** 2
        assert power.mean() / wanted_mw == pytest.approx(1, abs=4 / power.size**0.5)
        assert power.mean(0) / wanted_mw == pytest.approx(1, abs=5 / len(power) ** 0.5)


def test_the_noise_is_gaussian_to_its_tail_and_independent():
    medium = Medium(scene(), only(noise_dbm=dict.fromkeys(["ap0", "ap1"], -10 * np.log10(64))), "shared")
    noise = np.vstack([medium.capture(name, -1000, 250_000) for name in ("ap0", "ap1")])
    for power in (0.01, 1, 4, 6, 9):
        wanted = noise.size * np.exp(-power)
        assert (abs(noise) ** 2 > power).sum() == pytest.approx(wanted, abs=4 * wanted**0.5)
    rows = np.vstack([noise[:, 1:], noise[:1, :-1], noise[:1, 1:].conj()])
    assert abs(rows @ rows.conj().T / 250_000 - np.eye(6)).max() < 4 / 250_000**0.5


def test_neither_the_order_of_calls_nor_cutting_a_capture_matters():
    first, second = (
        Medium(scene(snr_db=20), Impairments(converter_bits=None, iq_gain_db=0, iq_phase_deg=0), "gpsdo")
        for _ in range(2)
    )
    for medium, order in ((first, 1), (second, -1)):
        for n in range(4)[::order]:
            medium.emit(f"ue{n}", 700 * n, noise_like(1, 3000, n))
    whole = first.capture("ap0", -100, 6000)
    second.capture("ap1", 10**9, 10)
    late, early = second.capture("ap0", 2401, 3499), second.capture("ap0", -100, 2501)
    assert error_db(np.hstack([early, late]), whole) < -100
    assert np.array_equal(second.capture("ap0", -100, 6000), whole)
    assert whole.dtype == np.complex64
    assert whole.flags.c_contiguous


@given(
    st.integers(-80, 2500),
    st.integers(0, 1500),
    st.integers(1, 1200),
    st.sampled_from([Wire(2.5e-6), Wire(2.5e-6, 1500), Wire(2e-6, 1500)]),
)
def test_any_window_is_a_slice_of_a_wide_one(tick, count, length, wire):
    medium = Medium(scene(), only(frequency_offset_ppm=100), "free", wire)
    medium.emit("ap1", 0, np.tile(multitone(np.arange(length)), (2, 1)))
    wide = medium.capture("ue3", -80, 4100)
    assert np.allclose(medium.capture("ue3", tick, count), wide[:, 80 + tick :][:, :count], atol=2e-3)


def test_a_radio_hears_only_the_other_side_and_gains_scale_it():
    medium, samples = Medium(scene(), only(), "shared", Wire()), noise_like(1, 100)
    kept = samples.copy()
    medium.emit("ue0", 0, samples, gain_db=-20)
    assert error_db(medium.capture("ap1", 0, 100, gain_db=40), 10 * samples) < -100
    assert abs(medium.capture("ue1", 0, 100)).max() < 1e-6
    assert np.array_equal(samples, kept)


@pytest.mark.parametrize("samples", [np.ones(8), np.ones((2, 8)), np.full((1, 8), np.nan)])
def test_wrong_samples_are_refused(samples):
    with pytest.raises(InputError, match="ue0"):
        Medium(scene(), only(), "shared").emit("ue0", 0, samples)


def test_forgetting_keeps_what_a_late_clock_can_still_hear():
    medium = Medium(scene(), only(frequency_offset_ppm=2), "free", Wire())
    tick = 10**11
    for client, ap in ((c, a) for c in SENDERS["uplink"] for a in SENDERS["downlink"]):
        tick += 10**7
        arrival = tick + round(clock_error(medium, client, tick)[0] - clock_error(medium, ap, tick)[0])
        medium.emit(client, tick, multitone(np.arange(640))[None])
        medium.forget(arrival)
        assert np.mean(abs(medium.capture(ap, arrival, 640)) ** 2) > 0.9 * 52 * 0.02**2


def test_memory_stays_flat_over_rounds_and_time_jumps():
    medium, samples = Medium(scene(), Impairments(), "gpsdo"), noise_like(1, 1000)

    def held_after(rounds):
        for index in rounds:
            tick = index * 10**12
            medium.start_round(index)
            medium.forget(tick)
            medium.emit("ue0", tick, samples)
            medium.capture("ap0", tick, 100)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = held_after(range(20)), held_after(range(20, 120))
    finally:
        tracemalloc.stop()
    assert after - before < 10 * samples.nbytes


def test_receivers_are_levelled_between_clipping_and_quantisation():
    air = air_of(scene(snr_db=30), Impairments(), "shared")
    common = noise_like(1, 500) * 1.25
    for index in range(20):
        air.start_round(index)
        tick = air.next_tick({})
        sent = {name: Emission(tick, common) for name in SENDERS["uplink"]}
        assert (
            abs(air.result(air.order(sent | {"ap0": Window(tick, 500)})).captures["ap0"].view("f")).max() < 1
        )
    for port in air.medium.ports.values():
        assert port.noise_mw / 10 ** (port.levels.rx_full_scale_dbm / 10) > 10 * 2.0**-22 / 6


def test_a_round_depends_on_nothing_before_it():
    used, fresh = (air_of(scene(snr_db=30, speed_m_s=1), Impairments(), "free") for _ in range(2))
    used.start_round(6)
    before = exchange(used, count=6000)
    used.medium.restart("ue0")
    assert used.start_round(7) == fresh.start_round(7) == {*SENDERS["uplink"], *SENDERS["downlink"]}
    after = exchange(used, count=6000)
    assert np.array_equal(after, exchange(fresh, count=6000))
    assert error_db(after, before) > -3


def test_the_air_describes_itself():
    facts = json.loads(json.dumps(air_of(scene(), Impairments(), "shared").describe()))
    assert facts["levels"]["ap0"]["full_scale_dbm"] == 22
