"""Reads an experiment's data, deals it to the clients, and takes its fingerprint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fl.data import datasets
from fl.data.names import Names
from fl.data.partitions import FEWEST, as_shares, partition
from fl.data.reading import as_samples, as_sets, refuse_misplaced_sets
from fl.data.samples import Samples, content_of, leaves_of, tensors_in
from fl.seeding import CPU, restored, seeded
from fl.settings import PARTITIONS
from otafl_hw import fingerprint
from otafl_hw.build.parts import as_input_errors, function, made, users_code
from otafl_hw.config.schema import Config
from phy.errors import InputError
from phy.streams import stream

MAX_ITEMS = 2048
"""How many items of a lazily loaded data set go into the digest of its inputs. Stored runs depend on this number."""
BATCH = 64


def load_data(
    config: Config, data: Any = None, collate: Any = None
) -> tuple[tuple[Samples, Samples], dict[str, str]]:
    """Read (train, test) for `build_task`, and return them with their fingerprint, which no seed changes."""
    with as_input_errors():
        sources, sets = read_sets(config, data, collate)
        found = {} if config.at_edge else _digests("training", sources[0], sets[0])
        return sets, found | _digests("test", sources[1], sets[1])


def own_samples(config: Config, classes: Sequence[str], names: Names) -> tuple[Samples, dict[str, str]]:
    """Read an edge client's own training set, and return it with its fingerprint. classes, names: the controller's."""
    data = config.data
    with as_input_errors(), seeded(stream(0, "data")):
        if data.name in datasets.SOURCES:
            source = samples = datasets.load(data.name, data.dir, data.augment)[0]
        else:
            source = made("data.name", data.name, data.options)
            samples = as_samples(source, "training", function("data.collate", data.collate), classes, names)
        return samples, _digests("training", source, samples)


def read_sets(config: Config, data: Any, collate: Any = None) -> tuple[Any, tuple[Samples, Samples]]:
    """Read the config's data, or take `data`. Returns (train, test) twice: as they were given, and as `Samples`."""
    if data is None and config.data.name in datasets.SOURCES:
        data = datasets.load(
            config.data.name, config.data.dir, config.data.augment, training=not config.at_edge
        )
    # Seed 0: a data set that draws itself is the same one in every run of a study.
    with seeded(stream(0, "data")):
        if data is None:
            data = made("data.name", config.data.name, config.data.options)
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise InputError(f"data: expected a pair (train, test), not a {type(data).__name__}")
        if isinstance(data[0], Samples):
            return data, (data[0], data[1])
        if data[0] is None and not config.at_edge:
            raise InputError(
                "data: the training set is None, which needs edge clients with data of their own"
            )
        if config.data.partition in PARTITIONS:  # a user's own may deal the same few samples to all
            with restored(CPU):
                refuse_misplaced_sets(data[0], data[1], FEWEST * config.network.clients)
        collate = function("data.collate", collate or config.data.collate)
        return data, as_sets(data[1] if data[0] is None else data[0], data[1], collate)


def dealt(config: Config, train: Samples, given: Any = None) -> tuple[Samples, list[np.ndarray]]:
    """Deal the training set. Returns the samples in use, and each client's indices into them.

    given: a user's partition, as index lists or as a function that returns them.
    """
    data, clients, rng = config.data, config.network.clients, stream(config.seed, "partition")
    if train.shares and data.partition != "iid":
        raise InputError("data.partition: the data comes as one set a client, and cannot be dealt again")
    if data.partition not in PARTITIONS:
        if given is None or callable(given):
            deal = function("data.partition", given or data.partition, data.partition_options)
            with users_code("data.partition"), seeded(stream(config.seed, "partition", "global")):
                targets = train.sample_targets
                given = deal(torch.arange(len(train)) if targets is None else targets.clone(), clients, rng)
        train = replace(train, shares=as_shares(given, len(train)))
    train = train.subset(data.train_samples, stream(config.seed, "subset", "train"))
    if train.shares is None:
        return train, partition(train, clients, data, rng)
    if len(train.shares) != clients:
        raise InputError(
            f"network.clients is {clients}, but the data is dealt to {len(train.shares)} clients"
        )
    if not min(map(len, train.shares)):
        raise InputError(f"data.train_samples: {data.train_samples} leave a client with no sample")
    return train, train.shares


def tested(config: Config, test: Samples) -> Samples:
    """The test samples in use. A subset is the same one under every seed."""
    return test.subset(config.data.test_samples, stream(0, "subset", "test"))


def client_sizes(config: Config) -> np.ndarray:
    """How many samples each client would hold. Equal shares of a built-in data set need none of its files."""
    data, clients = config.data, config.network.clients
    if data.partition == "iid" and (source := datasets.SOURCES.get(data.name)):
        count = max(min(source.train_samples, data.train_samples or source.train_samples), clients)
        return count // clients + (np.arange(clients) < count % clients)
    with as_input_errors():
        return np.array([len(share) for share in dealt(config, read_sets(config, None)[1][0])[1]])


def _digests(role: str, source: Any, samples: Samples) -> dict[str, str]:
    """The fingerprint of one data set: digests of its `targets` and its `inputs`.

    `inputs` covers only tensors, and at most MAX_ITEMS lazy items. Where that leaves anything out, `items` covers
    all.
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
