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
    """Yield (total cost, accuracy) for each evaluation. A round over budget keeps the earlier model and cost."""
    before = 0.0
    for record in rounds:
        if (total := record.get(total_of(cost))) is None:
            return
        if record.get("test_accuracy") is not None:
            yield before if record.get(OVER_BUDGET) else total, record["test_accuracy"]
        before = total


@dataclass(frozen=True)
class AccuracyAt:
    """A table column: the test accuracy that a run has reached within a budget of one cost."""

    cost: str
    budget: float
    lacking = "unknown"

    @property
    def name(self) -> str:
        """The column's name in data frames and CSV files."""
        return f"test_accuracy_at_{self.budget:.12g}_{self.cost}"

    @property
    def title(self) -> str:
        return f"Accuracy at {self.budget:,.12g} {self.cost} (%)"

    def of(self, rounds: Rounds, finished: bool) -> float | None:
        """The run's last accuracy within the budget, not its best. None if it diverged before spending the budget."""
        total = rounds[-1].get(total_of(self.cost)) if rounds else None
        if total is None or (not finished and total < self.budget):
            return None
        fitting = [value for spent, value in _evaluations(rounds, self.cost) if within(spent, self.budget)]
        return fitting[-1] if fitting else None

    def is_left_over(self, rounds: Rounds) -> bool:
        """Whether the run ended with enough budget left for its most costly round."""
        totals = [0, *(record.get(total_of(self.cost)) or 0 for record in rounds)]
        dearest = max((after - before for before, after in pairwise(totals)), default=0)
        return dearest > 0 and within(totals[-1] + dearest, self.budget)


@dataclass(frozen=True)
class CostToReach:
    """A table column: how much of one cost a run spent before it reached a test accuracy."""

    cost: str
    accuracy: float
    lacking = "not reached"

    @property
    def name(self) -> str:
        """The column's name in data frames and CSV files."""
        return f"{self.cost}_to_reach_{self.accuracy:.12g}"

    @property
    def title(self) -> str:
        return f"{TITLES.get(self.cost, self.cost)} to reach {100 * self.accuracy:.10g}%"

    def of(self, rounds: Rounds, finished: bool) -> float | None:
        """The total cost at the first evaluation that reaches the accuracy, or None if none does."""
        return next(
            (spent for spent, value in _evaluations(rounds, self.cost) if value >= self.accuracy), None
        )


BudgetMetric = AccuracyAt | CostToReach


def budget_metrics(tables: Tables) -> dict[str, BudgetMetric]:
    """The budget and target columns that a study's tables ask for, by column name."""
    found: list[BudgetMetric] = [
        AccuracyAt(cost, x) for cost, each in tables.accuracy_at.items() for x in each
    ]
    found += [CostToReach(cost, x) for cost, each in tables.cost_to_reach.items() for x in each]
    return {each.name: each for each in found}
