"""The radios' positions and the links' correlation matrices: drawn or read from a file, and as clients move."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import jv

from phy.streams import stream
from phy.units import from_db
from sim_backend.arrays import ArrayFile, arranged, blaming, drawn_positions, power_scale
from sim_backend.settings import Network

CLIENT_HEIGHT_M = 1.5
VARIABLE, AXES = "correlation", ("clients", "aps", "antennas", "antennas")
"""The name and the axes of the array in `network.file`, unless the user names others."""
SHADOW_DISTANCE_M = 13.0
"""Shadowing's correlation falls to 1/e over this distance, as in TR 38.901's urban micro without line of sight."""
SHADOW_WAVES = 16
"""The number of sinusoids that make up a link's shadowing along a client's way."""


@dataclass(frozen=True)
class NetworkLayout:
    """The links' large-scale statistics, with the positions in metres where the statistics follow from them."""

    correlation: np.ndarray
    """Each link's correlation R = E[h h^H], as linear power gain: [clients, aps, antennas, antennas]."""
    client_xy: np.ndarray | None = None
    ap_xy: np.ndarray | None = None
    shadow_db: np.ndarray | None = None
    """The shadowing that `correlation` includes: [clients, aps]."""

    @property
    def gain(self) -> np.ndarray:
        """Each link's mean power gain to one antenna: [clients, aps]."""
        return np.einsum("nlaa->nl", self.correlation).real / self.correlation.shape[-1]

    def describe(self) -> dict[str, Any]:
        """The positions, for a run's manifest. Empty if the layout has none."""
        if self.client_xy is None or self.ap_xy is None:
            return {}
        return {"client_positions_m": self.client_xy.tolist(), "ap_positions_m": self.ap_xy.tolist()}


def make_layout(network: Network, seed: int, noise_mw: float | None = None) -> NetworkLayout:
    """The layout at time 0: from `network.file`, from `client_gain_db`, or else from positions and path loss.

    noise_mw: the noise over the used band, for a file whose level is `noise`.
    """
    if network.file:
        return NetworkLayout(read_correlation(network, seed, noise_mw))
    if network.client_gain_db:
        gain_db = stream(seed, "client gains").uniform(*network.client_gain_db, (network.clients, 1, 1, 1))
        uncorrelated = np.eye(network.antennas, dtype=complex)
        return NetworkLayout(np.repeat(from_db(gain_db) * uncorrelated, network.aps, axis=1))
    client_xy, ap_xy = _place_clients(network, seed), _place_aps(network, seed)
    shadow_db = stream(seed, "shadowing").normal(0, network.shadowing_db, (network.clients, network.aps))
    return NetworkLayout(correlation_of(network, client_xy, ap_xy, shadow_db), client_xy, ap_xy, shadow_db)


def shortest(offset_m: np.ndarray, network: Network) -> np.ndarray:
    """The shortest equivalent of each offset, which may cross the square's edges under `network.wrap`."""
    return (offset_m + network.side_m / 2) % network.side_m - network.side_m / 2 if network.wrap else offset_m


def correlation_of(
    network: Network, client_xy: np.ndarray, ap_xy: np.ndarray, shadow_db: np.ndarray
) -> np.ndarray:
    """The correlation R = path gain x shadowing x local scattering: [clients, aps, antennas, antennas]."""
    offset = shortest(client_xy[:, None] - ap_xy, network)
    distance_m = np.sqrt((offset**2).sum(-1) + network.height_m**2)
    gain_db = network.gain_at_1m_db - 10 * network.path_loss_exponent * np.log10(distance_m) + shadow_db
    gain = from_db(gain_db[..., None, None])
    if network.angular_spread_deg is None:
        return gain * np.eye(network.antennas, dtype=complex)
    azimuth = np.arctan2(offset[..., 1], offset[..., 0])
    return gain * local_scattering(azimuth, np.radians(network.angular_spread_deg), network.antennas)


def local_scattering(azimuth: np.ndarray, spread: float, antennas: int) -> np.ndarray:
    """The correlation of a half-wavelength linear array under Gaussian local scattering.

    R[a, b] = E exp(j pi (b - a) sin(azimuth + delta)), delta ~ N(0, spread^2).

    Exact at any spread, by the series sum_k J_k(pi (b - a)) exp(j k azimuth - (k spread)^2 / 2).
    """
    reach = int(min(np.pi * antennas * 1.1 + 25, 9 / max(spread, 1e-9)))
    orders, lags = np.arange(-reach, reach + 1), np.arange(antennas)
    terms = jv(orders[:, None], np.pi * lags) * np.exp(-((orders[:, None] * spread) ** 2) / 2)
    first_row = np.stack([np.exp(1j * row[..., None] * orders) @ terms for row in azimuth])
    lag = lags - lags[:, None]
    matrix = first_row[..., abs(lag)]
    return np.conjugate(matrix, out=matrix, where=lag < 0)


def square_root(covariance: np.ndarray, hermitian: bool = False) -> np.ndarray:
    """A root B with B B^H = covariance. It uses eigenvalues, since Cholesky fails on a large array's singular R.

    Only the Hermitian root changes continuously with the covariance.
    """
    values, vectors = np.linalg.eigh(covariance)
    root = vectors * np.sqrt(values.clip(0))[..., None, :]
    return root @ vectors.conj().swapaxes(-1, -2) if hermitian else root


