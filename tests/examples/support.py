"""Channels and tasks that are simple enough to be worked out by hand."""

import os
import signal
from pathlib import Path

import numpy as np
import torch

import otafl_hw as ota

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ("surface", "two_cells", "hierarchical", "stragglers", "fronthaul", "transceiver", "digital_sum")
HERE = "tests.examples.support:"
NOISE_DBM = -174 + 10 * np.log10(15625) + 7
POWER_DBM = 10 - 10 * np.log10(52)
UNIT_GAIN = 10 ** ((NOISE_DBM - POWER_DBM) / 10)
"""The path gain at which a client at full power arrives as strong as the noise, under the default settings."""


def db(ratio):
    return 10 * np.log10(ratio)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def bench(clients, aps=1, antennas=1, **settings):
    """A simulated network with exact channel estimates. A setting's `__` stands for a dot."""
    network = {"clients": clients, "aps": aps, "antennas": antennas, "client_gain_db": [-100, -100]}
    own = {key.replace("__", "."): value for key, value in settings.items()}
    return ota.load_config("demo", {"network": network, "uplink.csi": "perfect"} | own)


class LineOfSight:
    """A flat channel with random phases. snr: [clients, aps], linear, at full power."""

    def __init__(self, snr):
        self.gain = UNIT_GAIN * np.array(snr, float)

    def mean_gain(self, scene, direction):
        return self.gain

    def draw(self, scene, direction, index, rng):
        phases = np.exp(2j * np.pi * rng.random((*self.gain.shape, scene.network.antennas, 1)))
        return ota.Paths(np.sqrt(self.gain)[..., None, None] * phases, np.zeros(1))


def line(inputs, targets, sizes):
    """Arguments of `ota.run` for the model y = w x, from w = 0. Client k holds sizes[k] copies of one sample.

    A step at the rate r takes w to w + 2 r x (y - w x).
    """
    shares = [
        (torch.full((size, 1), float(x)), torch.full((size, 1), y + 0.0))
        for x, y, size in zip(inputs, targets, sizes, strict=True)
    ]
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return {"model": model, "data": (shares, (torch.ones(2, 1), torch.full((2, 1), 0.5))), "report": False}


class Killed(ota.Algorithm):
    """Kills its process in round 4, as client 3 is to send, if the environment says so."""

    def send(self, update, client):
        if (client.round, client.index) == (4, 3) and os.environ.get("TEST_KILL"):
            signal.raise_signal(signal.SIGKILL)
        return {"update": update}
