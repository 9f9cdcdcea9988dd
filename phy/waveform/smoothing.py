"""MMSE smoothing of channel estimates over the band, with each link's delay and level taken from its own pilots."""

import numpy as np
from scipy import fft
from scipy.special import gammainccinv, softmax

from phy.seams.grid import used_bins
from phy.settings import Ofdm

OVERSAMPLING = 8
WINDOWS = (1 / 32, 1 / 8, 3 / 16, 3 / 8, 3 / 4, 2)
"""Candidate half-widths of a link's delay profile, in cyclic prefixes."""
LEVELS = np.logspace(-4, 10, 57)
"""Candidate SNRs of a link's pilots, on one subcarrier."""
FALSE_PEAK = 1e-3
"""How often noise alone is taken for a link's strongest path."""


class Smoother:
    """The posterior mean of a channel given its pilots, over all candidates for its delay spread and level.

    The likeliest candidate alone would fit the noise. A weak link would then seem stronger than it is, and its client
    would get less than its weight.
    """

    def __init__(self, ofdm: Ofdm) -> None:
        self.bins, self.fft_size = used_bins(ofdm), ofdm.fft_size
        lag = (self.bins[:, None] - self.bins) / ofdm.fft_size
        # Delays that are uniform within a window give a sinc over frequency.
        values, self._vectors = np.linalg.eigh(
            [np.sinc(2 * each * ofdm.cyclic_prefix * lag) for each in WINDOWS]
        )
        snr = LEVELS[:, None] * values.clip(0)[:, None]
        self._shrink, self._penalty = snr / (1 + snr), np.log1p(snr).sum(2)
        """Each candidate's Wiener gains [windows, levels, eigenvectors], and its log-determinant [windows, levels]."""

    def delays(self, estimates: np.ndarray) -> np.ndarray:
        """Each link's strongest path's delay, in samples: [radios, antennas, inputs, tones] -> [radios, inputs]."""
        return self._strongest(self._profile(estimates))

    def __call__(self, estimates: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Smooth least-squares estimates [radios, antennas, inputs, tones] over the band.

        noise: their error's variance, [radios, antennas, inputs]. Returns the smoothed estimates, and their
        error's variance in the same shape.
        """
        deviation = np.sqrt(noise)[..., None]
        whitened = estimates / deviation
        ramp = np.exp(-2j * np.pi * self._centres(whitened)[:, None, :, None] * self.bins / self.fft_size)
        flat = whitened * ramp.conj()
        coefficients = [flat @ vectors for vectors in self._vectors]
        energy = np.stack([(abs(each) ** 2).sum(1) for each in coefficients])
        evidence = energy @ self._shrink.mT[:, None] - flat.shape[1] * self._penalty[:, None, None]
        shrinks = (softmax(evidence, axis=(0, 3)) @ self._shrink[:, None])[:, :, None]
        smoothed = sum(
            (shrink * each) @ vectors.T
            for shrink, each, vectors in zip(shrinks, coefficients, self._vectors, strict=True)
        )
        return smoothed * ramp * deviation, shrinks.sum(0).mean(-1) * noise

    def _centres(self, whitened: np.ndarray) -> np.ndarray:
        """The delay of each link's strongest path, or that of the radio's other links if noise hides it."""
        profile = self._profile(whitened)
        peak = profile.max(-1, keepdims=True)
        clear = peak[..., 0] > gammainccinv(whitened.shape[1], FALSE_PEAK / self.fft_size)
        usual = (profile / peak.clip(1e-30) * clear[..., None]).sum(1, keepdims=True)
        return np.where(clear, self._strongest(profile), self._strongest(usual))

    def _profile(self, estimates: np.ndarray) -> np.ndarray:
        """The power at each delay, summed over a radio's antennas: [radios, inputs, delays]."""
        spectrum = np.zeros((*estimates.shape[:-1], OVERSAMPLING * self.fft_size), np.complex64)
        spectrum[..., self.bins] = estimates
        return (abs(fft.ifft(spectrum, norm="forward")) ** 2).sum(1) / len(self.bins)

    def _strongest(self, profile: np.ndarray) -> np.ndarray:
        size = profile.shape[-1]
        return ((profile.argmax(-1) + size // 2) % size - size // 2) / OVERSAMPLING
