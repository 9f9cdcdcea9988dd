"""The base class of codecs, and the views of a client and of the server that its methods get."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fl.logs import Charging, Log
from fl.state import State


@dataclass
class Client(Charging):
    """A codec's view of one client, for `encode` and `answer`."""

    index: int
    round: int
    stage: int
    """The number of the sum within the round: 0 in `encode`, and from 1 in `answer`."""
    size: float
    """The client's number of samples. On a link without training, its weight as given."""
    state: State
    """The client's memory for this codec. Changes are kept only if its signal was in the accepted sum."""
    rng: np.random.Generator
    """A random generator for this client alone."""
    shared_rng: np.random.Generator
    """A random generator that draws the same at all clients, and at the server for this stage's mean."""
    shapes: Sequence[tuple[int, ...]]
    """The shapes of the model's trainable tensors, in the update's order."""
    log: Log
    """`log(name=number)` adds a metric to the round."""
    secret_rng: np.random.Generator
    """A generator for noise that must never repeat, seeded by the operating system.

    In a simulated run, or on a simulated link that was given a `secret_seed`, it follows from the seed instead.
    """
    persistent: State
    """A second memory for this codec, whose changes are kept whether or not the client was heard."""


@dataclass
class Server(Charging):
    """A codec's view of the server after a sum, for `reply` and `decode`."""

    round: int
    stage: int
    state: State
    shared_rng: np.random.Generator
    shapes: Sequence[tuple[int, ...]]
    senders: np.ndarray
    """The indices of the clients that are in the sum."""
    weights: np.ndarray
    """Each sender's intended weight, and 0 for all other clients, [clients]."""
    gains: np.ndarray | None
    """Each client's actual weight in the sum, [clients], if the receiver knows them."""
    noise_variance: float | None
    """The link's predicted error in each entry of the mean, in the units of what this codec encoded. None if it
    predicts none, or if a later codec changed the mean and did not set this to the new figure."""
    log: Log
    exact: bool
    """Whether the mean is exactly `gains` times what this codec encoded, with no radio or later codec between."""


class Codec:
    """The base of all codecs, which transform updates before the air and after it.

    Override `encode` and `decode`. For more than one sum a round, also override `reply` and `answer`.
    """

    conceals = False
    """True if only the encoded vector may leave a client: reports are withheld, and other ways out are refused.

    The codec's states at the server count the privacy spent, so loading a saved state lowers none of their values.
    """

    def expect(self, senders: np.ndarray) -> None:
        """Called at the server before clients encode, whether or not a sum then arrives. senders: [clients] bool."""

    def encode(self, update: Tensor, client: Client) -> Tensor:
        """Encode an update [d] as [n], with one n at all clients. Called once a round for each sender, on a copy."""
        return update

    def reply(self, mean: Tensor, server: Server) -> Tensor | None:
        """Called after each sum. Return [m] to broadcast for the clients to `answer`, or None to `decode`."""
        return None

    def answer(self, reply: Tensor, client: Client) -> Tensor | None:
        """This client's part of the next sum, from its copy of the reply. None at all clients ends the sums."""
        return None

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        """Decode the last sum's weighted mean [n] to the estimate of the mean update [d]."""
        return mean
