"""The uplinks on frames, away from four strong clients: one antenna, crowds, weak links and very unequal gains."""

import numpy as np
import pytest

import otafl_hw as ota
from phy.units import to_db
from tests.link.support import bench, updates

ANALOG = ("paper-mrc", "mrc", "local-mmse", "mmse", "aligned", "truncated-inversion", "power-control")
FLAT = {"tap_delays_samples": [0], "tap_powers_db": [0]}
GRID = {"backend": "sionna"}
FAINT = {"network": {"clients": 10, "aps": 1, "client_gain_db": [-125, -125]}, "uplink.scheme": "aligned"}
"""On `demo`, each of four antennas gets a client 7 dB under the noise."""


def gains(figures):
    """[clients] each: as measured, as reported, and the measurement's standard error."""
    keys = ("client_gains", "predicted_client_gains", "client_gain_errors")
    return (np.array(figures[key]) for key in keys)


def assert_gains_as_reported(figures, each, mean):
    """each and mean: room for the channel estimates' own errors, which a few draws do not average out."""
    measured, reported, error = gains(figures)
    assert (abs(measured - reported) < each + 5 * error).all()
    assert abs(np.mean(measured - reported)) < mean + 5 * np.linalg.norm(error) / len(error)


def spread_network(folder, antennas, clients, spread_db):
    """The clients' mean gains are evenly spaced in dB, and the same to all antennas."""
    aps, each = {1: (1, 1), 4: (2, 2), 32: (8, 4)}[antennas]
    levels = 10 ** (np.linspace(-60, -60 - spread_db, clients) / 10)
    correlation = np.tile(levels[:, None, None, None] * np.eye(each), (1, aps, 1, 1))
    np.savez(folder / "network.npz", correlation=correlation)
    return {"file": folder / "network.npz", "clients": clients, "aps": aps, "antennas": each}


@pytest.mark.parametrize("taps", [FLAT, {}], ids=["flat", "multipath"])
@pytest.mark.parametrize("spread_db", [0, 40])
@pytest.mark.parametrize("clients", [3, 20, 200])
@pytest.mark.parametrize("antennas", [1, 4, 32])
@pytest.mark.parametrize("scheme", ANALOG)
def test_error_and_gains_are_as_reported(scheme, antennas, clients, spread_db, taps, tmp_path):
    """At a spread of 40 dB the weakest of 200 clients is 8 dB under the noise."""
    settings = {
        "uplink.scheme": scheme,
        "network": spread_network(tmp_path, antennas, clients, spread_db) | {"client_gain_db": None},
        "channel": taps | {"snr_db": 45},
    }
    figures = ota.measure_link(bench(GRID, settings), 1 if clients == 200 else 3, size=3000)
    assert_gains_as_reported(figures, each=0.1, mean=0.03)
    if scheme == "truncated-inversion":
        assert figures["predicted_nmse_db"] is None
        return
    assert figures["uplink_nmse_db"] == pytest.approx(figures["predicted_nmse_db"], abs=2)
    if antennas > 1:  # on one, a fade can hide a client from any detector
        assert figures["missing_weight"] <= 0.01


@pytest.mark.parametrize("power_dbm", [10, -10])
@pytest.mark.parametrize("model", ["taps", "tdl"])
@pytest.mark.parametrize("scheme", [ota.schemes.Mmse, ota.schemes.Mrc, ota.schemes.Aligned])
def test_a_cell_free_network_gets_the_error_that_its_receiver_predicts(scheme, model, power_dbm):
    """Most links are far under the noise. The prediction is the receiver's own, with no check values in it."""

    class Watched(scheme):
        def combine(self, transfer, sent):
            outcome = super().combine(transfer, sent)
            predicted.append(outcome.mse)
            return outcome

    predicted = []
    config = ota.load_config("demo", {"channel.model": model, "uplink.power_dbm": power_dbm})
    figures = ota.measure_link(config, 3, size=6000, scheme=Watched())
    signal = 2 * (0.5 + 0.5 / 20)
    assert figures["uplink_nmse_db"] == pytest.approx(to_db(np.mean(predicted) / signal), abs=1.5)
    assert figures["missing_weight"] == 0
    assert_gains_as_reported(figures, each=0.02 if power_dbm > 0 else 0.08, mean=0.02)


