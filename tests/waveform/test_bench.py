"""The modem on the reference bench. benchmarks/bench.py has the figures over more draws."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.reports.link_figures import signal_figures
from tests.channels.bench import clock_error
from tests.link.support import bench, updates

SIZE = 13_610


def measure(*layers, trials=12, size=SIZE):
    return ota.measure_link(bench(*layers), trials, size=size)


@pytest.mark.parametrize("clock", ["shared", "gpsdo", "free"])
@pytest.mark.parametrize(
    ("settings", "median_db", "ninetieth_db"),
    [
        ({"uplink.scheme": "mmse"}, -18, -14),
        ({"downlink.scheme": "multicast"}, -29, -27),
        ({"network.clients": 8}, -29, -27),
    ],
    ids=["mmse", "round trip", "eight on four antennas"],
)
def test_the_bench_meets_its_targets(clock, settings, median_db, ninetieth_db):
    figures = measure({"clock": clock}, settings)
    slack_db = 2 if clock == "free" and "network.clients" in settings else 0
    assert (
        np.percentile(figures["trial_nmse_db"], [50, 90]) < np.add([median_db, ninetieth_db], slack_db)
    ).all()
    assert (np.percentile(figures.get("trial_downlink_nmse_db", -99), [50, 90]) < [-23, -20]).all()
    assert (
        abs(np.array(figures["client_gains"]) - 1) < 4 * np.array(figures["client_gain_errors"]) + 0.005
    ).all()
    assert not figures["notes"]


@pytest.mark.parametrize("scheme", ["mmse", "aligned"])
def test_perfect_radios_agree_with_the_frequency_domain(scheme):
    settings = {"uplink.scheme": scheme, "impairments.enabled": False}
    errors = [
        measure(settings, {"backend": backend}, trials=50, size=2000)["uplink_nmse_db"]
        for backend in ("sionna", "sionna-waveform")
    ]
    assert errors[0] == pytest.approx(errors[1], abs=0.5)


def test_a_peaky_update_does_as_well_as_a_gaussian_one():
    gaussian = updates(4, SIZE)
    peaky, spikes = gaussian.clone(), [3, 1000, 1001, 7777, 13_000]
    peaky[:, spikes] = (4 * SIZE / 5) ** 0.5 * updates(4, 5, seed=1).sign()
    errors = []
    for sent in (gaussian, peaky):
        with ota.open_link(bench()) as link:
            results = [link.aggregate(sent) for _ in range(6)]
        errors.append(
            np.mean([float((r.estimate - r.target).square().sum() / sent.square().sum()) for r in results])
        )
    assert 10 * np.log10(errors[1] / errors[0]) < 1


def test_mrc_is_unbiased_on_a_static_channel_where_the_papers_is_not():
    static = {"channel.static": True}
    ours, papers = (measure(static, {"uplink.scheme": scheme}, trials=6) for scheme in ("mrc", "paper-mrc"))
    assert (abs(np.array(ours["client_gains"]) - 1) < 4 * np.array(ours["client_gain_errors"])).all()
    assert abs(np.array(papers["client_gains"]) - 1).max() > 0.2


@pytest.mark.parametrize(
    "settings",
    [
        {"impairments.latency_samples": 137.4},
        {"impairments.latency_samples": 90, "clock": "free"},
        {
            "ofdm": {
                "fft_size": 256,
                "tones": 200,
                "dc_tones": 3,
                "cyclic_prefix": 24,
                "subcarrier_spacing_hz": 15e3,
            }
        },
        {"ofdm.burst_symbols": 10, "clock": "gpsdo"},
        {"channel.model": "tdl", "channel.delay_spread_s": 3e-7},
        {"network.clients": 1, "network.aps": 1, "network.antennas": 1},
        {"network.clients": 16, "network.aps": 3},
    ],
    ids=str,
)
def test_other_benches_work_on_both_links(settings):
    figures = measure(settings, {"downlink.scheme": "multicast"}, trials=3, size=4000)
    assert max(figures["uplink_nmse_db"], figures["downlink_nmse_db"]) < -15
    assert figures["uplink_nmse_db"] < figures["predicted_nmse_db"] + 4
    assert not figures["notes"]


def test_more_clients_than_antennas_take_turns_under_mmse():
    figures = measure({"uplink.scheme": "mmse", "network.clients": 8, "clock": "free"}, trials=4)
    assert figures["uplink_nmse_db"] < -15
    assert figures["notes"] == ["8 clients took turns in 2 groups"]


@pytest.mark.parametrize(
    "settings",
    [{"hosts.turnaround_s": 0.3, "usrp.lead_time_s": 0.4}, {"impairments.phase_walk_deg_sqrt_s": 500}],
    ids=str,
)
def test_lost_alignment_is_refused_and_its_way_out_works(settings):
    hopeless = {"clock": "free", "network.clients": 8} | settings
    with pytest.raises(ota.LinkError, match=r"alignment did not hold.*uplink\.scheme: mmse"):
        measure(hopeless, trials=10, size=2000)
    assert measure(hopeless, {"uplink.scheme": "mmse"}, trials=3, size=2000)["uplink_nmse_db"] < -12


def test_the_beacon_finds_each_radios_clock():
    with ota.open_link(bench({"clock": "free"})) as link:
        link.aggregate(updates(4))
        diagnostics, medium = link.diagnostics(), link.phy.channel.air.medium
    reference = clock_error(medium, "ap0")
    for name, radio in diagnostics["radios"].items():
        truth = clock_error(medium, name)
        assert radio["frequency_offset_hz"] == pytest.approx(
            truth.frequency_hz - reference.frequency_hz, abs=2
        )
        assert radio["timing_offset_samples"] == pytest.approx(
            truth.timing_samples - reference.timing_samples, abs=2
        )
    assert len(signal_figures(diagnostics)) == 8


def test_a_round_does_not_depend_on_those_before_it():
    config, sent = bench({"clock": "free"}), updates(4)
    with ota.open_link(config) as unbroken, ota.open_link(config) as resumed:
        unbroken.aggregate(sent)
        resumed.load_state_dict(unbroken.state_dict())
        assert torch.equal(resumed.aggregate(sent).estimate, unbroken.aggregate(sent).estimate)


def test_a_fixed_alpha_that_would_clip_is_refused():
    with pytest.raises(ota.InputError, match="full scale"):
        measure({"uplink.scheme": "mmse", "uplink.alpha": 10})
