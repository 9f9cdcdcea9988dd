"""The times at which another system, such as Wi-Fi, sends on the simulated air."""

from dataclasses import dataclass

import numpy as np

from phy.streams import stream
from sim_backend.settings import Interference

SLOTS_A_DRAW = 4096


@dataclass(frozen=True)
class Interferer:
    """An interferer that sends in slots of one burst's length. Each slot is busy with the probability `share`."""

    settings: Interference
    sample_rate_hz: float
    key: tuple[int, int]
    """The seed and the round, which fix its bursts."""

    def bursts(self, start: int, count: int) -> list[slice]:
        """The stretches with interference among `count` samples, from sample `start` of the true time."""
        if not self.settings.share:
            return []
        length = max(1, round(self.settings.burst_s * self.sample_rate_hz))
        first, last = start // length, (start + count - 1) // length
        draws = [
            stream(self.key[0], "interference", self.key[1], str(draw)).random(SLOTS_A_DRAW)
            for draw in range(first // SLOTS_A_DRAW, last // SLOTS_A_DRAW + 1)
        ]
        busy = np.concatenate(draws)[first % SLOTS_A_DRAW :][: last - first + 1] < self.settings.share
        edges = np.flatnonzero(np.diff(busy, prepend=False, append=False))
        spans = ((first + edges) * length - start).clip(0, count).reshape(-1, 2)
        return [slice(*span) for span in spans.tolist()]
