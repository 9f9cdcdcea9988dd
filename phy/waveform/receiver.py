"""What a received frame shows: channels, noise, phase drift, and who was heard."""

from dataclasses import dataclass

import numpy as np

from phy.waveform.coherence import coherent_symbols
from phy.waveform.frame import BEAM_PILOTS, Frame
from phy.waveform.smoothing import Smoother

HEARD_SIGMAS = 4.5
DRIFT_PRIOR_RAD = 0.1
"""Tracked phases are shrunk towards zero as if they had this spread, so that noise does not steer weak links."""
FADES = 8
"""In a burst of this many coherence times, a pilot that has faded does not show that its sender stopped."""


@dataclass(frozen=True)
class Reading:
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
    frame: Frame, grid: np.ndarray, amplitude: float, smoother: Smoother, radios: int, drift: float = 0.0
) -> Reading:
    """grid: [outputs, symbols, tones]. amplitude: of the pilots, over that of a unit input."""
    by_radio = (radios, len(grid) // radios)
    head, flat = grid[:, : frame.blanks.stop].astype(complex), grid.reshape(-1)
    noise = (abs(head[:, frame.blanks]) ** 2).mean((1, 2)).reshape(by_radio)
    # A radio that gave nothing, or whose noise hides under its converter's last bit, still needs a floor.
    noise = np.maximum(noise, 1e-9 * float(np.vdot(flat, flat).real) / grid.size or 1e-20)
    pairs = frame.pilot_pairs(head).reshape(2, *by_radio, frame.streams, frame.tones) / amplitude
    # Noise and leakage differ between a stream's two pilots; only its own channel is in both.
    agreement = abs((pairs[0] * pairs[1].conj()).sum((1, 3)))
    chance = np.sqrt((abs(pairs[0] * pairs[1]) ** 2).sum((1, 3)))
    heard = agreement > min(HEARD_SIGMAS, 0.5 * np.sqrt(by_radio[1] * frame.tones)) * chance
    variance = noise / (2 * amplitude**2)
    if frame.precoded:
        channel, error = pairs.mean(0), variance[..., None] / BEAM_PILOTS
    else:
        channel, error = smoother(pairs.mean(0), variance)
    rows = grid.reshape(*by_radio, *grid.shape[1:])
    tracking = rows[:, :, frame.tracking_rows].astype(complex) / amplitude
    turn, stopped = _track(frame, tracking, channel, 2 * variance)
    # A stop can look like motion, so the others' pilots tell which it was.
    coherence = coherent_symbols(frame, tracking, channel, 2 * variance, drift, ~stopped | stopped.all())
    if frame.data_symbols > FADES * coherence:
        stopped = np.zeros_like(stopped)
    elif stopped.all():
        coherence = np.inf
    return Reading(rows[:, :, frame.data_rows], channel, error, noise, turn, heard, stopped, coherence)


def fit_phases(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Angles with products[..., r, s] ~ |.| exp(j (radio_r + stream_s)): [..., radios] and [..., streams]."""
    strongest = abs(products).sum(-1).argmax(-1)[..., None, None]
    stream = np.angle(np.take_along_axis(products, strongest, -2))
    for _ in range(4):
        radio = np.angle((products * np.exp(-1j * stream)).sum(-1, keepdims=True))
        stream = np.angle((products * np.exp(-1j * radio)).sum(-2, keepdims=True))
    return radio[..., 0], stream[..., 0, :]


def _track(
    frame: Frame, tracking: np.ndarray, channel: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One phase a radio and one a stream from each tracking group, interpolated over the data; and who stopped."""
    links = (len(channel), frame.streams)
    if not frame.data_symbols:
        return np.ones((0, *links)), np.zeros(0, bool)
    # Each stream's comb lies in one symbol of a group.
    symbol, combs = abs(frame.combs).sum(2).argmax(1), frame.combs.sum(1)
    expected = channel * combs / noise[..., None, None]
    products = np.vecdot(expected[:, :, None], tracking[:, :, :, symbol]).sum(1).swapaxes(0, 1)
    snr = np.einsum("rast,st->rs", abs(channel) ** 2 / noise[..., None, None], abs(combs) ** 2)
    radio, stream = fit_phases(products)
    phase = np.unwrap(np.angle(np.exp(1j * (radio[..., None] + stream[:, None]))), axis=0)
    phase_variance = 1 / (2 * np.minimum(snr.sum(1, keepdims=True), snr.sum(0)).clip(1e-9))
    phase *= DRIFT_PRIOR_RAD**2 / (DRIFT_PRIOR_RAD**2 + phase_variance)
    angles = (frame.interpolation @ phase.reshape(len(phase), -1)).astype(np.float32).reshape(-1, *links)
    turn = np.cos(angles) + 1j * np.sin(angles)
    others = -1 if frame.precoded else -2  # the axis that is not the clients'
    return turn, _faded(abs(products).sum(others), snr.sum(others))


def _faded(seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Whether any group holds under half of the amplitude due, by more than noise could explain."""
    return ((seen < expected / 2) & (expected - seen > HEARD_SIGMAS * np.sqrt(expected))).any(0)
