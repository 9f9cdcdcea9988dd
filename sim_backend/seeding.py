"""Imports Sionna without its side effects on torch's generators, and lets its blocks draw from keyed streams."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import lazy_loader
import numpy as np
import torch

# The extra `sionna-rt` overwrites the package's __init__.py with one that loads the ray tracer, which takes
# seconds and fails without LLVM. So the package is made without it, and loads `rt` only if that is asked for.
if "sionna" not in sys.modules and (_spec := importlib.util.find_spec("sionna")):
    _package = sys.modules["sionna"] = importlib.util.module_from_spec(_spec)
    vars(_package)["__getattr__"] = lazy_loader.attach("sionna", ["phy", "rt", "sys"])[0]

# Importing Sionna reseeds torch. Under a driver that is too old, torch counts cards that it cannot use.
with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_available() else 0)):
    from sionna.phy import channel, config

__all__ = ["channel", "seeded"]


@contextmanager
def seeded(rng: np.random.Generator, device: str = "cpu") -> Iterator[None]:
    """Make Sionna's blocks on `device` draw from `rng` inside this context."""
    generator = config.torch_rng(str(torch.empty(0, device=device).device))
    state = generator.get_state()
    generator.manual_seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        generator.set_state(state)
