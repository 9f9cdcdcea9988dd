"""The server's half of a stack of codecs: it leads the clients through the stages, and decodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fl.codecs.base import Codec, Server
from fl.codecs.clients import Group, Step, Terms
from fl.errors import TaskError
from fl.logs import Log
from fl.state import SERVER, Memory, States
from fl.vectors import Rows, as_vector

MAX_STAGES = 1000


class Sum(Protocol):
    @property
    def estimate(self) -> Tensor: ...

    @property
    def due(self) -> np.ndarray:
        """[clients]: the weights of those who were ordered to send."""

    @property
    def transmitted(self) -> np.ndarray: ...

    @property
    def gains(self) -> np.ndarray: ...

    @property
    def predicted_error(self) -> float | None: ...


class Air(Protocol):
    """A round's sums and broadcasts."""

    @property
    def exact(self) -> bool: ...

    def load(self, rows: Tensor, senders: np.ndarray, trained: np.ndarray, plain: str = "") -> Any: ...

    def sum(self, payload: Any, weights: np.ndarray) -> tuple[Sum, Any]: ...

    def broadcast(self, model: Any) -> Tensor: ...

    def able(self) -> np.ndarray: ...


@dataclass
class Decoded:
    """One pass through all stages."""

    memory: Memory
    sums: list[tuple[Any, Any]] = field(default_factory=list)
    """What the air gave for each stage."""
    log: Log = field(default_factory=Log)
    estimate: Tensor = field(default_factory=Tensor)

    @property
    def heard(self) -> np.ndarray:
        return np.logical_and.reduce([summed.transmitted for summed, _ in self.sums])


class Coding:
    def __init__(self, codecs: Sequence[Codec], groups: Sequence[Group]) -> None:
        self.codecs, self._groups, self._memory = codecs, groups, Memory()

    def expect(self, senders: np.ndarray) -> None:
        for codec in self.codecs:
            codec.expect(senders.copy())

    def begin(
        self, air: Air, terms: Terms, updates: Tensor, weights: np.ndarray, trained: np.ndarray
    ) -> Callable[[], Decoded]:
        """Have the clients encode, once. The result runs the stages, and again if their senders change."""
        senders, sent = (weights > 0) & trained, Rows(len(weights))
        self.expect(senders)
        for group in self._groups if self.codecs else ():
            group.encode(terms, updates, np.flatnonzero(senders), sent)
        payload = air.load(updates if sent.values is None else sent.values, senders, trained)

        def stages() -> Decoded:
            for group in self._groups if self.codecs else ():
                group.rewind()
            decoded = Decoded(Memory(self._memory))
            decoded.estimate = self._mean(air, terms, decoded, Step(), payload, weights)[0]
            if decoded.estimate.shape != updates.shape[1:]:
                raise TaskError(
                    f"{type(self.codecs[0]).__name__}.decode gave {len(decoded.estimate)} values "
                    f"for updates of {updates.shape[1]}"
                )
            return decoded

        return stages

    def logged(self) -> dict[int, dict[str, float]]:
        """What each client reports from its codecs."""
        return {
            client: log for group in self._groups if self.codecs for client, log in group.logged().items()
        }

    def settle(self, decoded: Decoded) -> None:
        decoded.memory.keep([SERVER])
        for group in self._groups if self.codecs else ():
            group.settle(set(np.flatnonzero(decoded.heard).tolist()))

    def states(self) -> States:
        memories = (self._memory, *(group.memory for group in self._groups))
        return {key: state for memory in memories for key, state in memory.states.items()}

    def first_at_server(self) -> States:
        """The first codec's `server.state`, of each aggregation in a round."""
        return {key: state for key, state in self._memory.states.items() if Step.is_first(key[1])}

    def restore(self, states: States) -> None:
        self._memory.restore(states, [SERVER])
        for group in self._groups:
            group.memory.restore(states, set(group.members.tolist()))

    def _mean(
        self, air: Air, terms: Terms, decoded: Decoded, step: Step, payload: Any, weights: np.ndarray
    ) -> tuple[Tensor, float | None]:
        """The mean of what entered this step's codec, and the noise in each of its entries."""
        if step.level == len(self.codecs):
            decoded.sums.append(air.sum(payload, weights))
            summed = decoded.sums[-1][0]
            error = summed.predicted_error
            return summed.estimate, None if error is None else error / len(summed.estimate)
        codec = self.codecs[step.level]
        while payload is not None:
            mean, noise = self._mean(air, terms, decoded, step.inner(), payload, weights)
            answered, payload = step, None
            reply = codec.reply(mean.clone(), self._server(air, terms, decoded, step, noise))
            if reply is not None:
                if (step := step.next()).stage >= MAX_STAGES:
                    raise TaskError(
                        f"{type(codec).__name__}.reply went on for the limit of {MAX_STAGES} stages"
                    )
                copies, sent = air.broadcast(as_vector(reply, codec, "reply", mean)), Rows(len(weights))
                weights = weights * air.able()
                for group in self._groups:
                    group.answer(terms, step, copies, np.flatnonzero(weights), sent)
                payload = None if sent.values is None else air.load(sent.values, weights > 0, weights > 0)
        server = self._server(air, terms, decoded, answered, noise)
        estimate = as_vector(codec.decode(mean.clone(), server), codec, "decode", mean)
        told = server.noise_variance is not noise
        return estimate, server.noise_variance if told or torch.equal(estimate, mean) else None

    def _server(self, air: Air, terms: Terms, decoded: Decoded, step: Step, noise: float | None) -> Server:
        summed, state = decoded.sums[-1][0], decoded.memory.state(SERVER, step.part(terms))
        gains = summed.gains.copy() if np.isfinite(summed.gains).all() else None
        heard = (np.flatnonzero(summed.transmitted), summed.due * summed.transmitted, gains)
        return Server(
            terms.round,
            step.stage,
            state,
            step.rng(terms, "all"),
            terms.shapes,
            *heard,
            noise,
            decoded.log,
            air.exact and step.level == len(self.codecs) - 1,
        )
