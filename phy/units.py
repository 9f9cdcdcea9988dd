"""Decibels, and thermal noise."""

import math
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np

Level = TypeVar("Level", float, "np.ndarray")

THERMAL_NOISE_DBM_PER_HZ = -174.0
EXACT_DB = -300.0
"""The level that stands for minus infinity, which JSON cannot hold."""


def from_db(level_db: Level) -> Level:
    """Convert dB to a power ratio, or dBm to mW."""
    return 10 ** (level_db / 10)


def to_db(ratio: float) -> float:
    """Convert a power ratio to dB, or mW to dBm."""
    return max(10 * math.log10(ratio), EXACT_DB) if ratio > 0 else EXACT_DB


def ratio_db(energy: float, reference: float) -> float:
    """`energy` over `reference` in dB, finite even where either is zero."""
    return min(to_db(energy / reference), -EXACT_DB) if reference > 0 else -EXACT_DB if energy else EXACT_DB


def thermal_noise_mw(bandwidth_hz: float, noise_figure_db: float) -> float:
    """A receiver's noise power over this bandwidth, at room temperature."""
    return from_db(THERMAL_NOISE_DBM_PER_HZ + noise_figure_db) * bandwidth_hz
