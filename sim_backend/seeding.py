"""Sionna, with keyed randomness and without its side effects on the caller's generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

with torch.random.fork_rng(range(torch.cuda.device_count())):  # importing Sionna reseeds torch
    from sionna.phy import channel, config

__all__ = ["channel", "seeded"]


@contextmanager
def seeded(rng: np.random.Generator, device: str = "cpu") -> Iterator[None]:
    """Sionna's blocks on `device` draw from `rng` inside this context."""
    generator = config.torch_rng(str(torch.empty(0, device=device).device))
    state = generator.get_state()
    generator.manual_seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        generator.set_state(state)
