import importlib
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedProx, FedYogi
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import otafl_hw as ota
from otafl_hw.flower import OverTheAir
from otafl_hw.flower.layout import ArrayLayout, moved
from otafl_hw.round.link import Link
from otafl_hw.round.server import Round
from tests.flower.apps import (
    IDEAL,
    NODES,
    NOISY_COPIES,
    SIZES,
    LocalGrid,
    client_app,
    experiment,
    learning,
    marking,
    network,
    numbers,
    record,
)

SHARES = np.array(SIZES) / sum(SIZES)


def air(settings=IDEAL, strategy=None, **options):
    return OverTheAir(strategy or FedAvg(fraction_evaluate=0), experiment(settings), **options)


def marked(strategy, grid=None, rounds=1, start=0.0, length=4):
    initial = record({"w": np.full(length, start, np.float32)})
    result = strategy.start(grid or LocalGrid(client_app(marking)), initial, rounds)
    return numbers(result.arrays).get("w"), result.train_metrics_clientapp[rounds]


def trained(strategy, rounds=3, app=None, initial=None):
    initial = initial or ArrayRecord(network().state_dict())
    return strategy.start(LocalGrid(app or client_app(learning)), initial, num_rounds=rounds)


@pytest.mark.parametrize(
    "make",
    [
        FedAvg,
        partial(FedAvg, fraction_train=0.5),
        partial(FedAdam, eta=0.01),
        partial(FedProx, proximal_mu=2.0),
        partial(FedAvgM, server_momentum=0.5),
        FedYogi,
    ],
)
def test_on_the_ideal_link_it_equals_the_strategy_alone(make):
    alone, wrapped = trained(make()), trained(air(strategy=make()))
    assert list(wrapped.arrays) == list(alone.arrays)
    for name, wanted in numbers(alone.arrays).items():
        np.testing.assert_allclose(wrapped.arrays[name].numpy(), wanted, rtol=0, atol=1e-6, strict=True)
    assert wrapped.evaluate_metrics_clientapp == alone.evaluate_metrics_clientapp
    for number, metrics in alone.train_metrics_clientapp.items():
        assert wrapped.train_metrics_clientapp[number]["train_loss"] == pytest.approx(metrics["train_loss"])


def test_fedadam_at_its_default_step_is_equal_too(request):
    """In float64, since that step magnifies float32's rounding until the order of replies matters by 2e-6."""
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)
    alone, wrapped = trained(FedAdam()), trained(air(strategy=FedAdam()))
    for name, wanted in numbers(alone.arrays).items():
        np.testing.assert_allclose(wrapped.arrays[name].numpy(), wanted, rtol=0, atol=1e-7, strict=True)


def test_fedprox_holds_the_clients_back_on_a_noisy_link():
    start, settings = network().state_dict()["3.weight"].numpy(), {"uplink.scheme": "aligned"}
    free, held = (
        np.linalg.norm(trained(air(settings, FedProx(proximal_mu=mu)), 1).arrays["3.weight"].numpy() - start)
        for mu in (0.0, 8.0)
    )
    assert held < 0.5 * free


def test_the_strategy_gets_the_links_own_sum_under_its_own_key():
    strategy = air({}, FedAvg(weighted_by_key="rows", fraction_evaluate=0))
    mean, metrics = marked(strategy, LocalGrid(client_app(marking, key="rows")), length=64)
    with ota.open_link(experiment({}), size=64) as link:
        link.broadcast(np.zeros(64))
        wanted = link.aggregate(np.eye(4, 64), SIZES)
    np.testing.assert_allclose(mean, wanted.estimate, atol=1e-6)
    assert -60 < metrics["uplink_nmse_db"] == pytest.approx(wanted.metrics["uplink_nmse_db"], abs=1e-3)
    assert metrics["airtime_s"] == wanted.metrics["airtime_s"] > 0
    assert strategy.link_metrics[0]["intended_weights"] == pytest.approx(SHARES)


def test_nodes_keep_their_places_whatever_the_sampling_and_the_order():
    seen = []

    class Watching(ota.Codec):
        def encode(self, update, client):
            seen.append((client.index, int(update.argmax()), client.size))
            return update

    strategy = air(strategy=FedAvg(fraction_train=0.5, fraction_evaluate=0), codecs=[Watching()])
    marked(strategy, rounds=8)
    assert len(seen) == 16 and set(seen) == {(index, index, SIZES[index]) for index in range(4)}
    assert strategy.places == {node: index for index, node in enumerate(NODES)}


def test_a_late_node_takes_the_next_place_and_one_too_many_is_refused():
    strategy, grid = air(), LocalGrid(client_app(marking), NODES[:3])
    marked(strategy, grid)
    grid.nodes = [5, *NODES[1:3]]
    marked(strategy, grid)
    assert strategy.places == {NODES[0]: 0, NODES[1]: 1, NODES[2]: 2, 5: 3}
    grid.nodes.append(6)
    with pytest.raises(ota.InputError, match=r"network\.clients is 4, but Flower has had 5 nodes"):
        marked(strategy, grid)


