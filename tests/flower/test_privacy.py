"""Under `private`, nothing that a client computed goes round the codec, and a training has one account."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg

import otafl_hw as ota
from otafl_hw.flower import OverTheAir
from tests.flower.apps import IDEAL, NODES, LocalGrid, client_app, experiment, marking, network, record
from tests.link.test_private import PRIVATE, are_unrelated, vectors_in

MODEL = {"w": np.zeros(2000, np.float32)}


def private(strategy=None, **options):
    return OverTheAir(strategy or FedAvg(), experiment(IDEAL | {"uplink.codecs": [PRIVATE]}), **options)


def played(strategy, arrays=None, rounds=1, grid=None):
    """The last arrays, and the noisy vectors that the last epsilon stands for."""
    result = strategy.start(grid or LocalGrid(client_app(marking)), arrays or record(MODEL), rounds)
    return result.arrays, round(vectors_in(result.train_metrics_clientapp[rounds]["epsilon_local"]), 3)


def test_the_strategy_gets_only_the_noisy_mean_and_the_weights():
    seen = []

    class Watching(FedAvg):
        def aggregate_train(self, server_round, replies):
            seen.extend(each.content for each in replies)
            return super().aggregate_train(server_round, replies)

    def telling(message, context, call_next):
        reply = call_next(message, context)
        reply.content["notes"] = ConfigRecord({"first label": 7})
        return reply

    strategy, grid = private(Watching(), secret_seed=0), LocalGrid(client_app(marking, mods=[telling]))
    result = strategy.start(grid, record(MODEL | {"frozen": np.zeros(50), "sizes": np.arange(3)}), 1)
    assert len(seen) >= 4 and not result.evaluate_metrics_clientapp
    for content in seen:
        assert set(content) == {"arrays", "metrics"} and list(content["metrics"]) == ["num-examples"]
        assert content["arrays"]["w"].numpy().std() > 1 and content["arrays"]["frozen"].numpy().std() > 1
    assert not {"train_loss", "update_nmse_db"} & set(result.train_metrics_clientapp[1])
    assert strategy.link_metrics[0]["update_nmse_db"] is None


def test_an_integer_array_that_a_client_changes_is_refused():
    grid = LocalGrid(client_app(lambda index, arrays, _: arrays | {"counts": arrays["counts"] + index}))
    with pytest.raises(ota.InputError, match=r"changed the array 'counts'.*conceals"):
        played(private(), record(MODEL | {"counts": np.zeros(3, int)}), grid=grid)


def test_batchnorm_is_refused_before_any_client_trains():
    grid = LocalGrid(client_app(marking))
    with pytest.raises(ota.InputError, match="use GroupNorm"):
        played(private(), ArrayRecord(network().state_dict()), grid=grid)
    assert not grid.rounds


@pytest.mark.parametrize("options", [{}, {"secret_seed": 3}])
def test_a_second_wrapper_goes_on_counting_with_other_noise(options):
    first, _ = played(private(**options))
    second, vectors = played(private(**options), ArrayRecord(first.to_torch_state_dict()))
    assert vectors == 2 and are_unrelated(first["w"].numpy(), second["w"].numpy() - first["w"].numpy())
    assert played(private(**options), second, rounds=2)[1] == 4


def test_a_count_from_zero_is_announced(caplog):
    arrays, vectors = played(private())
    assert vectors == 1 and caplog.text.count("epsilon counts from zero") == 1
    played(private(), arrays)
    assert caplog.text.count("epsilon counts from zero") == 1


def test_a_file_keeps_each_nodes_account_whatever_the_model(tmp_path):
    path = tmp_path / "privacy.safetensors"
    played(private(account=path), rounds=2, grid=LocalGrid(client_app(marking, sizes=(0, 0, 0, 1))))
    strategy = private(account=path)
    assert played(strategy, grid=LocalGrid(client_app(marking), NODES[2:]))[1] == 3
    assert strategy.places == {NODES[2]: 2, NODES[3]: 3}
    with pytest.raises(ota.InputError, match="needs `private`"):
        OverTheAir(FedAvg(), experiment(), account=path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ota.InputError, match=r"privacy\.safetensors is damaged"):
        private(account=path)


def test_trainings_that_were_set_up_together_add_to_one_file(tmp_path):
    path = tmp_path / "privacy.safetensors"
    first, second = private(account=path), private(account=path)
    played(first, rounds=4)
    assert played(second)[1] == 5 and played(private(account=path))[1] == 6
    path.write_bytes(path.read_bytes()[:-16] + b"\1" * 16)
    with pytest.raises(ota.InputError, match="checksum"):
        private(account=path)
