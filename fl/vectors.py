"""Checks on the vectors that users' parts return."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.errors import TaskError


class Rows:
    """What the clients have for one sum: [clients, n], zero for those who have nothing."""

    def __init__(self, clients: int, key: str = "uplink.codecs") -> None:
        """key: the setting that a refusal names."""
        self._key = key
        self.values: Tensor | None = None
        self._first: tuple[int, str] | None = None
        self._clients = clients

    def put(self, client: int, row: Tensor | None) -> None:
        length = "nothing" if row is None else f"{len(row)} values"
        if self._first is None:
            self._first = (client, length)
            self.values = None if row is None else row.new_zeros(self._clients, len(row))
        if length != self._first[1]:
            raise TaskError(
                f"{self._key}: client {client} has {length} to send, and client {self._first[0]} "
                f"{self._first[1]}; the air can only add rows of one length"
            )
        if self.values is not None and row is not None:
            self.values[client] = row


def as_vector(values: Any, part: object, method: str, like: Tensor) -> Tensor:
    """A copy, since a part may also keep what it returns."""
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
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise TaskError(
            f"{type(part).__name__}.{method} must return a dict of vectors by name, not {given!r:.60}"
        )
    return {name: as_vector(values, part, method, like) for name, values in given.items()}
