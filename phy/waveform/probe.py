"""What a known burst shows of one link: the delays of its paths, and the distortion of its sender's amplifier."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from phy.seams.grid import used_bins
from phy.waveform.interference import blanked
from phy.waveform.ofdm import Sync, Waveform

SAMPLES = 5120
OVER_NOISE, UNDER_PEAK = 25, 1e-4
"""A delay holds a path if its power is so many times the noise's, and at least this share of the strongest."""
MAIN_PATH = 0.03
"""The main paths have at least this share of the strongest one's power."""
TAPER, PULSE = 6, 5
"""The shape of the Kaiser window over the band, and the width that it gives to one path, over the bandwidth."""
RIDGE = 0.01
"""The regularisation of the division by the burst's spectrum, as a share of its mean power."""
CERTAIN = 5
"""Distortion counts from so many standard errors on."""


@dataclass(frozen=True)
class LinkProfile:
    """One link's power-delay profile, and what follows from it. Delays are in samples."""

    delays: np.ndarray
    """The delays that hold a path, in rising order."""
    powers: np.ndarray
    """Their powers, over the noise."""
    first: int
    last: int
    """The delays of the first and of the last main path."""
    distortion: float
    """The share of the power that is third-order distortion, or 0 if that cannot be told from noise."""
    pulse: int
    """The width of a single path."""

    def span(self, lost: float) -> int:
        """The shortest cyclic prefix that leaves at most the share `lost` of the energy outside."""
        before = np.concatenate([[0], self.powers.cumsum()]) / self.powers.sum()
        ends = np.searchsorted(before, before[:-1] + 1 - lost)
        whole = ends < len(before)
        return max(int((self.delays[ends[whole] - 1] - self.delays[whole]).min()) - self.pulse, 0)


class Probe:
    """Known OFDM symbols, whose samples are as nearly Gaussian as data's, and the analysis of their capture."""

    def __init__(self, waveform: Waveform) -> None:
        self._ofdm = waveform.ofdm
        self.symbols = waveform.known_symbols("probe", max(SAMPLES, 8 * waveform.length))
        samples = waveform.modulate(self.symbols[None], Sync(0, 0, 0))[0]
        self._samples = samples / samples.std()
        self._spectra: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def profile(self, capture: np.ndarray, start: float) -> LinkProfile | None:
        """Analyse a capture [antennas, samples] in which the burst was due at sample `start`. None if it is not there.

        The impulse response is the capture divided by the burst, in frequency.
        """
        size = fft.next_fast_len(capture.shape[1])
        burst, cubed, taper = self._spectra_of(size)
        heard, energy = fft.fft(blanked(capture), size), abs(burst) ** 2
        response = heard * burst.conj() / (energy + RIDGE * energy.mean())
        power = (abs(fft.ifft(response * taper)) ** 2).sum(0)
        power /= np.median(power) / np.log(2) + 1e-30
        paths = np.flatnonzero(power > max(OVER_NOISE, UNDER_PEAK * power.max()))
        if not paths.size:
            return None
        peaks = (power >= np.roll(power, 1)) & (power >= np.roll(power, -1))
        main = paths[peaks[paths] & (power[paths] >= MAIN_PATH * power.max())] - round(start)
        channel = fft.fft(fft.ifft(response) * np.isin(np.arange(size), paths)) * (taper > 0)
        distortion = _distortion(heard * (taper > 0), channel * burst, channel * cubed)
        pulse = round(PULSE * self._ofdm.fft_size / int(self._ofdm.tones))
        return LinkProfile(paths - round(start), power[paths], int(main[0]), int(main[-1]), distortion, pulse)

    def _spectra_of(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The spectra of the burst x and of x (|x|^2 - 2), which is uncorrelated with it, and the band's window."""
        if size not in self._spectra:
            place = fft.fftfreq(size) * self._ofdm.fft_size / used_bins(self._ofdm).max()
            taper = np.i0(TAPER * np.sqrt((1 - place**2).clip(0))) * (abs(place) < 1)
            cubed = self._samples * (abs(self._samples) ** 2 - 2)
            self._spectra[size] = fft.fft(self._samples, size), fft.fft(cubed, size), taper.astype(np.float32)
        return self._spectra[size]


def _distortion(heard: np.ndarray, linear: np.ndarray, cubic: np.ndarray) -> float:
    """Fit heard = a linear + b cubic by least squares. Returns the second term's share of the power."""
    terms = np.stack([linear.ravel(), cubic.ravel()], axis=1)
    weights = np.linalg.lstsq(terms, heard.ravel())[0]
    energies = (abs(terms * weights) ** 2).sum(0)
    noise = (abs(heard.ravel() - terms @ weights) ** 2).sum() / np.count_nonzero(linear)
    return float(energies[1] / energies.sum()) if energies[1] > CERTAIN**2 * noise else 0.0
