"""Reads an experiment's data, and deals it to the clients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fl.data import datasets
from fl.data.names import Names
from fl.data.partitions import FEWEST, as_shares, partition
from fl.data.reading import as_samples, as_sets, refuse_misplaced_sets
from fl.data.samples import Samples
from fl.seeding import CPU, restored, seeded
from fl.settings import PARTITIONS
from otafl_hw.build.data_digests import digests
from otafl_hw.build.parts import as_input_errors, function, made, users_code
from otafl_hw.config.schema import Config
from phy.errors import InputError
from phy.streams import stream


def load_data(
    config: Config, data: Any = None, collate: Any = None
) -> tuple[tuple[Samples, Samples], dict[str, str]]:
    """Read (train, test) for `build_task`, and return them with their fingerprint, which no seed changes."""
    with as_input_errors():
        sources, sets = read_sets(config, data, collate)
        found = {} if config.at_edge else digests("training", sources[0], sets[0])
        return sets, found | digests("test", sources[1], sets[1])


def own_samples(config: Config, classes: Sequence[str], names: Names) -> tuple[Samples, dict[str, str]]:
    """Read an edge client's own training set, and return it with its fingerprint. classes, names: the controller's."""
    data = config.data
    with as_input_errors(), seeded(stream(0, "data")):
        if data.name in datasets.SOURCES:
            source = samples = datasets.load(data.name, data.dir, data.augment)[0]
        else:
            source = made("data.name", data.name, data.options)
            samples = as_samples(source, "training", function("data.collate", data.collate), classes, names)
        return samples, digests("training", source, samples)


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
    if deals_by_function(config, given):
        deal = function("data.partition", given or data.partition, data.partition_options)
        with users_code("data.partition"), seeded(stream(config.seed, "partition", "global")):
            targets = train.sample_targets
            given = deal(torch.arange(len(train)) if targets is None else targets.clone(), clients, rng)
    if data.partition not in PARTITIONS:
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


def deals_by_function(config: Config, given: Any) -> bool:
    """Whether a user's function deals the training set. given: as for `dealt`."""
    return config.data.partition not in PARTITIONS and (given is None or callable(given))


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
