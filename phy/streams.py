"""Randomness keyed by purpose, so that no draw depends on what was drawn before."""

import hashlib

import numpy as np


def stream(seed: int, *key: str | int) -> np.random.Generator:
    """The generator for one purpose, such as `stream(seed, "fading", round)`."""
    digest = hashlib.sha256("/".join(map(str, (seed, *key))).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def complex_normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Draw circular complex Gaussians of unit variance, CN(0, 1), as complex64."""
    parts = rng.standard_normal((*shape, 2), dtype=np.float32) * np.float32(0.5**0.5)
    return parts.view(np.complex64)[..., 0]
