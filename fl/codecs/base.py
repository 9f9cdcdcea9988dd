"""What a codec is, and what each of its halves can see."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fl.logs import Log
from fl.state import State


@dataclass
class Client:
    """What a codec's `encode` and `answer` see of their client."""

    index: int
    round: int
    stage: int
    """0 in `encode`, and from 1 in `answer`."""
    size: float
    """Its number of samples; on a link alone, its weight as given."""
    state: State
    """Its own, for this codec. Changes are kept only if its signal was in the accepted sum."""
    rng: np.random.Generator
    """Its own."""
    shared_rng: np.random.Generator
    """The same at all clients and, for this stage's mean, at the server."""
    shapes: Sequence[tuple[int, ...]]
    """Of the model's trainable tensors, in the update's order."""
    log: Log
    """`log(name=number)` adds a metric to the round."""
    secret_rng: np.random.Generator
    """For noise that must never repeat. It is from the operating system's entropy, but in a simulated run, or on a
    simulated link that was given a `secret_seed`, it follows from the seed."""


@dataclass
class Server:
    """What a codec's `reply` and `decode` see of the server, after a sum."""

    round: int
    stage: int
    state: State
    shared_rng: np.random.Generator
    shapes: Sequence[tuple[int, ...]]
    senders: np.ndarray
    """The indices of the clients that are in the sum."""
    weights: np.ndarray
    """[clients]: their intended weights, and 0 for all others."""
    gains: np.ndarray | None
    """[clients]: their actual weights, if the receiver knows them."""
    noise_variance: float | None
    """The link's predicted error in each entry of the mean, in the units of what this codec encoded. None if it
    predicts none, or if a later codec changed the mean and did not set this to the new figure."""
    log: Log
    exact: bool
    """The mean is exactly `gains` times what this codec encoded: no radio and no later codec came between."""


class Codec:
    """Override `encode` and `decode`. For more than one sum a round, also `reply` and `answer`."""

    conceals = False
    """What it encodes is all that may leave a client. Reports are withheld, and what would go round it is refused.
    Its states at the server count what was spent, so loading a saved state lowers none of their values."""

    def expect(self, senders: np.ndarray) -> None:
        """At the server, before these clients encode, whether or not a sum then arrives. senders: [clients] bool."""

    def encode(self, update: Tensor, client: Client) -> Tensor:
        """[d] -> [n], with the same n at all clients. Once a round, on a copy, for each client that is to send."""
        return update

    def reply(self, mean: Tensor, server: Server) -> Tensor | None:
        """After each sum: [m] to broadcast, for the clients to `answer`; or None, to `decode` this mean."""
        return None

    def answer(self, reply: Tensor, client: Client) -> Tensor | None:
        """From this client's copy of the reply to its part of the next sum; or None at all clients, to end."""
        return None

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        """The last sum's weighted mean [n] -> [d]."""
        return mean
