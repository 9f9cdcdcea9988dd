"""What a received frame shows: channels, noise, phase drift, and who was heard."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from phy.seams.phy import Band
from phy.waveform.coherence import coherent_symbols
from phy.waveform.frame import BEAM_PILOTS, Frame
from phy.waveform.smoothing import Smoother
from phy.waveform.tracking import correlate, track_phases

FADES = 8
"""In a burst of this many coherence times, a pilot that has faded does not show that its sender stopped."""
FALSE_ALARM = 1e-6
"""At most this often, an absent sender is taken to be there."""
OVERSAMPLING = 2
ECHO_SAMPLES = 4
STOP_SIGMAS = 4.5


@dataclass(frozen=True)
class FrameReading:
    """`radios` are the receiving ones; `streams` are the inputs with pilots of their own."""

    data: np.ndarray
    """[radios, antennas, data symbols, tones]"""
    channel: np.ndarray
    """[radios, antennas, streams, tones], at the pilots' instant."""
    error: np.ndarray
    """[radios, antennas, streams]"""
    noise: np.ndarray
    """[radios, antennas]"""
    turn: np.ndarray
    """[data symbols, radios, streams]: how each link's phase has moved since then."""
    heard: np.ndarray
    """[radios, streams] bool"""
    stopped: np.ndarray
    """[clients] bool: heard at first, and missing from a tracking symbol, over all radios. A sounding has none."""
    coherence: float = np.inf
    """The symbols for which one channel estimate serves."""


def read_frame(
    frame: Frame, grid: np.ndarray, amplitude: float, smoother: Smoother, radios: int, band: Band
) -> FrameReading:
    """grid: [outputs, symbols, tones]. amplitude: of the pilots, over that of a unit input."""
    by_radio = (radios, len(grid) // radios)
    head, flat = grid[:, : frame.blanks.stop].astype(complex), grid.reshape(-1)
    noise = (abs(head[:, frame.blanks]) ** 2).mean((1, 2)).reshape(by_radio)
    # A radio that gave nothing, or whose noise hides under its converter's last bit, still needs a floor.
    noise = np.maximum(noise, 1e-9 * float(np.vdot(flat, flat).real) / grid.size or 1e-20)
    pairs = frame.pilot_pairs(head).reshape(2, *by_radio, frame.streams, frame.tones) / amplitude
    pilot_noise = noise / amplitude**2
    pair_noise = pilot_noise / (BEAM_PILOTS if frame.precoded else 1)
    heard = senders_heard(pairs, pair_noise, smoother.bins, smoother.fft_size)
    if frame.precoded:
        channel, error = pairs.mean(0), pair_noise[..., None] / 2
    else:
        channel, error = smoother(pairs.mean(0), pair_noise / 2)
    rows = grid.reshape(*by_radio, *grid.shape[1:])
    data = rows[:, :, frame.data_rows]
    if not frame.data_symbols:
        return FrameReading(data, channel, error, noise, np.ones((0, *heard.shape)), heard, np.zeros(0, bool))
    tracking = rows[:, :, frame.tracking_rows].astype(complex) / amplitude
    leak = band.distortion * (abs(tracking) ** 2).mean((2, 3, 4))
    products, snr = correlate(frame, tracking, channel, pilot_noise + leak)
    others = -1 if frame.precoded else -2  # the axis that is not the clients'
    stopped = senders_stopped(abs(products).sum(others), snr.sum(others))
    # A stop can look like motion, so the others' pilots tell which it was.
    coherence = coherent_symbols(frame, tracking, channel, pilot_noise, band.drift, ~stopped | stopped.all())
    if frame.data_symbols > FADES * coherence:
        stopped = np.zeros_like(stopped)
    elif stopped.all():
        coherence = np.inf
    return FrameReading(
        data, channel, error, noise, track_phases(frame, products, snr), heard, stopped, coherence
    )


def senders_heard(pairs: np.ndarray, noise: np.ndarray, bins: np.ndarray, fft_size: int) -> np.ndarray:
    """[radios, streams] bool: whether a stream's two pilots agree by more than noise would.

    pairs: its least-squares estimates, [2, radios, antennas, streams, tones]. noise: their variance as the blanks
    show it, [radios, antennas]. bins: the subcarriers' indices.

    Only a stream's own channel is in both of its pilots. All in which they differ counts as noise, such as what
    leaks in from a strong neighbour. The agreement is summed over all delays, and also over one and over a few,
    where a weak link stands out far better.
    """
    _, radios, antennas, _, tones = pairs.shape
    differing = (np.vecdot(pairs, pairs).real.mean(0) - abs(np.vecdot(*pairs))) / tones
    whitened = pairs / np.sqrt(np.maximum(differing, noise[..., None]))[..., None]
    spectra = np.zeros((*pairs.shape[:-1], OVERSAMPLING * fft_size), np.complex64)
    spectra[..., bins] = whitened
    first, second = fft.ifft(spectra, norm="forward") / np.float32(tones**0.5)
    by_delay = (first.conj() * second).sum(1)
    resolution = max(1, round(OVERSAMPLING * fft_size / tones))
    echoes = sum((np.roll(by_delay, resolution * step, -1) for step in range(1, ECHO_SAMPLES)), by_delay)
    surprise = np.log(radios * by_delay.shape[-1] / FALSE_ALARM)

    def beyond_chance(agreement: np.ndarray, terms: int) -> np.ndarray:
        """Bernstein's bound, for a sum of so many products of independent unit Gaussians."""
        return abs(agreement) > np.sqrt(terms * surprise) + surprise / 2

    return (
        beyond_chance(np.vecdot(*whitened).sum(1), antennas * tones)
        | beyond_chance(echoes, antennas * ECHO_SAMPLES).any(-1)
        | beyond_chance(by_delay, antennas).any(-1)
    )


def senders_stopped(seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """[clients] bool: whether any tracking group holds under half of the amplitude due, by more than noise explains.

    seen: [groups, clients], and expected: [clients], as SNRs.
    """
    return ((seen < expected / 2) & (expected - seen > STOP_SIGMAS * np.sqrt(expected))).any(0)
