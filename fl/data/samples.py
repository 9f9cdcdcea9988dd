"""`Samples`, the one form of a data set that training reads, and its batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fl.data.names import Names

PADDING = -100
"""The class target that the loss and the accuracy ignore."""
CROP_MARGIN = 4


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of nested dicts, tuples and lists, and keep the nesting."""
    if isinstance(tree, Mapping):
        return {name: mapped(function, each) for name, each in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(mapped(function, each) for each in tree)
    return function(tree)


def leaves_of(tree: Any) -> list[Any]:
    """The leaves of nested dicts, tuples and lists, in order."""
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in leaves_of(tree) if isinstance(each, Tensor)]


def are_classes(targets: Any) -> bool:
    """Whether targets are class numbers, which means an integer or bool tensor."""
    return isinstance(targets, Tensor) and not (targets.is_floating_point() or targets.is_complex())


@dataclass(frozen=True)
class Batch:
    """A batch of samples: the model's inputs, and their targets."""

    inputs: Any
    """A float32, complex64 or integer tensor [batch, ...], or a tuple or a dict of them."""
    targets: Any
    """The int64 classes, or float32 or complex64 values. With a suitable loss: a tuple or a dict of them, or None."""
    key: str = ""
    """The name of the targets' entry, if the samples are dicts."""
    indices: Tensor = field(default_factory=Tensor)
    """The indices of the batch's samples in their data set."""

    def to(self, device: torch.device, copy: bool = False) -> "Batch":
        """The same batch on another device."""

        def moved(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.to(device, copy=copy)
            return leaf.to(device) if hasattr(leaf, "to") else leaf

        return Batch(mapped(moved, self.inputs), mapped(moved, self.targets), self.key, self.indices)


def content_of(batch: Batch) -> Iterator[Any]:
    """The bytes of a batch's tensors and texts, for a digest."""
    for leaf in leaves_of([batch.inputs, batch.targets]):
        if isinstance(leaf, Tensor):
            yield np.ascontiguousarray(leaf.to_dense().numpy(force=True))
        elif isinstance(leaf, str):
            yield ascii(leaf).encode()


@dataclass(frozen=True)
class Samples:
    """A data set that is read a batch at a time, with the facts that were found in its first scan."""

    read: Callable[[Tensor], Batch]
    size: int
    targets: Tensor | None
    """The targets of all samples. None unless they have one shape, and are small or in memory anyway."""
    name: Callable[[int], str] = "sample {}".format
    notable: tuple[int, ...] = (0,)
    """The samples that a trial pass must see: the highest target, the lowest, and any first input with a NaN."""
    classes: tuple[str, ...] = ()
    """The text label of each class number, if the labels are text."""
    shares: list[np.ndarray] | None = None
    """Each client's indices, if the user dealt the samples."""
    names: Names = field(default_factory=Names)
    joined: bool = False
    """Whether a batch has several rows of targets for one sample, such as one for each node of a graph."""
    digest: str = ""
    """The digest of all of a user's samples, as they were first read."""
    in_memory: bool = False
    """Whether a batch is rows of arrays that are held, so that none of a user's code makes it."""

    def __len__(self) -> int:
        return self.size

    @property
    def sample_targets(self) -> Tensor | None:
        """The targets with one row for each sample, or None if they are not held in that form."""
        return None if self.joined else self.targets

    def batch(self, indices: Tensor) -> Batch:
        found = self.read(indices)
        return Batch(found.inputs, found.targets, found.key, indices)

    def batches(self, size: int) -> Iterator[Batch]:
        """All samples in order, in batches of this size."""
        return map(self.batch, torch.arange(self.size).split(size))

    def inputs(self, indices: Tensor) -> Any:
        return self.read(indices).inputs

    def subset(self, count: int | None, rng: np.random.Generator) -> "Samples":
        """A random subset of `count` samples, in their original order. All if `count` is None or covers them."""
        if count is None or count >= len(self):
            return self
        kept = torch.from_numpy(np.sort(rng.choice(len(self), count, replace=False)))
        places = np.full(len(self), -1)
        places[kept.numpy()] = np.arange(count)
        return replace(
            self,
            read=lambda indices: self.read(kept[indices]),
            size=count,
            targets=None if self.targets is None else self.targets[kept],
            name=lambda index: self.name(int(kept[index])),
            notable=(0,),
            shares=self.shares and [places[share][places[share] >= 0] for share in self.shares],
        )


def from_images(
    images: np.ndarray,
    labels: np.ndarray,
    mean: float,
    deviation: float,
    augment: Callable[[Tensor], Tensor] | None = None,
) -> Samples:
    """Make `Samples` of uint8 images [samples, channels, height, width]. They are normalised as each batch is drawn."""
    pixels, targets = torch.tensor(images), torch.tensor(labels, dtype=torch.int64)

    def read(indices: Tensor) -> Batch:
        drawn = pixels.index_select(0, indices)
        drawn = augment(drawn) if augment else drawn
        return Batch(drawn.float().sub_(255 * mean).div_(255 * deviation), targets.index_select(0, indices))

    return Samples(read, len(targets), targets, notable=(int(targets.argmax()),), in_memory=True)


def crop_and_flip(images: Tensor, flips: bool) -> Tensor:
    """Shift each image by up to CROP_MARGIN black pixels each way, and mirror half of them."""
    count, _, height, width = images.shape
    windows = functional.pad(images, [CROP_MARGIN] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * CROP_MARGIN + 1, (2, count))
    cropped = windows[torch.arange(count), :, top, left]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, cropped.flip(3), cropped) if flips else cropped
