"""Arrays get their scales by their sizes, whatever their names, and constant ones stay off the air."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

import otafl_hw as ota
from otafl_hw.flower import OverTheAir
from tests.flower.apps import IDEAL, LocalGrid, client_app, experiment, numbers, record

RADIO = {"uplink.scheme": "aligned", "downlink.scheme": "multicast", "network.side_m": 200}
RNG = np.random.default_rng(0)
KERNEL, STEP = (scale * RNG.standard_normal((30, 16), np.float32) for scale in (0.2, 0.01))


def played(model, train, settings=RADIO, rounds=2):
    """The last model, each round's copies, and the link's figures. train: from arrays and the round to changes."""

    def changed(index, arrays, config):
        changes = train(arrays, config["server-round"])
        return arrays | {name: arrays[name] + each for name, each in changes.items()}

    strategy, grid = (
        OverTheAir(FedAvg(fraction_evaluate=0), experiment(settings)),
        LocalGrid(client_app(changed)),
    )
    return numbers(strategy.start(grid, record(model), rounds).arrays), grid.rounds, strategy.link_metrics


def error_db(got, wanted):
    return 10 * np.log10(np.sum((got - wanted) ** 2) / np.sum(wanted**2))


@pytest.mark.parametrize("payload", ["differences", "models"])
@pytest.mark.parametrize("size", [30, 5000])
def test_a_large_array_of_any_name_and_length_does_not_swamp_the_kernel(size, payload):
    def errors(model, step):
        last, copies, figures = played(model, lambda *_: step, RADIO | {"uplink.payload": payload})
        return (
            error_db(last["1"] - KERNEL, 2 * STEP),
            error_db(copies[1][0]["1"], KERNEL + STEP),
            last,
            figures,
        )

    large = 1e3 * np.random.default_rng(1).standard_normal(size, np.float32)
    alone = errors({"1": KERNEL}, {"1": STEP})
    up_db, down_db, last, figures = errors({"0": large, "1": KERNEL}, {"0": large, "1": STEP})
    assert up_db < alone[0] + 3 and down_db < alone[1] + 3
    assert error_db(last["0"], 3 * large) < -20 and "a sum of their own" in figures[0]["notes"][0]


def test_large_arrays_do_not_swamp_each_other():
    model = {"kernel": KERNEL, "large": 1e4 * KERNEL[:4], "larger": 1e8 * KERNEL[:4]}
    last, copies, _ = played(model, lambda *_: model, rounds=1)
    for name, each in model.items():
        assert error_db(last[name] - each, each) < -20 and error_db(copies[0][0][name], each) < -20


def test_noise_makes_no_variance_of_a_nameless_list_negative():
    variances = np.logspace(-3, 5, 30, dtype=np.float32)
    model = {"0": np.ones(30, np.float32), "1": KERNEL}
    last, copies, _ = played(model, lambda arrays, _: {"0": 0.7 * (variances - arrays["0"]), "1": STEP})
    assert all(each["0"].min() > 0 for each in (last, *copies[1].values()))


def test_what_no_client_changes_takes_no_air_and_no_noise():
    table = np.random.default_rng(1).standard_normal(20_000, np.float32)
    last, copies, figures = played({"table": table, "w": KERNEL}, lambda *_: {"w": STEP}, rounds=3)
    *_, alone = played({"w": KERNEL}, lambda *_: {"w": STEP}, rounds=3)
    for each in (last, copies[1][0], copies[2][3]):
        np.testing.assert_allclose(each["table"], table, rtol=1e-6)
    for key, first in (("uplink_symbols", 0), ("downlink_symbols", 1)):
        assert [each[key] for each in figures[first:]] == [each[key] for each in alone[first:]]


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
def test_a_mask_is_kept_exactly(lowest):
    mask = np.triu(np.full((4, 4), lowest, np.float32), 1)
    last, copies, _ = played({"w": KERNEL, "mask": mask}, lambda *_: {"w": STEP})
    np.testing.assert_array_equal(copies[0][0]["mask"], mask)
    np.testing.assert_allclose(last["mask"], mask, rtol=1e-6)
    assert error_db(last["w"] - KERNEL, 2 * STEP) < -20


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [(np.inf, 1, "changed the array 'range'"), (0, np.nan, "node 70: the array 'range' has NaN")],
)
def test_values_that_the_air_cannot_carry_are_refused_by_name(start, change, message):
    with pytest.raises(ota.InputError, match=message):
        played({"w": KERNEL, "range": np.float32([start, 0])}, lambda *_: {"range": np.float32(change)})


def test_an_array_that_thaws_joins_the_codecs():
    settings = IDEAL | {"uplink.codecs": [{"name": "low-rank", "options": {"rank": 1}}]}
    last, _, figures = played(
        {"late": KERNEL, "w": KERNEL},
        lambda _, number: {"w": STEP} | ({"late": STEP} if number == 2 else {}),
        settings,
    )
    assert np.linalg.matrix_rank(last["late"] - KERNEL, 1e-5) == 1
    assert [len(each["notes"]) for each in figures] == [0, 1] and "afresh" in figures[1]["notes"][0]


def test_a_round_in_which_nothing_changes():
    last, *_ = played({"w": KERNEL}, lambda _, number: {"w": STEP} if number == 2 else {}, IDEAL)
    np.testing.assert_allclose(last["w"], KERNEL + STEP, atol=1e-6)
