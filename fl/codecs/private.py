"""Differential privacy from clipping and Gaussian noise at each client, and its accountant."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr
from torch import Tensor

from fl.codecs.base import Client, Codec, Server
from fl.state import State

TOLERANCE = 1e-9
"""Of the search for epsilon, relative to its upper end."""


@dataclass(frozen=True)
class Private(Codec):
    """A client clips its update to the norm `clip`, and adds noise of deviation `noise_multiplier * clip`.

    Neighbours differ in all of one client's samples, but not in their number. That moves its clipped update by up to
    2 clip, so each noisy vector adds (2 / noise_multiplier)^2 to its mu^2. In an exact sum with gains g, client k's
    adds only g_k^2 / sum g^2 of that. Any other link has gains that vary over the band and are only estimated, and
    a scale that follows single clients' energies, so it gets no such credit.
    """

    clip: Annotated[float, Field(ge=1e-12, le=1e6)] = 0.1
    noise_multiplier: Annotated[float, Field(ge=1e-3, le=1e6)] = 1.0
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5

    conceals = True

    @cached_property
    def state(self) -> State:
        """At the server. Unlike `server.state`, it is kept when a sum fails."""
        return {}

    def expect(self, senders: np.ndarray) -> None:
        self.state["vectors"] = self.state.get("vectors", 0) + senders.astype(float)

    def encode(self, update: Tensor, client: Client) -> Tensor:
        values = update.double()
        noise = torch.from_numpy(client.secret_rng.standard_normal(len(values))).to(values)
        clipped = values * self.clip / max(self.clip, float(values.norm()))
        return (clipped + self.noise_multiplier * self.clip * noise).to(update)

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        credit = server.state.get("credit", 0)
        if server.exact and server.gains is not None:
            shares = server.gains**2 / (server.gains**2).sum()
            credit = server.state["credit"] = credit + (shares > 0) * (1 - shares)
        vectors = self.state["vectors"]
        server.log(epsilon=self._spent(vectors - credit), epsilon_local=self._spent(vectors))
        return mean

    def _spent(self, vectors: np.ndarray) -> float:
        """By the client who has spent most."""
        return epsilon(2 * math.sqrt(vectors.max()) / self.noise_multiplier, self.delta)


def epsilon(mu: float, delta: float) -> float:
    """The least with Phi(-eps / mu + mu / 2) - exp(eps) Phi(-eps / mu - mu / 2) <= delta, rounded up.

    mu: the root of the sum, over Gaussian mechanisms, of (sensitivity / deviation)^2.
    """

    def excess(eps: float) -> float:
        return ndtr(mu / 2 - eps / mu) - math.exp(eps + log_ndtr(-mu / 2 - eps / mu)) - delta

    if excess(0) <= 0:
        return 0.0
    most = mu**2 / 2 + mu * math.sqrt(-2 * math.log(delta))
    return brentq(excess, 0, most, xtol=TOLERANCE * most) + 2 * TOLERANCE * most
