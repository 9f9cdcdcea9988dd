"""What the channels of real places share: their paths are given, and not drawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phy.settings import Ofdm
from sim_backend.channels.paths import Paths


class Listed:
    draws = 1
    """How many rounds have paths that are known in advance."""

    def facts(self) -> dict[str, Any]:
        """For a run's manifest. `notes` are cautions."""
        raise NotImplementedError


def on_paths(name: str, values: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """A file's delays or Doppler shifts, with 0 in place of the NaN that pads paths without a gain."""
    missing = np.isnan(values)
    if (missing & (gains != 0)).any():
        raise ValueError(f"`{name}` is NaN for a path that has a gain")
    return np.where(missing, 0, values)


def band_gain(draws: Sequence[Paths], ofdm: Ofdm) -> np.ndarray:
    """[clients, aps], over the used band, since paths that the band cannot resolve add as amplitudes."""
    band_hz = np.linspace(-0.5, 0.5, 33) * int(ofdm.tones) * ofdm.subcarrier_spacing_hz
    gain = np.zeros(draws[0].gains.shape[:2])
    for paths in draws:
        for frequency_hz in band_hz:
            response = (paths.gains * np.exp(-2j * np.pi * frequency_hz * paths.delays_s)).sum(-1)
            gain += (abs(response) ** 2).mean(-1)
    return gain / len(draws) / len(band_hz)
