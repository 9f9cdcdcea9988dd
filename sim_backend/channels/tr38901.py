"""Sionna's 3GPP TR 38.901 models. They are drawn on the CPU, so that a seed gives one channel anywhere."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import torch

from phy.settings import Direction
from phy.streams import complex_normal, stream
from phy.units import from_db
from sim_backend.channels.paths import ALL, Paths
from sim_backend.layout import CLIENT_HEIGHT_M, shortest
from sim_backend.limits import largest_shift_hz
from sim_backend.scene import Scene
from sim_backend.seeding import channel, seeded

CPU = {"precision": "double", "device": "cpu"}
KNOTS_PER_CYCLE = 8
"""The times at which Sionna's model is evaluated, in each period of the largest Doppler shift."""
NEIGHBOURS = np.arange(-3, 5)
LAGRANGE = np.linalg.inv(np.vander(NEIGHBOURS))
"""Turns the powers of a time between two knots into the Lagrange weights of the NEIGHBOURS around it."""
CACHE_BYTES = 2**28
"""The memory for the gains at recent knots."""

Sampler = Callable[[int, float], tuple[np.ndarray, np.ndarray]]
"""Runs one of Sionna's models: (time steps, steps a second) -> the gains at the last step, and the delays."""


@dataclass(frozen=True)
class MovingPaths(Paths):
    """Gains that are known at knots in time and interpolated between them, to -70 dB.

    `doppler_hz` is only the largest shift.
    """

    at_knot: Callable[[int], np.ndarray] = field(kw_only=True)

    def gains_at(self, times_s: np.ndarray, clients: slice = ALL, aps: slice = ALL) -> np.ndarray:
        knots, shares = np.divmod(times_s * KNOTS_PER_CYCLE * self.max_doppler_hz, 1)
        gains = np.empty((len(times_s), *self.gains[clients, aps].shape), np.complex64)
        for knot in np.unique(knots):
            near = np.stack([self.at_knot(int(knot + step))[clients, aps] for step in NEIGHBOURS])
            weights = np.vander(shares[knots == knot], len(NEIGHBOURS)) @ LAGRANGE
            gains[knots == knot] = np.tensordot(weights, near, 1)
        return gains


