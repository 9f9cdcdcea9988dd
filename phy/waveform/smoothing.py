"""LMMSE smoothing of channel estimates over the band, with each link's delay taken from its own pilots."""

import numpy as np

from phy.seams.grid import used_bins
from phy.settings import Ofdm

OVERSAMPLING = 8
WINDOWS = (1 / 8, 3 / 16, 3 / 8, 3 / 4, 2)
"""Candidate half-widths of a link's delay profile, in cyclic prefixes. The likeliest one is used."""


class Smoother:
    def __init__(self, ofdm: Ofdm) -> None:
        self._bins, self._fft_size = used_bins(ofdm), ofdm.fft_size
        lag = (self._bins[:, None] - self._bins) / ofdm.fft_size
        self._priors = []
        for window in WINDOWS:  # delays uniform in +-window give a sinc over frequency
            values, vectors = np.linalg.eigh(np.sinc(2 * window * ofdm.cyclic_prefix * lag))
            self._priors.append((values.clip(0), vectors))

    def delays(self, estimates: np.ndarray) -> np.ndarray:
        """The strongest path, in samples: [radios, antennas, inputs, tones] -> [radios, inputs]."""
        size = OVERSAMPLING * self._fft_size
        spectrum = np.zeros((*estimates.shape[:-1], size), np.complex64)
        spectrum[..., self._bins] = estimates
        peak = (abs(np.fft.ifft(spectrum)) ** 2).sum(1).argmax(-1)
        return ((peak + size // 2) % size - size // 2) / OVERSAMPLING

    def __call__(self, estimates: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """estimates: [radios, antennas, inputs, tones], each with an error of variance noise: [radios, antennas].

        Returns the smoothed estimates, and their error's variance [radios, antennas, inputs].
        """
        ramp = np.exp(-2j * np.pi * self.delays(estimates)[:, None, :, None] * self._bins / self._fft_size)
        flat, noise = estimates * ramp.conj(), noise[..., None, None]
        power = np.maximum((abs(flat) ** 2).mean(-1, keepdims=True) - noise, 0.05 * noise)
        best = np.full((len(flat), 1, flat.shape[2], 1), np.inf)
        smoothed, error = np.zeros_like(flat), np.zeros_like(power)
        for values, vectors in self._priors:
            coefficients, variance = flat @ vectors, power * values + noise
            cost = (abs(coefficients) ** 2 / variance + np.log(variance)).sum((1, 3), keepdims=True)
            shrink, better = 1 - noise / variance, cost < best
            smoothed = np.where(better, (shrink * coefficients) @ vectors.T, smoothed)
            error, best = (
                np.where(better, (shrink * noise).mean(-1, keepdims=True), error),
                np.minimum(cost, best),
            )
        return smoothed * ramp, error[..., 0]
