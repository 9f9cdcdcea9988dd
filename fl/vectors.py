"""The clients' vectors: a row for each client that has one, and checks on those that users' parts return."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.errors import TaskError

Shapes = Sequence[tuple[int, ...]]
"""The shapes of the tensors that make up a flat vector, in their order."""


@dataclass(frozen=True)
class Rows:
    """A matrix with one row for each of some clients, indexed by the client's number."""

    clients: np.ndarray
    """The indices of the clients that have a row, rising."""
    values: Tensor
    """The rows, [len(clients), n]."""

    def __getitem__(self, client: int) -> Tensor:
        return self._by_client[client]

    @cached_property
    def _by_client(self) -> dict[int, Tensor]:
        return dict(zip(self.clients.tolist(), self.values.unbind(), strict=True))

    def among(self, everyone: np.ndarray) -> Tensor:
        """The rows as [len(everyone), n], with zeros for clients that have none. If all have one, it is no copy."""
        if len(everyone) == len(self.clients):
            return self.values
        rows = self.values.new_zeros(len(everyone), self.values.shape[1])
        rows[everyone.searchsorted(self.clients).tolist()] = self.values
        return rows


def length_of(shapes: Shapes) -> int:
    """The length of the flat vector that holds tensors of these shapes."""
    return sum(map(math.prod, shapes))


def stacked(clients: np.ndarray, vectors: Iterable[Tensor | None], key: str) -> Rows | None:
    """The clients' vectors as rows; None if all are None. key: the setting to name if their lengths differ."""
    values, first = None, ""
    for place, vector in enumerate(vectors):
        length = "nothing" if vector is None else f"{len(vector)} values"
        if not place:
            first, values = length, None if vector is None else vector.new_empty(len(clients), len(vector))
        if length != first:
            raise TaskError(
                f"{key}: client {clients[place]} has {length} to send, and client {clients[0]} {first}; "
                "the air can only add rows of one length"
            )
        if values is not None and vector is not None:
            values[place] = vector
    return None if values is None else Rows(clients, values)


def as_vector(values: Any, part: object, method: str, like: Tensor) -> Tensor:
    """What a part's method returned, as a finite real vector on `like`'s device. A copy, since the part may keep it."""
    name = f"{type(part).__name__}.{method}"
    if not isinstance(values, Tensor | np.ndarray):
        raise TaskError(f"{name} must return a tensor, not a {type(values).__name__}")
    values = values.detach() if isinstance(values, Tensor) else torch.from_numpy(values.copy())
    if values.ndim != 1 or not len(values) or values.is_complex():
        raise TaskError(f"{name} must return a real vector, not {values.dtype} {list(values.shape)}")
    if not (values := values.to(like, copy=True)).isfinite().all():
        raise TaskError(f"{name} returned NaN or infinite values")
    return values


def by_name(given: Any, part: object, method: str, like: Tensor) -> dict[str, Tensor]:
    """The dict of vectors that a part's method returned, each checked and copied by `as_vector`."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise TaskError(
            f"{type(part).__name__}.{method} must return a dict of vectors by name, not {given!r:.60}"
        )
    return {name: as_vector(values, part, method, like) for name, values in given.items()}
