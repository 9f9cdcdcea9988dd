"""A user's scheme is reported as it behaves, and its mistakes are named."""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
import pytest
import torch

import otafl_hw as ota
from tests.link.support import bench, small, updates


class InTurns(ota.Scheme):
    def __init__(self, *groups):
        self.groups = groups

    def send(self, transfer):
        return reduce(add, (ota.schemes.Mmse().send(transfer.among(np.array(each))) for each in self.groups))


@pytest.mark.parametrize("groups", [([3, 4, 5], [0, 1, 2]), ([0, 2, 4], [1, 3, 5]), ([4], [0, 1])])
def test_each_gain_is_its_own_clients_whatever_the_turns(groups):
    due = np.arange(1, 7) / 21
    with ota.open_link(small(), scheme=InTurns(*groups)) as link:
        result = link.aggregate(updates(6), due)
    assert result.weights == pytest.approx(due * np.isin(range(6), np.concatenate(groups)), abs=1e-6)


def test_a_prediction_for_some_clients_is_not_given_as_the_links():
    with ota.open_link(small(), scheme=InTurns([0, 1, 2])) as link:
        assert link.aggregate(updates(6)).metrics["predicted_nmse_db"] is None


@pytest.mark.parametrize("zero", [slice(None, -100), slice(100, None)])
def test_a_piece_of_zeros_hides_no_silent_client(zero):
    scheme, sent = InTurns([0, 1]), updates(4, 60_000)
    scheme.linear, sent[:, zero] = False, 0
    with ota.open_link(bench({"backend": "sionna"}), scheme=scheme) as link:
        result = link.aggregate(sent)
    assert result.metrics["missing_weight"] == 0.5
    assert result.weights == pytest.approx([0.25, 0.25, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"estimate": [1]}, "shape"), ({"mse": -1.0}, "0 or more"), ({"noise": np.ones(6)}, "one number")],
)
def test_a_wrong_outcome_is_named(wrong, message):
    class Wrong(ota.schemes.Ideal):
        def send(self, transfer):
            return replace(super().send(transfer), **wrong)

    with ota.open_link(small(), scheme=Wrong()) as link, pytest.raises(ota.InputError, match=message):
        link.aggregate(updates(6))


def test_an_estimate_of_nans_is_refused_and_not_called_exact():
    class Divides(ota.schemes.Ideal):
        def decode(self, values):
            return values * torch.nan

    with ota.open_link(small(), scheme=Divides()) as link, pytest.raises(ota.InputError, match="NaN"):
        link.aggregate(updates(6))


def test_a_scheme_draws_by_seed_and_round():
    class Drawing(ota.schemes.Mrc):
        def launch(self, transfer):
            transfer.log(drawn=transfer.rng.random())
            return super().launch(transfer)

    def draws():
        with ota.open_link(small(), scheme=Drawing()) as link:
            return [link.aggregate(updates(6)).metrics["drawn"] for _ in range(2)]

    first = draws()
    assert first == draws() and first[0] != first[1]


def test_aligned_with_another_launch_refuses_groups():
    with (
        ota.open_link(small({"uplink.scheme": "power-control"})) as link,
        pytest.raises(ota.InputError, match="PowerControl cannot take several sums"),
    ):
        link.aggregate(updates(6), groups=[[0, 1, 2], [3, 4, 5]])


def test_an_oracle_that_encodes_does_not_carry_what_it_has_not_encoded():
    class Signs(ota.schemes.Ideal):
        def encode(self, updates):
            return updates.sign()

    with ota.open_link(small(), scheme=Signs()) as link:
        notes = link.aggregate(updates(6), beside={"counts": updates(6)}).metrics["notes"]
    assert any("went by `mmse`" in note for note in notes)
