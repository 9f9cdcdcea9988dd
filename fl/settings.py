"""The config sections that describe the learning task. Light to import."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

DATA_SETS = ("mnist-5k", "mnist", "fashion-mnist", "cifar10")
MODELS = ("cnn-small", "cnn-mnist", "cnn-cifar", "linear")
SCHEDULERS = ("all", "random", "largest")


def _known(name: str, names: tuple[str, ...]) -> str:
    if name not in names and ":" not in name:
        raise ValueError(f"{name!r} is none of {', '.join(names)} or module:name")
    return name


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Data(Section):
    name: str = Field(
        "mnist-5k",
        description="`mnist-5k` (5,000 MNIST digits that are installed with the package), `mnist`, "
        "`fashion-mnist`, `cifar10`, or `module:name`.",
    )
    dir: Path | None = Field(
        None, description="Where the files are. If unset, they are downloaded to the user's cache."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments of a `module:name` data set.")
    partition: Literal["iid", "one-class", "shards", "dirichlet"] = Field(
        "iid", description="How the training set is dealt to the clients."
    )
    shards_per_client: int = Field(
        2, ge=1, le=1000, description="Runs of the sorted labels that a client gets."
    )
    concentration: float = Field(
        0.5, ge=1e-3, le=1e6, description="The smaller, the more the clients differ."
    )
    train_samples: int | None = Field(
        None, ge=1, le=10**9, description="Train on a random subset of at most this size."
    )
    test_samples: int | None = Field(
        None, ge=1, le=10**9, description="Evaluate on a random subset of at most this size."
    )

    @property
    def reads_folder(self) -> bool:
        return self.name in DATA_SETS and self.name != "mnist-5k"

    @field_validator("name")
    @classmethod
    def _name_is_known(cls, name: str) -> str:
        return _known(name, DATA_SETS)

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.options and self.name in DATA_SETS:
            raise ValueError(f"{self.name} takes no options")
        return self


class Model(Section):
    name: str = Field(
        "cnn-small",
        description="`cnn-small` (13,610 parameters on MNIST), `cnn-mnist` (454,922), `cnn-cifar` "
        "(307,498 on CIFAR-10), `linear`, or `module:name`.",
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments of a `module:name` model.")

    @field_validator("name")
    @classmethod
    def _name_is_known(cls, name: str) -> str:
        return _known(name, MODELS)

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.options and self.name in MODELS:
            raise ValueError(f"{self.name} takes no options")
        return self


class Training(Section):
    rounds: int = Field(30, ge=1, le=10**6, description="Global rounds.")
    local_steps: int = Field(5, ge=1, le=10**5, description="SGD steps that a client takes in a round.")
    batch_size: int = Field(20, ge=1, le=10**6, description="A client that has fewer samples uses them all.")
    learning_rate: float = Field(0.1, gt=0, le=1e12, description="Of the clients' SGD.")
    scheduler: str = Field(
        "all",
        description="Who uploads: `all`, `random`, `largest` (the updates of largest norm), "
        "or `module:name`.",
    )
    participants: int | None = Field(None, ge=1, le=10**6, description="Clients who upload in a round.")
    scheduler_options: dict[str, Any] = Field(
        {}, description="Keyword arguments of a `module:name` scheduler."
    )
    evaluate_every: int = Field(
        1, ge=1, le=10**6, description="Rounds between evaluations. The last round is always evaluated."
    )
    precision: Literal["float32", "bfloat16"] = Field(
        "float32",
        description="Of local training's arithmetic. `bfloat16` is slower where the processor lacks it.",
    )

    @field_validator("scheduler")
    @classmethod
    def _scheduler_is_known(cls, name: str) -> str:
        return _known(name, SCHEDULERS)

    @model_validator(mode="after")
    def _scheduler_has_its_settings(self) -> Self:
        if self.scheduler in ("random", "largest") and self.participants is None:
            raise ValueError(f"scheduler {self.scheduler} needs training.participants")
        if self.scheduler_options and self.scheduler in SCHEDULERS:
            raise ValueError(f"scheduler {self.scheduler} takes no scheduler_options")
        return self
