"""A radio's reference: when its ticks fall, and where its carrier's phase stands."""

import math
from fractions import Fraction

import numpy as np

from phy.settings import Ofdm
from sim_backend.settings import Oscillator

KNOT_TICKS = 128
SLOWEST_HZ = 0.01
TONES_PER_OCTAVE = 4


class Reference:
    """Stateless, so that any tick costs the same, in any order. Large times are exact fractions.

    The two random walks are one sum of sinusoids with Gaussian amplitudes and the phase spectrum
    (phase_walk^2 / f^2 + frequency_walk^2 / f^4) / (2 pi^2). They level off beyond 1 / SLOWEST_HZ.
    """

    def __init__(
        self, figures: Oscillator, ofdm: Ofdm, timing_samples: float, free: bool, rng: np.random.Generator
    ) -> None:
        """free: no PPS holds the time, so the sample clock runs off with the carrier."""
        self._rate_hz = ofdm.sample_rate_hz
        error, drift_deg_s, offset_s = rng.uniform(-1, 1, 3) * (
            figures.frequency_offset_ppm * 1e-6,
            figures.drift_deg_s,
            figures.clock_offset_s,
        )
        self.period = Fraction(1 / (1 + error) if free else 1)
        """Of a tick, in nominal samples."""
        self._late = Fraction(timing_samples + offset_s * self._rate_hz)
        self._offset_hz = error * ofdm.carrier_hz + drift_deg_s / 360
        self._turns_per_tick = Fraction(self._offset_hz / self._rate_hz) * self.period

        count = math.ceil(TONES_PER_OCTAVE * math.log2(self._rate_hz / KNOT_TICKS / 2 / SLOWEST_HZ))
        hz = SLOWEST_HZ * 2 ** ((np.arange(count) + rng.random(count)) / TONES_PER_OCTAVE)
        walk_turns = figures.phase_walk_deg_sqrt_s / 360
        spectrum = walk_turns**2 / hz**2 + (figures.frequency_walk_hz_sqrt_s / (2 * np.pi)) ** 2 / hz**4
        variance = spectrum / (2 * np.pi**2) * hz * math.log(2) / TONES_PER_OCTAVE
        self._wander_hz, self._wander_turns = hz, rng.rayleigh(np.sqrt(variance))
        self._wander_phases = rng.uniform(0, 2 * np.pi, count)

    def time_of(self, tick: int) -> Fraction:
        """True time, in nominal samples."""
        return tick * self.period + self._late

    def tick_at(self, time: Fraction) -> Fraction:
        return (time - self._late) / self.period

    def turns(self, tick: int, count: int) -> np.ndarray:
        """[count]: the carrier's phase against a perfect one, in turns."""
        first, skipped = divmod(tick, KNOT_TICKS)
        knots = np.arange((skipped + count) // KNOT_TICKS + 2) * KNOT_TICKS
        steady = float(first * KNOT_TICKS * self._turns_per_tick % 1) + float(self._turns_per_tick) * knots
        wander = np.cos(self._angles(first * KNOT_TICKS + knots[:, None])) @ self._wander_turns
        return np.interp(np.arange(skipped, skipped + count), knots, steady + wander)

    def frequency_hz(self, tick: int) -> float:
        """The carrier's error, averaged over the 10 ms around `tick`."""
        slopes = -2 * np.pi * self._wander_hz * self._wander_turns * np.sinc(0.01 * self._wander_hz)
        return float(self._offset_hz + np.sin(self._angles(tick)) @ slopes)

    def _angles(self, ticks: np.ndarray | int) -> np.ndarray:
        return 2 * np.pi * self._wander_hz * (ticks / self._rate_hz) + self._wander_phases
