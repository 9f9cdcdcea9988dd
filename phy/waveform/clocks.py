"""Time and frequency estimation: a model of each radio's clock, the long beacon, and the search for known samples."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import fft

from phy.settings import Ofdm
from phy.waveform.ofdm import Sync, Waveform

BEACON_S = 5e-3
"""The long beacon's duration. It leaves a frequency error that two soundings can resolve without aliasing."""
SEARCH_PPM = 50
"""The largest difference between two radios' references that a beacon is searched over."""
SEARCH_SAMPLES, SEARCH_TRIES = 480, 4
"""The long beacon is detected by so many samples at its start, or by later stretches if interference hides those."""
FOUND = 25
"""The detection threshold. A correlation scores about 1 by chance, and the template's length if perfect."""
CERTAIN = 100
"""A correlation that scores above this ends the search over frequency offsets."""


@dataclass(frozen=True)
class Track:
    """A radio's clock and oscillator, as straight lines through their values at a reference tick."""

    ofdm: Ofdm
    tick: int = 0
    ahead: float = 0.0
    """How far the radio's clock is ahead of the reference clock, in ticks."""
    phase: float = 0.0
    """The oscillator's phase, in radians."""
    offset_hz: float = 0.0

    def at(self, tick: int) -> "Track":
        """The same clock, extrapolated to another reference tick."""
        cycles = self.offset_hz * (tick - self.tick) / self.ofdm.sample_rate_hz
        ahead = self.ahead + cycles * self.ofdm.sample_rate_hz / self.ofdm.carrier_hz
        return replace(self, tick=tick, ahead=ahead, phase=(self.phase + 2 * np.pi * cycles) % (2 * np.pi))

    def shifted(self, tick: int, samples: float, hz: float) -> "Track":
        """The clock with a time and a frequency correction added from `tick` on, with no jump in phase."""
        now = self.at(tick)
        return replace(now, ahead=now.ahead + samples, offset_hz=now.offset_hz + hz)

    def place(self, tick: int, early: int = 0) -> tuple[int, Sync]:
        """Convert a reference tick to the radio's own whole tick, less `early` samples.

        Also returns the delay, phase and frequency offset that remain for the modem to correct.
        """
        now = self.at(tick)
        whole = round(now.ahead)
        return tick + whole - early, Sync(early + now.ahead - whole, now.phase, now.offset_hz)


@dataclass(frozen=True)
class BeaconEstimate:
    """A listener's time and frequency offset, as measured on one long beacon."""

    samples: float
    """How late the beacon came, in samples."""
    hz: float
    """How much faster the listener's oscillator is than the sender's."""
    quality: float
    """The peak over the mean of the spectrum that gave `hz`. A stronger link has a higher one."""


class LongBeacon:
    """The known OFDM symbols from which a listener estimates its time and frequency offset."""

    def __init__(self, waveform: Waveform, symbols: np.ndarray | None = None) -> None:
        """symbols: other known symbols [symbols, tones], to search for in the same way."""
        self.waveform = waveform
        samples = max(BEACON_S * waveform.ofdm.sample_rate_hz, 8 * waveform.length, 2 * SEARCH_SAMPLES)
        self.symbols = waveform.known_symbols("beacon", int(samples)) if symbols is None else symbols
        self._samples = waveform.modulate(self.symbols[None], Sync(0, 0, 0))[0]

    def find(self, capture: np.ndarray, sync: Sync, reach: float = 0.0) -> BeaconEstimate | None:
        """Search a capture [antennas, samples] for the beacon, after correcting by `sync`. None if it is not there.

        reach: the largest frequency offset to try, as a share of the sample rate. By default it is SEARCH_PPM.
        """
        waveform, ofdm = self.waveform, self.waveform.ofdm
        samples, length = waveform.derotate(capture, sync), len(self._samples)
        reach = reach or min(SEARCH_PPM * 1e-6 * ofdm.carrier_hz / ofdm.sample_rate_hz, 0.1)
        span = samples.shape[1] + SEARCH_SAMPLES - length - waveform.length
        for skip in np.linspace(0, length - SEARCH_SAMPLES, SEARCH_TRIES, dtype=int):
            template = self._samples[skip : skip + SEARCH_SAMPLES]
            if found := locate(samples[:, skip : skip + span], template, reach):
                break
        else:
            return None
        peak = found[0]
        # With the beacon's own modulation taken off, a tone at minus the offset is left.
        size = fft.next_fast_len(4 * length)
        tone = (abs(fft.fft(samples[:, peak : peak + length] * self._samples.conj(), size)) ** 2).sum(0)
        if not tone.max() > FOUND * tone.mean():  # the stretch matched by chance
            return None
        hz = -float(fft.fftfreq(size, 1 / ofdm.sample_rate_hz)[tone.argmax()])
        # That is a fraction of a turn from the truth; the subcarriers' phases from symbol to symbol give the rest.
        coarse = replace(sync, offset_hz=sync.offset_hz + hz)
        grid, hits = waveform.demodulate(capture, len(self.symbols), peak, coarse)
        clean = np.flatnonzero(~hits.strong)
        channel = (grid * self.symbols.conj())[:, clean]
        phases = np.angle((channel * channel.mean(1, keepdims=True).conj()).sum((0, 2)))
        slope = np.polyfit(clean, np.unwrap(phases), 1)[0]
        return BeaconEstimate(
            peak - sync.delay,
            hz - float(slope) / (2 * np.pi * ofdm.symbol_s),
            float(tone.max() / tone.mean()),
        )


def locate(samples: np.ndarray, template: np.ndarray, reach: float = 0.0) -> tuple[int, float] | None:
    """Where `template` starts in [antennas, samples], and the match's score; None if it could be chance.

    reach: the largest frequency offset to try, in cycles a sample. Small ones are tried first.
    """
    length, size = len(template), fft.next_fast_len(samples.shape[1])
    spectrum, pattern = fft.fft(samples, size), fft.fft(template, size).conj()
    total = np.concatenate([[0], (abs(samples) ** 2).sum(0).cumsum(dtype=float)])
    # Each match is judged against the energy under it, so that strong data cannot outshine a weak preamble.
    chance = (total[length:] - total[:-length] + 1e-9 * total[-1] + 1e-30) * np.mean(abs(template) ** 2)
    step = max(1, size // (2 * length))
    steps, best = int(np.ceil(reach * size / step)), (0, 0.0)
    for shift in sorted(range(-steps, steps + 1), key=abs):
        correlation = fft.ifft(spectrum * np.roll(pattern, step * shift))[:, : len(chance)]
        score = (abs(correlation) ** 2).sum(0) / chance
        if score.max() > best[1]:
            best = (max(1, int(score.argmax())), float(score.max()))
        if best[1] > CERTAIN:
            break
    return best if best[1] > FOUND else None