def _place_clients(network: Network, seed: int) -> np.ndarray:
    if network.client_positions_m:
        return np.array(network.client_positions_m)
    draw = stream(seed, "client positions").random((network.clients, 2))
    if not network.ring_m:
        return draw * network.side_m
    near_m, far_m = network.ring_m
    radius_m, angle = near_m + (far_m - near_m) * draw[:, :1], 2 * np.pi * draw[:, 1]
    return network.side_m / 2 + radius_m * np.stack([np.cos(angle), np.sin(angle)], axis=1)


def _place_aps(network: Network, seed: int) -> np.ndarray:
    if network.ap_positions_m:
        return np.array(network.ap_positions_m)
    if network.ap_layout == "random" and network.aps > 1:
        return stream(seed, "ap positions").random((network.aps, 2)) * network.side_m
    across = int(np.ceil(np.sqrt(network.aps)))
    return (np.stack(np.divmod(np.arange(network.aps), across), axis=1) + 0.5) * network.side_m / across


def counts_in(network: Network) -> dict[str, int]:
    """The numbers of clients, APs and antennas that `network.file` fixes. Only the array's shape is read."""
    assert network.file
    name, axes = network.variable or VARIABLE, network.axes or AXES
    with blaming("network.file", network.file):
        file = ArrayFile(network.file)
        if not network.variable and name not in file.shapes:
            raise ValueError(
                f"it has no `{name}`, but {file.listing}. Name one in network.variable, with network.axes "
                "and network.level_db"
            )
        shape = file.sizes(name, axes)
        if len({size for axis, size in zip(axes, shape, strict=True) if axis == "antennas"}) > 1:
            raise ValueError(f"`{name}` has the shape {list(shape)}, not [{', '.join(axes)}]")
    sizes = {"aps": 1, "antennas": 1} | dict(zip(axes, shape, strict=True))
    return {axis: sizes[axis] for axis in ("clients", "aps", "antennas") if axis in sizes}


def read_correlation(network: Network, seed: int, noise_mw: float | None) -> np.ndarray:
    """The matrices in `network.file` as true gains, [clients, aps, antennas, antennas]. The seed picks the draw."""
    assert network.file
    name, axes = network.variable or VARIABLE, network.axes or AXES
    with blaming("network.file", network.file):
        file = ArrayFile(network.file)
        shape, values = file.sizes(name, axes), file.read(name, len(axes))
        rows = drawn_positions(name, values, axes, network.clients, seed)
        draws = arranged(values, axes, ("draws", *AXES), rows)
        correlation = draws[seed % len(draws)].astype(complex, order="C")
        tolerance = 1e-5 * abs(correlation).max((-2, -1))
        skew = abs(correlation - correlation.conj().swapaxes(-1, -2)).max((-2, -1))
        wrong = (skew > tolerance) | (np.linalg.eigvalsh(correlation)[..., 0] < -tolerance)
        if wrong.any():
            client, ap = np.argwhere(wrong)[0]
            raise ValueError(
                f"in `{name}` {list(shape)}, the matrix of client {client} at AP {ap} is not Hermitian positive "
                f"semidefinite. Its axes were taken as [{', '.join(axes)}]. Gains are linear, not in dB"
            )
        return correlation * power_scale(network.level_db, noise_mw)


def headings(seed: int, clients: int) -> np.ndarray:
    """The unit vector along which each client moves: [clients, 2]."""
    angle = stream(seed, "headings").uniform(0, 2 * np.pi, clients)
    return np.stack([np.cos(angle), np.sin(angle)], axis=1)


def moved(layout: NetworkLayout, network: Network, seed: int, distance_m: float) -> NetworkLayout:
    """The layout after each client has moved `distance_m`. A layout without positions stays as it is."""
    if not distance_m or layout.client_xy is None or layout.ap_xy is None or layout.shadow_db is None:
        return layout
    client_xy = layout.client_xy + distance_m * headings(seed, network.clients)
    if network.wrap:
        corner = np.concatenate([layout.client_xy, layout.ap_xy]).min(0).clip(max=0)
        client_xy = corner + (client_xy - corner) % network.side_m
    shadow_db = _shadowing(layout.shadow_db, network.shadowing_db, distance_m, stream(seed, "shadow waves"))
    return NetworkLayout(
        correlation_of(network, client_xy, layout.ap_xy, shadow_db), client_xy, layout.ap_xy, shadow_db
    )


def _shadowing(
    start_db: np.ndarray, spread_db: float, distance_m: float, rng: np.random.Generator
) -> np.ndarray:
    """The shadowing after `distance_m`: Gudmundson's exponential correlation, as waves with Cauchy wavenumbers.

    The cosines' amplitudes are drawn on the condition that they add up to `start_db`.
    """
    total, cosines, amplitudes = np.zeros((3, *start_db.shape))
    for _ in range(SHADOW_WAVES):
        phase = rng.standard_cauchy(start_db.shape) * distance_m / SHADOW_DISTANCE_M
        even, odd = rng.normal(0, spread_db / SHADOW_WAVES**0.5, (2, *start_db.shape))
        total += even * np.cos(phase) + odd * np.sin(phase)
        cosines += np.cos(phase)
        amplitudes += even
    return total + (start_db - amplitudes) * cosines / SHADOW_WAVES
