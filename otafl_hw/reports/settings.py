"""The sections of a study file that ask for figures and tables. Light to import."""

from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator
from typing_extensions import Self

from fl.settings import COSTS
from phy.settings import Section

SUMMED = (*COSTS, "link_time_s", "wall_s")
"""The metrics of a round that also have a running total."""
PROGRESS = ("round", *(f"total_{cost}" for cost in SUMMED))
"""The quantities that a training curve can have on its x axis."""


def total_of(cost: str) -> str:
    """The name of the column that holds a cost's running total."""
    return "round" if cost == "rounds" else f"total_{cost}"


class Chart(Section):
    """One entry of a study's `figures`: which quantity to draw against which."""

    x: str = Field("round", description=f"{', '.join(PROGRESS)}; an axis of `vary`; or a run's metric.")
    y: str = Field("test_accuracy", description="A metric, or `cdf` for the distribution of x over seeds.")
    panels: str | None = Field(None, description="An axis of `vary`: one panel for each of its values.")
    along: str | None = Field(
        None, description="If x is a metric, the axis whose values a line joins. Default: power or alpha."
    )
    title: str | None = Field(None, max_length=200, description="On the page; not in the PDF.")
    compute_s: float = Field(
        0, ge=0, description="A round's computing time, added to an x that is an airtime."
    )

    @model_validator(mode="after")
    def _computing_adds_to_a_time(self) -> Self:
        if self.compute_s and not (self.x in PROGRESS and self.x.endswith(("airtime_s", "link_time_s"))):
            raise ValueError("compute_s needs a time on the air as x, such as total_airtime_s")
        return self


class Tables(Section):
    """The settings of a study's tables: the reference case, the centre, the budgets and the target accuracies."""

    around: dict[str, Any] = Field(
        {}, description="A label for some axes, which then leave it one at a time."
    )
    reference: dict[str, Any] = Field({}, description="A label for one axis or more: the case to subtract.")
    accuracy_at: dict[str, Annotated[list[Annotated[float, Field(gt=0)]], Field(max_length=20)]] = Field(
        {}, description="Budgets, by cost: `rounds`, a built-in one, or one that a part charges."
    )
    cost_to_reach: dict[str, Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(max_length=20)]] = (
        Field({}, description="Accuracies from 0 to 1, by cost.")
    )

    @field_validator("accuracy_at", "cost_to_reach", mode="before")
    @classmethod
    def _one_is_a_list(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {cost: each if isinstance(each, list) else [each] for cost, each in given.items()}
