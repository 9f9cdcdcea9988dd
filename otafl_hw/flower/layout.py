"""Which of a Flower model's arrays go on the air, and as which vector."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl.clients import levels
from phy.errors import InputError

Arrays = Mapping[str, np.ndarray]
MEANS, VARIANCES = ("running_mean", "moving_mean"), ("running_var", "moving_variance")
COUNTER = "num_batches_tracked"
"""An integer, until Flower's strategies have averaged it."""


@dataclass(frozen=True)
class Part:
    """Some arrays as one vector. A complex number is two values."""

    shapes: dict[str, tuple[int, ...]]
    """Of each array's real values."""

    @property
    def sizes(self) -> list[int]:
        return [int(np.prod(shape)) for shape in self.shapes.values()]

    def read(self, arrays: Arrays) -> Tensor:
        """In float64, so that a difference of two is exact."""
        values = [_real(arrays[name]).ravel() for name in self.shapes]
        return torch.from_numpy(np.concatenate([[], *values], dtype=np.float64))

    def arrays(self, vector: Tensor, like: Arrays) -> dict[str, np.ndarray]:
        found = {}
        for name, values in zip(self.shapes, vector.split(self.sizes), strict=True):
            numbers = values.numpy().view(np.complex128 if np.iscomplexobj(like[name]) else np.float64)
            found[name] = numbers.reshape(like[name].shape).astype(like[name].dtype)
        return found

    def scales(self, vectors: Tensor) -> Tensor:
        """[any, n] -> [n]: for each value, the largest root mean square of its array, or 1 if that is zero."""
        largest = torch.stack([levels(vector, self.sizes) for vector in vectors]).amax(0)
        return largest.where(largest > 0, 1).repeat_interleave(torch.tensor(self.sizes, dtype=torch.int64))


class Layout:
    """The weights are one vector, and BatchNorm's statistics another. Integer and bool arrays stay off the air."""

    def __init__(self, model: Arrays) -> None:
        self._shapes = {name: each.shape for name, each in model.items()}
        roles = _roles(model)
        floating = {
            name: _real(each).shape
            for name, each in model.items()
            if each.dtype.kind in "fc" and each.size and roles[name] != COUNTER
        }
        self._variances = [name for name in floating if roles[name] in VARIANCES]
        apart = {name for name in floating if roles[name] in MEANS + VARIANCES}
        self.weights = Part({name: shape for name, shape in floating.items() if name not in apart})
        self.statistics = Part({name: shape for name, shape in floating.items() if name in apart})
        if not self.weights.shapes:
            raise InputError("the model has no floating-point array for the air to add")

    def check(self, arrays: Arrays, whose: str) -> None:
        shapes = {name: each.shape for name, each in arrays.items()}
        for name in self._shapes | shapes:
            if shapes.get(name) != self._shapes.get(name):
                raise InputError(
                    f"{whose}: the array {name!r} is {shapes.get(name, 'absent')}, but in the first round's model "
                    f"it was {self._shapes.get(name, 'absent')}. The air adds arrays of the same names and shapes"
                )

    def arrays(self, weights: Tensor, statistics: Tensor, like: Arrays, model: Arrays) -> Arrays:
        """In the types of `like`, with the value in `model` wherever noise has made a variance negative."""
        found = self.weights.arrays(weights, like) | self.statistics.arrays(statistics, like)
        for name in self._variances:
            np.copyto(found[name], model[name], where=found[name] < 0)
        return found


def _real(array: np.ndarray) -> np.ndarray:
    return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array


def _roles(model: Arrays) -> dict[str, str]:
    """The last part of each array's name. In a record that was made from a list, the names are numbers.

    There a torch BatchNorm is four vectors of one length (weight, bias, mean and variance) and then a counter.
    """
    roles = {name: re.split("[./]", name)[-1] for name in model}
    for place in range(len(model) - 4):
        names = [str(place + step) for step in range(5)]
        if all(name in model for name in names):
            *vectors, counter = (model[name] for name in names)
            alike = all(each.ndim == 1 and each.shape == vectors[0].shape for each in vectors)
            if alike and counter.ndim == 0 and (vectors[3] > 0).all():
                roles |= zip(names[2:], (MEANS[0], VARIANCES[0], COUNTER), strict=True)
    return roles
