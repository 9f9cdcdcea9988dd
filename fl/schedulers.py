"""Who trains in a round, and who uploads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

Clients = Sequence[int] | np.ndarray | Tensor


@dataclass(frozen=True)
class Round:
    number: int
    """From 1."""
    sizes: np.ndarray
    """[clients]: how many samples each holds."""
    rng: np.random.Generator
    """Keyed by seed and round. Draw from it alone, and a resumed run equals an unbroken one."""


class Scheduler:
    """Everyone trains and uploads. A subclass overrides either step, and keeps no state between rounds."""

    def invite(self, round: Round) -> Clients:
        """The indices of the clients who train."""
        return np.arange(len(round.sizes))

    def select(self, round: Round, trained: np.ndarray, updates: Tensor) -> Clients:
        """Those of `trained` who upload. updates: [clients, d], zero for all others; read only."""
        return trained


@dataclass(frozen=True)
class Random(Scheduler):
    participants: int

    def invite(self, round: Round) -> Clients:
        return round.rng.choice(len(round.sizes), self.participants, replace=False)


@dataclass(frozen=True)
class Largest(Scheduler):
    participants: int

    def select(self, round: Round, trained: np.ndarray, updates: Tensor) -> Clients:
        norms = updates.norm(dim=1).cpu().numpy()[trained]
        return trained[np.argsort(-norms, kind="stable")[: self.participants]]
