"""A strategy may use the weighted mean of the replies, and nothing else of their arrays."""

import threading
import time
from functools import partial

import numpy as np
import pytest
from flwr.app import ArrayRecord, MetricRecord
from flwr.clientapp.mod import fixedclipping_mod
from flwr.server import strategy as older
from flwr.server.strategy.aggregate import aggregate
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
    monkeypatch.setattr("otafl_hw.flower.trial.REFUSED_AT_ONCE", ())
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
    "torch": lambda pairs: ArrayRecord(pairs[0][0].to_torch_state_dict()),
    "a median": lambda pairs: np.median([w(arrays) for arrays, _ in pairs], 0),
    "clipping that this round does not reach": lambda pairs: sum(
        w(arrays).clip(-10, 10) * size / sum(SIZES) for arrays, size in pairs
    ),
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
        lambda pairs: aggregate([([w(arrays)], size) for arrays, size in pairs])[0],
        lambda pairs: np.average([w(arrays) for arrays, _ in pairs], 0, [size for _, size in pairs]),
        lambda pairs: sum(arrays.to_torch_state_dict()["w"] * size / 160 for arrays, size in pairs).numpy(),
    ],
)
def test_a_users_own_weighted_mean_works(rule):
    np.testing.assert_allclose(played(Own(rule)), 1 + np.array(SIZES) / sum(SIZES), atol=1e-6)


def test_a_rule_is_tried_again_once_the_weights_differ():
    strategy = OverTheAir(Own(RULES["equal weights"]), experiment())
    initial = record({"w": np.ones(4, np.float32)})
    result = strategy.start(LocalGrid(client_app(marking, sizes=[5] * 4)), initial, 1)
    np.testing.assert_allclose(w(result.arrays), 1.25)
    with pytest.raises(ota.InputError, match="needs single clients' updates for its array 'w'"):
        strategy.start(LocalGrid(client_app(marking)), initial, 1)


def test_a_metric_of_single_updates_is_refused():
    class Drift(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            spread = float(np.std([w(each.content["arrays"]) for each in replies], 0).sum())
            return super().aggregate_train(server_round, replies)[0], MetricRecord({"drift": spread})

    with pytest.raises(ota.InputError, match="for its metric 'drift'"):
        played(Drift())


def test_the_trial_leaves_no_trace_and_bears_noise_clocks_and_locks():
    class Busy(flower.FedAvgM):
        def __init__(self):
            super().__init__(server_momentum=0.5)
            self.lock, self.draws = threading.Lock(), []

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            self.draws.append(np.random.random())
            metrics["clock"] = time.perf_counter_ns() - began
            return record({"w": w(arrays) + 1e3 * self.draws[-1]}), metrics

    began, alone, wrapped = time.perf_counter_ns(), Busy(), Busy()
    np.random.seed(0)
    wanted = alone.start(LocalGrid(client_app(marking)), record({"w": np.ones(4, np.float32)}), 1)
    np.random.seed(0)
    np.testing.assert_allclose(played(wrapped), w(wanted.arrays), rtol=1e-6)
    assert wrapped.draws == alone.draws


def test_flowers_older_interface_is_named():
    with pytest.raises(ota.InputError, match=r"older interface, flwr\.server\.strategy"):
        OverTheAir(older.FedAvg(), experiment())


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
