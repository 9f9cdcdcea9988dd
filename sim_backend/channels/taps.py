"""The channel model of Rayleigh taps, with the layout's gains and correlation."""

from collections.abc import Sequence

import numpy as np

from phy.settings import Direction
from phy.streams import complex_normal
from phy.units import from_db
from sim_backend.channels.paths import Paths
from sim_backend.limits import largest_shift_hz
from sim_backend.scene import Scene

RAYS = 24
"""The rays that make up each tap when the clients move."""


class Taps:
    """A channel model whose tap p is CN(0, power_p R). In motion, a tap is a sum of rays with Clarke's spectrum."""

    def __init__(self, scene: Scene, delays_samples: Sequence[float], powers_db: Sequence[float]) -> None:
        powers = from_db(np.array(powers_db))
        self._rays = RAYS if scene.channel.speed_m_s else 1
        self._amplitudes = np.sqrt(powers / powers.sum() / self._rays).repeat(self._rays).astype(np.float32)
        self._delays_s = np.repeat(delays_samples, self._rays) / scene.ofdm.sample_rate_hz

    def mean_gain(self, scene: Scene, direction: Direction) -> np.ndarray:
        return scene.layout.gain

    def draw(self, scene: Scene, direction: Direction, index: int, rng: np.random.Generator) -> Paths:
        clients, aps, antennas = scene.root.shape[:3]
        paths = len(self._delays_s)
        white = complex_normal(rng, clients, aps, antennas, paths) * self._amplitudes
        gains = scene.root.astype(np.complex64) @ white
        if self._rays == 1:
            return Paths(gains, self._delays_s)
        angles = (np.arange(paths) + rng.random((clients, aps, 1, paths))) * np.pi / self._rays
        doppler_hz = largest_shift_hz(scene.channel, scene.ofdm) * np.cos(angles)
        return Paths(gains, self._delays_s, doppler_hz).later(scene.time_s)
