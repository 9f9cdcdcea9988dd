"""Shortens bursts when the channel changes within them, and lengthens them again when it calms."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from phy.seams.phy import Band, Burst, Phy
from phy.settings import Direction

GROWTH = 1.1
"""Each round tries bursts this much longer, so that the link finds a channel that has calmed."""
SLACK = 2
"""A burst is left as it is unless it is this many times too long."""
ACCEPTING = "With faults.on_spoiled: accept, the link takes the damaged values, and reports their error"
ON_THE_UPLINK = "send fewer clients at once (training.participants); set uplink.scheme: fsk-vote; "


class CoherenceExceeded(Exception):
    """Raised when the channel changed well within a burst. The link cuts the payload again, into shorter bursts."""


@dataclass
class BurstLengthControl:
    """Adapts the burst length to the measured coherence time. Kept across rounds."""

    phy: Phy
    coherence: dict[Direction, float] = field(default_factory=lambda: {"uplink": np.inf, "downlink": np.inf})
    """Each direction's coherence time in OFDM symbols, as the pilots have shown. inf: bursts need not shorten."""

    def relax(self) -> None:
        """Try longer bursts, at the start of a round."""
        self.coherence = {
            each: self._if_short(each, GROWTH * symbols) for each, symbols in self.coherence.items()
        }

    def band(self, direction: Direction, payload: int) -> Band:
        """The band for a payload of so many complex symbols, with bursts as short as the coherence requires."""
        return self.phy.band(direction, payload, self.coherence[direction])

    def update_coherence(self, burst: Burst, symbols: float) -> None:
        """Take in the coherence time that a burst showed. Raises CoherenceExceeded if the burst was far too long."""
        if symbols * burst.band.tones > SLACK * burst.size:  # so slow a change is lost in this burst's noise
            return
        direction = burst.direction
        self.coherence[direction] = min(self._if_short(direction, symbols), self.coherence[direction])
        longest = self.band(direction, burst.size).max_symbols
        if longest and burst.size > SLACK * longest * burst.band.tones:
            raise CoherenceExceeded

    def halve(self, direction: Direction) -> bool:
        """Halve the coherence estimate, as the last resort for a burst that stays spoiled.

        Returns False if the channel is still, or bursts cannot shorten.
        """
        half = self.coherence[direction] / 2
        if shorter := self.phy.band(direction, 1, half).max_symbols != self.band(direction, 1).max_symbols:
            self.coherence[direction] = half
        return shorter

    def advice(self, direction: Direction) -> str:
        """Advice for the user of a link that has failed, or lost a client. Empty unless its channel changes."""
        if (symbols := self.coherence[direction]) == np.inf:
            return ""
        return (
            f"The {direction}'s channel changes within {np.ceil(symbols):.0f} symbols. Set ofdm.burst_symbols lower, "
            f"or to null so that it adapts; {ON_THE_UPLINK * (direction == 'uplink')}or raise "
            f"ofdm.subcarrier_spacing_hz. {ACCEPTING}"
        )

    def state_dict(self) -> dict[str, Tensor]:
        known = {direction: symbols for direction, symbols in self.coherence.items() if symbols < np.inf}
        return {f"coherence/{name}": torch.tensor(each, dtype=torch.float64) for name, each in known.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.coherence = {each: float(state.get(f"coherence/{each}", np.inf)) for each in self.coherence}

    def _if_short(self, direction: Direction, symbols: float) -> float:
        return symbols if SLACK * symbols < (self.phy.band(direction, 1).max_symbols or 0) else np.inf
