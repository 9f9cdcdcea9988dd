"""Several sums on the same resource elements."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from phy.units import ratio_db
from tests.link.support import bench, small, updates

FOURS = [list(range(start, start + 5)) for start in (0, 5, 10, 15)]
PAIRS = [[0, 1], [2, 3]]


def errors_db(result, rows, groups, weights=None):
    weights = torch.ones(len(rows)) if weights is None else torch.tensor(weights).float()
    means = [weights[group] @ rows[group] / weights[group].sum() for group in groups]
    return [
        ratio_db(float((got - mean).square().sum()), float(mean.square().sum()))
        for got, mean in zip(result.estimate, means, strict=True)
    ]


def test_four_groups_of_the_demo_take_the_symbols_of_one_sum():
    rows, config = updates(20, 13_610), ota.load_config("demo", {"uplink.scheme": "mmse"})
    with ota.open_link(config) as link:
        results = [link.aggregate(rows, groups=FOURS) for _ in range(3)]
        one = link.aggregate(rows)
    for result in results:
        assert max(errors_db(result, rows, FOURS)) <= -20
        assert result.metrics["sums_nmse_db"] == pytest.approx(errors_db(result, rows, FOURS), abs=0.01)
        assert result.metrics["uplink_symbols"] == one.metrics["uplink_symbols"]


@pytest.mark.parametrize("scheme", ["mrc", "local-mmse", "mmse", "aligned"])
@pytest.mark.parametrize(
    "world",
    [{}, {"channel.model": "taps"}, {"backend": "sionna-waveform", "channel.model": "taps"}],
    ids=["rayleigh", "taps", "waveform"],
)
def test_each_group_gets_its_own_weights_and_the_predicted_error(scheme, world):
    weights, trials = [1, 3, 2, 2], 12
    gains, measured, predicted = [], 0, 0
    with ota.open_link(small({"network.clients": 4, "uplink.scheme": scheme}, world)) as link:
        for trial in range(trials):
            rows = torch.randn(4, 4000, generator=torch.Generator().manual_seed(trial))
            result = link.aggregate(rows, weights, groups=PAIRS)
            gains.append((result.estimate @ torch.linalg.pinv(rows)).numpy())
            measured += float((result.estimate - result.target).square().sum())
            predicted += result.predicted_error
    due = np.array([[0.25, 0.75, 0, 0], [0, 0, 0.5, 0.5]])
    assert (abs(np.mean(gains, 0) - due) < 4 * np.std(gains, 0) / trials**0.5 + 0.02).all()
    assert abs(ratio_db(measured, predicted)) < 2


@pytest.mark.parametrize("scheme", ["mrc", "local-mmse", "mmse", "aligned"])
def test_groups_are_served_on_virtual_radios(scheme):
    rows = updates(4)
    with ota.open_link(bench({"backend": "usrp", "uplink.scheme": scheme})) as link:
        result = link.aggregate(rows, groups=PAIRS)
    own, other = errors_db(result, rows, PAIRS), errors_db(result, rows, PAIRS[::-1])
    assert np.less(own, other).all() and result.status == ["sent"] * 4
    assert result.metrics["sums_nmse_db"] == pytest.approx(own, abs=0.01)
    assert scheme in ("mrc", "local-mmse") or max(own) < -12


def test_a_group_hears_only_its_own_aps():
    """With one antenna each, neither AP can separate two clients. Together they can."""
    settings = {"network.clients": 2, "network.aps": 2, "network.antennas": 1, "uplink.scheme": "mmse"}
    config, rows = small(settings, {"network.side_m": 50}), torch.randn(2, 4000)
    with ota.open_link(config) as link:
        together = link.aggregate(rows, groups=[[0], [1]])
        apart = link.aggregate(rows, groups=[[0], [1]], aps=[[0], [1]])
    assert together.metrics["uplink_nmse_db"] < apart.metrics["uplink_nmse_db"] - 15


def test_groups_may_overlap_on_an_exact_link():
    rows, groups = updates(6), [[0, 1, 2], [2, 3]]
    with ota.open_link(small({"uplink.scheme": "ideal"})) as link:
        result = link.aggregate(rows, [1, 2, 3, 4, 5, 6], groups=groups)
    assert max(errors_db(result, rows, groups, [1, 2, 3, 4, 5, 6])) < -100
    assert [status == "sent" for status in result.status] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("settings", "given", "cause"),
    [
        ({}, {"groups": [[0], []]}, "group"),
        ({}, {"groups": [[0], [6]]}, "groups"),
        ({}, {"groups": PAIRS, "aps": [[0]]}, "aps"),
        ({}, {"aps": [[0]]}, "aps"),
        ({"uplink.scheme": "truncated-inversion"}, {"groups": PAIRS}, "several sums"),
        ({"uplink.codecs": [{"name": "sign"}]}, {"groups": PAIRS}, "codecs"),
        ({"uplink.scheme": "aligned"}, {"groups": [[0, 1], [1, 2]]}, "one group only"),
        ({"network.client_radios": 2}, {"groups": PAIRS}, "radio"),
    ],
)
def test_what_cannot_be_served_is_refused(settings, given, cause):
    with ota.open_link(small(settings)) as link, pytest.raises(ota.InputError, match=cause):
        link.aggregate(updates(6), **given)
