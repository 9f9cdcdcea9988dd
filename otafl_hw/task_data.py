"""The data that a config names, or that the caller hands over: reading it, dealing it, and its fingerprint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fl.data import datasets
from fl.data.partitions import as_shares, partition
from fl.data.reading import as_samples, as_sets
from fl.data.samples import Samples, tensors_in
from fl.seeding import seeded
from fl.settings import PARTITIONS
from otafl_hw import fingerprint
from otafl_hw.config.schema import Config
from otafl_hw.parts import as_input_errors, function, made, users_code
from phy.errors import InputError
from phy.streams import stream

MAX_ITEMS = 2048
"""Of a data set that loads its items one by one, the fingerprint reads the inputs of so many."""
BATCH = 64


def load_data(
    config: Config, data: Any = None, collate: Any = None
) -> tuple[tuple[Samples, Samples], dict[str, str]]:
    """(train, test) for `build_task`, and their fingerprint, which is the same under every seed."""
    with as_input_errors():
        sources, sets = read_sets(config, data, collate)
        found = {} if config.at_edge else _digests("training", sources[0], sets[0])
        return sets, found | _digests("test", sources[1], sets[1])


def own_samples(config: Config, classes: Sequence[str]) -> tuple[Samples, dict[str, str]]:
    """The training set that a client's file names, and its fingerprint."""
    data = config.data
    with as_input_errors(), seeded(stream(0, "data")):
        if data.name in datasets.SOURCES:
            source = samples = datasets.load(data.name, data.dir, data.augment)[0]
        else:
            source = made("data.name", data.name, data.options)
            samples = as_samples(source, "training", function("data.collate", data.collate), classes)
        return samples, _digests("training", source, samples)


def read_sets(config: Config, data: Any, collate: Any = None) -> tuple[Any, tuple[Samples, Samples]]:
    """(train, test) as they were given, and as samples."""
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
        collate = function("data.collate", collate or config.data.collate)
        return data, as_sets(data[1] if data[0] is None else data[0], data[1], collate)


def dealt(config: Config, train: Samples, given: Any = None) -> tuple[Samples, list[np.ndarray]]:
    """given: index lists, or a function that returns them."""
    data, clients, rng = config.data, config.network.clients, stream(config.seed, "partition")
    if train.shares and data.partition != "iid":
        raise InputError("data.partition: the data comes as one set a client, and cannot be dealt again")
    if data.partition not in PARTITIONS:
        if given is None or callable(given):
            deal = function("data.partition", given or data.partition, data.partition_options)
            with users_code("data.partition"), seeded(stream(config.seed, "partition", "global")):
                given = deal(
                    torch.arange(len(train)) if train.targets is None else train.targets.clone(), clients, rng
                )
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
    """The same test samples under every seed."""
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
    return {
        f"{role} inputs": _inputs_digest(source, samples),
        f"{role} targets": fingerprint.digest(samples.targets),
    }


def _inputs_digest(source: Any, samples: Samples) -> str:
    """It covers the targets too, where they are not held."""

    def tensors(indices: Tensor) -> Iterator[Tensor]:
        for batch in map(samples.batch, indices.split(BATCH)):
            yield from tensors_in([batch.inputs, batch.targets if samples.targets is None else None])

    def read(indices: Tensor) -> str:
        with seeded(stream(0, "fingerprint")):  # augmentation then draws the same each time
            return fingerprint.of_bytes(map(fingerprint.raw, tensors(indices)))

    in_memory = isinstance(source, Samples | tuple | list | Mapping) or type(source) is TensorDataset
    count = len(samples) if in_memory or hasattr(source, "iloc") else min(len(samples), MAX_ITEMS)
    spread = torch.arange(count) * len(samples) // count
    if read(spread[:BATCH]) != read(spread[:BATCH]):  # it augments from a generator of its own
        return fingerprint.digest(
            [a for each in (source if samples.shares else [source]) for a in _arrays_in(each)]
        )
    return fingerprint.digest([read(spread), _arrays_in(source) if count < len(samples) else []])


def _arrays_in(source: Any) -> list[Any]:
    """What a data set holds in memory, through wrappers such as torch's `Subset` and `ConcatDataset`."""
    found = []
    for name, held in getattr(source, "__dict__", {}).items():
        for each in held if isinstance(held, list | tuple) else [held]:
            if isinstance(each, Tensor | np.ndarray) and not isinstance(each, np.memmap):
                found.append(each)
            elif name in ("dataset", "datasets"):
                found += _arrays_in(each)
    return found
