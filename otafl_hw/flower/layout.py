"""Which of a Flower model's arrays go on the air, and as which vector."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl.clients import LARGEST
from fl.scaling import Scaling, outliers, scales_for
from phy.errors import InputError

Arrays = Mapping[str, np.ndarray]
Levels = Mapping[str, float]
"""The root mean square of each array, by name."""
MEANS, VARIANCES = ("running_mean", "moving_mean"), ("running_var", "moving_variance")
COUNTER = "num_batches_tracked"
"""The name of BatchNorm's batch counter. It is an integer until a Flower strategy has averaged it."""
ROUNDING_STEPS = 16
"""An array that moves by at most this many rounding steps is unchanged, as after a mean of equal arrays."""


@dataclass(frozen=True)
class Part:
    """A subset of a model's arrays, laid out as one vector. A complex number is two values."""

    shapes: dict[str, tuple[int, ...]]
    """The shape of each array's real values, by name."""

    @property
    def sizes(self) -> list[int]:
        return [int(np.prod(shape)) for shape in self.shapes.values()]

    def read(self, arrays: Arrays) -> Tensor:
        """Flatten these arrays to one float64 vector, with zeros for any that is absent."""
        values = [
            real(arrays[name]).ravel() if name in arrays else np.zeros(size)
            for name, size in zip(self.shapes, self.sizes, strict=True)
        ]
        return torch.from_numpy(np.concatenate([[], *values], dtype=np.float64))

    def split(self, vector: Tensor) -> dict[str, np.ndarray]:
        """Cut a vector back into the real values of each array."""
        pieces = zip(self.shapes.items(), vector.split(self.sizes), strict=True)
        return {name: values.numpy().reshape(shape) for (name, shape), values in pieces}

    def scaling(self, levels: Levels, target: float = 1) -> Scaling:
        """The scaling that brings each array from its RMS level to `target`."""
        own = torch.tensor([levels[name] for name in self.shapes], dtype=torch.float64)
        return Scaling.of(scales_for(own, target), self.sizes)


class ArrayLayout:
    """Sorts a model's arrays into weights that share a scale, arrays that need their own, and those off the air.

    It is kept from round to round, and learns which arrays the clients change.
    """

    def __init__(self, model: Arrays) -> None:
        self._shapes = {name: each.shape for name, each in model.items()}
        self._roles = roles = _roles(model)
        self.integers = {
            name for name, each in model.items() if each.dtype.kind not in "fc" or roles[name] == COUNTER
        }
        self.floating = {
            name: real(each).shape
            for name, each in model.items()
            if name not in self.integers and each.size and _in_range(each)
        }
        """The arrays that the air can carry, with the shapes of their real values."""
        self.statistics = {name for name in self.floating if roles[name] in MEANS + VARIANCES}
        self.weights = self.part(self.floating.keys() - self.statistics)
        if not self.weights.shapes:
            raise InputError("the model has no floating-point array for the air to add")
        self._constants = {name: model[name] for name in self.floating}
        """The last values of the arrays that neither a client nor the server has changed."""
        self._replied = False
        self.updated = Part({})
        """The weights that have been in the uplink's vector. It only grows, since the codecs' states follow it."""

    def part(self, names: Iterable[str]) -> Part:
        """The `Part` that holds the named arrays, in the model's order."""
        chosen = set(names)
        return Part({name: shape for name, shape in self.floating.items() if name in chosen})

    def check(self, arrays: Arrays, whose: str) -> None:
        """Refuse arrays that are not finite, or whose names or shapes are not the first round's.

        whose: what the error calls these arrays, such as "the global model".
        """
        shapes = {name: each.shape for name, each in arrays.items()}
        for name in self._shapes | shapes:
            if shapes.get(name) != self._shapes.get(name):
                raise InputError(
                    f"{whose}: the array {name!r} is {shapes.get(name, 'absent')}, but in the first round's model "
                    f"it was {self._shapes.get(name, 'absent')}. The air adds arrays of the same names and shapes"
                )
            if name in self.floating and not np.isfinite(arrays[name]).all():
                raise InputError(f"{whose}: the array {name!r} has NaN or infinite values")

    def to_broadcast(self, model: Arrays) -> set[str]:
        """The names of the arrays to broadcast: all that the air can carry, except those known to be constant."""
        self._constants = {
            name: model[name] for name, last in self._constants.items() if _is_close(model[name], last)
        }
        known = self._replied and not self.weights.shapes.keys() <= self._constants.keys()
        return self.floating.keys() - (self._constants.keys() if known else set())

    def note_changed(self, names: Container[str]) -> None:
        """Record which arrays the clients changed in a round."""
        self._constants = {name: each for name, each in self._constants.items() if name not in names}
        self._replied = True

    def divide(self, levels: Levels) -> tuple[Part, Part]:
        """Split arrays by their RMS levels into the weights that can share a scale, and those that need their own."""
        weights = self.part(levels.keys() - self.statistics)
        marks = outliers([levels[name] for name in weights.shapes], weights.sizes)
        shared = {name for name, outlier in zip(weights.shapes, marks, strict=True) if not outlier}
        return self.part(shared), self.part(levels.keys() - shared)

    def variances(self, *models: Arrays) -> set[str]:
        """The arrays that may be variances: by their names, or as vectors of unequal, positive values in all models."""
        return {
            name
            for name in self.floating
            if self._roles[name] in VARIANCES or all(_is_positive_vector(each[name]) for each in models)
        }


def real(array: np.ndarray) -> np.ndarray:
    """An array as real values: a complex one gains a last axis for its real and imaginary parts."""
    return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array


def moved(array: np.ndarray, change: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The array plus a change to its real values, added in float64."""
    change = change[..., 0] + 1j * change[..., 1] if np.iscomplexobj(array) else change
    return np.array(array + change.astype(np.promote_types(change.dtype, np.float64)), dtype)


def level(array: np.ndarray) -> float:
    """The root mean square of an array's real values."""
    return float(np.sqrt(np.square(real(array), dtype=np.float64).mean()))


def _in_range(array: np.ndarray) -> bool:
    """Whether an array's values are small enough to send. A mask of minus infinity, or of float32's lowest, is not."""
    return float(abs(array).max()) <= LARGEST


def _is_positive_vector(array: np.ndarray) -> bool:
    return array.ndim == 1 and array.dtype.kind == "f" and 0 < array.min() < array.max()


def _is_close(array: np.ndarray, last: np.ndarray) -> bool:
    step = max(np.finfo(np.result_type(each, 1.0)).eps for each in (array, last))
    return np.allclose(array, last, ROUNDING_STEPS * float(step), 0)


def _roles(model: Arrays) -> dict[str, str]:
    """The role of each array, such as `running_mean`, which is the last part of its name.

    In a record that was made from a list, the names are numbers. There a torch BatchNorm is recognised as four
    vectors of one length (weight, bias, mean and variance) and then a counter.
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
