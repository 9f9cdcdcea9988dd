"""Between resource grids and samples, on a radio whose clock and carrier are off by known amounts."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from phy.seams.grid import used_bins
from phy.settings import Ofdm
from phy.streams import stream


@dataclass(frozen=True)
class Sync:
    """How a burst looks on one radio, against the reference clock."""

    delay: float
    """The burst's start, in samples after the radio's first one."""
    phase: float
    """Of the radio's oscillator at that start, in radians."""
    offset_hz: float
    """Of its carrier. Its sample clock is off by the same share."""


class Waveform:
    def __init__(self, ofdm: Ofdm) -> None:
        self.ofdm, self._bins = ofdm, used_bins(ofdm)
        self.length = ofdm.fft_size + ofdm.cyclic_prefix
        """Of a symbol, in samples."""

    def known_symbols(self, purpose: str, samples: int) -> np.ndarray:
        """[symbols, tones] of unit QPSK that fill at least `samples`. Recordings rely on these values."""
        quadrant = stream(0, purpose).integers(4, size=(-(-samples // self.length), len(self._bins)))
        return np.exp(0.5j * np.pi * (quadrant + 0.5)).astype(np.complex64)

    def modulate(self, grid: np.ndarray, sync: Sync) -> np.ndarray:
        """[antennas, symbols, tones] -> [antennas, samples]. Sample power is the sum over subcarriers."""
        spectrum = np.zeros((*grid.shape[:2], self.ofdm.fft_size), np.complex64)
        spectrum[..., self._bins] = grid * self._ramp(grid.shape[1], sync.delay, sync).conj()
        body = fft.ifft(spectrum, norm="forward")
        samples = np.concatenate([body[..., -self.ofdm.cyclic_prefix :], body], axis=2).reshape(len(grid), -1)
        return samples * self._rotation(samples.shape[1], sync).conj()

    def derotate(self, capture: np.ndarray, sync: Sync) -> np.ndarray:
        return capture * self._rotation(capture.shape[1], sync)

    def demodulate(self, samples: np.ndarray, symbols: int, peak: int, sync: Sync) -> np.ndarray:
        """Derotated [antennas, samples] -> [antennas, symbols, tones]. peak: where the strongest path starts.

        The result's delays are measured from `sync.delay`, wherever the FFT window is put.
        """
        start = self._window(samples, symbols, peak)
        rows = start + self.length * np.arange(symbols)[:, None] + np.arange(self.ofdm.fft_size)
        spectrum = fft.fft(samples[:, rows], norm="forward")[..., self._bins]
        return spectrum * self._ramp(symbols, sync.delay + self.ofdm.cyclic_prefix - start, sync)

    def _window(self, samples: np.ndarray, symbols: int, peak: int) -> int:
        """The middle of the stretch where every sender's cyclic prefix repeats cleanly."""
        rows = peak - 1 + self.length * np.arange(symbols)[:, None] + np.arange(self.ofdm.cyclic_prefix + 2)
        mismatch = (abs(samples[:, rows] - samples[:, rows + self.ofdm.fft_size]) ** 2).mean((0, 1))
        mismatch = np.convolve(mismatch, np.ones(3), "valid")
        clean = np.flatnonzero(mismatch <= mismatch.min() * (1 + 3 / np.sqrt(symbols * len(samples))))
        return peak + int(np.ceil(np.median(clean)))

    def _ramp(self, symbols: int, delay: float, sync: Sync) -> np.ndarray:
        """[symbols, tones]: advances each symbol by `delay` samples, and by the sample clock's drift."""
        delays = delay + sync.offset_hz / self.ofdm.carrier_hz * self.length * (np.arange(symbols) + 0.5)
        delays = delays if sync.offset_hz else delays[:1]
        return np.exp(2j * np.pi * delays[:, None] * self._bins / self.ofdm.fft_size).astype(np.complex64)

    def _rotation(self, count: int, sync: Sync) -> np.ndarray:
        elapsed_s = (np.arange(count if sync.offset_hz else 1) - sync.delay) / self.ofdm.sample_rate_hz
        angle = ((sync.phase + 2 * np.pi * sync.offset_hz * elapsed_s) % (2 * np.pi)).astype(np.float32)
        return np.cos(angle) + 1j * np.sin(angle)
