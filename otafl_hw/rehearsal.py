"""A trial of a config's codecs on made-up updates, so that what would fail in round 1 is refused before it."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from fl.seeding import seeded
from fl.vectors import length_of
from otafl_hw.build.parts import Parts, as_input_errors, link_settings, make_codecs, users_code
from otafl_hw.build.tasks import payload_shapes
from otafl_hw.config.rules import Declared
from otafl_hw.config.schema import Config
from otafl_hw.round.dry import DrySum, dry_link
from otafl_hw.round.link import local_clients
from otafl_hw.round.server import Shapes, Updates
from phy.schemes import SCHEMES
from phy.schemes.downlink import IdealDownlink
from phy.streams import stream

LEVEL = 1e-3
"""The RMS of a made-up update."""
SAMPLES = 100
"""The number of samples that a made-up client has."""


def rehearse_codecs(config: Config, shapes: Shapes | None = None, codecs: Any = None) -> None:
    """Try copies of the codecs through all stages of a round, on an error-free link. Raises InputError if they fail.

    shapes: of the model's trainable tensors, if it is built. codecs: objects in place of the config's.
    """
    if not (codecs := make_codecs(config, codecs)):
        return
    with suppress(TypeError, RuntimeError):  # it holds a lock or an open file, and was made for this trial
        codecs = deepcopy(codecs)
    shapes = shapes or payload_shapes(config)
    size = length_of(shapes)
    clients, device = config.network.clients, torch.device(config.device)
    sending = np.arange(clients) < (config.training.participants or clients)
    exact = Declared(config.uplink.scheme, SCHEMES).exact is not False
    parts = Parts(DrySum(exact), IdealDownlink(), codecs, None)
    link = dry_link(config, parts, local_clients(clients, parts, link_settings(config)))
    files_of_hosts = [OSError] if config.at_edge else []  # `encode` may open what only a client's host has
    with (
        as_input_errors(),
        users_code("uplink.codecs: in a trial on made-up updates"),
        suppress(*files_of_hosts),
        seeded(stream(config.seed, "rehearsal", "torch"), device),
    ):
        round = link.start_round(1, SAMPLES * sending)
        origin = round.origin(round.broadcast(torch.zeros(size, device=device), is_model=True))
        # Overlapping windows of one draw: each client has its own values, and they take the memory of one.
        rows = (LEVEL * torch.randn(size + int(sending.sum()) - 1, device=device)).unfold(0, size, 1)
        round.aggregate(Updates(round.give(rows), shapes, sending, origin), round.cohort.weights)
        link.state_dict()
