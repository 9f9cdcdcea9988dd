"""The schema of a study file, and the reading of shipped studies and of files that extend them. Light to import."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fl.settings import COSTS
from otafl_hw.config.load import PRESETS
from otafl_hw.reports.settings import Chart, Tables
from otafl_hw.storage.folders import flatten
from otafl_hw.storage.reading import read_yaml, suggestion
from phy.errors import InputError
from phy.settings import Section

_ERRORS = (
    *("uplink_nmse_db", "senders_nmse_db", "update_nmse_db", "predicted_nmse_db", "downlink_nmse_db"),
    "missing_weight",
)
_LINK_COSTS = ("link_time_s", "airtime_s", "energy_mj", "uplink_symbols", "downlink_symbols")
LINK_METRICS = (*_ERRORS, "power_dbm", "gain_deviation", *_LINK_COSTS)
_TRAINING = (
    *("test_accuracy", "test_loss", *_ERRORS, "statistics_nmse_db", "estimated_nmse_db", "effective_clients"),
    *(*COSTS, "link_time_s", "signals_added"),
)
RUN_METRICS = (*_TRAINING, "power_dbm", "wall_s")
ROUND_METRICS = (*_TRAINING, "train_loss", "tx_power_dbm", "objective_h", "wall_s")
FACTOR, ALTERNATIVE = "search factor", "best of"
"""The names of the axes that a search adds."""
BY_LABEL = ("reference", "around")
"""The study's keys that pick cases by their labels, as `{axis: label}`."""

Overrides = dict[str, Any]
Labels = dict[str, Any]
"""A case's label on each axis, by the axis's name."""
Points = list[tuple[Any, Overrides]]
"""The values of one axis: each one's label, with the config keys that it sets."""
Values = Annotated[list[Any], Field(min_length=1)]
Cases = Annotated[dict[str, Overrides | None], Field(min_length=1)]
Seeds = (
    Annotated[int, Field(ge=1, le=100_000)]
    | Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(min_length=1)]
)


class SearchSettings(Section):
    """A study's `search` section: which key to tune, by which factors, for what, and on which seeds."""

    key: str = Field("training.learning_rate", description="A case may name others, as its own `search`.")
    factors: list[Annotated[float, Field(gt=0)]] = Field(
        min_length=2, max_length=100, description="Each case's own value is tried times each of these."
    )
    seeds: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(
        min_length=1, description="On which the best is chosen. None of the study's own."
    )
    beyond: int = Field(4, ge=0, le=100, description="The most further tries, while the best is at an edge.")
    cost: str | None = Field(
        None, description="Choose by the least of this cost to reach `training.until.test_accuracy`."
    )

    @field_validator("factors")
    @classmethod
    def _factors_differ(cls, factors: list[float]) -> list[float]:
        if len(set(factors)) < len(factors):
            raise ValueError("a factor is given twice")
        return factors

    @field_validator("cost")
    @classmethod
    def _cost_is_known(cls, cost: str | None) -> str | None:
        if cost not in (None, "rounds", *COSTS):
            raise ValueError(f"{cost!r} is none of rounds, {', '.join(COSTS)}")
        return cost


class Quick(Tables):
    """A study's `quick` section: what `--quick` changes. Its tables and its search replace the study's."""

    set: Overrides = Field({}, description="Applied after the study's `set`.")
    vary: dict[str, Values | Cases] = Field({}, description="Replaces the axes of the same names.")
    seeds: Seeds | None = Field(None, description="Replaces `seeds`.")
    trials: int | None = Field(None, ge=1, le=10**6, description="Replaces `trials`.")
    search: SearchSettings | None = Field(None, description="Replaces `search`.")
    note: str | None = Field(None, description="A caution at the top of the report.")


class Study(Tables):
    """A study file: a base config, the axes to vary, the seeds, and what to report."""

    extends: str | None = Field(None, description="A shipped study, to which this file adds.")
    description: str = Field("", description="The report's first paragraph.")
    base: str = Field("demo", description="A preset, or a config file.")
    set: Overrides = Field({}, description="Config keys that all runs share, such as `training.rounds: 10`.")
    vary: dict[str, Values | Cases] = Field(
        {},
        description="Axes, run in every combination. Each is a config key with a list of values, or a name "
        "with labelled cases. A case sets config keys, and may name its own `base`.",
    )
    seeds: Seeds = Field(1, description="A list, or a count of seeds from the base's `seed` up.")
    measure: Literal["training", "link"] = Field("training", description="`link` trains nothing.")
    trials: int = Field(10, ge=1, le=10**6, description="Of each link measurement.")
    threads: int = Field(1, ge=1, le=1024, description="Of each run.")
    figures: list[Chart] = Field([], max_length=100, description="Default: all the usual ones that apply.")
    search: SearchSettings | None = Field(
        None, description="Choose settings for each case, such as its step size."
    )
    quick: Quick | None = Field(None, description="A smaller form of the study.")


def shipped_studies() -> dict[str, Path]:
    """The file of each shipped study, by name."""
    return {path.stem: path for path in sorted((PRESETS / "studies").glob("*.yaml"))}


def read_study(path: Path, as_typed: bool = False) -> dict[str, Any]:
    """Read a study file, merged with the shipped study that it extends. as_typed: as for `read_yaml`."""
    own = read_yaml(path, as_typed)
    if (parent := own.get("extends")) in (None, "null"):
        return own
    if str(parent) not in shipped_studies():
        raise InputError(
            f"{path}: extends: no such shipped study; {suggestion(str(parent), shipped_studies())}"
        )
    return _merged(read_yaml(shipped_studies()[parent], as_typed), own)


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Merge a study into its parent: `set` gains keys, `vary` axes, and an axis cases. The rest is replaced."""
    merged = old | new
    for key in old.keys() & new.keys():
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            if key == "set":
                merged[key] = flatten(old[key]) | flatten(new[key])
            elif key == "quick":
                merged[key] = _merged(old[key], new[key])
            elif key == "vary":
                merged[key] = old[key] | new[key]
                for axis, cases in new[key].items():
                    if isinstance(cases, dict) and isinstance(old[key].get(axis), dict):
                        merged[key][axis] = old[key][axis] | cases
    return merged
