"""The modem's levels and clocks, against what the simulated radios really did."""

import weakref

import numpy as np
import pytest
import torch

from phy.errors import InputError
from phy.seams.air import Levels
from phy.seams.phy import Band, Burst, Pilots, Size
from phy.settings import DownlinkSettings, Ofdm, UplinkSettings
from phy.streams import complex_normal, stream
from phy.waveform.clocks import Track
from phy.waveform.coordinator import Coordinator
from phy.waveform.frame import Frame
from phy.waveform.headroom import headroom_problems, planned_drives
from phy.waveform.modem import MARGIN, Modem, Signals, demodulate, spectrum
from phy.waveform.ofdm import Sync
from phy.waveform.timing import TimingBudget
from phy.waveform.tracking import track_phases
from sim_backend.waveform.medium import Medium
from tests.channels.bench import TONES_HZ, Wire, air_of, clock_error, error_db, only, scene

PAIR = {"clients": 1, "aps": 1, "antennas": 2, "client_gain_db": (-65, -55)}
CLIENT = np.array([0])
POWER_DBM = {"uplink": 0.0, "downlink": 3.0}


def over_the_air(clock="shared", channel=None, seed=0, lead_time_s=0.05, **impairments):
    world = scene(seed, PAIR)
    levels = {"full_scale_dbm": 17, "rx_full_scale_dbm": 23 if channel else -31}
    air = air_of(world, only(**levels | impairments), clock, channel, lead_time_s)
    coordinator = Coordinator(air, Size(1, 1, 2), world.ofdm, clock, POWER_DBM, TimingBudget(0.005))
    coordinator.start_round(1)
    return coordinator


def qpsk(antennas, symbols, power_mw=1.0):
    quadrant = stream(0, "modem").integers(4, size=(antennas, symbols, len(TONES_HZ)))
    return (np.exp(0.5j * np.pi * quadrant) * (power_mw / len(TONES_HZ)) ** 0.5).astype(np.complex64)


def lone_modem(antennas=1):
    signals = Signals(Ofdm())
    return Modem("ue0", antennas, Levels(17, 17), 0, signals), signals


@pytest.mark.parametrize("direction", ["uplink", "downlink"])
def test_the_measured_gain_is_the_simulated_channels(direction):
    coordinator, sent = over_the_air(), qpsk(1 if direction == "uplink" else 2, 8)
    truth = coordinator.air.medium.propagation.response(direction, np.zeros(1), TONES_HZ)[0, :, :, 0].T
    wanted = truth[:, None] * sent
    wanted = wanted if direction == "uplink" else wanted.sum(0, keepdims=True)
    assert error_db(coordinator.carry(direction, CLIENT, sent, False).arrival().grid, wanted) < -40


@pytest.mark.parametrize("direction", ["uplink", "downlink"])
def test_the_sample_clocks_drift_is_undone_over_a_full_burst(direction):
    coordinator = over_the_air("free", Wire(), seed=1, frequency_offset_ppm=20)
    medium, sent = coordinator.air.medium, qpsk(1 if direction == "uplink" else 2, 256)
    sent[1:] = 0
    gains = coordinator.carry(direction, CLIENT, sent, False).arrival().grid[0] / sent[0]
    offset = (clock_error(medium, "ue0").frequency_hz - clock_error(medium, "ap0").frequency_hz) / 915e6
    assert abs(offset) * 256 * 80 > 0.1  # samples, if nothing undid it
    slope = np.polyfit(TONES_HZ / 1e6, np.angle(gains[-8:].mean(0) / gains[:8].mean(0)), 1)[0]
    assert slope / (2 * np.pi) == pytest.approx(0, abs=0.004)


def test_one_beacon_keeps_a_free_radio_on_time_between_its_ticks():
    """Over these bursts its clock runs off by several samples, and by every fraction of one."""
    coordinator, sent = (
        over_the_air("free", Wire(), seed=1, frequency_offset_ppm=20, lead_time_s=0.08),
        qpsk(1, 4),
    )
    first, *later = (
        coordinator.carry("uplink", CLIENT, sent, False).arrival().grid[0] / sent[0] for n in range(10)
    )
    for gains in later:
        turns = (gains / first).mean(0)
        assert np.angle((turns[1:] / turns[:-1])[:20].mean()) * 64 / (2 * np.pi) == pytest.approx(0, abs=0.02)


def test_a_receivers_gain_raises_its_noise_too():
    medium = Medium(scene(0, PAIR, snr_db=10), only(rx_full_scale_dbm=-31), "shared")
    assert medium.capture("ap0", 0, 100, 20.0) == pytest.approx(10 * medium.capture("ap0", 0, 100), rel=1e-4)


def test_a_correction_changes_the_frequency_with_no_jump_in_phase():
    track = Track(Ofdm(), offset_hz=123.0)
    corrected = track.shifted(50_000, 0, 7.0)
    assert corrected.at(50_000).phase == pytest.approx(track.at(50_000).phase)
    assert corrected.at(51_000).phase - track.at(51_000).phase == pytest.approx(2 * np.pi * 7e-3)


def test_what_was_known_of_a_clock_goes_when_its_radio_is_reset():
    coordinator = over_the_air("gpsdo")
    coordinator.modems["ue0"].follow(100_000, 0, 40.0)
    assert coordinator.diagnostics()["radios"]["ue0"]["frequency_offset_hz"] == 40
    coordinator.start_round(2)
    assert coordinator.diagnostics()["radios"]["ue0"]["frequency_offset_hz"] == 0


