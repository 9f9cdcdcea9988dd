"""A figure, as a study file asks for it. Light to import."""

from pydantic import Field

from phy.settings import Section

PROGRESS = ("round", "total_airtime_s", "total_energy_mj", "total_wall_s")
"""What a curve can be drawn against."""


class Chart(Section):
    x: str = Field("round", description=f"{', '.join(PROGRESS)}; an axis of `vary`; or a run's metric.")
    y: str = Field("test_accuracy", description="A metric, or `cdf` for the distribution of x over seeds.")
    panels: str | None = Field(None, description="An axis of `vary`: one panel for each of its values.")
    along: str | None = Field(
        None, description="If x is a metric, the axis whose values a line joins. Default: power or alpha."
    )
    title: str | None = Field(None, max_length=200, description="On the page; not in the PDF.")
