"""A study's `search`: tunes one setting of each case, such as its step size, on seeds that are not reported."""

import math
from dataclasses import replace
from typing import Any

from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.settings import Chart, Tables
from otafl_hw.reports.statistics import grouped
from otafl_hw.studies.plan import FACTOR, Case, Plan, describe_labels
from phy.errors import InputError

FOLDER = "search"


def trials_of(plan: Plan) -> Plan:
    """The plan of the search itself: an ordinary study with a case for every candidate value."""
    assert plan.study.search
    cases = [
        Case(case.labels | {FACTOR: factor}, each.config)
        for case in plan.cases
        for factor, each in case.candidates.items()
    ]
    changes = {
        "description": f"The search of {plan.name}. These runs choose a setting, and are not reported there.",
        "figures": [Chart(x=FACTOR, panels=next(iter(plan.study.vary), None))],
        "search": None,
    }
    study = plan.study.model_copy(update=changes | Tables().model_dump())
    return Plan(f"{plan.name}-search", study, cases, plan.study.search.seeds, plan.cautions)


def chosen(plan: Plan, trials: ResultSet) -> tuple[Plan, list[dict[str, Any]]]:
    """The plan with each case's best candidate, and a table of the choices. trials: the results of the search."""
    assert plan.study.search
    for entry in trials.entries:
        if entry.status not in ("finished", "diverged"):
            raise InputError(
                f"{plan.name}: the search's run with {describe_labels(entry.labels)} failed: {entry.reason}\n"
                "The same command tries it again."
            )
    runs, cases, rows = grouped(trials.entries, set(trials.axes) - {*plan.study.vary, FACTOR}), [], []
    for case in plan.cases:
        labels = tuple(case.labels.items())
        scores = {factor: _score(runs[(*labels, (FACTOR, factor))]) for factor in case.candidates}
        best = max(scores, key=lambda factor: (scores[factor], -abs(math.log(factor))))
        cases.append(Case(case.labels, case.candidates[best].config))
        remark = "at the edge: a better one may lie beyond" * (best in (min(scores), max(scores)))
        rows.append(
            case.labels
            | {"Key": case.searched, "Tried": [each.value for each in case.candidates.values()]}
            | {"Chosen": case.candidates[best].value}
            | {"Remark": "all diverged under some seed" if scores[best] == -math.inf else remark}
        )
    note = (
        f"Each case's setting was chosen from {len(plan.study.search.factors)} by its last test figure under the "
        f"seeds {', '.join(map(str, plan.study.search.seeds))}. Those runs are not reported here, but they used "
        "the same test set."
    )
    return replace(plan, cases=cases, cautions=[*plan.cautions, note]), rows


def _score(entries: list[Entry]) -> float:
    """A candidate's score: its total accuracy over the seeds, or else minus its loss. A diverged run rules it out."""
    if any(entry.status != "finished" for entry in entries):
        return -math.inf
    figures = [entry.summary for entry in entries]
    return sum(-x["test_loss"] if x["test_accuracy"] is None else x["test_accuracy"] for x in figures)
