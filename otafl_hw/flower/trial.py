"""Checks that a Flower strategy needs only the weighted mean of the clients' models, which is all the air gives.

A copy of the strategy aggregates replies whose arrays differ, and another the same replies with their mean in each.
A strategy that needs no single update gives the same result both times.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import strategy as flower

from fl.seeding import seeded
from otafl_hw.flower.layout import ROUNDING_STEPS, Arrays, level, moved, real
from otafl_hw.flower.messages import numbers, packed, with_arrays
from phy.errors import InputError
from phy.streams import stream

Results = dict[str, np.ndarray]
"""A strategy's arrays and metrics, under the names that a refusal gives them."""
USE_THE_MEAN = (
    *(flower.FedAvg, flower.FedProx, flower.FedAvgM, flower.FedAdam, flower.FedYogi, flower.FedAdagrad),
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    flower.DifferentialPrivacyClientSideFixedClipping,
)
"""The strategies that are known to need only the mean. They get no trial, unless they are subclassed."""
REFUSED_AT_ONCE = (
    *(flower.Bulyan, flower.FedMedian, flower.FedTrimmedAvg, flower.MultiKrum, flower.QFedAvg),
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
    flower.DifferentialPrivacyServerSideFixedClipping,
)
"""The strategies that are known to need single updates. The trial would refuse them only after a round."""
REPLACED = ("configure_train", "aggregate_train", "configure_evaluate")
"""The methods of a strategy that the wrapper replaces while `start` runs. A trial's copy gets the originals."""
SPREAD = 100
"""How far the trial's replies lie apart, relative to an array's RMS or to 1. It is wide, to trigger any clipping."""
TOLERANCE = 0.01
"""The difference allowed between the two results, relative to the strategy's step. Adam's step magnifies rounding."""
CHANCE = 30
"""How many times larger than the difference between two runs on the same replies a real difference must be."""


def nested(strategy: flower.Strategy) -> Iterator[flower.Strategy]:
    """Yield a strategy, and then each strategy that it wraps."""
    yield strategy
    if isinstance(inner := getattr(strategy, "strategy", None), flower.Strategy):
        yield from nested(inner)


def weight_key(strategy: flower.Strategy) -> str:
    """The name of the metric by which a strategy weights the replies."""
    *_, innermost = nested(strategy)
    return getattr(innermost, "weighted_by_key", "num-examples")


def refusal(strategy: flower.Strategy, evidence: str = "") -> InputError:
    """The error for a strategy that needs single clients' updates."""
    return InputError(
        f"{type(strategy).__name__} needs single clients' updates{evidence}, but the air gives only their mean, "
        f"weighted by `{weight_key(strategy)}`. Use a strategy that starts from that mean, and clip at the clients"
    )


class StrategyCheck:
    """Refuses a strategy that needs more than the mean.

    It tries the strategy in the first round, and again if a later round can show what the earlier ones could not.
    """

    def __init__(self, strategy: flower.Strategy, aggregate: Callable[..., Any]) -> None:
        """Refuses the known cases at once. aggregate: the strategy's own `aggregate_train`."""
        if refused := [each for each in nested(strategy) if isinstance(each, REFUSED_AT_ONCE)]:
            raise refusal(refused[0])
        self._strategy, self._aggregate = strategy, aggregate
        self._passed: set[tuple[bool, bool]] = set()

    def check(self, server_round: int, replies: Sequence[Message], model: Arrays, sizes: np.ndarray) -> None:
        """Try the strategy on made-up models, and raise InputError if its result depends on more than their mean.

        replies: those in the sum. model: the global model's arrays that go on the air. sizes: [replies].
        """
        # The median of two is their mean, and among equal sizes any weighting by size is the same.
        kind = (len(sizes) > 2, len(set(sizes)) > 1)
        known = all(type(each) in USE_THE_MEAN for each in nested(self._strategy))
        if known or len(sizes) < 2 or kind in self._passed:
            return
        singles, mean = _stand_ins(model, sizes)
        start = _labelled(model, {})

        def results() -> list[Results]:
            return [self._result(server_round, replies, each) for each in ([mean] * len(sizes), singles)]

        of_mean, of_singles = results()
        gaps = {name: _gap(of_mean, of_singles, name, start) for name in of_mean | of_singles}
        if any(gaps.values()):  # a time differs by chance, and so does fresh noise
            pairs = list(zip((of_mean, of_singles), results(), strict=True))
            for name, gap in gaps.items():
                if gap > CHANCE * max(_gap(*pair, name, start) for pair in pairs):
                    raise refusal(self._strategy, f" for its {name}")
        self._passed.add(kind)

    def _result(self, server_round: int, replies: Sequence[Message], models: Sequence[Arrays]) -> Results:
        """The arrays and metrics that a copy of the strategy returns for the replies, with these models in them."""
        pairs = zip(replies, map(packed, models), strict=True)
        given = [copy.deepcopy(with_arrays(*pair)) for pair in pairs]
        with seeded(stream(0, "trial")):
            arrays, metrics = self._copy()(server_round, given)
        return _labelled(numbers(arrays or {}), metrics or {})

    def _copy(self) -> Callable[..., Any]:
        """The `aggregate_train` of a copy of the strategy.

        An attribute that cannot be copied, such as a file, is shared with the original.
        """
        copies = {id(each): copy.copy(each) for each in nested(self._strategy)}
        for attributes in map(vars, copies.values()):
            for name in REPLACED:
                attributes.pop(name, None)
            for name, value in attributes.items():
                with suppress(Exception):  # an object may refuse in any way that it likes
                    attributes[name] = copy.deepcopy(value, dict(copies))
        return copy.deepcopy(self._aggregate, copies)


def _stand_ins(model: Arrays, sizes: np.ndarray) -> tuple[Sequence[Arrays], Arrays]:
    """A model for each client, spread at random around the global one, and their weighted mean.

    The clients' own models would not do: they may agree in this round by chance, and a codec may conceal them.
    """
    rng, singles, mean = stream(0, "stand-ins"), [dict(model) for _ in sizes], dict(model)
    for name, values in model.items():
        spread = min(SPREAD * max(1, level(values)), float(np.finfo(values.dtype).max) ** 0.25)
        offsets = spread * rng.standard_normal((len(sizes), *real(values).shape), np.float32)
        for single, offset in zip(singles, offsets, strict=True):
            single[name] = moved(values, offset, values.dtype)
        mean[name] = moved(values, np.average(offsets, 0, sizes), values.dtype)
    return singles, mean


def _labelled(arrays: Arrays, metrics: Mapping[str, Any]) -> Results:
    found = {f"array {name!r}": each for name, each in arrays.items()}
    return found | {f"metric {name!r}": np.array(each) for name, each in metrics.items()}


def _gap(first: Results, second: Results, name: str, start: Results) -> float:
    """How far two results differ in one array or metric; 0 if that is little beside its step from `start`."""
    if name not in first or name not in second or first[name].shape != second[name].shape:
        return np.inf if name in first or name in second else 0
    one, other = (np.where(np.isfinite(each[name]), each[name], 0.0) for each in (first, second))
    if np.array_equal(one, other):
        return 0
    step = one - start[name] if name in start and start[name].shape == one.shape else one
    gap, rounding = level(one - other), ROUNDING_STEPS * float(np.finfo(one.dtype).eps) * level(one)
    return gap if gap > TOLERANCE * level(step) + rounding else 0
