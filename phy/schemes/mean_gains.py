"""Each link's mean power gain, as the link measures it where no statistics are given. Kept across rounds.

A client is sounded once, when it first sends. After that its *marks*, the few resource elements that it has to itself
in each burst, keep the figure up to date at no further cost.
"""

from dataclasses import dataclass

import numpy as np

from phy.seams.sharing import Marks

SOUNDING_MARKS = 3
"""A sounding shows one draw of the fading, which is worth about this many marks."""
MOST_MARKS = 30
"""The memory of the moving average, in marks."""
UNCHANGED = 0.1
"""The channel stands still if the median mark is within this share of what its sounding showed."""
GAINS, COUNTS, PROFILES, NOISE = "mean gains", "mean gains' counts", "sounded profiles", "noise"
"""The keys of the arrays in `LinkContext.kept`. A profile is a client's sounded power on each subcarrier."""


@dataclass(frozen=True)
class MeanGains:
    """The mean gains of a network's clients, as a view of the link's kept arrays."""

    kept: dict[str, np.ndarray]

    def unknown(self, clients: np.ndarray) -> np.ndarray:
        """The places of those of `clients` that have not been sounded."""
        return (
            np.flatnonzero(self.kept[COUNTS][clients] == 0)
            if COUNTS in self.kept
            else np.arange(len(clients))
        )

    def of(self, clients: np.ndarray) -> np.ndarray:
        """The gain from each of these clients to one antenna of each AP: [clients, aps]."""
        return self.kept[GAINS][clients].clip(0)

    @property
    def noise_mw(self) -> float:
        """The noise power per subcarrier, as the latest sounding showed it."""
        return float(self.kept[NOISE])

    def take_sounding(self, clients: np.ndarray, power: np.ndarray, noise_mw: float, everyone: int) -> None:
        """Start these clients' means. power: their |h|^2 at one antenna, [clients, aps, tones]."""
        kept, (_, aps, tones) = self.kept, power.shape
        if COUNTS not in kept:
            kept |= {
                GAINS: np.zeros((everyone, aps)),
                COUNTS: np.zeros(everyone),
                PROFILES: np.zeros((everyone, tones)),
            }
        kept[GAINS][clients], kept[COUNTS][clients] = power.mean(2), SOUNDING_MARKS
        kept[PROFILES][clients], kept[NOISE] = power.sum(1), np.array(noise_mw)

    def take_marks(self, clients: np.ndarray, marks: Marks, sent: np.ndarray, present: np.ndarray) -> None:
        """Average in a burst's marks. sent: the power of each client's precoder in them. present: [aps] bool.

        A mark covers few subcarriers. So in a channel that stands still, the sounding's mean over all is left alone.
        """
        kept, energy = self.kept, marks.energy / sent[marks.owner]
        sounded = kept[PROFILES][clients[marks.owner], marks.tone]
        noise = marks.noise.sum(0) / sent[marks.owner]
        beyond_noise = abs(energy.sum(0) - sounded) - np.sqrt(2 * sounded * noise)
        if not energy.size or np.median(beyond_noise / sounded.clip(1e-300)) < UNCHANGED:
            return
        kept[COUNTS][clients] = np.minimum(kept[COUNTS][clients] + 1, MOST_MARKS)
        step = present * marks.trust(self.of(clients) * sent[:, None]) / kept[COUNTS][clients, None]
        kept[GAINS][clients] += step * (marks.mean(energy) - kept[GAINS][clients])
