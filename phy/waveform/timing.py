"""How long a burst may be, and how closely bursts follow each other, given the oscillators, channel and hosts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from phy.seams.phy import Band
from phy.settings import Direction, Ofdm

CHECKS = 64
"""The most check values in a burst: known values by which the receiver notices that it was spoiled."""
BURST_S = 20.48e-3
"""The usual duration of a burst's data. A channel that people walk through holds about this long.

Bursts are made one turnaround longer, to make up for the pause between them.
"""
SHORTEST, LONGEST = 32, 4096
BUDGET_RAD2: dict[Direction, float] = {"uplink": 6e-3, "downlink": 2.5e-2}
"""The variance of a sender's phase that is allowed in the middle of a burst.

On the downlink, each burst's own pilots take out all that built up before it.
"""
TRACKING_PERIOD, TRACKING_RAD2 = 16, 3e-4
SHORTEST_IN_MOTION, TRACKED_IN_MOTION = 8, 4
"""In a changing channel, a burst's fewest data symbols, and the tracking symbols that measure the change."""


@dataclass(frozen=True)
class TimingBudget:
    """The hosts' latencies and the oscillators' phase noise, from which a burst's length and pilots are planned."""

    turnaround_s: float = 0.0
    """The time from a radio's last captured sample to its first sent one."""
    round_trip_s: float = 0.0
    """The time from the end of a capture to the start of a burst that was planned from it."""
    pipelined: bool = False
    """Whether bursts are ordered ahead, to fill the round trip."""
    phase_walk: float = 0.0
    """The random walk of a free oscillator's phase, in rad^2 / s."""
    frequency_walk: float = 0.0
    """The random walk of a free oscillator's frequency, in rad^2 / s^3."""
    distortion: float = 0.0
    """The share of a signal's power that two radios' mixers turn into error."""
    duplex: bool = False
    """Whether any device holds both a client and an AP."""

    def phase_variance(self, age_s: np.ndarray) -> np.ndarray:
        """The variance of a sender's phase error `age_s` after the last beacon that it followed, in rad^2."""
        rate = np.sqrt(self.phase_walk * self.frequency_walk) + self.frequency_walk * age_s / 3
        return self.phase_walk * age_s + rate * age_s**2 + self.frequency_walk * age_s**3 / 3

    def band(self, ofdm: Ofdm, direction: Direction, coherence: float = np.inf, senders: int = 1) -> Band:
        """Choose the burst length and tracking period that the oscillators and the channel's coherence allow.

        Values that `ofdm` sets are kept. Motion never shortens the data below one symbol a sender, since the first
        pilots take two symbols a sender anyway.
        """
        serves = max(coherence, SHORTEST_IN_MOTION, senders)
        usual = np.clip(round((BURST_S + self.turnaround_s) / ofdm.symbol_s), SHORTEST, LONGEST)
        longest = ofdm.burst_symbols or int(min(usual, serves))
        lengths = np.arange(SHORTEST, longest + 1)
        holds = self.phase_variance(self.turnaround_s + lengths * ofdm.symbol_s / 2) <= BUDGET_RAD2[direction]
        coherent = ofdm.burst_symbols or int(lengths[holds].max(initial=min(SHORTEST, longest)))
        # Between two tracking symbols T apart, a link's walk strays from the straight line by 2 q T / 6.
        fits = 3 * TRACKING_RAD2 / (self.phase_walk * ofdm.symbol_s) if self.phase_walk else np.inf
        period = ofdm.tracking_period or int(
            np.clip(min(fits, serves / TRACKED_IN_MOTION), 2, TRACKING_PERIOD)
        )
        checks = min(CHECKS, int(ofdm.tones) * coherent // 2)
        end_s = self.turnaround_s + np.array(coherent * ofdm.symbol_s)
        frame: dict[str, Any] = {
            "tracking_period": period,
            "merges": not ofdm.tracking_period,
            "distortion": self.distortion,
            "drift": float(self.phase_variance(end_s)) if direction == "downlink" else 0.0,
        }
        return Band(
            int(ofdm.tones), 1, ofdm.symbol_s, longest, coherent, checks, fast_scrambler=True, **frame
        )
