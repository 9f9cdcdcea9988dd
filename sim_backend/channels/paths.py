"""The interface of a channel model, and the paths that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from phy.settings import Direction, Ofdm
from sim_backend.scene import Scene

ALL = slice(None)


@dataclass(frozen=True)
class Paths:
    """The propagation paths of every link.

    h(t, f) = sum over paths of gain exp(2j pi (doppler t - f delay)), and y = h x in either direction.

    gains: [clients, aps, antennas, paths], complex amplitudes with path loss.
    delays_s and doppler_hz broadcast against them, so [paths] will do.
    """

    gains: np.ndarray
    delays_s: np.ndarray
    doppler_hz: np.ndarray | float = 0.0

    @cached_property
    def max_doppler_hz(self) -> float:
        return float(np.abs(self.doppler_hz).max())

    def gains_at(self, times_s: np.ndarray, clients: slice = ALL, aps: slice = ALL) -> np.ndarray:
        """The paths' gains at these times: [times, clients, aps, antennas, paths], with one time if nothing moves."""
        gains = self.gains[None, clients, aps]
        if not self.max_doppler_hz:
            return gains
        doppler_hz = self._cut(self.doppler_hz, clients, aps)
        return gains * np.exp(2j * np.pi * np.multiply.outer(times_s, doppler_hz)).astype(np.complex64)

    def later(self, time_s: float) -> "Paths":
        """The same paths, with `time_s` as their time 0."""
        return Paths(self.gains_at(np.array([time_s]))[0], self.delays_s, self.doppler_hz) if time_s else self

    def delays_of(self, clients: slice = ALL, aps: slice = ALL) -> np.ndarray:
        """The paths' delays: [clients, aps, antennas, paths]. An axis along which they are equal may have size 1."""
        return self._cut(self.delays_s, clients, aps)

    def _cut(self, values: np.ndarray | float, clients: slice, aps: slice) -> np.ndarray:
        """Select some links' delays or Doppler shifts, as four axes. Only the axis of paths is always expanded."""
        full = np.array(values, float, copy=None, ndmin=4)
        cut = full[clients if len(full) > 1 else ALL, aps if full.shape[1] > 1 else ALL]
        return cut if cut.shape[3] > 1 else cut.repeat(self.gains.shape[3], 3)


class ChannelModel(Protocol):
    """A channel model of your own is any object with these two methods.

    It may also have `steer(**settings)`. The round's paths are then drawn again, with an `rng` that starts as before.
    """

    def mean_gain(self, scene: Scene, direction: Direction) -> np.ndarray:
        """The linear power gain to one antenna, averaged over the fading: [clients, aps]."""

    def draw(self, scene: Scene, direction: Direction, index: int, rng: np.random.Generator) -> Paths:
        """The paths of round `index`, whose time 0 is `scene.time_s`. All randomness must come from `rng`.

        Under `channel.round_interval_s`, `rng` gives the same numbers in every round.
        """


class GivenChannel:
    """The base of the models of real places, whose paths come from a file or a ray tracer, and are not drawn."""

    draws = 1
    """The number of rounds whose paths are known in advance."""

    def facts(self) -> dict[str, Any]:
        """Facts about the channel for a run's manifest. Those under `notes` are warnings."""
        raise NotImplementedError


def on_paths(name: str, values: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """A file's delays or Doppler shifts, with 0 in place of the NaN that pads paths without a gain."""
    missing = np.isnan(values)
    if (missing & (gains != 0)).any():
        raise ValueError(f"`{name}` is NaN for a path that has a gain")
    return np.where(missing, 0, values)


def band_gain(draws: Sequence[Paths], ofdm: Ofdm) -> np.ndarray:
    """Each link's mean power gain over the used band, [clients, aps]. Unresolved paths add as amplitudes."""
    band_hz = np.linspace(-0.5, 0.5, 33) * int(ofdm.tones) * ofdm.subcarrier_spacing_hz
    gain = np.zeros(draws[0].gains.shape[:2])
    for paths in draws:
        for frequency_hz in band_hz:
            response = (paths.gains * np.exp(-2j * np.pi * frequency_hz * paths.delays_s)).sum(-1)
            gain += (abs(response) ** 2).mean(-1)
    return gain / len(draws) / len(band_hz)
