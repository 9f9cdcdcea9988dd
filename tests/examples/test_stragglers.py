import numpy as np
import pytest
from pytest import approx

import otafl_hw as ota
from tests.examples.support import LineOfSight, bench, line


def run(folder, clients, rounds, uplink="ideal", channel=None, **options):
    training = {"scheduler": "stragglers:Deadline", "algorithm": "stragglers:Pending", "local_steps": 1}
    training |= {"scheduler_options": options, "rounds": rounds, "evaluate_every": rounds}
    config = bench(clients, uplink__scheme=uplink, training=training)
    task = line([1] * clients, np.arange(clients) + 0.5, [2] * clients)
    return ota.run(config, folder, channel=channel, **task)


@pytest.mark.parametrize(
    ("asynchronous", "rates"),
    # The three clients take 0.4 to 0.8, 0.8 to 1.6 and 1.2 to 2.4 s: so 1, 1.75 and 7 / 3 rounds on average.
    [(False, [1, 0.25, 0]), (True, [1, 1 / 1.75, 3 / 7])],
)
def test_clients_are_heard_as_often_as_their_speeds_allow(tmp_path, asynchronous, rates):
    rounds, rates = 100, np.array(rates)
    done = run(tmp_path, 3, rounds, asynchronous=asynchronous, slowest_s=2.4)
    heard = np.mean([np.isin(range(3), record["participants"]) for record in done.metrics], axis=0)
    # A renewal process's count has the variance n var(T) / mean(T)^3, and misses at most one at its end.
    variance = np.array([0, 3 / 16, 2 / 9]) * rates**3 if asynchronous else rates * (1 - rates)
    assert (abs(heard - rates) <= 4 * np.sqrt(variance / rounds) + asynchronous / rounds).all()
    assert done.summary()["elapsed_s"] == approx(rounds)


def test_a_late_update_is_the_one_from_the_model_that_its_client_began_with(tmp_path):
    done = run(
        tmp_path, 2, 7, asynchronous=True, slowest_s=2.0
    )  # one round for client 0, and two for client 1
    assert [record["participants"] for record in done.metrics] == [[0], [0, 1]] * 3 + [[0]]
    model = 0
    for _ in range(3):
        began, model = model, model + 0.2 * (0.5 - model)
        model += (0.2 * (0.5 - model) + 0.2 * (1.5 - began) / 2**0.5) / 2
    assert done.state_dict()["weight"].item() == approx(model + 0.2 * (0.5 - model), rel=1e-5)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_in_the_long_run_a_radio_spends_its_budget(tmp_path, asynchronous):
    budget_mw, options = 0.001, {"slowest_s": 1.0, "asynchronous": asynchronous}
    done = run(tmp_path, 2, 40, "mmse", LineOfSight([[1e4], [1e4]]), budget_mw=budget_mw, **options)
    spent_mj = np.array([record["client_energy_mj"] for record in done.metrics])
    earned_mj, upload_mj = budget_mw * done.summary()["elapsed_s"], spent_mj.max()
    assert earned_mj > 4 * upload_mj and spent_mj.sum(0) == approx([earned_mj] * 2, abs=upload_mj)
    assert any(not record["participants"] for record in done.metrics)
    assert [record["elapsed_s"] - record["airtime_s"] for record in done.metrics] == approx([1] * 40)
