"""A study's `search`: tunes each case's settings, such as its step size, on seeds that are not reported.

It goes in passes. Each is an ordinary study of the values that all cases want to try next.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from otafl_hw.build.parts import link_parts
from otafl_hw.config.schema import Config
from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.settings import Chart, Tables
from otafl_hw.reports.statistics import grouped
from otafl_hw.storage.records import ENDED
from otafl_hw.studies.plan import Alternative, Case, Plan, describe_labels
from otafl_hw.studies.settings import ALTERNATIVE, FACTOR, Labels, SearchSettings
from phy.errors import InputError

FOLDER = "search"
"""The folder of a search's first pass. Later passes add their numbers: `search-2`."""

Score = tuple[float, float]
"""A candidate's accuracy or negated loss, and its negated cost to break ties. A higher score is better."""
DIVERGED: Score = (-math.inf, 0)
Values = dict[str, float]
"""A value for each searched key."""


@dataclass
class Tuning:
    """The search of one alternative: its keys one after another, each with the best values of those before it."""

    labels: Labels
    alternative: Alternative
    settings: SearchSettings
    scores: dict[tuple[float, ...], Score] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    """For each key that is done, what was tried and chosen."""

    def __post_init__(self) -> None:
        self.best = dict(self.alternative.searched)

    def score(self, values: Values) -> Score:
        return self.scores.get(tuple(values.values()), DIVERGED)

    def batches(self) -> Iterator[dict[float, Values]]:
        """Yield the values to try next, by their factors. The caller enters their `scores` before it goes on."""
        for key in self.alternative.searched:
            yield from self._tune(key)
        if not self.scores:
            yield {1: self.best}
        if not self.rows:
            self.rows.append(self.labels)

    def _tune(self, key: str) -> Iterator[dict[float, Values]]:
        """Try the factors on one key. While the best is at an edge, go on beyond it by the step that led there."""
        factors, tried = sorted(self.settings.factors), dict[float, Values]()
        down, up = factors[0] / factors[1], factors[-1] / factors[-2]
        # If no value is allowed, the case as it stands is run, so that its fault is named.
        batch = self._candidates(key, factors, tried) or {1: self.best}
        for _ in range(self.settings.beyond + 1):
            tried |= batch
            yield {factor: each for factor, each in batch.items() if tuple(each.values()) not in self.scores}
            best = max(tried, key=lambda factor: (self.score(tried[factor]), -abs(math.log(factor))))
            further = [best * down] * (best == min(tried)) + [best * up] * (best == max(tried))
            if not (batch := self._candidates(key, further, tried)):
                break
        self.best = tried[best]
        remark = "at the edge: a better one may lie beyond" if batch else ""
        self.rows.append(
            self.labels
            | {"Key": key, "Tried": sorted(each[key] for each in tried.values()), "Chosen": self.best[key]}
            | {"Remark": "all diverged under some seed" if self.score(self.best) == DIVERGED else remark}
        )

    def _candidates(self, key: str, factors: list[float], tried: dict[float, Values]) -> dict[float, Values]:
        """The values for these factors, without those that the key does not allow or that have been tried."""
        found: dict[float, Values] = {}
        for factor in sorted(factors, key=lambda factor: abs(math.log(factor))):
            values = self._allowed(key, float(f"{self.alternative.searched[key] * factor:.6g}"))
            if values and values not in (*tried.values(), *found.values()):
                found[float(f"{factor:.12g}")] = values
        return dict(sorted(found.items()))

    def _allowed(self, key: str, value: float) -> Values | None:
        """The best values so far with `key` set to `value`, rounded if need be. None if the config refuses it."""
        is_whole = isinstance(self.alternative.searched[key], int)
        choices = [round(value)] if is_whole and value.is_integer() else [value] + [round(value)] * is_whole
        for each in filter(None, choices):
            with suppress(InputError):
                link_parts(self.alternative.config(self.best | {key: each}))
                return self.best | {key: each}
        return None


