"""Turns a client's values into bits: how many they take, and what the server gets back from them."""

import math

import numpy as np
from scipy.fft import dct, idct
from scipy.special import ndtr, ndtri

EXACT_BITS = 32
"""The bits of a float32. Each message also spends so many on its scale."""
COMPANDER_WIDTH = 3**0.5
"""The best levels for many bits are the quantiles of a Gaussian that is this much wider than the values."""


def describe(values: np.ndarray, bits: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Encode values [n] at `bits` a value. Returns the server's decoded copy, and the message's length in bits.

    Zeros are left out where it is cheaper to name the places of the k other values, by log2 (n choose k) bits. If those
    all have one magnitude, they take one bit each, and arrive exactly.
    """
    nonzero, magnitudes = values != 0, abs(values)
    kept, total = np.count_nonzero(nonzero), len(values)
    naming = (math.lgamma(total + 1) - math.lgamma(kept + 1) - math.lgamma(total - kept + 1)) / math.log(2)
    if not kept or np.count_nonzero(magnitudes == magnitudes.max()) == kept:
        return values, EXACT_BITS + naming + kept
    if naming + kept * bits >= total * bits:
        return quantise(values, bits, rng), EXACT_BITS + total * bits
    copy = np.zeros_like(values)
    copy[nonzero] = quantise(values[nonzero], bits, rng)
    return copy, EXACT_BITS + naming + kept * bits


def quantise(values: np.ndarray, bits: int, rng: np.random.Generator) -> np.ndarray:
    """Quantise values [n] without bias, after a random rotation that makes them look Gaussian.

    The rotation is random signs and a cosine transform. The levels are scaled so that the error is orthogonal to the
    values. Each client has another rotation, so that the clients' errors average out in their mean.
    """
    if bits == EXACT_BITS:
        return values
    signs = 2 * rng.integers(2, size=len(values)) - 1
    rotated = dct(values * signs, norm="ortho")
    energy, cells = rotated @ rotated, 2**bits
    cell = np.floor(cells * ndtr(rotated / (COMPANDER_WIDTH * math.sqrt(energy / len(values)))))
    levels = ndtri((cell.clip(max=cells - 1) + 0.5) / cells)
    return signs * idct(levels * energy / (levels @ rotated), norm="ortho")
