import pytest

import otafl_hw as ota
from fl.errors import TaskError
from fl.limits import StoppingRule
from otafl_hw.runs.rounds import Rounds
from tests.runs.parts import same_model, tiny


class Longer(ota.Codec):
    """From round 3 on, sends each update nine times over."""

    def encode(self, update, client):
        return update.repeat(9 if client.round >= 3 else 1)

    def decode(self, mean, server):
        return mean.view(9 if server.round >= 3 else 1, -1).mean(0)


def run(folder, until, rounds=6, every=100, **given):
    config = tiny(training__rounds=rounds, training__evaluate_every=every, training__until=until)
    return ota.run(config, folder, report=False, **given)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return run(tmp_path_factory.mktemp("three"), {}, rounds=3)


@pytest.mark.parametrize(
    ("cost", "share"), [("uplink_symbols", 1), ("channel_uses", 1), ("airtime_s", 1), ("energy_mj", 1.1)]
)
def test_a_budget_gives_the_run_of_the_rounds_that_fit(three, tmp_path, cost, share):
    stopped = run(tmp_path, {cost: share * three.summary()[cost]})
    assert stopped.status == "finished" and stopped.metrics == three.metrics and same_model(stopped, three)
    assert stopped.metrics[-1]["test_accuracy"] is not None
    assert cost in stopped.outcome() and "test accuracy" in stopped.outcome()


def test_a_round_that_passes_the_budget_is_billed_and_gains_nothing(three, tmp_path):
    budget = three.summary()["uplink_symbols"]
    stopped = run(tmp_path / "a", {"uplink_symbols": budget}, codecs=[Longer()])
    two = run(tmp_path / "b", {}, rounds=2, codecs=[Longer()])
    assert [record.get("over_budget") for record in stopped.metrics] == [None, None, True]
    assert stopped.status == "finished" and stopped.summary()["uplink_symbols"] > budget
    assert same_model(stopped, two) and stopped.summary()["test_loss"] == two.summary()["test_loss"]


def test_a_target_stops_at_the_first_round_that_reaches_it(tmp_path):
    accuracies = run(tmp_path / "a", {}, every=1).column("test_accuracy")
    first = accuracies.index(max(accuracies[:4]))
    stopped = run(tmp_path / "b", {"test_accuracy": accuracies[first]}, every=1)
    assert first and stopped.column("test_accuracy") == accuracies[: first + 1]


@pytest.mark.parametrize("after", [1, 3])
def test_a_resumed_run_remembers_what_it_spent(three, tmp_path, after, monkeypatch):
    def interrupt(record):
        if record["round"] == after:
            raise KeyboardInterrupt

    until = {"uplink_symbols": three.summary()["uplink_symbols"]}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, until, on_round=interrupt)
    resumed = run(tmp_path, until, resume=True)
    assert resumed.status == "finished" and resumed.metrics == three.metrics
    monkeypatch.delattr(Rounds, "complete")
    assert run(tmp_path, until, rounds=9, resume=True).metrics == three.metrics
    with pytest.raises(ota.InputError, match=r"training\.until\.uplink_symbols"):
        run(tmp_path, {"uplink_symbols": 1e9}, resume=True)


def test_rounding_in_a_sum_costs_no_round():
    record = {"airtime_s": 0.1, "test_accuracy": None}
    assert not StoppingRule({"airtime_s": 0.3}, [record] * 2).reason
    limits = StoppingRule({"airtime_s": 0.3}, [record] * 3)
    assert limits.reason and not limits.passed


def test_a_target_needs_an_accuracy():
    with pytest.raises(TaskError, match="no accuracy"):
        StoppingRule({"test_accuracy": 0.5}).judge(None, evaluated=True)


@pytest.mark.parametrize(
    ("until", "cause"),
    [
        ({"test_accuracy": 90}, "0.9 for 90%"),
        ({"symbols": 1}, "uplink_symbols"),
        ({"airtime_s": 0}, "above 0"),
    ],
)
def test_a_wrong_limit_is_refused(until, cause, tmp_path):
    with pytest.raises(ota.InputError, match=cause):
        run(tmp_path, until)
    assert not any(tmp_path.iterdir())


def test_null_lifts_an_inherited_limit():
    limited = tiny(training__until={"airtime_s": 1, "energy_mj": 2})
    assert ota.load_config(limited, {"training.until.airtime_s": None}).training.until == {"energy_mj": 2}
