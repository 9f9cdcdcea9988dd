"""Theorem 1 against the paper's receiver, simulated with the channel knowledge of its eq. 9."""

from contextlib import contextmanager

import numpy as np
import pytest
from pytest import approx

import otafl_hw as ota
from phy.streams import stream

PARAMETERS = 1000


@pytest.fixture
def counter_example(tmp_path):
    """50 clients at one AP of 4 antennas, R = I."""
    path = tmp_path / "network.npz"
    np.savez(path, correlation=np.tile(np.eye(4, dtype=complex), (50, 1, 1, 1)))
    network = {"network.file": str(path), "network.clients": 50, "network.aps": 1, "network.pilots": None}
    return network | {"uplink.alpha": 1e-6, "uplink.pilot_power_dbm": -135}


@pytest.fixture
def cell_free():
    network = {"network.clients": 8, "network.aps": 9, "network.side_m": 300, "network.pilots": 4}
    return network | {"uplink.alpha": 0.02}


@contextmanager
def opened(changes):
    config = ota.load_config("paper-cell-free", changes | {"uplink.csi": "additive"})
    with ota.open_link(config) as link:
        yield link, ota.mrc_uplink(link, PARAMETERS)


def test_the_constants_need_a_fixed_alpha():
    with ota.open_link("demo") as link, pytest.raises(ota.InputError, match="alpha"):
        ota.mrc_uplink(link, PARAMETERS)


@pytest.mark.parametrize("pilot_dbm", [20, -135], ids=["exact estimates", "noisy estimates"])
def test_the_counter_example_meets_the_valid_lemma_2_and_exceeds_the_published_one(
    counter_example, pilot_dbm
):
    updates = stream(0, "updates").choice([-1.0, 1.0], (50, PARAMETERS))
    with opened(counter_example | {"uplink.pilot_power_dbm": pilot_dbm}) as (link, uplink):
        errors = [
            np.sum((link.aggregate(updates).estimate.numpy() - updates.mean(0)) ** 2) for _ in range(20)
        ]
    margin = 4 * np.std(errors, ddof=1) / np.sqrt(len(errors))

    assert uplink.gamma == approx(0.25)
    assert (uplink.gamma_tilde > 0.01) == (pilot_dbm < 0)
    assert np.mean(errors) == approx(ota.mrc_error_bound(uplink, PARAMETERS), abs=margin)
    factor = 2 / 50 + (uplink.gamma + uplink.gamma_tilde) / (2 * 50) - uplink.gamma / (2 * 50**2)
    published = factor * PARAMETERS + ota.mrc_error_bound(uplink, 0)
    assert np.mean(errors) - margin > 5 * published


@pytest.mark.parametrize("network", ["counter_example", "cell_free"])
@pytest.mark.parametrize(("local_steps", "learning_rate"), [(1, 0.5), (3, 0.05)])
def test_theorem_1_lies_above_a_strongly_convex_run(request, network, local_steps, learning_rate):
    """Client n holds F_n = sum_i curvature_i (theta_i - centre_ni)^2 / 2, with mu = 1 and L = 2."""
    rng, rounds = stream(0, "quadratic"), 25
    with opened(request.getfixturevalue(network)) as (link, uplink):
        curvature, centres = np.linspace(1, 2, PARAMETERS), rng.normal(size=(uplink.clients, PARAMETERS))
        optimum = centres.mean(0)
        model, offsets, gradient_energy = optimum + 2, [], 0
        for _ in range(rounds):
            local = np.tile(model, (uplink.clients, 1))
            for _ in range(local_steps):
                gradients = curvature * (local - centres)
                gradient_energy = max(gradient_energy, np.sum(gradients**2, 1).max())
                local -= learning_rate * gradients
            model = model + link.aggregate(local - model).estimate.numpy()
            offsets.append(model - optimum)
    bound = ota.mrc_distance_bound(
        uplink,
        rounds=rounds,
        initial_distance=4 * PARAMETERS,
        learning_rate=learning_rate,
        local_steps=local_steps,
        convexity=1,
        gradient_energy=gradient_energy,
        heterogeneity=np.mean((centres - optimum) ** 2 @ curvature) / 2,
    )
    distances = np.sum(np.square(offsets), 1)
    assert np.all(distances < bound)
    assert np.all(np.square(offsets) @ curvature / 2 < ota.mrc_loss_bound(bound, smoothness=2))
    assert distances[-1] < distances[0] / 2
