"""A radio's reference: when its ticks fall, and where its carrier's phase stands."""

import math

import numpy as np

from phy.settings import Ofdm
from sim_backend.settings import Oscillator
from sim_backend.waveform.kernels import KNOT_TICKS, sum_of_cosines

SLOWEST_HZ = 0.01
TONES_PER_OCTAVE = 4


class Reference:
    """Stateless, so that any tick costs the same, in any order.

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
        self.stretch = float(-error / (1 + error)) if free else 0.0
        """How much longer a tick is than a nominal sample, in samples."""
        self._late = float(timing_samples + offset_s * self._rate_hz)
        self._offset_hz = float(error * ofdm.carrier_hz + drift_deg_s / 360)
        self._turns_per_knot = self._offset_hz / self._rate_hz * (1 + self.stretch) * KNOT_TICKS

        count = max(1, math.ceil(TONES_PER_OCTAVE * math.log2(self._rate_hz / KNOT_TICKS / 2 / SLOWEST_HZ)))
        hz = SLOWEST_HZ * 2 ** ((np.arange(count) + rng.random(count)) / TONES_PER_OCTAVE)
        walk_turns = figures.phase_walk_deg_sqrt_s / 360
        spectrum = walk_turns**2 / hz**2 + (figures.frequency_walk_hz_sqrt_s / (2 * np.pi)) ** 2 / hz**4
        variance = spectrum / (2 * np.pi**2) * hz * math.log(2) / TONES_PER_OCTAVE
        self._wander_hz, self._wander_turns = hz, rng.rayleigh(np.sqrt(variance))
        self._wander_phases = rng.uniform(0, 2 * np.pi, count)

    def late(self, tick: int) -> float:
        """The true time of `tick` is tick + late(tick) nominal samples."""
        return self._late + tick * self.stretch

    def turns(self, tick: int, count: int) -> np.ndarray:
        """The carrier's phase against a perfect one, at the multiples of KNOT_TICKS that span these ticks."""
        first, skipped = divmod(tick, KNOT_TICKS)
        knots = (skipped + count) // KNOT_TICKS + 2
        numerator, denominator = self._turns_per_knot.as_integer_ratio()  # a float product fails at GPS times
        turns = first * numerator % denominator / denominator + self._turns_per_knot * np.arange(knots)
        steps = 2 * np.pi * KNOT_TICKS / self._rate_hz * self._wander_hz
        sum_of_cosines(self._wander_turns, self._angles(first * KNOT_TICKS), steps, turns)
        return turns

    def frequency_hz(self, tick: int) -> float:
        """The carrier's error, averaged over the 10 ms around `tick`."""
        slopes = -2 * np.pi * self._wander_hz * self._wander_turns * np.sinc(0.01 * self._wander_hz)
        return float(self._offset_hz + np.sin(self._angles(tick)) @ slopes)

    def _angles(self, tick: int) -> np.ndarray:
        return 2 * np.pi * tick / self._rate_hz * self._wander_hz + self._wander_phases