def in_time(sample: Sampler, scene: Scene, rng: np.random.Generator) -> Paths:
    """Paths from one of Sionna's models that can be evaluated at any time.

    Sionna draws new paths on every call, from time 0. The same seed and one long step reach any later time.
    """
    seed, doppler_hz = rng.integers(2**63), largest_shift_hz(scene.channel, scene.ofdm)

    def replay(since_start_s: float) -> tuple[np.ndarray, np.ndarray]:
        time_s = scene.time_s + since_start_s
        with seeded(np.random.default_rng(seed)):
            return sample(2, 1 / time_s) if time_s else sample(1, 1.0)

    gains, delays_s = replay(0)
    if not doppler_hz:
        return Paths(gains, delays_s)

    @lru_cache(int(np.clip(CACHE_BYTES // gains.nbytes, 16, 1024)))
    def at_knot(knot: int) -> np.ndarray:
        return replay(knot / KNOTS_PER_CYCLE / doppler_hz)[0]

    return MovingPaths(gains, delays_s, doppler_hz, at_knot=at_knot)


class Tdl:
    """An independent tapped delay line (TDL) for each link, with the layout's gain and correlation."""

    def __init__(self, scene: Scene) -> None:
        settings = scene.channel
        self._tdl = channel.tr38901.TDL(
            settings.tdl_profile,
            settings.delay_spread_s,
            scene.ofdm.carrier_hz,
            min_speed=settings.speed_m_s,
            num_rx_ant=scene.network.antennas,
            **CPU,
        )

    def mean_gain(self, scene: Scene, direction: Direction) -> np.ndarray:
        return scene.layout.gain

    def draw(self, scene: Scene, direction: Direction, index: int, rng: np.random.Generator) -> Paths:
        return in_time(partial(self._sample, scene), scene, rng)

    def _sample(self, scene: Scene, steps: int, rate_hz: float) -> tuple[np.ndarray, np.ndarray]:
        clients, aps, antennas = shape = scene.root.shape[:3]
        a, tau = self._tdl(clients * aps, steps, rate_hz)
        white = a[..., -1].reshape(clients, aps, antennas, -1).numpy()
        gains = scene.root @ white
        if self._tdl.los:
            # Sionna's line of sight has one phase on all antennas, which would put every client in one direction.
            arrival = scene.root @ complex_normal(stream(scene.seed, "line of sight"), *shape, 1)
            sight = np.sqrt(scene.layout.gain)[..., None] * np.exp(1j * np.angle(arrival[..., 0]))
            gains[..., 0] = sight * white[..., 0]
        return gains.astype(np.complex64), tau[0, 0, 0].numpy()


class SystemLevel:
    """TR 38.901's urban micro or indoor office. The seed fixes path loss, shadowing, line of sight and spreads."""

    def __init__(self, scene: Scene) -> None:
        network, carrier_hz = scene.network, scene.ofdm.carrier_hz
        client_xy, ap_xy = scene.layout.client_xy, scene.layout.ap_xy
        assert client_xy is not None and ap_xy is not None, (
            "limits.problems refuses a layout without positions"
        )
        offset = shortest(ap_xy[:, None] - client_xy, network)
        indoor, ap_height_m = scene.channel.model == "indoor", CLIENT_HEIGHT_M + network.height_m

        def array(antennas: int) -> object:
            return channel.tr38901.AntennaArray(1, antennas, "single", "V", "omni", carrier_hz, **CPU)

        ends = {"ut_array": array(1), "bs_array": array(network.antennas), "direction": "uplink"}
        with seeded(stream(scene.seed, "large scale")):
            if indoor:
                self._model = channel.tr38901.InH(carrier_hz, **ends, **CPU)
            else:
                self._model = channel.tr38901.UMi(carrier_hz, "low", **ends, **CPU)
            self._model.set_topology(
                ut_loc=_at_height(client_xy, CLIENT_HEIGHT_M),
                bs_loc=_at_height(ap_xy, ap_height_m),
                bs_virtual_loc=_at_height(client_xy + offset, ap_height_m),
                ut_orientations=_at_height(0 * client_xy, 0),
                bs_orientations=_at_height(0 * ap_xy, 0),
                ut_velocities=_at_height(scene.velocities_m_s, 0),
                in_state=torch.full((1, network.clients), indoor),
            )

    def mean_gain(self, scene: Scene, direction: Direction) -> np.ndarray:
        drawn = self._model._lsp  # `sample_lsp` would draw others than those in use
        return (from_db(-drawn.pathloss) * drawn.sf)[0].T.numpy()

    def draw(self, scene: Scene, direction: Direction, index: int, rng: np.random.Generator) -> Paths:
        """Draw the clusters of time 0, scaled to the path loss at the place where each client is now."""
        now = SystemLevel(scene) if scene.time_s and scene.channel.speed_m_s else self
        change = np.sqrt(now.mean_gain(scene, direction) / self.mean_gain(scene, direction))
        return in_time(partial(self._sample, change[..., None, None]), scene, rng)

    def _sample(self, change: np.ndarray, steps: int, rate_hz: float) -> tuple[np.ndarray, np.ndarray]:
        a, tau = self._model(steps, rate_hz)
        gains = change * a[0, :, :, :, 0, :, -1].permute(2, 0, 1, 3).numpy()
        used = gains.any(2, keepdims=True)  # Sionna pads with empty clusters, at a huge delay
        return gains.astype(np.complex64, order="C"), used * tau[0].transpose(0, 1)[:, :, None].numpy()


def _at_height(xy: np.ndarray, height_m: float) -> torch.Tensor:
    return torch.from_numpy(np.insert(xy.astype(float), 2, height_m, axis=-1))[None]
