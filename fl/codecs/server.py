"""The server's half of a stack of codecs: it replies to each stage's mean, and decodes the last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fl.codecs.base import Codec, Server
from fl.codecs.clients import Step, Terms
from fl.errors import TaskError
from fl.logs import Log
from fl.state import SERVER, Memory
from fl.vectors import as_vector

MAX_STAGES = 1000


@dataclass(frozen=True)
class StageMean:
    """The weighted mean of what the clients sent in one stage, as it was received."""

    values: Tensor
    noise_variance: float | None
    """The predicted error of each value."""
    senders: np.ndarray
    weights: np.ndarray
    """The senders' intended weights, and 0 for all other clients: [clients]."""
    gains: np.ndarray | None
    """The clients' actual weights, if the receiver knows them: [clients]."""
    exact: bool
    """Whether the mean is exact, with no radio between the clients and the server."""


Receive = Callable[[], StageMean]
"""Makes the over-the-air sum of what the clients hold ready."""
Ask = Callable[[Step, Tensor], Receive | None]
"""Broadcasts a codec's reply, and has the clients answer it. None if they have no answer."""


@dataclass
class Decoding:
    """One pass through all stages of an aggregation. It is made again if the senders change."""

    codecs: Sequence[Codec]
    terms: Terms
    memory: Memory
    """Working copies of the codecs' states at the server. They are committed only if this pass is the last."""
    ask: Ask
    log: Log = field(default_factory=Log)

    def decode(self, receive: Receive, length: int) -> Tensor:
        """Run all stages, and return the decoded mean of the updates, [length]. receive: makes the first sum."""
        estimate = self._mean(Step(), receive)[0]
        if estimate.shape != (length,):
            raise TaskError(
                f"{type(self.codecs[0]).__name__}.decode gave {len(estimate)} values for updates of {length}"
            )
        return estimate

    def _mean(self, step: Step, first: Receive) -> tuple[Tensor, float | None]:
        """The mean of what entered this step's codec, and the noise in each of its entries."""
        if step.level == len(self.codecs):
            self._latest = first()
            return self._latest.values, self._latest.noise_variance
        codec = self.codecs[step.level]
        receive: Receive | None = first
        while receive:
            mean, noise = self._mean(step.inner(), receive)
            answered, receive = step, None
            if (reply := codec.reply(mean.clone(), self._server(step, noise))) is not None:
                if (step := step.next()).stage >= MAX_STAGES:
                    raise TaskError(
                        f"{type(codec).__name__}.reply went on for the limit of {MAX_STAGES} stages"
                    )
                receive = self.ask(step, as_vector(reply, codec, "reply", mean))
        server = self._server(answered, noise)
        estimate = as_vector(codec.decode(mean.clone(), server), codec, "decode", mean)
        told = server.noise_variance is not noise
        return estimate, server.noise_variance if told or torch.equal(estimate, mean) else None

    def _server(self, step: Step, noise: float | None) -> Server:
        terms, latest = self.terms, self._latest
        return Server(
            terms.round,
            step.stage,
            self.memory.state(SERVER, step.part(terms)),
            step.rng(terms, "all"),
            terms.shapes,
            latest.senders.copy(),
            latest.weights.copy(),
            None if latest.gains is None else latest.gains.copy(),
            noise,
            self.log,
            latest.exact and step.level == len(self.codecs) - 1,
        )
