"""`training.until`: whether a run has spent its budget, or reached its target."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fl.errors import TaskError
from fl.settings import TARGET

OVER_BUDGET = "over_budget"
"""True in the record of a round that passed a budget, and whose update was therefore dropped."""


def within(total: float, budget: float) -> bool:
    """A sum's rounding must not cost a round."""
    return total <= budget * (1 + 1e-9)


class StoppingRule:
    """It follows from the rounds' records alone, so a resumed run stops where an unbroken one does."""

    def __init__(self, until: Mapping[str, Any], records: Iterable[Mapping[str, Any]] = ()) -> None:
        self._budgets = {cost: budget for cost, budget in until.items() if cost != TARGET}
        self._target, self._reached = until.get(TARGET), False
        self._spent = dict.fromkeys(self._budgets, 0.0)
        self._cheapest = dict.fromkeys(self._budgets, math.inf)
        for record in records:
            self.charge(record)
            self.judge(record["test_accuracy"])

    def charge(self, costs: Mapping[str, Any]) -> None:
        for cost in self._budgets:
            self._spent[cost] += costs[cost]
            self._cheapest[cost] = min(self._cheapest[cost], costs[cost])

    def judge(self, accuracy: float | None, evaluated: bool = False) -> None:
        if self._target is None:
            return
        if evaluated and accuracy is None:
            raise TaskError(f"training.until.{TARGET}: this task has no accuracy, only a loss")
        self._reached = accuracy is not None and accuracy >= self._target

    @property
    def passed(self) -> bool:
        return not all(within(self._spent[cost], budget) for cost, budget in self._budgets.items())

    @property
    def reason(self) -> str | None:
        """Why no further round is played, if none is: not even the cheapest so far would fit."""
        for cost, budget in self._budgets.items():
            if not within(self._spent[cost], budget):
                return f"the last round passed the budget of {budget:g} {cost}, and its update was dropped"
        if self._reached:
            return f"the target of {self._target:g} {TARGET} is reached"
        for cost, budget in self._budgets.items():
            if self._spent[cost] and not within(self._spent[cost] + self._cheapest[cost], budget):
                return f"no further round fits the budget of {budget:g} {cost}"
        return None
