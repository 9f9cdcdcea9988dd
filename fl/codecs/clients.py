"""The clients' half of a stack of codecs, for a group of clients."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.codecs.base import Client, Codec
from fl.errors import TaskError
from fl.seeding import Streams
from fl.state import Memory


@dataclass(frozen=True)
class Terms:
    """What both sides know of one aggregation."""

    round: int
    slot: int
    """How many came before it in the round. Each has states of its own."""
    sizes: np.ndarray
    shapes: Sequence[tuple[int, ...]]
    streams: Streams
    """Keyed for this aggregation."""


@dataclass(frozen=True)
class Step:
    """One codec at one stage. A codec is met afresh, with another state, for each stage of those before it."""

    stages: tuple[int, ...] = (0,)
    """Of each codec up to this one."""

    @property
    def level(self) -> int:
        return len(self.stages) - 1

    @property
    def stage(self) -> int:
        return self.stages[-1]

    def inner(self) -> "Step":
        return Step((*self.stages, 0))

    def next(self) -> "Step":
        return Step((*self.stages[:-1], self.stage + 1))

    def part(self, terms: Terms) -> str:
        return ".".join(map(str, ("codec", terms.slot, *self.stages[:-1])))

    def rng(self, terms: Terms, whose: str | int) -> np.random.Generator:
        return terms.streams(*self.stages, "of", whose)


class Encoders:
    def __init__(self, members: np.ndarray, codecs: Sequence[Codec]) -> None:
        self.members, self.codecs = members, codecs
        self.memory = Memory()

    def encode(self, terms: Terms, updates: Tensor, senders: np.ndarray, sent: "Rows") -> None:
        """Fill in `sent` for the members among `senders`."""
        self._encoded = self._answered = Memory(self.memory)
        for client in np.intersect1d(self.members, senders).tolist():
            sent.put(client, self._through(terms, Step(), client, updates[client].clone()))

    def rewind(self) -> None:
        """Forget all answers, for the stages to begin again."""
        self._answered = Memory(self._encoded)

    def answer(self, terms: Terms, step: Step, copies: Tensor, senders: np.ndarray, sent: "Rows") -> None:
        codec = self.codecs[step.level]
        for client in np.intersect1d(self.members, senders).tolist():
            values = codec.answer(copies[client], self._client(terms, step, client))
            if values is not None:
                values = self._through(
                    terms, step.inner(), client, as_vector(values, codec, "answer", copies)
                )
            sent.put(client, values)

    def settle(self, heard: Container[int]) -> None:
        """The server's verdict: whose changes are kept."""
        self._answered.keep(heard)
        self._encoded.keep(heard)
        del self._encoded, self._answered

    def _through(self, terms: Terms, step: Step, client: int, values: Tensor) -> Tensor:
        for codec in self.codecs[step.level :]:
            values = as_vector(
                codec.encode(values, self._client(terms, step, client)), codec, "encode", values
            )
            step = step.inner()
        return values

    def _client(self, terms: Terms, step: Step, index: int) -> Client:
        state, size = self._answered.state(index, step.part(terms)), terms.sizes[index].item()
        rngs = step.rng(terms, index), step.rng(terms, "all")
        size = int(size) if size == int(size) else size
        return Client(index, terms.round, step.stage, size, state, *rngs, terms.shapes)


class Rows:
    """What the clients have for one sum: [clients, n], zero for those who have nothing."""

    def __init__(self, clients: int) -> None:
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
                f"uplink.codecs: client {client} has {length} to send, and client {self._first[0]} "
                f"{self._first[1]}; the air can only add rows of one length"
            )
        if self.values is not None and row is not None:
            self.values[client] = row


def as_vector(values: Any, codec: Codec, method: str, like: Tensor) -> Tensor:
    """A copy, since a codec may also keep what it returns."""
    name = f"{type(codec).__name__}.{method}"
    if not isinstance(values, Tensor | np.ndarray):
        raise TaskError(f"{name} must return a tensor, not a {type(values).__name__}")
    values = values.detach() if isinstance(values, Tensor) else torch.from_numpy(values.copy())
    if values.ndim != 1 or not len(values) or values.is_complex():
        raise TaskError(f"{name} must return a real vector, not {values.dtype} {list(values.shape)}")
    if not (values := values.to(like, copy=True)).isfinite().all():
        raise TaskError(f"{name} returned NaN or infinite values")
    return values
