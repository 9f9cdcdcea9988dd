"""The clients' half of a stack of codecs, for a group of clients."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from fl.codecs.base import Client, Codec
from fl.logs import Log
from fl.seeding import Streams
from fl.state import Memory
from fl.vectors import Rows, as_vector


@dataclass(frozen=True)
class Terms:
    """What both sides know of one aggregation."""

    round: int
    slot: int
    """How many came before it in the round. Each has states of its own."""
    sizes: np.ndarray
    shapes: Sequence[tuple[int, ...]]
    streams: Streams
    serial: int
    """With the round, it keys the aggregation's randomness."""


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

    @staticmethod
    def is_first(part: str) -> bool:
        """Whether a `part` is that of the first codec."""
        return part.count(".") == 1

    def rng(self, terms: Terms, whose: str | int) -> np.random.Generator:
        return terms.streams("codec", terms.round, terms.serial, *self.stages, "of", whose)


class Group(Protocol):
    """All that the server can ask of some clients' codecs, wherever they are. See `Encoders`."""

    members: np.ndarray
    memory: Memory

    def encode(self, terms: Terms, updates: Tensor, senders: np.ndarray, sent: Rows) -> None: ...
    def rewind(self) -> None: ...
    def answer(self, terms: Terms, step: Step, copies: Tensor, senders: np.ndarray, sent: Rows) -> None: ...
    def logged(self) -> dict[int, dict[str, float]]: ...
    def settle(self, heard: Container[int]) -> None: ...


class Encoders:
    def __init__(self, members: np.ndarray, codecs: Sequence[Codec], secret_seed: int | None = None) -> None:
        """secret_seed: with the experiment's seed, it keys each client's `secret_rng`. None: fresh entropy."""
        self.members, self.codecs, self._secret_seed = members, codecs, secret_seed
        self.memory = Memory()
        self._played: Counter[tuple[int, int]] = Counter()
        """How often each round and serial has come: a caller may go back to an earlier round."""

    def encode(self, terms: Terms, updates: Tensor, senders: np.ndarray, sent: Rows) -> None:
        """Fill in `sent` for the members among `senders`."""
        self._encoded = self._answered = Memory(self.memory)
        self._played[terms.round, terms.serial] += 1
        self._logs: dict[int, Log] = defaultdict(Log)
        for client in np.intersect1d(self.members, senders).tolist():
            sent.put(client, self._through(terms, Step(), client, updates[client].clone()))

    def rewind(self) -> None:
        """Forget all answers, for the stages to begin again."""
        self._answered = Memory(self._encoded)

    def answer(self, terms: Terms, step: Step, copies: Tensor, senders: np.ndarray, sent: Rows) -> None:
        codec = self.codecs[step.level]
        for client in np.intersect1d(self.members, senders).tolist():
            values = codec.answer(copies[client], self._client(terms, step, client))
            if values is not None:
                values = self._through(
                    terms, step.inner(), client, as_vector(values, codec, "answer", copies)
                )
            sent.put(client, values)

    def logged(self) -> dict[int, dict[str, float]]:
        return {client: log.means() for client, log in self._logs.items()}

    @property
    def pending(self) -> Memory:
        """The states that `settle` would keep."""
        return self._answered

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
        again = self._played[terms.round, terms.serial] - 1
        if self._secret_seed is None:
            secret = np.random.default_rng()
        elif again or self._secret_seed:
            secret = step.rng(terms, f"{index} again {again} under {self._secret_seed}")
        else:
            secret = rngs[0]
        return Client(
            index, terms.round, step.stage, size, state, *rngs, terms.shapes, self._logs[index], secret
        )
