"""Phase tracking at a sender: it follows a short beacon's phase, and rotates its bursts by it. Needs numpy alone.

A beacon shows its sender's phase less the radio's, D. The radio's burst carries the opposite, so multiplying it by
exp(jD) makes it arrive as if both shared one oscillator. The chains are not reciprocal, so only the change since the
first beacon counts. D and its rate are the two states of a Kalman filter, which also bridges a missed beacon.
"""

import numpy as np

from phy.seams.air import BeaconWatch

FOUND = 20
"""The detection threshold. A correlation scores about 1 by chance, and the beacon's length if perfect."""
TAPS = np.arange(-16, 17)
"""The delays around the strongest one that are compared from beacon to beacon."""
UNLIKE = 1.0
"""The largest ratio of unexplained to explained energy between two beacons' impulse responses."""
DISTURBED = 2
"""A beacon whose clarity is under the last one's by this factor was hit by interference, and is not used.

Its clarity is its score over all TAPS. That does not depend on the link's gain, while it is well over the noise.
"""
FIRST_RATE = 2e-4
"""The standard deviation of the phase's rate before the second beacon, in rad a tick."""
MAX_RATE = 2e-3 * np.pi
"""The largest rate correction: a thousandth of the sample rate, so that no beacon moves a burst out of its band."""
AMBIGUOUS_RAD2 = 0.3
"""With this much phase variance between two beacons, whole turns may have passed unseen."""


class Follower:
    """A Kalman filter for the phase and the frequency of one source's short beacons."""

    def __init__(self) -> None:
        self._response: np.ndarray | None = None
        self._tick = self._clarity = 0.0
        self._delay = 0
        self._beacons = 0  # used since the filter started

    def watch(self, order: BeaconWatch, capture: np.ndarray) -> bool:
        """Update the filter from a capture [antennas, count]. Returns whether it held a usable beacon."""
        if order.fresh:
            self._response = None
        response = _correlated(capture, order.pattern)
        power, weights = (abs(response) ** 2).sum(0), abs(order.pattern) ** 2
        # Each delay is judged against the energy under the beacon, so that interference beside it does no harm.
        under = _correlated((abs(capture) ** 2).sum(0, dtype=float), weights > 0).real
        chance = (under + 1e-6 * under.max()) * weights.sum() / max(1, np.count_nonzero(weights)) + 1e-300
        delay = int((power / chance).argmax())
        if not power[delay] > FOUND * chance[delay]:
            return False
        tick = order.tick + float(weights @ np.arange(order.count) / weights.sum())
        clarity = float(power[(delay + TAPS) % order.count].sum() / chance[delay])
        if self._response is not None and DISTURBED * clarity < self._clarity:
            return False
        if self._response is None or self._response.shape != response.shape:
            self._start(0.0)
        else:
            taps = (self._delay + TAPS) % order.count
            now, before = response[:, taps], self._response[:, taps]
            overlap = np.vdot(before, now)
            unlike = (
                np.vdot(now, now).real * np.vdot(before, before).real / max(abs(overlap) ** 2, 1e-300) - 1
            )
            if self._beacons == 1 and clarity > DISTURBED * self._clarity:
                # The first beacon was hit, and is too rough to give a rate.
                self._start(float(np.angle(overlap)))
            elif unlike < UNLIKE:
                self._measured += float(np.angle(overlap))
                self._update(tick - self._tick, order.wander, max(unlike, 0) / (4 * now.size) + 1e-9)
            else:
                return False
        self._response, self._delay, self._tick, self._clarity = response, delay, tick, clarity
        self._beacons += 1
        return True

    def line(self, tick: int) -> tuple[float, float]:
        """The correction for a burst at `tick`: its phase in radians, and its rate in rad a tick."""
        if self._response is None:
            return 0.0, 0.0
        phase, rate = self._state[0], float(np.clip(self._state[1], -MAX_RATE, MAX_RATE))
        return float((phase + rate * (tick - self._tick)) % (2 * np.pi)), rate

    def turned(self, tick: int, samples: np.ndarray) -> np.ndarray:
        """Rotate samples [antennas, count] that start at `tick` by the tracked phase. They may pass full scale."""
        phase, rate = self.line(tick)
        angles = np.float32(phase) + np.float32(rate) * np.arange(samples.shape[1], dtype=np.float32)
        return samples * (np.cos(angles) + 1j * np.sin(angles))

    def _start(self, phase: float) -> None:
        """Start the filter at this phase, with its rate unknown."""
        self._measured, self._state, self._beacons = phase, np.array([phase, 0.0]), 0
        self._covariance = np.diag([0, FIRST_RATE**2])

    def _update(self, ticks: float, wander: tuple[float, float], noise: float) -> None:
        step = np.array([[1, ticks], [0, 1]])
        process = wander[1] * np.array([[ticks**3 / 3, ticks**2 / 2], [ticks**2 / 2, ticks]])
        process[0, 0] += wander[0] * ticks
        state, covariance = step @ self._state, step @ self._covariance @ step.T + process
        if process[0, 0] > AMBIGUOUS_RAD2:  # the beacon then gives the phase, and says nothing of the rate
            covariance[0, 1] = covariance[1, 0] = 0
        surprise = (self._measured - state[0] + np.pi) % (2 * np.pi) - np.pi
        gain = covariance[0] / (covariance[0, 0] + noise)
        self._state, self._covariance = state + gain * surprise, covariance - np.outer(gain, covariance[0])


def _correlated(signal: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """The cyclic correlation of a signal [..., count] with a pattern [count], at each delay."""
    return np.fft.ifft(np.fft.fft(signal) * np.fft.fft(pattern).conj())
