"""Each uplink's error against its prediction, and each client's gain, in Rayleigh fading."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import otafl_hw as ota
from otafl_hw.measure import run_trials, summarise
from phy.link.metrics import energy
from tests.link.support import EVERY_SYMBOL, mean_and_error, small, updates

UNEQUAL = np.array([5, 1, 0, 2, 3, 1.0])
SHARED = {"network.pilots": 2, "uplink.pilot_boost_db": -10}


def measure(config, trials=30, size=2000, weights=None):
    with ota.open_link(config) as link:
        kept = list(run_trials(link, trials, size, weights))
    return summarise(kept), [trial.result for trial in kept]


def assert_gains(figures, expected):
    gains, errors = (np.array(figures[key], float) for key in ("client_gains", "client_gain_errors"))
    assert (np.isnan(gains) == (UNEQUAL == 0)).all()
    assert (abs(gains - expected) < 4 * errors)[UNEQUAL > 0].all()


def assert_error_as_predicted(results):
    excess, error = mean_and_error(
        [float(energy(r.estimate - r.target)) - r.predicted_error for r in results]
    )
    assert abs(excess) < 4 * error


@pytest.mark.parametrize(
    "settings",
    [
        {},
        EVERY_SYMBOL,
        EVERY_SYMBOL | {"channel.shortcuts": False},
        {"channel.coherence_symbols": 3, "channel.coherence_tones": 5, "uplink.scramble": False},
        {"uplink.options": {"whiten": False}},
        {"uplink.csi": "additive"},
        {"uplink.csi": "perfect"},
        {"network.association": "interference"},
    ],
    ids=str,
)
def test_mrc_is_unbiased_with_shared_pilots_unequal_shards_and_an_absentee(settings):
    figures, results = measure(small(SHARED, settings), weights=UNEQUAL)
    assert not any("pilot" in note for note in figures["notes"])
    assert_allclose(results[0].weights, UNEQUAL / UNEQUAL.sum(), rtol=1e-6)
    assert_gains(figures, 1)
    assert_error_as_predicted(results)


def test_the_papers_receiver_shows_its_bias_in_closed_form_and_as_measured():
    figures, results = measure(small(SHARED, EVERY_SYMBOL, {"uplink.scheme": "paper-mrc"}), weights=UNEQUAL)
    predicted = np.array(figures["predicted_client_gains"], float)
    assert abs(predicted - 1)[UNEQUAL > 0].max() > 0.5
    assert_gains(figures, predicted)
    assert_error_as_predicted(results)


@pytest.mark.parametrize(
    "settings",
    [
        {"uplink.scheme": "mmse", "network.pilots": 3},
        {"uplink.scheme": "mmse", "uplink.options": {"group_size": 2}},
        {"uplink.scheme": "local-mmse", "network.pilots": 3},
        {"uplink.scheme": "aligned"},
        {"uplink.scheme": "aligned", "uplink.csi": "perfect", "channel.coherence_symbols": 8},
    ],
    ids=str,
)
def test_the_other_receivers_keep_the_weights_and_predict_their_error(settings):
    figures, results = measure(small(settings), weights=UNEQUAL)
    assert_gains(figures, 1)
    assert_error_as_predicted(results)


def test_each_refinement_lowers_the_error():
    ladder = [
        {"uplink.options": {"whiten": False, "power_control": False}},
        {"uplink.options": {"whiten": True, "power_control": False}},
        {},
        {"uplink.scheme": "mmse"},
    ]
    errors = [
        measure(small(step, {"uplink.power_dbm": 20}), trials=4)[0]["predicted_nmse_db"] for step in ladder
    ]
    assert errors == sorted(errors, reverse=True)


def test_one_station_gives_clients_their_own_pilots_when_sharing_would_drown_them():
    station = {"network.aps": 1, "network.antennas": 16, "network.angular_spread_deg": None}
    shared, results = measure(small(station, {"network.pilots": 2}), trials=3)
    own, _ = measure(small(station), trials=3)
    assert any("its own" in note for note in shared["notes"])
    assert shared["predicted_nmse_db"] < own["predicted_nmse_db"] + 1
    assert_allclose(results[0].weights, 1 / 6, rtol=1e-6)


@pytest.mark.parametrize("scheme", ["paper-mrc", "mrc", "mmse", "aligned", "truncated-inversion", "digital"])
def test_the_most_loaded_client_sends_exactly_at_the_limit(scheme):
    with ota.open_link(small({"uplink.scheme": scheme, "uplink.power_dbm": 3})) as link:
        metrics = link.aggregate(updates(6).numpy() * np.arange(1, 7)[:, None]).metrics
    assert metrics["tx_power_dbm"] == pytest.approx(3, abs=1e-3)


def test_a_fixed_alpha_sets_power_energy_and_airtime_by_the_papers_formulas():
    sent = updates(6, 400).double()
    config = small(EVERY_SYMBOL, {"uplink.scheme": "paper-mrc", "uplink.alpha": 0.02, "ofdm.tones": "model"})
    config = ota.load_config(config, {"network.pilots": 3, "uplink.pilot_power_dbm": -20})
    with ota.open_link(config) as link:
        metrics = link.aggregate(sent).metrics
    power_mw, symbol_s = 0.02**2 * energy(sent).numpy(), config.ofdm.symbol_s
    assert_allclose(metrics["client_power_mw"], power_mw, rtol=1e-5)
    assert metrics["airtime_s"] == pytest.approx((1 + 3) * symbol_s)
    assert metrics["pilot_energy_mj"] == pytest.approx(6 * 200 * 0.01 * 3 * symbol_s)
    assert metrics["energy_mj"] - metrics["pilot_energy_mj"] == pytest.approx(
        power_mw.sum() * symbol_s, rel=1e-5
    )


def test_truncated_inversion_loses_the_share_that_rayleigh_fading_predicts():
    single = {"network.aps": 1, "network.antennas": 1, "network.client_gain_db": [-70, -60]}
    scheme = {
        "uplink.scheme": "truncated-inversion",
        "uplink.options": {"cutoff": 0.5},
        "uplink.csi": "perfect",
    }
    figures, _ = measure(small(single, scheme, {"channel.coherence_tones": 1}))
    assert (
        abs(np.array(figures["client_gains"]) - np.exp(-0.5)) < 4 * np.array(figures["client_gain_errors"])
    ).all()


def test_the_second_association_lowers_the_closed_form_error_and_stays_scalable():
    errors = {}
    for association in ("scalable", "interference"):
        for seed in range(7):
            settings = {"seed": seed, "network.pilots": 2, "network.association": association}
            with ota.open_link(small(settings, {"uplink.power_dbm": 0})) as link:
                errors[association, seed] = link.aggregate(updates(6, 200)).metrics["predicted_nmse_db"]
                facts = link.describe()
            masters = [row["best_ap"] for row in facts["link_budget"]]
            for ap in range(8):
                guests = [
                    facts["pilots"][n] for n in range(6) if ap in facts["serving"][n] and masters[n] != ap
                ]
                assert len(guests) == len(set(guests))
    assert np.median([errors["interference", seed] - errors["scalable", seed] for seed in range(7)]) < 0


def test_mrc_is_unbiased_when_the_fading_stands_still():
    figures, _ = measure(small({"channel.static": True, "uplink.power_dbm": 30}), trials=10)
    assert (abs(np.array(figures["client_gains"]) - 1) < 4 * np.array(figures["client_gain_errors"])).all()
    assert max(figures["client_gain_errors"]) < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_a_users_beams_may_be_of_any_floating_type(dtype):
    def estimate(dtype):
        class Adding(ota.Scheme):
            def combine(self, transfer, sent):
                def receiver(chunk):
                    return transfer.ap_outputs(torch.ones(chunk.channel.shape[:2], dtype=dtype), chunk)

                return ota.Outcome(transfer.sum_aps(transfer.gather(sent, receiver)))

        with ota.open_link(ota.load_config("demo", {"network.clients": 2}), scheme=Adding()) as link:
            return link.aggregate(torch.ones(2, 50)).estimate

    assert torch.equal(estimate(dtype), estimate(torch.complex64))


@pytest.mark.parametrize(
    ("backend", "error", "words"),
    [("sionna", ota.LinkError, "no usable channel"), ("sionna-waveform", ota.InputError, "NaN")],
)
def test_a_downlink_beam_of_zeros_is_refused(backend, error, words):
    class Silent(ota.Downlink):
        def beam(self, transfer):
            return 0.0

    config = ota.load_config("demo" if backend == "sionna" else "virtual-lab", {"backend": backend})
    with ota.open_link(config, downlink=Silent()) as link, pytest.raises(error, match=words):
        link.broadcast(torch.ones(100))
