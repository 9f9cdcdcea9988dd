"""Keyed randomness for code that draws from global generators: initialisers, dropout, augmentation."""

import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import numpy as np
import torch

CPU = torch.device("cpu")


class Streams(Protocol):
    """A source of random generators, each determined by the run's seed and a key."""

    def __call__(self, *key: str | int) -> np.random.Generator:
        """The generator for one purpose, such as ("batches", round, client)."""


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """On CUDA, choose kernels that add in a fixed order. Torch warns of an operation that has none."""
    with ExitStack() as stack:
        if device.type == "cuda":
            mode, cudnn = torch.get_deterministic_debug_mode(), torch.backends.cudnn
            stack.callback(torch.set_deterministic_debug_mode, mode)
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            torch.set_deterministic_debug_mode(mode or "warn")
            cudnn.benchmark = False  # or the kernel that happens to be fastest is taken
        yield


@contextmanager
def restored(device: torch.device) -> Iterator[None]:
    """Compute deterministically, and put the global generators of torch, numpy and Python back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), deterministic(device):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def generator_states() -> bytes:
    """The states of the global generators of torch on the CPU, numpy and Python. Any draw changes them."""
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


def reseed(seed: int, device: torch.device) -> None:
    """Seed the global generators of torch, numpy and Python."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def seeded(rng: np.random.Generator, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators from `rng`, and restore them afterwards."""
    with restored(device):
        reseed(draw_seed(rng), device)
        yield