def test_phases_that_turn_fast_are_followed_on_a_sparse_network():
    """Each client reaches only the APs near it, and each radio turns by up to two radians in a burst."""
    settings = {"backend": "sionna-waveform", "channel.model": "taps", "uplink.scheme": "mmse"}
    settings |= {"network": {"clients": 6, "aps": 9, "antennas": 2, "side_m": 300}}
    still, turning = (
        ota.measure_link(
            ota.load_config("demo", settings | {"impairments.drift_deg_s": rate}), 2, size=13_610
        )
        for rate in (0, 10_000)
    )
    assert turning["uplink_nmse_db"] < still["uplink_nmse_db"] + 3 < -17
    assert_gains_as_reported(turning, each=0.02, mean=0.01)


@pytest.mark.parametrize(
    ("network", "trials", "most_db"),
    [({"clients": 20}, 20, -3), ({"clients": 200, "aps": 8, "antennas": 4}, 1, -8)],
    ids=str,
)
def test_mrc_serves_more_clients_than_antennas(network, trials, most_db):
    figures = ota.measure_link(bench(GRID, {"uplink.scheme": "mrc", "network": network}), trials, size=13_610)
    assert figures["uplink_nmse_db"] < most_db


@pytest.mark.parametrize("scheme", ["mrc", "local-mmse"])
@pytest.mark.parametrize(("clients", "antennas"), [(20, 4), (40, 1)])
def test_a_crowd_has_no_bias_over_rounds_on_a_static_channel(scheme, clients, antennas):
    """20 clients on 4 antennas get their weights in each round, and 40 on one get them in the mean."""
    network = {"clients": clients, "aps": 1, "antennas": antennas}
    settings = {"uplink.scheme": scheme, "network": network, "channel.static": True, "channel.snr_db": 45}
    figures = ota.measure_link(bench(GRID, settings), 60, size=6000)
    measured, _, error = gains(figures)
    assert (abs(measured - 1) < 4 * error).all()
    assert error.max() < 0.4 and figures["uplink_nmse_db"] < 9


def test_a_strong_client_is_heard_on_one_antenna_however_its_channel_fades():
    network = {"clients": 3, "aps": 1, "antennas": 1}
    settings = {"network": network, "seed": 2, "channel.snr_db": 60, "downlink.scheme": "multicast"}
    figures = ota.measure_link(bench(GRID, settings), 100, size=500)
    assert figures["notes"] == []


@pytest.mark.parametrize("csi", ["perfect", "mmse"])
def test_faint_clients_on_one_tap_do_as_well_as_in_the_rayleigh_model(csi):
    framed, rayleigh = (
        ota.measure_link(ota.load_config("demo", FAINT | settings), 20, size=4000)
        for settings in (
            {"channel": FLAT | {"model": "taps"}, "uplink.csi": csi},
            {"channel.coherence_tones": None, "uplink.csi": "perfect"},
        )
    )
    assert framed["uplink_nmse_db"] == pytest.approx(rayleigh["uplink_nmse_db"], abs=1)
    assert framed["missing_weight"] <= (0 if csi == "perfect" else 0.03)
    assert_gains_as_reported(framed, each=0.02, mean=0.02)


@pytest.mark.parametrize("snr_db", [10, 70])
@pytest.mark.parametrize("antennas", [1, 4])
def test_a_silent_client_is_never_heard(antennas, snr_db):
    """At a high SNR, what leaks from its neighbours' pilots into its own is far over the noise."""
    network = {"clients": 3, "aps": 1, "antennas": antennas}
    settings = {"channel.snr_db": snr_db, "network": network, "faults.on_missing": "proceed"}
    with ota.open_link(bench(settings)) as link:
        air, order = link.phy.channel.air, link.phy.channel.air.order
        air.order = lambda orders: order({name: each for name, each in orders.items() if name != "ue1"})
        for _ in range(30):
            assert link.aggregate(updates(3, 200)).status[1] == "absent: its pilots were not heard"


def drowning(tmp_path, options=None):
    """One of 8 clients is 25 dB under the others, and has an update 20 dB over theirs."""
    levels = np.array([1e-9, *[10**-6.5] * 7])
    np.savez(tmp_path / "network.npz", correlation=levels[:, None, None, None] * np.eye(4)[None, None])
    network = {"file": tmp_path / "network.npz", "clients": 8, "aps": 1, "antennas": 4}
    settings = {"network": network, "channel.snr_db": 20, "uplink": {"scheme": "aligned", "csi": "perfect"}}
    sent = updates(8, 20_000)
    sent[0] *= 10
    with ota.open_link(ota.load_config("demo", settings | {"uplink.options": options or {}})) as link:
        return sent, link.aggregate(sent)


