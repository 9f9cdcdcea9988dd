"""The fingerprint of a data set: digests by which a run notices that its data has changed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fl.data.samples import Samples, content_of, leaves_of, tensors_in
from fl.seeding import CPU, restored, seeded
from otafl_hw import fingerprint
from phy.streams import stream

MAX_ITEMS = 2048
"""How many items of a lazily loaded data set go into the digest of its inputs. Stored runs depend on this number."""
BATCH = 64
"""How many samples are read at once for a digest."""


def digests(role: str, source: Any, samples: Samples) -> dict[str, str]:
    """The fingerprint of one data set: digests of its `targets` and its `inputs`.

    `inputs` covers only tensors, and at most MAX_ITEMS lazy items. Where that leaves anything out, a third digest,
    `items`, covers all. role: `training` or `test`, which begins each name. source: the set as the user gave it.
    """
    in_memory = isinstance(source, Samples | tuple | list | Mapping) or type(source) is TensorDataset
    count = len(samples) if in_memory or hasattr(source, "iloc") else min(len(samples), MAX_ITEMS)
    spread = torch.arange(count) * len(samples) // count
    found = {f"{role} targets": fingerprint.digest(samples.targets)}
    first = _inputs_digest(samples, spread[:BATCH])
    if first != _inputs_digest(samples, spread[:BATCH]):  # it augments from a generator of its own
        arrays = [a for each in (source if samples.shares else [source]) for a in _arrays_in(each)]
        return {f"{role} inputs": fingerprint.digest(arrays)} | found
    partly = count < len(samples)
    inputs = fingerprint.digest([_inputs_digest(samples, spread), _arrays_in(source) if partly else []])
    if partly or _has_text(samples):
        augments = first != _inputs_digest(samples, spread[:BATCH], seed=1)
        found[f"{role} items"] = _items_digest(samples) if augments else samples.digest[:32]
    return {f"{role} inputs": inputs} | found


def _inputs_digest(samples: Samples, indices: Tensor, seed: int = 0) -> str:
    """The digest of these samples' input tensors, and of their targets if those are not kept in memory."""

    def tensors() -> Iterator[Tensor]:
        for batch in map(samples.batch, indices.split(BATCH)):
            yield from tensors_in([batch.inputs, batch.targets if samples.targets is None else None])

    with seeded(stream(seed, "fingerprint")):  # augmentation then draws the same each time
        return fingerprint.of_bytes(map(fingerprint.raw, tensors()))


def _items_digest(samples: Samples) -> str:
    """The digest of all items of an augmenting data set, read again under a fixed seed so that it repeats."""
    with seeded(stream(0, "fingerprint")):
        return fingerprint.of_bytes(piece for batch in samples.batches(BATCH) for piece in content_of(batch))


def _has_text(samples: Samples) -> bool:
    with restored(CPU):
        return any(isinstance(leaf, str) for leaf in leaves_of(samples.inputs(torch.tensor([0]))))


def _arrays_in(source: Any) -> list[Any]:
    """The arrays that a data set holds in memory, also inside wrappers such as torch's `Subset` and `ConcatDataset`."""
    found = []
    for name, held in getattr(source, "__dict__", {}).items():
        for each in held if isinstance(held, list | tuple) else [held]:
            if isinstance(each, Tensor | np.ndarray) and not isinstance(each, np.memmap):
                found.append(each)
            elif name in ("dataset", "datasets"):
                found += _arrays_in(each)
    return found
