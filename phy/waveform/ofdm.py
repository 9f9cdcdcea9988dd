"""OFDM modulation and demodulation, on a radio whose clock and carrier are off by known amounts."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from phy.seams.grid import Hits, guard_bins, used_bins
from phy.settings import Ofdm
from phy.streams import stream
from phy.waveform.interference import find_hits

STRIDE = 128


@dataclass(frozen=True)
class Sync:
    """A burst's delay, phase and frequency offset on one radio, against the reference clock."""

    delay: float
    """The burst's start, in samples after the radio's first one."""
    phase: float
    """The phase of the radio's oscillator at the burst's start, in radians."""
    offset_hz: float
    """The offset of the radio's carrier. Its sample clock is off by the same share."""


class Waveform:
    """The OFDM modulator and demodulator for one FFT size, cyclic prefix and set of subcarriers."""

    def __init__(self, ofdm: Ofdm) -> None:
        self.ofdm, self._bins, self._guards = ofdm, used_bins(ofdm), guard_bins(ofdm)
        self.length = ofdm.fft_size + ofdm.cyclic_prefix
        """The samples in a symbol, with its cyclic prefix."""
        self._halves = [slice(half[0], half[-1] + 1) for half in np.split(self._bins % ofdm.fft_size, 2)]

    def known_symbols(self, purpose: str, samples: int) -> np.ndarray:
        """Fixed unit QPSK symbols [symbols, tones] that fill at least `samples`. Recordings rely on them."""
        quadrant = stream(0, purpose).integers(4, size=(-(-samples // self.length), len(self._bins)))
        return np.exp(0.5j * np.pi * (quadrant + 0.5)).astype(np.complex64)

    def modulate(self, grid: np.ndarray, sync: Sync, gain: float = 1.0) -> np.ndarray:
        """Turn a grid [antennas, symbols, tones] into [antennas, samples], pre-corrected by `sync`.

        A sample's mean power is the sum of the subcarriers' powers, times the square of `gain`.
        """
        size, prefix, half = self.ofdm.fft_size, self.ofdm.cyclic_prefix, len(self._bins) // 2
        ramp = self._ramp(grid.shape[1], sync.delay, sync).conj() * np.float32(gain)
        spectrum = np.zeros((*grid.shape[:2], size), np.complex64)
        for tones, bins in zip((slice(half), slice(half, None)), self._halves, strict=True):
            np.multiply(grid[..., tones], ramp[:, tones], out=spectrum[..., bins])
        body = fft.ifft(spectrum, norm="forward", overwrite_x=True)
        samples = np.concatenate([body[..., -prefix:], body], axis=2).reshape(len(grid), -1)
        if sync.offset_hz:
            samples *= self._rotation(samples.shape[1], sync).conj()
        return samples

    def derotate(self, capture: np.ndarray, sync: Sync) -> np.ndarray:
        """Undo the oscillator's frequency offset in a capture. Its phase at the burst's start stays."""
        return capture * self._rotation(capture.shape[1], sync) if sync.offset_hz else capture

    def demodulate(
        self, capture: np.ndarray, symbols: int, peak: int, sync: Sync, gain: float = 1.0
    ) -> tuple[np.ndarray, Hits]:
        """Turn a capture [antennas, samples] into a grid [antennas, symbols, tones], and find its interference.

        peak: the sample at which the strongest path starts. gain: a factor on the grid. The result's delays are
        measured from `sync.delay`, wherever the FFT window is put.
        """
        samples = self.derotate(capture, sync)
        start = self._window(samples, symbols, peak, slice(None))
        grid, hits = self._transform(samples, start, symbols)
        if hits.strong.any() and not hits.doubtful.all():  # interference hides where the prefixes repeat
            first, start = start, self._window(samples, symbols, peak, ~hits.doubtful)
            if start != first:
                grid, hits = self._transform(samples, start, symbols)
        grid *= self._ramp(symbols, sync.delay + self.ofdm.cyclic_prefix - start, sync) * np.float32(gain)
        return grid, hits

    def _transform(self, samples: np.ndarray, start: int, symbols: int) -> tuple[np.ndarray, Hits]:
        """The used subcarriers and the interference of each symbol, with the first FFT window at `start`."""
        spectrum = fft.fft(self._rows(samples, start, symbols, self.ofdm.fft_size), norm="forward")
        grid = np.concatenate([spectrum[..., bins] for bins in self._halves], axis=2)
        return grid, find_hits(grid, spectrum[..., self._guards])

    def _rows(self, samples: np.ndarray, start: int, symbols: int, width: int) -> np.ndarray:
        """A view, [antennas, symbols, width], of the same stretch of each symbol."""
        stretch = samples[:, start : start + symbols * self.length]
        return stretch.reshape(-1, symbols, self.length)[..., :width]

    def _window(self, samples: np.ndarray, symbols: int, peak: int, used: np.ndarray | slice) -> int:
        """The FFT window's start: the middle of the stretch where every sender's cyclic prefix repeats cleanly.

        used: the symbols to judge by.
        """
        heads, tails = (
            self._rows(samples, peak - 1 + shift, symbols, self.ofdm.cyclic_prefix + 2)[:, used]
            for shift in (0, self.ofdm.fft_size)
        )
        parts = (heads - tails).reshape(-1, heads.shape[2]).view(np.float32)
        mismatch = np.einsum("sp,sp->p", parts, parts).reshape(-1, 2).sum(1)
        mismatch = np.convolve(mismatch, np.ones(3), "valid")
        clean = np.flatnonzero(mismatch <= mismatch.min() * (1 + 3 / np.sqrt(len(parts))))
        return peak + int(np.ceil((clean[len(clean) // 2] + clean[(len(clean) - 1) // 2]) / 2))

    def _ramp(self, symbols: int, delay: float, sync: Sync) -> np.ndarray:
        """Phasors [symbols or 1, tones] that undo the oscillator's phase, and advance each symbol.

        The advance is `delay` samples, and what the sample clock has drifted by that symbol.
        """
        drift = sync.offset_hz / self.ofdm.carrier_hz * self.length
        turns = self._bins / self.ofdm.fft_size
        ramp = _phasors(((delay + drift / 2) * turns + sync.phase / (2 * np.pi)) % 1)
        if not drift:
            return ramp[None]
        return ramp * _phasors(np.outer(np.arange(symbols, dtype=np.float32), np.float32(drift * turns)))

    def _rotation(self, count: int, sync: Sync) -> np.ndarray:
        """The phasor by which the frequency offset has turned each of `count` samples since the burst's start.

        For speed, it is a coarse phasor for every STRIDE samples, times a fine one.
        """
        step = sync.offset_hz / self.ofdm.sample_rate_hz
        coarse = _phasors(step * (np.arange(0, count, STRIDE) - sync.delay) % 1)
        return np.outer(coarse, _phasors(step * np.arange(STRIDE) % 1)).ravel()[:count]


def _phasors(turns: np.ndarray) -> np.ndarray:
    angles, phasors = np.float32(2 * np.pi) * turns.astype(np.float32), np.empty(turns.shape, np.complex64)
    phasors.real, phasors.imag = np.cos(angles), np.sin(angles)
    return phasors
