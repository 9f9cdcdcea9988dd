"""Differential privacy from clipping and Gaussian noise at each client, and its accountant."""

import math
import secrets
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
"""The tolerance of the search for epsilon, relative to its upper end."""
CREDIT_STEP = 2.0**-32
"""Credits are rounded down to multiples of this, so that their sum is exact in any order."""


@dataclass(frozen=True)
class Private(Codec):
    """Differential privacy: a client clips its update to the norm `clip`, and adds Gaussian noise.

    The noise has the deviation `noise_multiplier * clip`.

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
        """The server's count of noisy vectors sent. Unlike `server.state`, it is kept when a sum fails."""
        return {}

    @cached_property
    def _label(self) -> str:
        """A unique label for this object's counts, so that counts loaded from another object add to its own."""
        return f"{secrets.token_hex(8)} {self.noise_multiplier}"

    def expect(self, senders: np.ndarray) -> None:
        self._count(self.state, "vectors", senders.astype(float))

    def encode(self, update: Tensor, client: Client) -> Tensor:
        values = update.double()
        noise = torch.from_numpy(client.secret_rng.standard_normal(len(values))).to(values)
        clipped = values * self.clip / max(self.clip, float(values.norm()))
        return (clipped + self.noise_multiplier * self.clip * noise).to(update)

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        if server.exact and server.gains is not None:
            shares = server.gains**2 / (server.gains**2).sum()
            self._count(server.state, "credit", (shares > 0) * ((1 - shares) // CREDIT_STEP * CREDIT_STEP))
        server.log(epsilon=self._spent(self.state | server.state), epsilon_local=self._spent(self.state))
        return mean

    def _count(self, state: State, kind: str, vectors: np.ndarray) -> None:
        key = f"{kind} {len(vectors)} {self._label}"
        state[key] = state.get(key, 0) + vectors

    def _spent(self, counts: State) -> float:
        """The epsilon of the client who has spent most.

        counts: noisy vectors or credits, each [clients], under "KIND CLIENTS LABEL NOISE_MULTIPLIER". A count under
        its kind alone is at this codec's multiplier.
        """
        counts = {key: count for key, count in counts.items() if str(key).startswith(("vectors", "credit"))}
        vectors = np.zeros(max(map(len, counts.values())))
        for key, count in counts.items():
            kind, *label = key.split()
            worth = (self.noise_multiplier / float(label[-1])) ** 2 if label else 1
            vectors[: len(count)] += (-worth if kind == "credit" else worth) * count
        return epsilon(2 * math.sqrt(vectors.max()) / self.noise_multiplier, self.delta)


def epsilon(mu: float, delta: float) -> float:
    """The privacy loss epsilon of Gaussian mechanisms, at this delta and rounded up.

    It is the least with Phi(-eps / mu + mu / 2) - exp(eps) Phi(-eps / mu - mu / 2) <= delta.
    mu: the root of the sum, over the mechanisms, of (sensitivity / deviation)^2.
    """

    def excess(eps: float) -> float:
        return ndtr(mu / 2 - eps / mu) - math.exp(eps + log_ndtr(-mu / 2 - eps / mu)) - delta

    if excess(0) <= 0:
        return 0.0
    most = mu**2 / 2 + mu * math.sqrt(-2 * math.log(delta))
    return brentq(excess, 0, most, xtol=TOLERANCE * most) + 2 * TOLERANCE * most