@pytest.mark.parametrize(("direction", "antennas"), [("uplink", 1), ("downlink", 2)])
def test_the_preamble_has_the_links_power_and_is_billed_as_sent(direction, antennas):
    coordinator, emitted = over_the_air(), []
    emit = coordinator.air.medium.emit
    coordinator.air.medium.emit = lambda name, tick, x: (emitted.append(x), emit(name, tick, x))
    overhead = coordinator.carry(direction, CLIENT, 0 * qpsk(antennas, 3), False).overhead
    symbols = coordinator.preamble_symbols
    assert overhead.symbols == symbols == 2
    assert overhead.energy == pytest.approx(symbols * 10 ** (POWER_DBM[direction] / 10))
    assert (abs(emitted[0]) ** 2).sum() / 80 * 10**1.7 == pytest.approx(overhead.energy, rel=0.1)


def test_one_radios_modem_works_alone():
    (modem, signals), sent = lone_modem(), qpsk(1, 6)
    emission, window = modem.send(sent, 5000), modem.window(5000, 8, MARGIN)
    before = emission.tick - window.tick
    capture = np.pad(emission.samples, ((0, 0), (before, window.count - before - emission.samples.shape[1])))
    assert error_db(demodulate(signals.waveform, capture, modem.detect(capture, 5000), 6)[0], sent) < -80


def test_a_peak_over_full_scale_is_clipped_and_counted():
    modem, _ = lone_modem()
    pulses = abs(qpsk(1, 4, power_mw=3)).astype(np.complex64)  # all subcarriers in phase
    assert abs(modem.send(pulses, 0).samples.view(np.float32)).max() == 1
    assert modem.diagnostics()["clipped_share"] > 0


@pytest.mark.parametrize(("symbols", "highest_dbm"), [(slice(None), 17 - 12 + 3.1), (0, 17 - 3)])
def test_a_frame_or_its_pilots_too_near_full_scale_are_refused(symbols, highest_dbm):
    modem, grid = lone_modem()[0], qpsk(1, 100)
    grid[:, symbols] *= 10 ** ((highest_dbm - 0.1) / 20)
    modem.send(grid, 0)
    grid[:, symbols] *= 10 ** (0.2 / 20)
    with pytest.raises(InputError, match="full scale of ue0"):
        modem.send(grid, 0)


@pytest.mark.parametrize(
    ("direction", "link", "keys"),
    [
        ("uplink", UplinkSettings(power_dbm=10, pilot_boost_db=9), []),
        ("uplink", UplinkSettings(power_dbm=10.1), ["uplink.power_dbm"]),
        ("uplink", UplinkSettings(power_dbm=10, pilot_boost_db=9.1), ["uplink.pilot_boost_db"]),
        ("uplink", UplinkSettings(pilot_boost_db=20, pilot_power_dbm=-10), []),
        ("uplink", UplinkSettings(power_dbm=30, alpha=0.1), []),
        ("downlink", DownlinkSettings(power_dbm=30), []),
        ("downlink", DownlinkSettings(power_dbm=11, scheme="multicast"), ["downlink.power_dbm"]),
    ],
)
def test_only_a_setting_that_would_clip_is_named(direction, link, keys):
    found = headroom_problems(planned_drives(direction, link), Ofdm(), 22, "full scale")
    assert [line.split(":")[0] for line in found] == keys


@pytest.mark.parametrize("count", [600, 30_000])
def test_the_spectrum_shows_a_tone_at_its_frequency_and_power(count):
    density = spectrum(0.1 * np.exp(2j * np.pi * np.arange(count) / 8)[None], 256)
    assert density.argmax() == 128 + 32 and density.mean() == pytest.approx(0.01, rel=0.01)


def test_only_the_last_bursts_samples_are_kept():
    coordinator, captures = over_the_air(), []
    result = coordinator.air.result

    def watched(ticket):
        exchange = result(ticket)
        captures.extend(map(weakref.ref, exchange.captures.values()))
        return exchange

    coordinator.air.result = watched
    for _ in range(5):
        coordinator.carry("uplink", CLIENT, qpsk(1, 20), False).arrival()
        assert captures and not any(each() is not None for each in captures[:-1])
        assert len(coordinator.air.medium._bursts["uplink"]) == 1


def test_phases_that_stand_still_are_not_steered_by_noise():
    """At an SNR of 5, a link's own tracking pilots would show 0.3 rad of drift."""
    frame, snr = Frame(52, 6, 256, 16, False), np.full((3, 6), 5.0)
    noise = complex_normal(stream(0, "tracking"), len(frame.tracking_rows), *snr.shape)
    assert np.angle(track_phases(frame, snr + snr**0.5 * noise, snr)).std() < 0.03


@pytest.mark.parametrize("offset_hz", [0.0, 700.0])
def test_the_modem_undoes_its_oscillators_phase(offset_hz):
    signals = Signals(scene().ofdm)
    plain, turned = (
        signals.waveform.modulate(signals.preamble[None], Sync(0, each, offset_hz)) for each in (0, 1)
    )
    assert np.allclose(turned, plain * np.exp(-1j), atol=1e-4)


def test_precoded_pilots_hold_the_most_loaded_radio_to_the_pilots_power():
    burst = Burst("uplink", np.arange(2), Band(4, 4, 1e-4), Pilots(8.0), precoder=torch.tensor([[1, 2j]]))
    assert (burst.pilot_gain(1), burst.precoded_pilot_mw(1)) == (2, 10)
