"""`training.until`: whether a run has spent its budget, or reached its target."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fl.errors import TaskError
from fl.settings import TARGET

OVER_BUDGET = "over_budget"
"""The key that is true in the record of a round that passed a budget, and whose update was therefore dropped."""


def within(total: float, budget: float) -> bool:
    """Whether a total is within a budget, with a tolerance so that rounding in the sum does not cost a round."""
    return total <= budget * (1 + 1e-9)


class StoppingRule:
    """Tracks a run's costs and accuracy against `training.until`.

    It depends on the rounds' records alone, so a resumed run stops where an unbroken one does.
    """

    def __init__(self, until: Mapping[str, Any], records: Iterable[Mapping[str, Any]] = ()) -> None:
        self._budgets = {cost: budget for cost, budget in until.items() if cost != TARGET}
        self._target, self._reached = until.get(TARGET), False
        self._spent = dict.fromkeys(self._budgets, 0.0)
        self._cheapest = dict.fromkeys(self._budgets, math.inf)
        for record in records:
            self.charge(record)
            self.judge(record["test_accuracy"])

    def charge(self, costs: Mapping[str, Any]) -> None:
        """Add one round's costs to the totals."""
        for cost in self._budgets:
            spent = costs.get(cost) or 0
            self._spent[cost] += spent
            self._cheapest[cost] = min(self._cheapest[cost], spent)

    def judge(self, accuracy: float | None, evaluated: bool = False) -> None:
        """Compare a round's accuracy with the target. evaluated: the round was evaluated, so it must have one."""
        if self._target is None:
            return
        if evaluated and accuracy is None:
            raise TaskError(f"training.until.{TARGET}: this task has no accuracy, only a loss")
        self._reached = accuracy is not None and accuracy >= self._target

    @property
    def passed(self) -> bool:
        """Whether the total of any cost is over its budget."""
        return not all(within(self._spent[cost], budget) for cost, budget in self._budgets.items())

    @property
    def reason(self) -> str | None:
        """Why the run must stop, or None. It also stops when not even its cheapest round so far would fit a budget."""
        for cost, budget in self._budgets.items():
            if not within(self._spent[cost], budget):
                return f"the last round passed the budget of {budget:g} {cost}, and its update was dropped"
        if self._reached:
            return f"the target of {self._target:g} {TARGET} is reached"
        for cost, budget in self._budgets.items():
            if self._spent[cost] and not within(self._spent[cost] + self._cheapest[cost], budget):
                return f"no further round fits the budget of {budget:g} {cost}"
        return None