def test_a_client_that_would_drown_the_sum_gets_less_weight_and_is_named(tmp_path):
    sent, result = drowning(tmp_path)
    lowered, cause = result.metrics["notes"]
    assert lowered == "lowered the weight of ue0, who set the noise for all" and "% of its weight" in cause
    assert result.weights[0] < 0.5 / 8 and result.weights[1:] == pytest.approx((1 - result.weights[0]) / 7)
    assert np.linalg.lstsq(sent.T, result.estimate)[0] == pytest.approx(result.weights, abs=0.02)
    _, kept = drowning(tmp_path, {"noise_limit": None})
    [cause] = kept.metrics["notes"]
    assert kept.weights == pytest.approx(1 / 8) and "ue0 is" in cause and "weight" not in cause
    assert result.metrics["uplink_noise"] < kept.metrics["uplink_noise"] / 4


@pytest.mark.parametrize("scales", [[1, 1, 1, 1000], [0, 0, 0, 1], [1, 1, 1, 1]], ids=str)
def test_a_good_link_keeps_its_weights_whatever_the_updates_sizes(scales):
    with ota.open_link(bench(GRID)) as link:
        result = link.aggregate(updates(4).numpy() * np.array(scales)[:, None])
    assert result.metrics["uplink_nmse_db"] < -20 and not result.metrics["notes"]


def test_the_weak_cell_trains_under_its_worst_seed(tmp_path):
    settings = {
        "seed": 13,
        "network": {"antennas": 16, "ring_m": [2000, 3000]},
        "beams.design": "unbiased",
        "uplink.payload": "differences",
        "data.name": "mnist-5k",
        "training": {"rounds": 12, "batch_size": 20, "learning_rate": 0.02},
    }
    run = ota.run(ota.load_config("paper-beamforming", settings), tmp_path / "run", report=False)
    assert run.metrics[-1]["test_accuracy"] > 0.78


@pytest.mark.parametrize(
    "settings",
    [{"seed": 2}, {"impairments.amplifier_saturation_dbfs": -12, "faults.on_spoiled": "accept"}],
    ids=["long", "saturated"],
)
def test_a_bench_that_stands_still_shows_no_motion(settings):
    sent = updates(4, 454_922 if "seed" in settings else 13_610)
    with ota.open_link(bench({"downlink.scheme": "multicast"}, settings)) as link:
        for _ in range(2):
            link.broadcast(sent[0])
            assert link.aggregate(sent).metrics["notes"] == []


@pytest.mark.parametrize("scheme", ["mmse", "aligned"])
@pytest.mark.parametrize(
    "settings",
    [
        GRID | {"channel.speed_m_s": 1.5},
        GRID | {"channel.speed_m_s": 15},
        {"impairments.amplifier_saturation_dbfs": -6},
    ],
    ids=["walking", "driving", "saturated"],
)
def test_the_prediction_includes_what_the_link_measured(settings, scheme):
    config = bench(settings, {"uplink.scheme": scheme, "faults.on_spoiled": "accept"})
    figures = ota.measure_link(config, 3, size=8000)
    assert figures["predicted_nmse_db"] == pytest.approx(figures["uplink_nmse_db"], abs=1.5)


def test_so_does_the_downlinks():
    settings = {"downlink.scheme": "multicast", "channel.speed_m_s": 15, "faults.on_spoiled": "accept"}
    model = updates(1, 8000)[0]
    with ota.open_link(bench(GRID, settings)) as link:
        errors = 2 * (link.broadcast(model) - model).square().mean(1).numpy()
        predicted = link.aggregate(updates(4, 100)).metrics["downlink_noise"]
    assert abs(10 * np.log10(errors / predicted)).max() < 1.5


def test_truncated_inversion_reports_the_gains_that_motion_leaves():
    figures = ota.measure_link(
        bench(GRID, {"uplink.scheme": "truncated-inversion", "channel.speed_m_s": 1.5}), 5
    )
    assert max(figures["client_gains"]) < 0.5
    assert_gains_as_reported(figures, each=0.02, mean=0.02)
