"""A strategy may use the weighted mean of the replies, and nothing else of their arrays."""

from functools import partial

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower

import otafl_hw as ota
from otafl_hw.flower import OverTheAir
from tests.flower.apps import SIZES, LocalGrid, client_app, experiment, marking, numbers, record

NEED_SINGLE_UPDATES = [
    flower.Krum,
    flower.MultiKrum,
    flower.Bulyan,
    flower.FedMedian,
    flower.FedTrimmedAvg,
    partial(flower.QFedAvg, 0.1),
    partial(flower.DifferentialPrivacyServerSideFixedClipping, flower.FedAvg(), 0.1, 1.0, 4),
    partial(flower.DifferentialPrivacyServerSideAdaptiveClipping, flower.FedAvg(), 0.1, 4),
    partial(flower.DifferentialPrivacyClientSideFixedClipping, flower.FedMedian(), 0.1, 1.0, 4),
]


def played(strategy, **app):
    grid = LocalGrid(client_app(marking, **app))
    result = OverTheAir(strategy, experiment()).start(grid, record({"w": np.ones(4, np.float32)}), 1)
    return result.arrays["w"].numpy()


class Own(flower.FedAvg):
    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def aggregate_train(self, server_round, replies):
        pairs = [(each.content["arrays"], each.content["metrics"]["num-examples"]) for each in replies]
        result = self.rule(pairs)
        return (record({"w": result}) if not hasattr(result, "keys") else result), None


def w(arrays):
    return numbers(arrays)["w"]


@pytest.mark.parametrize("make", NEED_SINGLE_UPDATES)
def test_flowers_own_are_refused_at_once_and_by_the_general_test_too(make, monkeypatch):
    with pytest.raises(ota.InputError, match="needs single clients' updates"):
        OverTheAir(make(), experiment())
    monkeypatch.setattr("otafl_hw.flower.strategy._REFUSED_AT_ONCE", ())
    with pytest.raises(ota.InputError, match="needs single clients' updates"):
        played(make())


RULES = {
    "equal weights": lambda pairs: sum(w(arrays) for arrays, _ in pairs) / 4,
    "all but one": lambda pairs: sum(w(arrays) * size for arrays, size in pairs[1:]) / 150,
    "the best client": lambda pairs: pairs[0][0],
    "a copy of it": lambda pairs: w(ArrayRecord(dict(pairs[0][0]))),
    "a maximum": lambda pairs: np.maximum(w(pairs[0][0]), w(pairs[1][0])),
    "squares": lambda pairs: sum(w(arrays) ** 2 * size for arrays, size in pairs),
    "a method": lambda pairs: w(pairs[0][0]).clip(0, 1),
    "torch": lambda pairs: pairs[0][0].to_torch_state_dict(),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_users_rule_that_needs_single_updates_is_refused(rule):
    with pytest.raises(ota.InputError, match="Own needs single clients' updates"):
        played(Own(RULES[rule]))


@pytest.mark.parametrize(
    "rule",
    [
        lambda pairs: sum(size * w(arrays) for arrays, size in pairs) / sum(SIZES),
        lambda pairs: 1 - sum((np.ones(4) - w(arrays)) * size / sum(SIZES) for arrays, size in pairs),
    ],
)
def test_a_users_own_weighted_mean_works(rule):
    np.testing.assert_allclose(played(Own(rule)), 1 + np.array(SIZES) / sum(SIZES), atol=1e-6)


def test_a_strategys_own_fault_is_not_taken_for_a_refusal():
    with pytest.raises(TypeError, match="NoneType"):
        played(Own(lambda pairs: None + 1))


def test_clipping_at_the_clients_works():
    inner = flower.FedAvg(weighted_by_key="rows", fraction_evaluate=0)
    strategy = flower.DifferentialPrivacyClientSideFixedClipping(inner, 0.0, 0.5, 4)
    mean = played(strategy, key="rows", mods=[fixedclipping_mod])
    np.testing.assert_allclose(mean, 1 + 0.5 * np.array(SIZES) / sum(SIZES), atol=1e-6)


def test_a_model_for_each_node_is_refused():
    class Personal(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for index, message in enumerate(super().configure_train(server_round, arrays, config, grid)):
                message.content = message.content.copy()
                message.content["arrays"] = record({"w": np.full(4, float(index))})
                yield message

    with pytest.raises(ota.InputError, match="the downlink is a broadcast"):
        played(Personal())
