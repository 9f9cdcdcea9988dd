"""The worked example in cases/cell-free.json, stage by stage and end to end."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import otafl_hw as ota
from phy.association import scalable
from phy.estimation import Estimator, trace
from phy.schemes import mrc_design
from phy.seams.phy import Combiner
from phy.theory import closed_form
from phy.units import from_db, to_db
from sim_backend.layout import correlation_of
from sim_backend.settings import Network
from tests.link.support import mean_and_error

CASE = json.loads((Path(__file__).parents[1] / "cases" / "cell-free.json").read_text())
GIVEN, EXPECTED = CASE["inputs"], CASE["expected"]
R = np.array(GIVEN["R_re"]) + 1j * np.array(GIVEN["R_im"])
X = np.array(GIVEN["x_re"]) + 1j * np.array(GIVEN["x_im"])
N, ALPHA = GIVEN["N"], GIVEN["alpha"]
RECEIVERS = {"perfect": "perfect", "eq9": "additive", "mmse": "mmse", "mmse_unbiased": "mmse"}


def estimator(csi):
    noise = GIVEN["noise_mw"] / (GIVEN["n_pilots"] * GIVEN["pilot_mw"])
    return Estimator(
        R, np.array(GIVEN["serve"], bool), np.array(GIVEN["pilot"]), GIVEN["noise_mw"], noise, csi
    )


def test_geometry_gives_the_correlation_matrices():
    network = Network(
        antennas=GIVEN["M"],
        side_m=GIVEN["side_m"],
        height_m=GIVEN["height_m"],
        angular_spread_deg=GIVEN["asd_deg"],
    )
    placed = (np.array(GIVEN[key]) for key in ("client_xy", "ap_xy", "shadow_db"))
    assert_allclose(correlation_of(network, *placed), R, rtol=1e-8, atol=0)


def test_association():
    chosen = scalable(from_db(np.array(GIVEN["gain_db"])), GIVEN["n_pilots"], from_db(GIVEN["threshold_db"]))
    assert_array_equal(chosen.pilot, EXPECTED["pilot"])
    assert_array_equal(chosen.serve, EXPECTED["serve"])


def test_constants():
    known = estimator("additive")
    assert_allclose(closed_form.served_gain(known), EXPECTED["c"], rtol=1e-8)
    assert_allclose(trace(known.error), EXPECTED["trace_C"], rtol=1e-8)
    for name, value in closed_form.paper_constants(known).items():
        assert_allclose(value, EXPECTED[name], rtol=1e-8)


@pytest.mark.parametrize("receiver", RECEIVERS)
def test_closed_form(receiver):
    known, energy, expected = estimator(RECEIVERS[receiver]), (abs(X) ** 2).mean(1), EXPECTED[receiver]
    combiner = Combiner(known.serve / (N * ALPHA * closed_form.served_gain(known))[:, None])
    if receiver == "mmse_unbiased":
        goal = mrc_design.Goal(known, np.full(N, 1 / N), energy, whiten=False)
        combiner = mrc_design.design(goal, np.full(N, ALPHA**2)).combiner
    prediction = closed_form.predict(known, combiner, np.full(N, ALPHA), energy)
    assert_allclose(ALPHA * abs(combiner.weights).max(1), np.abs(expected["weights"]), rtol=1e-8)
    assert_allclose(prediction.gains, expected["mean_gain"], rtol=1e-8)
    assert_allclose(
        [prediction.fading.sum(), prediction.noise], [expected["fading"], expected["noise"]], rtol=1e-8
    )


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize("receiver", RECEIVERS)
def test_monte_carlo_through_the_link(receiver, shortcuts, tmp_path):
    np.savez(tmp_path / "r.npz", correlation=R)
    settings = {
        "network.file": tmp_path / "r.npz",
        "network.pilots": GIVEN["n_pilots"],
        "uplink.csi": RECEIVERS[receiver],
        "uplink.alpha": ALPHA,
        "uplink.pilot_power_dbm": to_db(GIVEN["pilot_mw"]),
        "channel.shortcuts": shortcuts,
    }
    if receiver == "mmse_unbiased":
        settings |= {"uplink.scheme": "mrc", "uplink.options": {"whiten": False}}
    repeats, expected = 10_000, EXPECTED[receiver]
    with ota.open_link(ota.load_config("paper-cell-free", settings)) as link:
        result = link.aggregate(np.tile(X, repeats).view(float))
        probes = [link.aggregate(np.outer(np.eye(N)[n], np.ones(8000))).estimate.numpy() for n in range(N)]
    errors = abs(result.estimate.double().numpy().view(complex).reshape(repeats, -1) - X.mean(0)) ** 2
    mse, error = mean_and_error(errors.mean(1))
    assert mse == pytest.approx(expected["mse"], abs=4 * error)
    # Only a biased receiver's error depends on the symbols' correlation, which it can only estimate.
    exact = 1e-2 if receiver == "mmse" else 1e-4
    assert result.predicted_error / errors.size == pytest.approx(expected["mse"], rel=exact)
    assert_allclose(result.weights, expected["mean_gain"], rtol=1e-5)
    gains, gain_errors = mean_and_error(np.array(probes).T)
    assert (abs(gains - expected["mean_gain"]) < 4 * gain_errors).all()
