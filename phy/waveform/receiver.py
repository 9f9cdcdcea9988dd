"""Estimates from one received frame: the channels, the noise, the phase drift, and which senders were heard."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from phy.seams.phy import Band
from phy.waveform.coherence import coherent_symbols
from phy.waveform.frame import BEAM_PILOTS, Frame
from phy.waveform.smoothing import Smoother
from phy.waveform.tracking import correlate, track_phases

FADES = 8
"""In a burst longer than this many coherence times, a weak tracking pilot is taken for a fade, and not a stop."""
FALSE_ALARM = 1e-6
"""The largest probability that an absent sender is detected."""
OVERSAMPLING = 2
ECHO_SAMPLES = 4
STOP_SIGMAS = 4.5


@dataclass(frozen=True)
class FrameReading:
    """A frame's data, with the estimates from its pilots.

    `radios` are the receiving radios, and `streams` the inputs that have pilots of their own.
    """

    data: np.ndarray
    """The received data: [radios, antennas, data symbols, tones]."""
    channel: np.ndarray
    """The channel estimate at the pilots' instant: [radios, antennas, streams, tones]."""
    error: np.ndarray
    """The variance of the channel estimate's error: [radios, antennas, streams]."""
    noise: np.ndarray
    """The noise power per subcarrier, in mW: [radios, antennas]."""
    turn: np.ndarray
    """Each link's phase change since the pilots, as unit phasors: [data symbols, radios, streams]."""
    heard: np.ndarray
    """Whether each stream's pilots were detected: [radios, streams]."""
    stopped: np.ndarray
    """Whether each client's signal is missing from a tracking symbol: [clients]. Empty for a sounding."""
    coherence: float = np.inf
    """The coherence time in OFDM symbols, for which one channel estimate serves."""


def read_frame(
    frame: Frame, grid: np.ndarray, amplitude: float, smoother: Smoother, radios: int, band: Band
) -> FrameReading:
    """Estimate the noise, the channels and the phase drift from a received frame's pilots.

    grid: [outputs, symbols, tones]. amplitude: the pilots' amplitude over that of a unit input.
    """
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
    """Detect each stream at each radio, by whether its two pilots agree more than noise would: [radios, streams].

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
    """Detect the clients whose signal broke off during the burst: [clients] bool.

    In one of its tracking groups, such a client has under half of the expected amplitude, by more than noise
    explains. seen: [groups, clients], and expected: [clients], as SNRs.
    """
    return ((seen < expected / 2) & (expected - seen > STOP_SIGMAS * np.sqrt(expected))).any(0)