def search(plan: Plan, sweep: Callable[[Plan, str], ResultSet]) -> tuple[Plan, list[dict[str, Any]]]:
    """The plan with each case's best settings, and a table of the choices. sweep: runs a pass in the named folder."""
    settings = plan.study.search
    assert settings
    by_case = [
        [
            Tuning(case.labels | ({ALTERNATIVE: each.name} if each.name else {}), each, settings)
            for each in case.alternatives
        ]
        for case in plan.cases
    ]
    pending = [(tuning, filter(None, tuning.batches())) for tunings in by_case for tuning in tunings]
    for number in count(1):
        wanted = [(tuning, *each) for tuning, batches in pending for each in next(batches, {}).items()]
        if not wanted:
            break
        cases = [
            Case(tuning.labels | {FACTOR: factor}, tuning.alternative.config(values))
            for tuning, factor, values in wanted
        ]
        trials = sweep(_pass(plan, cases), FOLDER if number == 1 else f"{FOLDER}-{number}")
        _refuse_failures(plan, trials)
        runs = grouped(trials.entries, set(trials.axes) - {*plan.study.vary, ALTERNATIVE, FACTOR})
        for (tuning, _, values), case in zip(wanted, cases, strict=True):
            entries = runs[tuple(case.labels.items())]
            tuning.scores[tuple(values.values())] = _score(entries, case.config, settings.cost)
    return _chosen(plan, by_case, settings)


def _pass(plan: Plan, cases: list[Case]) -> Plan:
    """The plan of one pass, with a case for each candidate."""
    assert plan.study.search
    changes = {
        "description": f"The search of {plan.name}. These runs choose a setting, and are not reported there.",
        "figures": [Chart(x=FACTOR, panels=next(iter(plan.study.vary), None))],
        "search": None,
    }
    study = plan.study.model_copy(update=changes | Tables().model_dump())
    return Plan(f"{plan.name}-search", study, cases, plan.study.search.seeds, plan.cautions)


def _refuse_failures(plan: Plan, trials: ResultSet) -> None:
    for entry in trials.entries:
        if entry.status not in ENDED:
            raise InputError(
                f"{plan.name}: the search's run with {describe_labels(entry.labels)} failed: {entry.reason}\n"
                "The same command tries it again."
            )


def _score(entries: list[Entry], config: Config, cost: str | None) -> Score:
    """A candidate's total accuracy over the seeds, or else minus its loss. A diverged run rules it out.

    With a `cost`, accuracy counts only up to the runs' target, and among those that reach it the cheapest wins.
    """
    if any(entry.status != "finished" for entry in entries):
        return DIVERGED
    figures = [entry.summary for entry in entries]
    if cost is None:
        return sum(-x["test_loss"] if x["test_accuracy"] is None else x["test_accuracy"] for x in figures), 0
    target = config.training.until["test_accuracy"] or 1
    return sum(min(x["test_accuracy"], target) for x in figures), -sum(x[cost] for x in figures)


def _chosen(
    plan: Plan, by_case: list[list[Tuning]], settings: SearchSettings
) -> tuple[Plan, list[dict[str, Any]]]:
    cases, rows = [], []
    for case, tunings in zip(plan.cases, by_case, strict=True):
        winner = max(tunings, key=lambda each: each.score(each.best))
        cases.append(Case(case.labels, winner.alternative.config(winner.best)))
        for tuning in tunings:
            verdict = {"Won": "yes" if tuning is winner else "no"} if tuning.alternative.name else {}
            rows += [row | verdict for row in tuning.rows]
    figure = f"{settings.cost} to reach the target" if settings.cost else "last test figure"
    note = (
        f"Each case's settings were chosen by its {figure} under the seeds {', '.join(map(str, settings.seeds))}. "
        "Those runs are not reported here, but they used the same test set."
    )
    return replace(plan, cases=cases, cautions=[*plan.cautions, note]), rows
