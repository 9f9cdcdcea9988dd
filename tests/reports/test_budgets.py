from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import pytest
from scipy import stats

from otafl_hw.reports import charts, tables
from otafl_hw.reports.budgets import AccuracyAt, CostToReach, budget_metrics
from otafl_hw.reports.results import Entry, ResultSet, _with_budget_metrics
from otafl_hw.reports.settings import Chart, Tables


def rounds(accuracies, costs=None):
    totals = accumulate(costs or [10] * len(accuracies))
    return [
        {"round": number, "test_accuracy": accuracy, "total_airtime_s": total}
        for number, (accuracy, total) in enumerate(zip(accuracies, totals, strict=True), 1)
    ]


def entry(seed, accuracies, status="finished", **labels):
    summary = {"test_accuracy": accuracies[-1]}
    return Entry(labels, seed, Path(), "simulation", status, summary=summary, rounds=rounds(accuracies))


def results(entries, **asked):
    wanted = Tables(**asked)
    return ResultSet(
        [], [_with_budget_metrics(each, budget_metrics(wanted)) for each in entries], "", tables=wanted
    )


@pytest.mark.parametrize(("budget", "accuracy"), [(9, None), (10, 0.7), (29, 0.7), (30, 0.5), (99, 0.9)])
def test_the_accuracy_at_a_budget_is_the_last_within_it(budget, accuracy):
    assert AccuracyAt("airtime_s", budget).of(rounds([0.7, None, 0.5, 0.9]), True) == accuracy


def test_a_round_over_budget_tells_of_the_model_before_it():
    played = rounds([None, None, 0.8], [10, 10, 90])
    played[-1]["over_budget"] = True
    assert AccuracyAt("airtime_s", 30).of(played, True) == 0.8
    assert CostToReach("airtime_s", 0.8).of(played, True) == 20


def test_a_budget_that_was_not_spent_is_noticed():
    assert [AccuracyAt("airtime_s", x).is_left_over(rounds([0.1, 0.2])) for x in (29, 30)] == [False, True]


def test_no_seed_is_dropped_from_a_target_or_a_budget():
    entries = [entry(0, [0.5, 0.9, 0.8]), entry(1, [0.6, 0.6, 0.7]), entry(2, [0.5], "diverged")]
    found = results(entries, cost_to_reach={"airtime_s": [0.5, 0.9]}, accuracy_at={"airtime_s": [10, 30]})
    [row] = tables.summary(found)
    assert row["airtime_s_to_reach_0.5"] == 10 and row["airtime_s_to_reach_0.9"] is None
    [words] = tables.in_words([row], found)
    assert words["Airtime (s) to reach 90%"] == "not reached in 2 of 3 runs"
    assert words["Accuracy at 10 airtime_s (%)"].startswith("53.33")
    assert words["Accuracy at 30 airtime_s (%)"] == "unknown in 1 of 3 runs"


def test_differences_are_paired_by_seed_within_the_other_axes():
    ours, theirs = [0.2, 0.5, 0.8], [0.22, 0.53, 0.82]
    entries = [entry(seed, [x], data="a", link="ours") for seed, x in enumerate(ours)]
    entries += [entry(seed, [x], data="a", link="theirs") for seed, x in enumerate(theirs)][::-1]
    entries += [entry(seed, [x], data="b", link="ours") for seed, x in enumerate(theirs)]
    entries += [entry(seed, [x], data="b", link="theirs") for seed, x in enumerate(theirs[::-1])]
    a, b = tables.paired(results(entries, reference={"link": "ours"}))
    low, high = stats.ttest_rel(theirs, ours).confidence_interval()
    assert a["test_accuracy"] == pytest.approx((low + high) / 2)
    assert a["test_accuracy_ci95"] == pytest.approx((high - low) / 2)
    assert (a["accuracy_is"], b["accuracy_is"], b["data"]) == ("higher", "undecided", "b")


def test_a_seed_without_its_pair_is_counted():
    entries = [entry(seed, [0.5], link="ours") for seed in range(4)]
    entries += [entry(seed, [0.6 + seed / 100], link="theirs") for seed in range(4)]
    entries[-1] = replace(entries[-1], status="diverged")
    [row] = tables.paired(results(entries, reference={"link": "ours"}))
    assert (row["pairs"], row["seeds"], row["accuracy_is"]) == (3, 4, "higher where both finished")


def test_computing_time_is_added_for_each_round():
    figure = charts.draw(Chart(x="total_airtime_s", compute_s=2), results([entry(0, [0.1, None, 0.3])]))
    assert list(figure.axes[0].lines[0].get_xdata()) == [12, 36]
    assert "2 s of computing" in figure.axes[0].get_xlabel()
