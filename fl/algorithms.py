"""Learning algorithms: what is broadcast, how a client trains, what it sends, and how the server applies it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fl.errors import TaskError
from fl.local import Client, Trainer
from fl.logs import Charging, Log
from fl.state import State
from fl.vectors import length_of

UPDATE = "update"
"""The name of a client's change to the model, among the vectors that it sends."""


@dataclass
class Server(Charging):
    """An algorithm's view of the server in one round: the model, the clients' sizes, and the latest sum."""

    round: int
    parameters: Tensor
    """The trainable values of the model that is broadcast or moved, [d]. Read only."""
    sizes: np.ndarray
    """Each client's number of samples, [clients]."""
    shapes: Sequence[tuple[int, ...]]
    state: State
    shared_rng: np.random.Generator
    log: Log
    senders: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The indices of the clients that are in the latest sum."""
    gains: np.ndarray | None = None
    """In `apply`: each client's actual weight in the update's sum, [clients], if the receiver knows them."""
    noise_variance: float | None = None
    """In `apply`: the link's predicted error in each entry of the mean update, if it predicts one."""
    collector: Callable[[str], tuple[Tensor, np.ndarray]] | None = field(default=None, repr=False)

    @property
    def weights(self) -> np.ndarray:
        """Each sender's intended weight, and 0 for all other clients, [clients]."""
        sizes = self.sizes * np.isin(np.arange(len(self.sizes)), self.senders)
        return sizes / (sizes.sum() or 1)

    def collect(self, name: str) -> Tensor:
        """The weighted mean of what all clients `answer`, scheduled or not: a further sum over the air."""
        if not self.collector:
            raise TaskError("training.algorithm: `collect` works only in `broadcast`")
        mean, self.senders = self.collector(name)
        return mean


class Algorithm:
    """The base of all algorithms, which is federated averaging. A subclass may override any step.

    Vectors are real, and have one length at all clients.
    """

    sends = False
    """Whether the algorithm overrides `send`. This follows from the class: do not set it."""

    def __init_subclass__(cls) -> None:
        cls.sends = cls.send is not Algorithm.send

    def broadcast(self, server: Server) -> Mapping[str, Tensor]:
        """Vectors to broadcast beside the model. Each client finds its copies in `client.received`."""
        return {}

    def answer(self, name: str, client: Client) -> Tensor:
        """Return this client's vector for the sum that `server.collect(name)` asks for."""
        raise TaskError(f"training.algorithm: {type(self).__name__} collects {name!r}, and has no `answer`")

    def train(self, client: Trainer) -> None:
        """Change `client.model`, which starts as the client's copy of the global one."""
        for batch in client.batches():
            client.step(batch)

    def send(self, update: Tensor, client: Client) -> Mapping[str, Tensor]:
        """The vectors that a sending client uploads, by name.

        "update" [d] goes through the codecs. Any other vector is a further sum.
        """
        return {UPDATE: update}

    def apply(self, means: Mapping[str, Tensor], server: Server) -> Tensor:
        """Turn the weighted means of what was sent into the model's change [d], before any server optimiser."""
        return means[UPDATE]


class FedAvg(Algorithm):
    """McMahan and others' federated averaging."""


@dataclass(frozen=True)
class FedProx(Algorithm):
    """FedProx: each client adds mu / 2 |w - w0|^2 to its loss, where w0 is its copy of the global model."""

    mu: Annotated[float, Field(ge=0)] = 0.01

    def train(self, client: Trainer) -> None:
        for batch in client.batches():
            client.step(
                batch, adjust=lambda gradient: gradient + self.mu * (client.parameters() - client.start)
            )


@dataclass(frozen=True)
class Scaffold(Algorithm):
    """SCAFFOLD: a client's step follows g - c_i + c, which corrects its gradient g for its drift from the others.

    The control variate c_i is the client's mean gradient in its last round, and c is their mean. Under plain SGD,
    that c_i is option II's c_i - c - update / (steps lr). Adding up noisy changes would make c a random walk. So the
    server collects the variates whole: after each round in which all clients were to send, and otherwise every
    `refresh_every` rounds, with only their changes sent in between.
    """

    refresh_every: Annotated[int, Field(ge=1)] = 10

    def broadcast(self, server: Server) -> Mapping[str, Tensor]:
        if server.state.get("stale"):
            server.state["variate"] = server.collect("variate")
            server.state["stale"] = len(server.senders) < len(server.sizes)
        return {"variate": server.state.setdefault("variate", torch.zeros_like(server.parameters))}

    def answer(self, name: str, client: Client) -> Tensor:
        return client.state.get("variate", torch.zeros(length_of(client.shapes)))

    def train(self, client: Trainer) -> None:
        own, gradients = client.state.get("variate", 0), 0
        correction, total = client.received["variate"] - own, torch.zeros_like(client.start)

        def corrected(gradient: Tensor) -> Tensor:
            nonlocal gradients
            total.add_(gradient)
            gradients += 1
            return gradient + correction

        for batch in client.batches():
            client.step(batch, adjust=corrected)
        client.state |= {"variate": total / gradients, "change": total / gradients - own}

    def send(self, update: Tensor, client: Client) -> Mapping[str, Tensor]:
        assert client.senders is not None
        change = client.state.pop("change")
        if len(client.senders) == client.clients or client.round % self.refresh_every == 0:
            return {UPDATE: update}
        return {UPDATE: update, "variate_change": change}

    def apply(self, means: Mapping[str, Tensor], server: Server) -> Tensor:
        if "variate_change" in means:
            share = server.sizes[server.senders].sum() / server.sizes.sum()
            server.state["variate"] += float(share) * means["variate_change"]
        else:
            server.state["stale"] = True
        return means[UPDATE]
