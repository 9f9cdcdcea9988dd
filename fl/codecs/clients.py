"""The clients' half of a stack of codecs, for a group of clients."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fl.codecs.base import Client, Codec
from fl.logs import Log
from fl.seeding import Streams
from fl.state import PERSISTENT, Memory
from fl.vectors import Rows, as_vector, stacked

PART = "codec"
"""The prefix of the names under which the codecs' states are stored."""


@dataclass(frozen=True)
class Terms:
    """The facts of one aggregation that the codecs share between clients and server: its round, shapes and seeds."""

    round: int
    slot: int
    """Which set of codec states to use: the loop's `model_id`, or else the aggregation's place in its round."""
    shapes: Sequence[tuple[int, ...]]
    streams: Streams
    serial: int
    """With the round's number, the key of the aggregation's randomness."""


@dataclass(frozen=True)
class Step:
    """One codec of a stack, at one of its stages. A stage is one over-the-air sum of that codec.

    A codec runs afresh, with another state, for each stage of the codecs before it.
    """

    stages: tuple[int, ...] = (0,)
    """The stage of each codec, from the first up to this one."""

    @property
    def level(self) -> int:
        """The codec's place in the stack, from 0."""
        return len(self.stages) - 1

    @property
    def stage(self) -> int:
        return self.stages[-1]

    def inner(self) -> "Step":
        """The next codec's first stage."""
        return Step((*self.stages, 0))

    def next(self) -> "Step":
        """This codec's next stage."""
        return Step((*self.stages[:-1], self.stage + 1))

    def part(self, terms: Terms) -> str:
        """The name under which this step's codec stores its states."""
        return ".".join(map(str, (PART, terms.slot, *self.stages[:-1])))

    @staticmethod
    def is_first(part: str) -> bool:
        """Whether states stored under the name `part` belong to the first codec."""
        return part.count(".") == 1

    def rng(self, terms: Terms, whose: str | int) -> np.random.Generator:
        """This step's generator for one client, or with "all" the one that clients and server share."""
        return terms.streams("codec", terms.round, terms.serial, *self.stages, "of", whose)


class Encoders:
    """Runs the codecs' `encode` and `answer` for some clients, on copies of their states."""

    def __init__(self, codecs: Sequence[Codec], memory: Memory, secret_seed: int | None = None) -> None:
        """secret_seed: with the experiment's seed, it keys each client's `secret_rng`. None: fresh entropy."""
        self.codecs, self._kept, self._secret_seed = codecs, memory, secret_seed
        self._played: Counter[tuple[int, int]] = Counter()
        """How often each (round, serial) was encoded. A repeated round must not repeat its secret noise."""
        self.forget()

    def forget(self) -> None:
        """Drop the logs, and the changes of state that were not settled."""
        self._encoded = Memory(self._kept)
        self.pending = self._encoded
        """The codecs' states as this aggregation has changed them. `settle` keeps those of the clients heard."""
        self._logs: dict[int, Log] = defaultdict(Log)

    def encode(self, terms: Terms, updates: Rows, sizes: Mapping[int, float]) -> Rows:
        """Begin an aggregation, and encode the senders' updates. sizes: of each sender, by its rising index."""
        self.forget()
        self._terms, self._sizes = terms, sizes
        if self.codecs and self._secret_seed is not None:
            self._played[terms.round, terms.serial] += 1
        vectors = (self._through(Step(), client, updates[client].clone()) for client in sizes)
        encoded = stacked(np.array(list(sizes)), vectors, "uplink.codecs") if self.codecs else None
        self.rewind()
        return encoded or updates

    def rewind(self) -> None:
        """Forget all answers, for the stages to begin again."""
        self.pending = Memory(self._encoded)

    def answer(self, step: Step, replies: Rows, clients: np.ndarray) -> Rows | None:
        """Each client's part of a later stage's sum, from its copy of the server's reply. None ends the stages."""
        codec = self.codecs[step.level]

        def answered(client: int) -> Tensor | None:
            values = codec.answer(replies[client].clone(), self._client(step, client))
            if values is None:
                return None
            return self._through(step.inner(), client, as_vector(values, codec, "answer", replies.values))

        return stacked(clients, map(answered, clients.tolist()), "uplink.codecs")

    def log(self, client: int) -> Log:
        """What the codecs have logged and charged at this client in this aggregation."""
        return self._logs[client]

    def settle(self, heard: Container[int]) -> None:
        """Keep the changed states of the clients whose signal was in the sum."""
        self.pending.keep(heard)
        self._encoded.keep(heard)
        self.forget()

    def _through(self, step: Step, client: int, values: Tensor) -> Tensor:
        """Encode by this step's codec and all later ones."""
        for codec in self.codecs[step.level :]:
            values = as_vector(codec.encode(values, self._client(step, client)), codec, "encode", values)
            step = step.inner()
        return values

    def _client(self, step: Step, index: int) -> Client:
        """The view of client `index` that this step's codec gets."""
        terms = self._terms
        state, size = self.pending.state(index, step.part(terms)), self._sizes[index]
        rngs = step.rng(terms, index), step.rng(terms, "all")
        size = int(size) if size == int(size) else size
        again = self._played[terms.round, terms.serial] - 1
        if self._secret_seed is None:
            secret = np.random.default_rng()
        elif again or self._secret_seed:
            secret = step.rng(terms, f"{index} again {again} under {self._secret_seed}")
        else:
            secret = rngs[0]
        log, persistent = self._logs[index], self._kept.state(index, f"{step.part(terms)} {PERSISTENT}")
        return Client(
            index, terms.round, step.stage, size, state, *rngs, terms.shapes, log, secret, persistent
        )
