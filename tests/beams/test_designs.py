import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import minimize

import otafl_hw as ota
from phy.beams import downlink_beam, joint_beams, objective, uplink_beam
from phy.streams import complex_normal, stream
from tests.beams.cases import INSTANCES, arguments, cell_free, joined, rayleigh, to_h

DESIGNS = ("unbiased", "joint", "separate", "random")
each_case = pytest.mark.parametrize("case", INSTANCES, ids=lambda case: case["name"])


def gains(h, w):
    return np.abs(np.einsum("...ka,...a->...k", h.conj(), w)) ** 2


def ap_powers(w, aps):
    return (np.abs(w) ** 2).reshape(-1, aps, w.shape[-1] // aps).sum(-1).mean(0)


def bracket(given, w_down, w_up, powers):
    arrivals = np.sqrt(powers * gains(given["uplink"], w_up))
    copy_noise = given["downlink_noise"] / gains(given["downlink"], w_down)
    level = arrivals.sum()
    return objective(arrivals / level, copy_noise, given["uplink_noise"] / level**2, given["drift_weight"])


def assert_limits(beams, given):
    assert np.all(ap_powers(beams.downlink, given.get("aps", 1)) <= given["downlink_budget"] * (1 + 1e-9))
    assert np.all(np.atleast_2d(beams.powers).mean(0) <= given["uplink_budget"] * (1 + 1e-9))
    assert beams.powers.min() >= 0
    assert np.linalg.norm(beams.uplink, axis=-1) == approx(1)


def problem(h, **changes):
    noises = {"uplink_noise": 6e-15, "downlink_noise": 2.5e-13}
    return {"uplink": h, "downlink": h, "uplink_budget": 200, "downlink_budget": 7e4} | noises | changes


@each_case
def test_h_at_the_stored_points(case):
    expected = case["expected"]
    points = {"H_at_point": case["point"], "H_best": expected["best_point"], "H_sdu": expected["sdu_point"]}
    for name, point in points.items():
        value = bracket(arguments(case), joined(point, "w_dl"), joined(point, "w_ul"), np.array(point["p"]))
        assert to_h(case, value) == approx(expected[name], rel=1e-9)


def test_a_silent_client_adds_nothing_to_the_objective():
    assert objective(np.array([1.0, 0]), np.array([2.0, np.inf]), 6.0, 0.25) == 0.25 * 2 + 2 + 3


@each_case
@pytest.mark.parametrize(
    ("design", "name", "margin"), [("joint", "H_best", 1.05), ("unbiased", "H_unbiased", 1.02)]
)
def test_designs_reach_the_best_known_h(case, design, name, margin):
    given, expected = arguments(case), case["expected"]
    beams = ota.design_beams(design, **given)
    assert_limits(beams, given)
    assert beams.objective == approx(bracket(given, beams.downlink, beams.uplink, beams.powers))
    assert expected["H_lower_bound"] <= to_h(case, beams.objective) <= margin * expected[name]


@each_case
def test_joint_silences_the_clients_that_the_best_point_does(case):
    beams = ota.design_beams("joint", **arguments(case))
    silent = np.flatnonzero(np.array(case["expected"]["best_point"]["p"]) < 1e-9)
    assert beams.silenced == tuple(silent)
    assert not beams.powers[silent].any()
    assert beams.effective_clients == approx(case["expected"]["k_eff_best"], rel=0.01)


@each_case
def test_separate_maximises_each_links_snr(case):
    given, expected = arguments(case), case["expected"]
    beams = ota.design_beams("separate", **given)
    assert_limits(beams, given)
    assert beams.powers == approx(given["uplink_budget"])
    assert gains(given["downlink"], beams.downlink).min() > 0.98 * expected["sdu_min_dl_gain"]
    assert np.sqrt(beams.powers * gains(given["uplink"], beams.uplink)).sum() > 0.999 * expected["sdu_S"]


@each_case
def test_random_beams_have_the_stored_median(case):
    given = arguments(case)
    given["uplink"] = given["downlink"] = np.tile(given["uplink"], (4000, 1, 1))
    below = to_h(case, ota.design_beams("random", **given).objective) < case["expected"]["H_rbf_median"]
    assert below.mean() == approx(0.5, abs=4 * 0.5 * np.sqrt(1 / 4000 + 1 / 1001))


@pytest.mark.parametrize("design", DESIGNS)
def test_only_random_depends_on_the_seed(design):
    given = arguments(INSTANCES[1])
    first, again, other = (ota.design_beams(design, **given, seed=seed).downlink for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert np.array_equal(first, other) == (design != "random")


@pytest.mark.parametrize("design", DESIGNS)
def test_units_do_not_matter(design):
    given = arguments(INSTANCES[2])
    scaled = given | {name: given[name] * 1e12 for name in ("uplink", "downlink")}
    scaled |= {name: given[name] * 1e24 for name in ("uplink_noise", "downlink_noise")}
    first, second = (ota.design_beams(design, **each) for each in (given, scaled))
    assert second.weights == approx(first.weights, abs=1e-3)
    if design == "separate":  # the max-min beam leaves the gains of the strong clients free, and H with them
        least = [abs(given["downlink"].conj() @ each.downlink).min() for each in (first, second)]
        assert least[1] == approx(least[0], rel=1e-3)
    else:
        assert second.objective == approx(first.objective, rel=1e-3)


@given(
    design=st.sampled_from(DESIGNS),
    bands=st.sampled_from([1, 2, 17]),
    clients=st.integers(1, 6),
    aps=st.integers(1, 3),
    antennas=st.integers(1, 2),
    spread_db=st.sampled_from([0, 60, 140]),
    seed=st.integers(0, 99),
)
def test_every_design_keeps_its_limits(design, bands, clients, aps, antennas, spread_db, seed):
    rng = stream(seed, "limits")
    up, down = (rayleigh(rng, bands, clients, aps * antennas, spread_db) for _ in range(2))
    weights = rng.uniform(1, 9, clients)
    given = problem(up, downlink=down, uplink_budget=rng.uniform(1, 300, clients), aps=aps, weights=weights)
    beams = ota.design_beams(design, **given)
    assert_limits(beams, given)
    assert beams.objective.shape == (bands,) and np.isfinite(beams.objective).all()
    if design == "unbiased":
        assert beams.weights == approx(np.tile(weights / weights.sum(), (bands, 1)), rel=1e-9)


AWKWARD = {
    "orthogonal": np.diag([1, 1e-1, 1e-2, 1e-4]),
    "identical": np.ones((3, 4)),
    "opposite": np.array([[1, 1, 0, 0], [-1, -1, 0, 0], [1, -1, 0, 0]]),
    "one AP each": np.array([[1, 1j, 0, 0], [0, 0, 1e-3, 0]]),
    "one client": np.array([[1j, 0, 0, 0]]),
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("name", AWKWARD)
def test_exact_zeros_and_symmetry_leave_no_client_in_a_null(design, name):
    given = problem(1e-7 * AWKWARD[name], aps=2)
    beams = ota.design_beams(design, **given)
    assert_limits(beams, given)
    assert 0 < beams.objective < 1e9


@pytest.mark.parametrize("bands", [1, 3, 20])
def test_unbiased_beams_equal_the_closed_form_on_orthogonal_channels(bands):
    """Each client has its own antenna, and Cauchy-Schwarz gives the best split of the power."""
    rng = stream(0, "orthogonal")
    strengths = 1e-14 * rng.exponential(size=(bands, 4)) * [1, 1e2, 1e4, 1e6]
    h = np.sqrt(strengths)[..., None] * np.eye(4)
    weights, budgets = np.array([0.1, 0.2, 0.3, 0.4]), np.array([1.0, 2, 3, 4])
    roots = np.sqrt(weights / strengths)

    cost = np.sum(weights / gains(h, downlink_beam("unbiased", h, weights, 5, 1, rng)))
    assert cost == approx(roots.sum() ** 2 / (5 * bands), rel=0.01)
    cost = np.sum(weights / gains(h, downlink_beam("unbiased", h, weights, 5, 2, rng)))
    assert cost == approx((roots[:, :2].sum() ** 2 + roots[:, 2:].sum() ** 2) / (5 * bands), rel=0.01)

    w, powers = uplink_beam("unbiased", h, weights, budgets, rng)
    noise = np.mean(weights**2 / (powers * gains(h, w)))
    assert noise == approx(np.sum(np.mean(weights / np.sqrt(strengths * budgets), 0) ** 2), rel=0.01)


def least_by_slsqp(loss, slack, shape, rng):
    """The lowest loss that SLSQP finds from several starts, over complex arrays with slack >= 0."""

    def of_reals(function):
        return lambda x: function(np.ascontiguousarray(x).view(complex).reshape(shape))

    limit = {"type": "ineq", "fun": of_reals(slack)}
    starts = rng.standard_normal((8, 2 * np.prod(shape)))
    results = (minimize(of_reals(loss), x, method="SLSQP", constraints=limit) for x in starts)
    return min(result.fun for result in results if result.success)


@pytest.mark.parametrize("bands", [1, 3])
def test_unbiased_beams_match_a_general_solver_with_more_clients_than_antennas(bands):
    rng = stream(bands, "solver")
    h, ones = 1e7 * rayleigh(rng, bands, 8, 4), np.ones(8)

    def costs(w):
        return np.mean(1 / gains(h, w), 0)

    least = least_by_slsqp(lambda w: np.log(costs(w).sum()), lambda w: 1 - ap_powers(w, 2), (bands, 4), rng)
    assert costs(downlink_beam("unbiased", h, ones, 1, 2, rng)).sum() < 1.05 * np.exp(least)

    # With the beam scaled by 1 / S, the noise is its squared norm and a client's power is its cost.
    least = least_by_slsqp(lambda w: ap_powers(w, 1)[0], lambda w: -np.log(costs(w)), (bands, 4), rng)
    w, powers = uplink_beam("unbiased", h, ones, ones, rng)
    assert np.mean(1 / (powers * gains(h, w))) < 1.05 * least


@pytest.mark.parametrize(
    ("network", "aps"), [(lambda rng: rayleigh(rng, 16, 8, 4), 2), (lambda rng: cell_free(rng, 4), 25)]
)
def test_one_design_over_all_bands_beats_one_for_each(network, aps):
    rng = stream(0, "bands")
    h = network(rng)
    ones = np.ones(h.shape[1])

    def noises(h):
        w, powers = uplink_beam("unbiased", h, ones, ones, rng)
        w_down = downlink_beam("unbiased", h, ones, 1, aps, rng)
        return np.mean(1 / (powers * gains(h, w))), np.mean(1 / gains(h, w_down))

    assert np.all(noises(h) < np.mean([noises(band[None]) for band in h], 0))


@pytest.mark.parametrize("bands", [1, 20])
def test_a_client_without_a_limit_keeps_its_weight_and_costs_the_others_nothing(bands):
    rng = stream(0, "unlimited")
    h, weights = rayleigh(rng, bands, 4, 4), np.full(4, 0.25)
    h[:, 0] *= 1e-4
    w, powers = uplink_beam("unbiased", h, weights, np.array([np.inf, 1, 1, 1]), rng)
    levels = powers * gains(h, w)
    assert levels / levels[:, :1] == approx(1)
    w, powers = uplink_beam("unbiased", h[:, 1:], weights[1:], np.ones(3), rng)
    assert np.mean(1 / levels) == approx(np.mean(1 / (powers * gains(h[:, 1:], w))), rel=0.03)


@pytest.mark.parametrize("design", ["joint", "separate", "random"])
def test_full_power_is_finite_for_a_client_without_a_limit(design):
    given = problem(rayleigh(stream(0, "unlimited"), 1, 3, 4)[0], uplink_budget=[np.inf, 1, 2])
    assert ota.design_beams(design, **given).powers.max() == approx(2)


def test_joint_solves_each_band_as_if_alone():
    h = complex_normal(stream(0, "bands"), 3, 5, 4)
    rest = (1.0, 1.0, np.ones(5), 1.0, 0.25, 2)
    together = joint_beams(h, h, *rest).powers
    assert together[1] == approx(joint_beams(h[1:2], h[1:2], *rest).powers[0], abs=1e-3)


@pytest.mark.parametrize("link", ["uplink", "downlink"])
def test_a_client_without_a_channel_is_named(link):
    given = arguments(INSTANCES[1])
    given[link][3] = 0
    for design in ("unbiased", "separate", "random"):
        with pytest.raises(ota.InputError, match=f"^{link}: the channel of client 3 is zero"):
            ota.design_beams(design, **given)
    for beams in (
        ota.design_beams("joint", **given),
        ota.design_beams("unbiased", **given, weights=[1, 1, 1, 0, 1]),
    ):
        assert 3 in beams.silenced and beams.powers[3] == 0
        assert np.isfinite(beams.objective)
    with pytest.raises(ota.InputError, match="no client has a channel"):
        ota.design_beams("joint", **given | {link: np.zeros((5, 8))})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("design", "best"),
        ("uplink", np.ones(2)),
        ("uplink", np.ones((3, 3))),
        ("uplink", np.ones((0, 2))),
        ("uplink", [[1, 2], [3]]),
        ("uplink", np.broadcast_to(1.0, (2**13, 2**12))),
        ("downlink", np.full((3, 2), np.nan)),
        ("downlink", np.full((3, 2), 1e200)),
        ("downlink", None),
        ("downlink", np.broadcast_to(1.0, (2**20, 1, 1))),
        ("uplink_noise", 0),
        ("uplink_noise", [1, 1, 1]),
        ("downlink_noise", -1),
        ("downlink_noise", "1e-13"),
        ("uplink_budget", [1, 2]),
        ("uplink_budget", np.inf),
        ("uplink_budget", [1, 0, 1]),
        ("downlink_budget", np.inf),
        ("downlink_budget", 1j),
        ("drift_weight", np.nan),
        ("weights", [0, 0, 0]),
        ("weights", [1, -1, 1]),
        ("aps", 3),
        ("aps", 0),
        ("aps", 1.5),
        ("seed", None),
    ],
)
def test_bad_input_is_named(name, value):
    with pytest.raises(ota.InputError, match=f"^{name}"):
        ota.design_beams(**{"design": "joint"} | arguments(INSTANCES[0]) | {name: value})