def test_each_client_has_its_own_copy_and_only_its_change_comes_back():
    grid = LocalGrid(client_app(marking))
    mean, metrics = marked(air(NOISY_COPIES), grid, start=1, length=200)
    errors = np.array([grid.rounds[0][index]["w"] - 1 for index in range(4)])
    assert len(np.unique(errors[:, 0])) == 4 and abs(SHARES @ errors).max() > 1e-3
    worst_db = 10 * np.log10((errors**2).mean(1).max())
    assert metrics["downlink_nmse_db"] == pytest.approx(worst_db, abs=0.01)
    np.testing.assert_allclose(mean, 1 + np.pad(SHARES, (0, 196)), atol=1e-6)


@pytest.mark.parametrize("fault", ["failing", "silent"])
def test_a_node_that_is_lost_counts_as_missing_weight(fault):
    strategy, grid = air(), LocalGrid(client_app(marking))
    marked(strategy, grid)
    getattr(grid, fault).add(2)
    mean, metrics = marked(strategy, grid)
    np.testing.assert_allclose(mean, np.array([10, 20, 0, 90]) / 120, atol=1e-6)
    assert metrics["missing_weight"] == pytest.approx(SHARES[2]) and "uplink_nmse_db" not in metrics
    assert "did not reply" in strategy.link_metrics[-1]["client_status"][2]
    getattr(grid, fault).update(range(4))
    mean, metrics = marked(strategy, grid)
    assert mean is None and metrics["missing_weight"] == 1


def test_a_lost_node_leaves_the_others_on_its_radio_in_the_sum():
    strategy, grid = air(IDEAL | {"network.client_radios": 2}), LocalGrid(client_app(marking))
    np.testing.assert_allclose(marked(strategy, grid)[0], SHARES, atol=1e-6)
    grid.failing.add(2)
    np.testing.assert_allclose(marked(strategy, grid)[0], np.array([10, 20, 0, 90]) / 120, atol=1e-6)


def test_a_client_that_the_downlink_missed_does_not_train(monkeypatch):
    def missing_one(round, *arguments, broadcast=Round.broadcast):
        round.air.reached[1] = False
        return broadcast(round, *arguments)

    monkeypatch.setattr(Round, "broadcast", missing_one)
    grid = LocalGrid(client_app(marking))
    mean, metrics = marked(air(NOISY_COPIES), grid, start=1)
    np.testing.assert_allclose(mean, 1 + np.array([10, 0, 40, 90]) / 140, atol=1e-6)
    assert sorted(grid.rounds[0]) == [0, 2, 3] and metrics["missing_weight"] == pytest.approx(0.25)


def test_a_reply_that_is_not_in_the_sum_reaches_the_strategy_as_a_failure():
    counting = FedAvg(train_metrics_aggr_fn=lambda replies, key: MetricRecord({"attempts": len(replies)}))
    mean, metrics = marked(air(strategy=counting), LocalGrid(client_app(marking, sizes=(1, 0, 1, 2))))
    np.testing.assert_allclose(mean, [0.25, 0, 0.25, 0.5], atol=1e-6)
    assert (metrics["attempts"], metrics["link_attempts"]) == (3, 1)


def test_types_are_kept_and_integers_stay_off_the_air():
    kinds = ("float16", "float32", "float64", "complex64", "int64")
    model = {kind: np.full((5, 2), 3 + (1j if "complex" in kind else 0), kind) for kind in kinds}
    grid = LocalGrid(client_app(lambda index, arrays, _: {k: v + index for k, v in arrays.items()}))
    result = air(NOISY_COPIES).start(grid, record(model), 2)
    for kind in kinds:
        assert grid.rounds[0][1][kind].dtype == kind
        np.testing.assert_allclose(
            result.arrays[kind].numpy(), model[kind] + 2 * SHARES @ range(4), rtol=3e-3
        )
    assert [each.dtype for each in result.arrays.values()] == [*kinds[:4], "float64"]  # as FedAvg leaves them
    for copies in grid.rounds:
        assert (copies[0]["int64"] == copies[1]["int64"]).all()
        assert (copies[0]["float64"] != copies[1]["float64"]).all()


@given(
    st.lists(
        arrays.arrays(st.sampled_from("fdFD"), arrays.array_shapes(min_dims=0), elements=st.integers(-9, 0)),
        min_size=1,
        max_size=6,
    )
)
def test_packing_gives_the_arrays_back(values):
    model = {
        f"a{index}": each * (1 + 2j if each.dtype.kind == "c" else 1) for index, each in enumerate(values)
    }
    model = {name: np.asarray(each) for name, each in model.items()}
    part = ArrayLayout(model).weights
    for name, each in part.split(part.read(model)).items():
        again = moved(np.zeros_like(model[name]), each, model[name].dtype)
        np.testing.assert_array_equal(again, model[name], strict=True)


