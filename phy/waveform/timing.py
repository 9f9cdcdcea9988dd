"""How long a burst may be, and how closely bursts follow each other, given the oscillators, channel and hosts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from phy.seams.phy import Band
from phy.settings import Direction, Ofdm

CHECKS = 64
BURST_S = 20.48e-3
"""Of data: a channel that people walk through holds about this long. A turnaround more makes up for the pause."""
SHORTEST, LONGEST = 32, 4096
BUDGET_RAD2: dict[Direction, float] = {"uplink": 6e-3, "downlink": 2.5e-2}
"""The variance of a sender's phase that is allowed in the middle of a burst. On the downlink each burst's own
pilots take out all that built up before it."""
TRACKING_PERIOD, TRACKING_RAD2 = 16, 3e-4
SHORTEST_IN_MOTION, TRACKED_IN_MOTION = 8, 4
"""The data symbols of a burst in a channel that changes, and its tracking symbols, which measure the change."""


@dataclass(frozen=True)
class TimingBudget:
    turnaround_s: float = 0.0
    round_trip_s: float = 0.0
    """From the end of a capture to the start of a burst that was planned from it."""
    pipelined: bool = False
    """Bursts are ordered ahead, to fill that time."""
    phase_walk: float = 0.0
    """Of one oscillator that no cable holds, in rad^2 / s."""
    frequency_walk: float = 0.0
    """The same, in rad^2 / s^3."""
    distortion: float = 0.0
    """The share of a signal's power that two radios' mixers turn into error."""

    def phase_variance(self, age_s: np.ndarray) -> np.ndarray:
        """Of a radio that follows beacons, so long after the last one. Its rate is known only so well."""
        rate = np.sqrt(self.phase_walk * self.frequency_walk) + self.frequency_walk * age_s / 3
        return self.phase_walk * age_s + rate * age_s**2 + self.frequency_walk * age_s**3 / 3

    def band(self, ofdm: Ofdm, direction: Direction, coherence: float = np.inf, senders: int = 1) -> Band:
        """What `ofdm` sets stands. The rest is as long as the oscillators and the channel's coherence allow.

        The first pilots take two symbols a sender, so data that is shorter than one a sender gains little more.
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
