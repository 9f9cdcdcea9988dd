from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import otafl_hw as ota
from phy.streams import complex_normal, stream
from tests.beams.cases import INSTANCES, arguments

UPLINK = ota.MrcUplink(
    gamma=0.25, gamma_tilde=0.05, kappa=2, kappa_tilde=1, clients=5, parameters=10, noise_mw=0.04, alpha=2
)
THEOREM = {
    "rounds": 2,
    "initial_distance": 10,
    "learning_rate": 0.1,
    "local_steps": 3,
    "convexity": 2,
    "gradient_energy": 4,
    "heterogeneity": 0.5,
}
PROPOSITION = {
    "h": [1, 2],
    "initial_gap": 3,
    "learning_rate": 0.075,
    "local_steps": 2,
    "smoothness": 2,
    "convexity": 1,
    "gradient_variance": 8,
    "gradient_divergence": 4,
}


def test_theorem_1_term_by_term():
    factor = 1 - 2 * 0.1 * (3 - 0.2)
    added = 0.2 + 2.8 * 0.04 * 5 + 11 * 0.04 + 0.3 * 9 * 0.04 + 10 * 3 * 0.04 / (2 * 5 * 4)
    first = 10 * factor + added
    assert ota.mrc_distance_bound(UPLINK, **THEOREM) == approx([first, first * factor + added])


def test_step_sizes_and_scales_may_change_each_round():
    both = ota.mrc_distance_bound(replace(UPLINK, alpha=[2, 1]), **THEOREM | {"learning_rate": [0.1, 0.05]})
    second = THEOREM | {"rounds": 1, "initial_distance": both[0], "learning_rate": 0.05}
    assert both[0] == ota.mrc_distance_bound(UPLINK, **THEOREM)[0]
    assert both[1:] == approx(ota.mrc_distance_bound(replace(UPLINK, alpha=1), **second))


def test_corollary_1_falls_at_a_linear_rate_to_its_floor():
    distances = ota.mrc_distance_bound(UPLINK, **THEOREM | {"rounds": 50, "local_steps": 1})
    floor = ota.mrc_distance_floor(UPLINK, learning_rate=0.1, convexity=2, gradient_energy=4)
    assert floor == approx((0.04 + 0.3 * 0.04 + 0.03) / 0.2)
    assert ota.mrc_loss_bound(distances, 6) == approx(3 * (0.8 ** np.arange(1, 51) * (10 - floor) + floor))


def test_proposition_1_term_by_term():
    q = 0.64
    growth = 0.36 / (4 * 0.15 * q) * (5 * 0.36 + 4 * 0.6 - 1) + 1
    constant = 0.075 * (12 / q - 2) + 0.36 / (2 * 4 * q) * ((0.36 + q / 2) * 8 + 16)  # L / 2 is 1
    first = 3 * growth + constant + 1
    assert ota.beamforming_loss_bound(**PROPOSITION) == approx([first, first * growth + constant + 2])


def test_proposition_1_scales_with_the_loss():
    """Ten times the loss at a tenth of the step is the same run. The published C_t fails this."""
    factors = {"h": 10, "initial_gap": 10, "smoothness": 10, "convexity": 10, "learning_rate": 0.1}
    factors |= {"gradient_variance": 100, "gradient_divergence": 100}
    scaled = PROPOSITION | {name: np.multiply(PROPOSITION[name], by) for name, by in factors.items()}
    assert ota.beamforming_loss_bound(**scaled) == approx(10 * ota.beamforming_loss_bound(**PROPOSITION))


def test_proposition_1_never_falls():
    slowest = PROPOSITION | {"h": np.zeros(9), "learning_rate": 0.025}
    assert ota.beamforming_loss_bound(
        **slowest | {"gradient_variance": 0, "gradient_divergence": 0}
    ) == approx(3)
    assert ota.beamforming_loss_bound(**PROPOSITION | {"h": np.zeros(1000)})[-1] == np.inf


@pytest.mark.parametrize("design", ["unbiased", "joint", "random"])
def test_proposition_1_lies_above_a_noisy_run(design):
    """All clients hold F = |theta|^2 / 2, so delta and mu are 0 and only the links' noise is left."""
    given, symbols, rng = arguments(INSTANCES[1]), 2000, stream(0, "proposition")
    beams = ota.design_beams(design, **given)
    copy_noise = given["downlink_noise"] / np.abs(given["downlink"].conj() @ beams.downlink) ** 2
    level = np.sqrt(beams.powers) @ np.abs(given["uplink"].conj() @ beams.uplink)
    model, gaps = np.zeros(symbols), []
    for _ in range(5):
        copies = model + np.sqrt(copy_noise)[:, None] * complex_normal(rng, 5, symbols)
        noise = np.sqrt(given["uplink_noise"]) / level * complex_normal(rng, symbols)
        model = beams.weights @ (0.95**2 * copies) + noise
        gaps.append(np.sum(np.abs(model) ** 2) / 2)
    constants = {"smoothness": 1, "convexity": 1, "gradient_variance": 0, "gradient_divergence": 0}
    h = np.full(5, symbols * beams.objective)
    assert np.all(
        gaps < ota.beamforming_loss_bound(h, initial_gap=0, learning_rate=0.05, local_steps=2, **constants)
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", 0.17),
        ("learning_rate", 0),
        ("learning_rate", [0.1] * 3),
        ("rounds", 0),
        ("rounds", 10**9),
        ("local_steps", 1.5),
        ("convexity", 0),
        ("gradient_energy", np.nan),
        ("heterogeneity", -1),
        ("initial_distance", "far"),
        ("initial_distance", [1, 2]),
    ],
)
def test_theorem_1_refuses_what_it_does_not_cover(name, value):
    with pytest.raises(ota.InputError, match=f"^{name}"):
        ota.mrc_distance_bound(UPLINK, **THEOREM | {name: value})


@pytest.mark.parametrize(("name", "value"), [("gamma", -1), ("clients", 0), ("alpha", 0), ("alpha", [1] * 3)])
def test_a_bad_uplink_is_named(name, value):
    with pytest.raises(ota.InputError, match=f"^{name}"):
        ota.mrc_distance_bound(replace(UPLINK, **{name: value}), **THEOREM)


@pytest.mark.parametrize(
    ("name", "value"),
    [("learning_rate", 0.024), ("learning_rate", 0.125), ("convexity", 3), ("h", []), ("h", [1, np.inf])],
)
def test_proposition_1_refuses_what_it_does_not_cover(name, value):
    with pytest.raises(ota.InputError, match=f"^{name}"):
        ota.beamforming_loss_bound(**PROPOSITION | {name: value})
