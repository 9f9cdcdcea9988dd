"""The probes at a link's opening: delays are corrected, and what cannot be corrected is named."""

from dataclasses import replace

import numpy as np
import pytest

from otafl_hw import LinkError, load_config, measure_link
from phy.settings import Ofdm
from phy.streams import complex_normal, stream
from phy.waveform.ofdm import Sync, Waveform
from phy.waveform.probe import Probe
from sim_backend.waveform.air import WaveformAir

UNEVEN = {"ue0": 200, "ue1": 150, "ue2": 20, "ap1": 60}


def measured(overrides):
    return measure_link(load_config("virtual-lab", {"backend": "sionna-waveform"} | overrides), 2, size=4000)


@pytest.mark.parametrize("clock", ["shared", "gpsdo", "free"])
@pytest.mark.parametrize(
    "delays", [{"ue1": 20}, UNEVEN, dict.fromkeys(("ue0", "ue1", "ue2", "ue3", "ap0"), 200)]
)
def test_radios_with_unequal_delays_are_as_good_as_even_ones(clock, delays):
    even, uneven = (
        measured({"clock": clock}),
        measured({"clock": clock, "impairments.pipeline_samples": delays}),
    )
    assert not uneven["notes"] and "notes" not in uneven["link"]
    for key in ("uplink_nmse_db", "downlink_nmse_db"):
        assert uneven[key] == pytest.approx(even[key], abs=1)
    # A free clock is set by a beacon that came through the same pipeline. Timing errors and paths add up to 8.
    advances = {
        name: radio["advance_samples"] for name, radio in uneven["link"]["radios"].items() if "ue" in name
    }
    common = [advance - delays.get(name, 0) * (1 + (clock == "free")) for name, advance in advances.items()]
    assert np.ptp(common) <= 8


def test_delays_are_corrected_with_one_antenna_and_very_unequal_gains():
    network = {
        "network.aps": 1,
        "network.antennas": 1,
        "network.client_gain_db": [-75, -45],
        "uplink.scheme": "mrc",
    }
    even, uneven = (
        measured(network),
        measured(network | {"impairments.pipeline_samples": {"ue1": 150, "ue2": 40}}),
    )
    assert uneven["uplink_nmse_db"] == pytest.approx(even["uplink_nmse_db"], abs=1)


def test_even_radios_are_left_alone():
    assert not any("advance_samples" in radio for radio in measured({})["link"]["radios"].values())


@pytest.mark.parametrize("ppm", [10, 20])
def test_a_frequency_offset_is_named_on_a_shared_clock_and_mended_on_free_ones(ppm):
    offset = {"impairments.frequency_offset_ppm": ppm}
    with pytest.raises(
        LinkError, match=r"ue\d: it has a frequency offset of .* ppm\) from ap\d: .*clock: free"
    ):
        measured(offset)
    free = measured(offset | {"clock": "free"})
    assert free["uplink_nmse_db"] < -28 and not free["notes"] and "notes" not in free["link"]


def test_an_offset_beyond_the_beacons_reach_is_named():
    notes = measured({"impairments.frequency_offset_ppm": 90, "clock": "free"})["link"]["notes"]
    assert notes and all("frequency offset" in note and "mend only 50 ppm" in note for note in notes)


def test_a_saturating_amplifier_is_named_whether_or_not_the_link_fails():
    notes = measured({"impairments.amplifier_saturation_dbfs": -6})["link"]["notes"]
    assert len(notes) == 6 and all("amplifier saturates" in note for note in notes)
    with pytest.raises(LinkError, match=r"ue0: its amplifier saturates.*uplink.power_dbm"):
        measured({"impairments.amplifier_saturation_dbfs": -12})
    assert "notes" not in measured({"impairments.amplifier_saturation_dbfs": 10})["link"]


def heard(taps, cubic=0.0, noise_db=-30):
    """The profile of a probe through x + cubic x |x|^2, and then these gains by their delays."""
    waveform = Waveform(Ofdm(fft_size=64, tones=52, cyclic_prefix=16))
    probe = Probe(waveform)
    sent = waveform.modulate(probe.symbols[None], Sync(0, 0, 0)) / 52**0.5
    sent = np.pad(sent + cubic * sent * abs(sent) ** 2, ((0, 0), (1000, 1000)))
    capture = sum(gain * np.roll(sent, delay) for delay, gain in taps.items())
    return probe.profile(
        capture + 10 ** (noise_db / 20) * complex_normal(stream(0, "test"), *sent.shape), 1000
    )


def test_a_profile_shows_the_first_path_and_the_echoes_span():
    profile = heard({-300: 0.5, -294: 1, -260: 0.1})
    assert (profile.first, profile.last, profile.distortion) == (-300, -294, 0)
    assert 34 <= profile.span(10**-2.5) <= 40 and profile.span(0.02) <= 6
    assert heard({0: 0}) is None


def test_the_distortion_of_a_cubic_meets_its_closed_form():
    """For Gaussian x of unit power, x |x|^2 = 2 x + d, where d has power 2. Two thirds of d at most lie in the band."""
    cubic = -0.05
    expected = 2 / 3 * 2 * cubic**2 / (1 + 2 * cubic) ** 2
    assert 10 * np.log10(heard({0: 1, 3: 0.5j}, cubic).distortion / expected) == pytest.approx(0, abs=1.5)


def test_a_spoiled_probe_is_sent_again_and_one_that_stays_spoiled_is_named(monkeypatch):
    result, spoil = WaveformAir.result, [1]

    def flaky(air, ticket):
        late = ticket < spoil[0]
        return replace(result(air, ticket), faults={"ue0": "it came late"} if late else {})

    monkeypatch.setattr(WaveformAir, "result", flaky)
    figures = measured({"impairments.pipeline_samples": {"ue0": 40}})
    assert figures["uplink_nmse_db"] < -28 and "notes" not in figures["link"]
    spoil[0] = 3
    assert measured({})["link"]["notes"] == [
        "ue0: its delay could not be measured, and is taken to be like the others': ue0: it came late"
    ]


@pytest.mark.parametrize("seed", [0, 1])
def test_free_clocks_that_drift_within_the_probe_keep_their_delays(seed):
    drifting = {
        "clock": "free",
        "ofdm.carrier_hz": 2.45e9,
        "ofdm.subcarrier_spacing_hz": 3906.25,
        "seed": seed,
    }
    figures = measured(drifting | {"impairments.pipeline_samples": {"ue1": 150}})
    advances = [figures["link"]["radios"][f"ue{n}"]["advance_samples"] for n in range(4)]
    assert advances == pytest.approx([0, 300, 0, 0], abs=5)


def test_a_narrow_band_shows_no_false_echoes():
    assert "notes" not in measured({"ofdm.tones": 8})["link"]
