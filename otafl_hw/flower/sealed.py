"""What a strategy gets in place of the clients' models, of which the air gives only the weighted mean.

A sealed array can be scaled and added to others. It turns into numbers once the result is that mean. Any other use
needs a single update, and so is refused, whichever class attempts it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from flwr.app import Array

from phy.errors import InputError


@dataclass(frozen=True, eq=False)
class SealedSum:
    """offset + sum_k factors_k x_k, over the senders' arrays x_k."""

    mean: np.ndarray
    weights: np.ndarray
    """[senders], those of the mean. They sum to 1."""
    factors: np.ndarray
    offset: Any = 0

    __array_ufunc__ = None  # numpy's operators then defer to those below

    def opened(self) -> Any:
        """The numbers, if they follow from the mean. Otherwise itself."""
        total = float(self.factors.sum())
        if np.allclose(self.factors, total * self.weights, rtol=1e-6, atol=0):
            return np.asarray(total * self.mean + self.offset)
        return self

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, SealedSum):
            return replace(self, offset=self.offset + other)
        if other.mean is not self.mean:
            return NotImplemented
        return replace(self, factors=self.factors + other.factors, offset=self.offset + other.offset).opened()

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, Real):
            return NotImplemented
        return replace(self, factors=self.factors * float(factor), offset=self.offset * factor).opened()

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return self * -1 + other

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a SealedSum has no numbers")


SEALED = SealedSum.__name__
"""As an `Array`'s `stype`, it also keeps a plain copy of a sealed one from being read."""


class SealedArray(Array):
    values: SealedSum

    def numpy(self) -> Any:
        return self.values.opened()


def sealed(mean: np.ndarray, sizes: np.ndarray) -> list[Array]:
    """One for each sender. sizes: [senders], their weights in any unit."""
    plain, weights, arrays = Array(mean), sizes / sizes.sum(), list[Array]()
    if len(sizes) == 1:
        return [plain]
    for factors in np.eye(len(sizes)):
        arrays.append(array := SealedArray(plain.dtype, plain.shape, SEALED, plain.data))
        array.values = SealedSum(mean, weights, factors)
    return arrays


def refusal(strategy: object, key: str) -> InputError:
    return InputError(
        f"{type(strategy).__name__} needs single clients' updates, but the air gives only their mean, weighted "
        f"by `{key}`. Use a strategy that starts from that mean, as FedAvg's `aggregate_train` gives it, and "
        "clip at the clients"
    )


@contextmanager
def refusing_other_uses(strategy: object, key: str) -> Iterator[None]:
    """Python, numpy, torch and Flower each name the type of an object that they cannot use."""
    try:
        yield
    except (TypeError, AttributeError, RuntimeError) as error:
        if SEALED not in str(error):
            raise
        raise refusal(strategy, key) from error
