"""A run's accuracy at a budget, and its cost of reaching an accuracy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fl.limits import OVER_BUDGET, within
from otafl_hw.reports.settings import Tables, total_of
from otafl_hw.reports.style import TITLES

Rounds = Sequence[Mapping[str, Any]]


def _evaluations(rounds: Rounds, cost: str) -> Iterator[tuple[float, float]]:
    """Each accuracy, with what its model had cost. A round over budget left the model before it in place."""
    before = 0.0
    for record in rounds:
        if (total := record.get(total_of(cost))) is None:
            return
        if record.get("test_accuracy") is not None:
            yield before if record.get(OVER_BUDGET) else total, record["test_accuracy"]
        before = total


@dataclass(frozen=True)
class AccuracyAt:
    cost: str
    budget: float
    lacking = "unknown"

    @property
    def name(self) -> str:
        return f"test_accuracy_at_{self.budget:.12g}_{self.cost}"

    @property
    def title(self) -> str:
        return f"Accuracy at {self.budget:,.12g} {self.cost} (%)"

    def of(self, rounds: Rounds, finished: bool) -> float | None:
        """The last one within the budget, and not the best. A run that diverged within the budget has none."""
        total = rounds[-1].get(total_of(self.cost)) if rounds else None
        if total is None or (not finished and total < self.budget):
            return None
        fitting = [value for spent, value in _evaluations(rounds, self.cost) if within(spent, self.budget)]
        return fitting[-1] if fitting else None

    def is_left_over(self, rounds: Rounds) -> bool:
        """Whether the run ended although its dearest round would have fitted once more."""
        totals = [0, *(record.get(total_of(self.cost)) or 0 for record in rounds)]
        dearest = max((after - before for before, after in pairwise(totals)), default=0)
        return dearest > 0 and within(totals[-1] + dearest, self.budget)


@dataclass(frozen=True)
class CostToReach:
    cost: str
    accuracy: float
    lacking = "not reached"

    @property
    def name(self) -> str:
        return f"{self.cost}_to_reach_{self.accuracy:.12g}"

    @property
    def title(self) -> str:
        return f"{TITLES[self.cost]} to reach {100 * self.accuracy:.10g}%"

    def of(self, rounds: Rounds, finished: bool) -> float | None:
        """At the first evaluation that reaches it."""
        return next(
            (spent for spent, value in _evaluations(rounds, self.cost) if value >= self.accuracy), None
        )


BudgetMetric = AccuracyAt | CostToReach


def budget_metrics(tables: Tables) -> dict[str, BudgetMetric]:
    """By the names of their columns."""
    found: list[BudgetMetric] = [
        AccuracyAt(cost, x) for cost, each in tables.accuracy_at.items() for x in each
    ]
    found += [CostToReach(cost, x) for cost, each in tables.cost_to_reach.items() for x in each]
    return {each.name: each for each in found}
