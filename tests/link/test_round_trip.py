"""The multicast downlink, and the four beam designs through the link."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import otafl_hw as ota
from phy.link.metrics import energy
from tests.link.support import mean_and_error, small, updates

STATION = {"network.clients": 6, "network.antennas": 8, "network.ring_m": [300, 500]}
SIZE = 3000


def slides(design, settings=()):
    return ota.load_config("paper-beamforming", STATION | {"beams.design": design} | dict(settings))


@pytest.mark.parametrize("design", ["joint", "separate", "random", "unbiased"])
def test_the_noise_in_the_aggregate_and_h_match_the_closed_form(design):
    """With no training, the estimate is the noise alone: (D / 2) (sum rho^2 d + sigma_u^2 / S^2)."""
    model, ratios = updates(1, SIZE)[0], []
    with ota.open_link(slides(design, {"beams.drift_weight": 0})) as link:
        for _ in range(20):
            link.broadcast(model)
            result = link.aggregate(np.zeros((6, SIZE)))
            copies_noise, uplink_noise = result.metrics["downlink_noise"], result.metrics["uplink_noise"]
            closed_form = SIZE / 2 * (result.weights**2 @ copies_noise + uplink_noise)
            ratios.append(float(energy(result.estimate)) / closed_form)
            bracket = result.weights**2 @ copies_noise + uplink_noise / 2
            assert result.metrics["objective_h"] == pytest.approx(10 * SIZE / 2 * bracket)
            assert result.metrics["tx_power_dbm"] <= 26.01 + 1e-3
    mean, error = mean_and_error(ratios)
    assert mean == pytest.approx(1, abs=4 * error)


def test_the_joint_design_names_whom_it_silences_and_the_default_silences_nobody():
    model, sent, weights = updates(1, SIZE)[0], 0.01 * updates(6, SIZE, seed=1), np.arange(1.0, 7)
    results = {}
    for design in ("joint", "separate", "random", "unbiased"):
        with ota.open_link(slides(design, {"uplink.payload": None})) as link:
            link.start_round(1, weights)
            link.broadcast(model)
            results[design] = link.aggregate(sent)
            assert list(link.reached()) == [status == "sent" for status in results[design].status]
    joint = results["joint"]
    assert "silenced by the joint design" in joint.status
    assert list(joint.weights > 0) == [status == "sent" for status in joint.status]
    assert joint.metrics["objective_h"] < min(
        results[other].metrics["objective_h"] for other in ("separate", "random")
    )
    assert_allclose(results["unbiased"].weights, weights / 21, rtol=1e-4)


def test_clients_rescale_when_training_has_grown_their_models():
    with ota.open_link(slides("joint")) as link:
        link.broadcast(updates(1, SIZE)[0])
        assert link.aggregate(7 * updates(6, SIZE)).metrics["tx_power_dbm"] == pytest.approx(26.01, abs=1e-3)


@pytest.mark.parametrize("csi", ["perfect", "mmse"])
def test_copies_from_distributed_aps_are_unbiased_and_as_noisy_as_predicted(csi):
    model, gains, ratios = updates(1, SIZE)[0], [], []
    with ota.open_link(small({"downlink.scheme": "multicast", "downlink.csi": csi})) as link:
        for _ in range(20):
            copies = link.broadcast(model)
            predicted = np.array(link.aggregate(updates(6, SIZE)).metrics["downlink_noise"])
            gains.append((copies @ model / energy(model)).numpy())
            ratios.append(energy(copies - model).numpy() / (SIZE / 2 * predicted))
    for samples in (gains, ratios):
        mean, error = mean_and_error(samples)
        assert (abs(mean - 1) < 4 * error).all()


def test_no_ap_exceeds_its_power():
    with ota.open_link(small({"downlink.scheme": "multicast", "downlink.power_dbm": 20})) as link:
        bursts, transmit = [], link.phy.transmit
        link.phy.transmit = lambda *sent: bursts.append(sent) or transmit(*sent)
        link.broadcast(updates(1, 2 * 52 * 10)[0])
    burst, symbols = bursts[-1]
    grid = symbols.view(10, 52, 1) * burst.precoder.repeat_interleave(4, 0)
    assert float(grid.abs().square().sum(1).mean(0).view(8, 2).sum(1).max()) == pytest.approx(100, rel=1e-4)


def test_downlink_differences_build_on_the_last_copy_and_survive_a_checkpoint():
    config = small({"downlink.scheme": "multicast", "downlink.full_model_every": 3})
    models = [updates(1, SIZE)[0] + 1e-3 * updates(1, SIZE, seed)[0] for seed in range(1, 5)]

    def error(link, index):
        link.start_round(index + 1)
        return link.broadcast(models[index]) - models[index]

    with ota.open_link(config) as link, ota.open_link(config) as resumed:
        errors = [error(link, index) for index in (0, 1)]
        resumed.load_state_dict(link.state_dict())
        assert min(resumed.state_dict()["mse"]) > 0.5 * float(energy(errors[0]).min()) / (SIZE / 2)
        errors += [error(link, index) for index in (2, 3)]
        assert torch.equal(error(resumed, 2), errors[2])
    assert (errors[2] - errors[0]).norm() < 0.01 * errors[0].norm()
    assert (errors[3] - errors[2]).norm() > errors[0].norm() / 2
