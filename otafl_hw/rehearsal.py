"""A trial of a config's codecs on made-up updates, so that what would fail in round 1 is refused before it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl import state
from fl.codecs.clients import Encoders, Terms
from fl.codecs.server import Coding
from fl.seeding import seeded
from otafl_hw.config.rules import Declared
from otafl_hw.config.schema import Config
from otafl_hw.parts import as_input_errors, make_codecs, users_code
from otafl_hw.tasks import payload_shapes
from phy.errors import InputError
from phy.schemes import SCHEMES
from phy.streams import stream

LEVEL = 1e-3
"""The RMS of a made-up update."""
SAMPLES = 100
"""A made-up client's."""
NMSE = 1e-3
"""The error that a codec is told to expect in a sum."""


def rehearse_codecs(
    config: Config, shapes: Sequence[tuple[int, ...]] | None = None, codecs: Any = None
) -> None:
    """Raises InputError unless copies of the codecs get through all stages of a round, over an error-free link.

    shapes: of the model's trainable tensors, if it is built. codecs: objects in place of the config's.
    """
    if not (codecs := make_codecs(config, codecs)):
        return
    with suppress(TypeError, RuntimeError):  # it holds a lock or an open file, and was made for this trial
        codecs = deepcopy(codecs)
    shapes, streams = shapes or payload_shapes(config), partial(stream, config.seed, "rehearsal")
    size, clients, device = sum(map(math.prod, shapes)), config.network.clients, torch.device(config.device)
    sending = np.arange(clients) < (config.training.participants or clients)
    weights, air = SAMPLES * sending.astype(float), _Wire(config, size)
    coding = Coding(codecs, [Encoders(np.arange(clients), codecs)])
    files_of_hosts = [OSError] if config.at_edge else []  # `encode` may open what only a client's host has
    with (
        as_input_errors(),
        users_code("uplink.codecs: in a trial on made-up updates"),
        suppress(*files_of_hosts),
        seeded(streams("torch"), device),
    ):
        # Overlapping windows of one draw: each client has its own values, and they take the memory of one.
        updates = (LEVEL * torch.randn(size + clients - 1, device=device)).unfold(0, size, 1)
        decoded = coding.begin(air, Terms(1, 0, weights, shapes, streams, 0), updates, weights, sending)()
        coding.settle(decoded)
        state.pack(coding.states())


@dataclass(frozen=True)
class _Mean:
    estimate: Tensor
    due: np.ndarray
    transmitted: np.ndarray
    gains: np.ndarray
    predicted_error: float


class _Wire:
    """Stands in for the air: sums and broadcasts with no error and no cost."""

    def __init__(self, config: Config, size: int) -> None:
        self.exact = Declared(config.uplink.scheme, SCHEMES).exact is not False
        self._clients = config.network.clients
        self._model_size = size if config.uplink.payload == "models" else None
        """If whole models go up, the length that the first sum must have."""

    def load(self, rows: Tensor, senders: np.ndarray, trained: np.ndarray, plain: str = "") -> Tensor:
        if self._model_size not in (None, rows.shape[1]):
            raise InputError(
                f"uplink.payload: `models` adds each client's model of {self._model_size} values to what it sends, "
                f"and the codecs give {rows.shape[1]}; set uplink.payload: differences"
            )
        self._model_size = None
        return rows

    def sum(self, payload: Tensor, weights: np.ndarray) -> tuple[_Mean, None]:
        due = weights / weights.sum()
        mean = torch.from_numpy(due).to(payload) @ payload
        return _Mean(mean, due, due > 0, due, NMSE * float(mean.square().sum())), None

    def broadcast(self, model: Tensor) -> Tensor:
        return model.repeat(self._clients, 1)

    def able(self) -> np.ndarray:
        return np.ones(self._clients, bool)
