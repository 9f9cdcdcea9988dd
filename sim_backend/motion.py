"""Where moving clients are, and how the mean gains follow. Any time is reached in one step."""

import numpy as np

from phy.streams import stream
from sim_backend.layout import Layout, correlation_of
from sim_backend.settings import Network

SHADOW_DISTANCE_M = 13.0
"""Shadowing's correlation falls to 1/e over this distance, as in TR 38.901's urban micro without line of sight."""
SHADOW_WAVES = 16


def headings(seed: int, clients: int) -> np.ndarray:
    """[clients, 2]: the unit vector along which each client moves."""
    angle = stream(seed, "headings").uniform(0, 2 * np.pi, clients)
    return np.stack([np.cos(angle), np.sin(angle)], axis=1)


def moved(layout: Layout, network: Network, seed: int, distance_m: float) -> Layout:
    """The layout once each client has gone so far. One without positions stays as it is."""
    if not distance_m or layout.client_xy is None or layout.ap_xy is None or layout.shadow_db is None:
        return layout
    client_xy = layout.client_xy + distance_m * headings(seed, network.clients)
    if network.wrap:
        corner = np.concatenate([layout.client_xy, layout.ap_xy]).min(0).clip(max=0)
        client_xy = corner + (client_xy - corner) % network.side_m
    shadow_db = _shadowing(layout.shadow_db, network.shadowing_db, distance_m, stream(seed, "shadow waves"))
    return Layout(
        correlation_of(network, client_xy, layout.ap_xy, shadow_db), client_xy, layout.ap_xy, shadow_db
    )


def _shadowing(
    start_db: np.ndarray, spread_db: float, distance_m: float, rng: np.random.Generator
) -> np.ndarray:
    """Gudmundson's model, whose correlation is exp(-distance / d0), as waves with Cauchy wavenumbers.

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