@pytest.mark.parametrize("named", [True, False])
def test_large_statistics_do_not_swamp_the_weights(named):
    state = network().state_dict()
    initial = ArrayRecord(state if named else [each.numpy() for each in state.values()])
    app, settings = client_app(partial(learning, input_scale=300)), {"uplink.scheme": "aligned"}
    exact, noisy = (trained(each, 1, app, initial) for each in (FedAvg(), air(settings)))
    start, wanted, got = (each.to_numpy_ndarrays() for each in (initial, exact.arrays, noisy.arrays))
    assert wanted[4].min() > 1e3
    for place in (0, 4, 6):
        assert np.linalg.norm(got[place] - wanted[place]) < 0.1 * np.linalg.norm(wanted[place] - start[place])
    assert noisy.train_metrics_clientapp[1]["statistics_nmse_db"] < -20


def test_noise_makes_no_variance_negative():
    model = {"w": np.ones(4, np.float32), "bn.running_var": np.float32([1] + [1e-9] * 50)}
    grid = LocalGrid(client_app(lambda index, arrays, _: {k: v * 0.9 for k, v in arrays.items()}))
    result = air(NOISY_COPIES | {"uplink.scheme": "mrc"}).start(grid, record(model), 1)
    for each in (numbers(result.arrays), *grid.rounds[0].values()):
        assert each["bn.running_var"].min() > 0


def test_the_files_codecs_run_and_remember_from_one_start_to_the_next(tmp_path):
    (tmp_path / "experiment.yaml").write_text(
        "network: {clients: 4}\nuplink: {scheme: ideal, codecs: [{name: low-rank, options: {rank: 1}}]}"
    )
    whole, halves = (OverTheAir(FedAvg(), str(tmp_path / "experiment.yaml")) for _ in range(2))
    wanted, got = trained(whole, 2), trained(halves, 1, initial=trained(halves, 1).arrays)
    np.testing.assert_allclose(got.arrays["0.weight"].numpy(), wanted.arrays["0.weight"].numpy(), atol=1e-6)
    assert wanted.train_metrics_clientapp[1]["update_nmse_db"] > -20


def test_a_reply_of_another_shape_is_refused_by_name():
    app = client_app(lambda index, arrays, _: {"w": arrays["w"][: 3 if index == 2 else 4]})
    with pytest.raises(ota.InputError, match=r"node 11: the array 'w' is \(3,\)"):
        marked(air(), LocalGrid(app))


@pytest.mark.parametrize("fault", [None, KeyboardInterrupt, ValueError])
def test_an_apps_own_start_runs_and_the_link_is_closed_however_it_ends(fault, monkeypatch):
    class Own(FedAvg):
        def start(self, *arguments):
            self.result = super().start(*arguments)
            if fault:
                raise fault
            return self.result

    closed, inner = [], Own()
    monkeypatch.setattr(Link, "close", lambda link: closed.append(link))
    strategy = air(strategy=inner)
    if fault:
        with pytest.raises(fault):
            marked(strategy)
    else:
        marked(strategy)
    assert len(closed) == 1 and "uplink_nmse_db" in strategy.result.train_metrics_clientapp[1]
    assert inner.aggregate_train.__self__ is inner


def test_a_setting_made_after_wrapping_reaches_the_strategy():
    strategy, grid = air(), LocalGrid(client_app(marking))
    strategy.fraction_train = 0.5
    marked(strategy, grid)
    assert len(grid.rounds[0]) == 2 and strategy.strategy.fraction_train == 0.5


def test_a_loop_of_ones_own():
    grid, initial = LocalGrid(client_app(marking)), record({"w": np.zeros(4, np.float32)})
    with air() as strategy:
        replies = grid.send_and_receive(strategy.configure_train(1, initial, ConfigRecord(), grid))
        mean, _ = strategy.aggregate_train(1, replies)
    np.testing.assert_allclose(mean["w"].numpy(), SHARES, atol=1e-6)


def test_a_round_on_virtual_radios():
    before = set(psutil.Process().children())
    config = ota.load_config("virtual-lab", {"network.clients": 2, "network.aps": 1})
    grid = LocalGrid(client_app(learning), NODES[:2])
    result = OverTheAir(FedAvg(), config).start(grid, ArrayRecord(network().state_dict()), 1)
    metrics = result.train_metrics_clientapp[1]
    assert -60 < metrics["uplink_nmse_db"] < -15 and -60 < metrics["downlink_nmse_db"] < -15
    assert metrics["link_time_s"] > 0 and set(psutil.Process().children()) <= before


def test_the_example_app_learns(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "flower")
    client, server = (importlib.import_module(f"digits.{side}_app") for side in ("client", "server"))
    scores, evaluate = [], server.evaluate
    monkeypatch.setattr(server, "evaluate", lambda *arguments: scores.append(evaluate(*arguments)))
    settings = {"num-server-rounds": 5, "learning-rate": 0.1}
    server.app(LocalGrid(client.app, run_config=settings), Context(1, 1, {}, RecordDict(), settings))
    assert scores[0]["accuracy"] < 0.3 and scores[-1]["accuracy"] > 0.85


def test_without_the_extra_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    with pytest.raises(ImportError, match=r"otafl-hw\[flower\]"):
        importlib.reload(sys.modules["otafl_hw.flower"])
