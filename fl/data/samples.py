"""Labelled samples, read a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from fl.errors import TaskError


@dataclass(frozen=True)
class Samples:
    inputs: Callable[[Tensor], Tensor]
    """Indices [batch] -> float32, complex64 or integer inputs [batch, ...]."""
    targets: Tensor
    """int64 classes, or float32 values for a regression."""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def classifies(self) -> bool:
        return not self.targets.is_floating_point()

    def subset(self, count: int | None, rng: np.random.Generator) -> "Samples":
        if count is None or count >= len(self):
            return self
        kept = torch.from_numpy(np.sort(rng.choice(len(self), count, replace=False)))
        return Samples(lambda indices: self.inputs(kept[indices]), self.targets[kept])


def from_images(images: np.ndarray, labels: np.ndarray, mean: float, deviation: float) -> Samples:
    """images: uint8 [samples, channels, height, width]. They stay bytes until a batch is drawn."""
    pixels = torch.tensor(images)

    def inputs(indices: Tensor) -> Tensor:
        return pixels.index_select(0, indices).float().sub_(255 * mean).div_(255 * deviation)

    return Samples(inputs, torch.tensor(labels, dtype=torch.int64))


def as_samples(source: Any, role: str) -> Samples:
    """A pair of arrays (inputs, targets), or a data set whose items are (input, target)."""
    if isinstance(source, Samples):
        return source
    if type(source) is TensorDataset:
        source = source.tensors
    try:
        if isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "shape"):
            samples = _from_arrays(*source)
        else:
            samples = _from_items(source)
        samples.inputs(torch.zeros(1, dtype=torch.int64))
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        raise TaskError(
            f"data: the {role} set must be a non-empty pair of arrays (inputs, targets), "
            f"or a data set with a length whose items are (input, target): {error}"
        ) from error
    if samples.targets.is_complex():
        raise TaskError(
            f"data: the {role} set's targets are complex. Regress their real and imaginary parts: pass "
            "torch.view_as_real(targets), and give the model two outputs for each"
        )
    if not samples.targets.isfinite().all() or (samples.classifies and samples.targets.min() < 0):
        raise TaskError(
            f"data: the {role} set's targets must be finite, and classes count from 0, with no padding"
        )
    return samples


def _from_arrays(inputs: Any, targets: Any) -> Samples:
    values, labels = _tensor(inputs), _targets(_tensor(targets))
    if len(values) != len(labels):
        raise ValueError(f"{len(values)} inputs have {len(labels)} targets")
    wide = torch.complex128 if values.is_complex() else torch.float64
    if (values.is_floating_point() or values.is_complex()) and not values.sum(dtype=wide).isfinite():
        raise ValueError("an input is NaN or infinite")
    return Samples(lambda indices: _single(values[indices]), labels)


def _from_items(items: Any) -> Samples:
    def inputs(indices: Tensor) -> Tensor:
        return _single(default_collate([items[index][0] for index in indices.tolist()]))

    targets, shapes = [], None
    for index in range(len(items)):
        item = items[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            raise ValueError(f"sample {index} is a {type(item).__name__}{size}")
        targets.append(_tensor(item[1]))
        found = [list(np.shape(item[0])), list(targets[-1].shape)]
        if found != (shapes := shapes or found):
            raise ValueError(f"sample {index} has the shapes {found}, but sample 0 has {shapes}; pad them")
    return Samples(inputs, _targets(torch.stack(targets)))


def _tensor(array: Any) -> Tensor:
    return array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(np.array(array))


def _single(inputs: Tensor) -> Tensor:
    if inputs.is_complex():
        return inputs.to(torch.complex64)
    return inputs.float() if inputs.is_floating_point() else inputs


def _targets(targets: Tensor) -> Tensor:
    if targets.is_floating_point() or targets.is_complex():
        return _single(targets)
    return (targets[:, 0] if targets.shape[1:] == (1,) else targets).long()
