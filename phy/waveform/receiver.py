"""Estimates from one received frame: the channels, the noise, the phase drift, and which senders were heard."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from phy.seams.grid import Hits
from phy.seams.phy import Band
from phy.waveform.coherence import coherent_symbols
from phy.waveform.frame import Frame
from phy.waveform.interference import pilot_interference, spoiled_data
from phy.waveform.smoothing import Smoother
from phy.waveform.tracking import bridge, correlate, track_phases

FADES = 8
"""In a burst longer than this many coherence times, a weak tracking pilot is taken for a fade, and not a stop."""
FALSE_ALARM = 1e-6
"""The largest probability that an absent sender is detected."""
OVERSAMPLING = 2
ECHO_SAMPLES = 4
STOP_SIGMAS = 4.5
SHARED_DRIFT = 0.01
"""The change of a shared pilot within a burst that is borne. Its clients' oscillators each add to it."""
LONE_PILOT_RISE = 3
"""The factor over the noise at which a single pilot shows its sender."""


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
    lost: np.ndarray
    """Which data symbols interference spoiled: [radios, data symbols]."""
    coherence: float = np.inf
    """The coherence time in OFDM symbols, for which one channel estimate serves."""


def read_frame(
    frame: Frame, grid: np.ndarray, hits: Hits, amplitude: float, smoother: Smoother, band: Band
) -> FrameReading:
    """Estimate the noise, the channels and the phase drift from those of a frame's pilots that interference spared.

    grid: [outputs, symbols, tones]. hits: [radios, symbols]. amplitude: the pilots' over that of a unit input.
    """
    rows = grid.reshape(len(hits.power), -1, *grid.shape[1:])
    noise = _noise(frame, rows, hits)
    pairs, variances = _pilot_pairs(frame, rows, noise, hits)
    pairs, variances = pairs / amplitude, variances / amplitude**2
    variance = 1 / (1 / variances).sum(0)
    estimates = (pairs * (variance / variances)[..., None]).sum(0)
    channel, error = (estimates, variance) if frame.precoded else smoother(estimates, variance)
    heard = senders_heard(pairs, variances, smoother.bins, smoother.fft_size)
    # Where one of the two pilots is drowned, they cannot agree. The other one's energy must then show the sender.
    halved = np.any(hits.raised[:, frame.pilot_rows].all(2), 1)
    heard |= halved & (((abs(estimates) ** 2).mean(3) / variance).mean(1) > LONE_PILOT_RISE)
    data = rows[:, :, frame.data_rows]
    if not frame.data_symbols:
        turn, lost = np.ones((0, *heard.shape)), np.zeros((len(rows), 0), bool)
        return FrameReading(data, channel, error, noise, turn, heard, np.zeros(0, bool), lost)
    tracking = rows[:, :, frame.tracking_rows].astype(complex) / amplitude
    usable, tracked = _usable_groups(frame, hits)
    leak = band.distortion * mean_where((abs(tracking) ** 2).mean((3, 4)), usable)
    pilot_noise = noise / amplitude**2
    products, snr = correlate(frame, tracking, channel, pilot_noise + leak)
    products = bridge(frame, products, snr, usable)
    others = -1 if frame.is_broadcast else -2  # the axis that is not the clients'
    stopped = senders_stopped(abs(products).sum(others), snr.sum(others))
    # A stop can look like motion, so the others' pilots tell which it was.
    clean = np.logical_not(hits.doubtful[:, frame.tracking_rows].any((0, 2)))
    coherence = coherent_symbols(
        frame,
        tracking,
        channel,
        pilot_noise,
        band.drift + SHARED_DRIFT * bool(frame.marks),
        ~stopped | stopped.all(),
        clean,
    )
    if frame.data_symbols > FADES * coherence:
        stopped = np.zeros_like(stopped)
    elif stopped.all():
        coherence = np.inf
    turn, lost = track_phases(frame, products, snr), spoiled_data(hits, frame.data_rows) | ~tracked
    return FrameReading(data, channel, error, noise, turn, heard, stopped, lost, coherence)


def mean_where(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The mean of values [radios, antennas, n] over those that are `counted`, [radios, n]. It is 0 if none is."""
    return (values * counted[:, None]).sum(2) / counted.sum(1, keepdims=True).clip(1)


def _noise(frame: Frame, rows: np.ndarray, hits: Hits) -> np.ndarray:
    """The noise power [radios, antennas] in the blank symbols, or on the guard subcarriers if both blanks were hit."""
    clean, flat = ~hits.raised[:, frame.blanks], rows.reshape(-1)
    noise = mean_where((abs(rows[:, :, frame.blanks].astype(complex)) ** 2).mean(3), clean)
    noise = np.where(clean.any(1, keepdims=True), noise, hits.floor[:, None])
    # A radio that gave nothing, or whose noise hides under its converter's last bit, still needs a floor.
    return np.maximum(noise, 1e-9 * float(np.vdot(flat, flat).real) / flat.size or 1e-20)


def _pilot_pairs(
    frame: Frame, rows: np.ndarray, noise: np.ndarray, hits: Hits
) -> tuple[np.ndarray, np.ndarray]:
    """Least-squares estimates from the first and the mirrored pilots, each weighted by its noise and interference.

    Returns the estimates [2, radios, antennas, streams, tones], and their variances [2, radios, antennas, streams].
    """
    pilots = rows[:, :, frame.pilot_rows].astype(complex) * frame.chirps.conj()[:, None, None]
    weights = 1 / (noise[..., None, None, None] + pilot_interference(hits, frame.pilot_rows)[:, None])
    variances = 1 / weights.sum(3)
    pairs = (pilots * weights[..., None]).sum(3) * variances[..., None]
    return np.moveaxis(pairs, 2, 0), np.moveaxis(variances, 2, 0)


def _usable_groups(frame: Frame, hits: Hits) -> tuple[np.ndarray, np.ndarray]:
    """The tracking groups to follow the phases by, [radios, groups], and the data that they cover, [radios, symbols].

    Data after the last usable group is not covered: nothing shows its phases, or that its senders were still on air.
    So that group may have a weak hit.
    """
    readable = ~hits.strong[:, frame.tracking_rows].any(2)
    ends = frame.tracking_rows[:, 0]
    last = (readable * ends).max(1, keepdims=True)
    return ~hits.raised[:, frame.tracking_rows].any(2) | (ends == last), frame.data_rows < last


def senders_heard(pairs: np.ndarray, noise: np.ndarray, bins: np.ndarray, fft_size: int) -> np.ndarray:
    """Detect each stream at each radio, by whether its two pilots agree more than noise would: [radios, streams].

    pairs: its least-squares estimates, [2, radios, antennas, streams, tones]. noise: their variance as the blanks
    and the guards show it, [2, radios, antennas, streams]. bins: the subcarriers' indices.

    Only a stream's own channel is in both of its pilots. All in which they differ counts as noise, such as what
    leaks in from a strong neighbour. The agreement is summed over all delays, and also over one and over a few,
    where a weak link stands out far better.
    """
    _, radios, antennas, _, tones = pairs.shape
    differing = (np.vecdot(pairs, pairs).real.mean(0) - abs(np.vecdot(*pairs))) / tones
    whitened = pairs / np.sqrt(np.maximum(differing, noise))[..., None]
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
