"""Dealing a training set to the clients. A built-in partition gives every sample to exactly one."""

import heapq
from typing import Any

import numpy as np

from fl.data.samples import Samples, are_classes
from fl.errors import TaskError
from fl.settings import Data

FEWEST = 2
"""The fewest samples that a client may get. BatchNorm cannot train on one."""


def partition(train: Samples, clients: int, settings: Data, rng: np.random.Generator) -> list[np.ndarray]:
    """Deal the training set by a built-in partition. Returns each client's indices into `train`."""
    if len(train) < FEWEST * clients:
        raise TaskError(f"data: {len(train)} training samples are too few to give {clients} clients two each")
    order = rng.permutation(len(train))
    if settings.partition == "iid":
        return np.array_split(order, clients)
    targets = train.sample_targets
    if targets is None or targets.ndim != 1 or not are_classes(targets):
        found = "is a real value" if targets is not None and targets.ndim == 1 else "is no single number"
        raise TaskError(
            f"data.partition: {settings.partition} needs one integer class a sample, and a sample's target "
            f"here {found}. Use iid, or a partition of your own"
        )
    labels = targets.numpy()
    order = order[np.argsort(labels[order], kind="stable")]
    classes = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    if settings.partition == "dirichlet":
        return _dirichlet(classes, clients, settings.concentration, rng)
    if settings.partition == "one-class":
        shares = _one_class(classes, clients)
    else:
        shares = _shards(order, clients, settings.shards_per_client, rng)
    if min(map(len, shares)) < FEWEST:
        raise TaskError(f"data.partition: {settings.partition} leaves a client with fewer than two samples")
    return shares


def as_shares(given: Any, samples: int) -> list[np.ndarray]:
    """Validate a user's partition, which is a list of index lists or a dict of them by client number."""
    try:
        lists = [given[client] for client in range(len(given))]
        shares = [np.array(sorted(each) if isinstance(each, set) else each) for each in lists]
    except (TypeError, ValueError, LookupError) as error:
        raise TaskError(
            f"data.partition: expected a list of indices for each client, not {given!r:.60}"
        ) from error
    for client, share in enumerate(shares):
        numbers = share.ndim == 1 and len(share) and share.dtype.kind in "iu"
        if not (numbers and share.min() >= 0 and share.max() < samples):
            raise TaskError(
                f"data.partition: client {client} needs one or more indices from 0 to {samples - 1}, "
                f"not {lists[client]!r:.60}"
            )
    return [share.astype(np.int64) for share in shares]


def _one_class(classes: list[np.ndarray], clients: int) -> list[np.ndarray]:
    """The `one-class` partition: client n holds class n modulo the number of classes."""
    count = len(classes)
    if clients < count:
        raise TaskError(
            f"data.partition: one-class needs a client for each of the {count} classes, "
            f"but network.clients is {clients}; try shards"
        )
    groups = [np.array_split(each, len(range(label, clients, count))) for label, each in enumerate(classes)]
    return [groups[client % count][client // count] for client in range(clients)]


def _shards(by_label: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The `shards` partition: the samples, sorted by label, are cut into runs, and a client draws `each` of them."""
    if clients * each > len(by_label):
        raise TaskError(f"data.shards_per_client: {len(by_label)} samples make no {clients * each} shards")
    shards = np.array_split(by_label, clients * each)
    hands = rng.permutation(len(shards)).reshape(clients, each)
    return [np.concatenate([shards[shard] for shard in hand]) for hand in hands]


def _dirichlet(
    classes: list[np.ndarray], clients: int, concentration: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """The `dirichlet` partition: each class is split in random proportions, and large clients top up the empty ones."""
    shares: list[list[int]] = [[] for _ in range(clients)]
    for members in classes:
        cuts = np.cumsum(rng.dirichlet(np.full(clients, concentration)))[:-1] * len(members)
        for share, part in zip(shares, np.split(members, cuts.round().astype(int)), strict=True):
            share.extend(part.tolist())
    donors = [(-len(share), client) for client, share in enumerate(shares)]
    heapq.heapify(donors)
    for share in shares:
        while len(share) < FEWEST:
            donor = donors[0][1]
            share.append(shares[donor].pop())
            heapq.heapreplace(donors, (-len(shares[donor]), donor))
    return [np.array(share) for share in shares]
