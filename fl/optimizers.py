"""torch's optimisers and learning-rate schedules, by name, with their memory in a `state`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from fl.errors import TaskError, cause
from fl.settings import Training
from fl.state import State


@contextmanager
def refused_under(key: str) -> Iterator[None]:
    """Turn an exception from an optimiser or a schedule into a TaskError that names the key `training.<key>`."""
    try:
        yield
    except Exception as error:
        if str(error).startswith(("model: ", "data: ")):
            raise
        raise TaskError(f"training.{key}: {cause(error)}") from error


def _find(module: Any, base: type, name: str) -> Any:
    """Find a subclass of `base` in a torch module by name, in any letter case. A schedule may leave out its `LR`."""
    known = {
        key.lower().removesuffix("lr"): each
        for key, each in vars(module).items()
        if isinstance(each, type) and issubclass(each, base) and each is not base and key[0] != "_"
    }
    if (key := name.lower().removesuffix("lr")) not in known:
        raise TaskError(f"{name!r} is none of {', '.join(each.__name__ for each in known.values())}")
    return known[key]


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimiser's class and its options, from which a fresh optimiser is made in each round."""

    kind: Callable[..., Optimizer]
    options: Mapping[str, Any]

    @classmethod
    def named(cls, name: str, options: Mapping[str, Any]) -> "OptimizerSpec":
        """The spec of one of `torch.optim`'s optimisers, by its name in any letter case."""
        return cls(_find(torch.optim, Optimizer, name), options)

    @property
    def is_plain_sgd(self) -> bool:
        """Whether this is SGD with no options, which needs no optimiser object."""
        return self.kind is torch.optim.SGD and not self.options

    def make(self, parameters: Sequence[Tensor], state: State, **more: Any) -> Optimizer:
        """Make the optimiser for these parameters. state: as `remember` saved it, or empty. more: further options."""
        options = {key: tuple(each) if isinstance(each, list) else each for key, each in self.options.items()}
        optimizer = self.kind(parameters, **options, **more)
        for key, value in state.items():
            place, _, name = key.partition(".")
            optimizer.state[parameters[int(place)]][name] = value
        return optimizer


def remember(optimizer: Optimizer, parameters: Sequence[Tensor], state: State) -> None:
    """Save an optimiser's state, such as its momentum, in `state`, under `PARAMETER_INDEX.NAME`."""
    for place, parameter in enumerate(parameters):
        state |= {f"{place}.{name}": value for name, value in optimizer.state.get(parameter, {}).items()}


def learning_rates(settings: Training, factor: Callable[[int], float] | None = None) -> list[float]:
    """The clients' learning rate in each round. factor: a user's schedule, from the round's number to a factor."""
    rate, rounds = settings.learning_rate, range(1, settings.rounds + 1)
    if factor:
        rates = [rate * float(factor(number)) for number in rounds]
    elif settings.lr_schedule:
        optimizer, rates = torch.optim.SGD([torch.zeros(1)], rate), []
        kind = _find(lr_scheduler, lr_scheduler.LRScheduler, settings.lr_schedule)
        schedule = kind(optimizer, **settings.lr_schedule_options)
        for number in rounds:
            optimizer.step()
            if number > 1:
                schedule.step()
            rates.append(float(optimizer.param_groups[0]["lr"]))
    else:
        return [rate] * settings.rounds
    for number, each in zip(rounds, rates, strict=True):
        if not 0 <= each < float("inf"):
            raise TaskError(f"it gives the learning rate {each} in round {number}")
    return rates
