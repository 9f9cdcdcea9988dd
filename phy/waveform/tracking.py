"""Phase tracking: how far each radio's oscillator has turned since a burst's first pilots.

A link's phase is the sum of its two radios' phases, and each of those is a random walk with a slope. How fast they
wander is read off the burst itself. So phases that stand still are left alone, and a weak link, whose tracking pilots
are mostly noise, moves no further than the strong ones make plausible.
"""

from functools import lru_cache

import numpy as np
from scipy.linalg import eigh

from phy.waveform.frame import Frame

WANDER_RAD2 = np.logspace(-8, 2, 21)
"""Candidates for the variance of a radio's phase at the end of a burst. The likeliest one is used."""
UNWRAP_SNR = 10
"""The SNR from which a link's measured phase is unwrapped through whole turns."""
REFINEMENTS = 2


def correlate(
    frame: Frame, tracking: np.ndarray, channel: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Correlate each link's tracking pilots with its channel estimate, weighted by the inverse noise power.

    tracking: [radios, antennas, groups, symbols, tones]. channel: [radios, antennas, streams, tones].
    noise: [radios, antennas]. Returns the products [groups, radios, streams], and the SNR [radios, streams], which
    is a product's mean while nothing changes.
    """
    expected = frame.expected_tracking(channel)
    weighted = expected.conj() / noise[..., None, None]
    products = np.einsum("rayt,ragyt->gryt", weighted, tracking)
    return frame.sum_combs(products), frame.sum_combs((weighted * expected).real.sum(1))


def bridge(frame: Frame, products: np.ndarray, snr: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Replace the products of the groups that interference hit, by interpolating the others' angles and magnitudes.

    products, snr: from `correlate`. usable: [radios, groups] bool.
    """
    products, times = products.copy(), frame.tracking_rows.mean(1)
    for radio in np.flatnonzero(~usable.all(1)):
        kept = usable[radio]
        knots = np.concatenate([[frame.estimate_row], times[kept]])
        known = np.concatenate([snr[radio][None], products[kept, radio]])
        weights = np.stack([np.interp(times[~kept], knots, unit) for unit in np.eye(len(knots))], axis=1)
        angles = weights @ np.unwrap(np.angle(known), axis=0)
        products[~kept, radio] = weights @ abs(known) * np.exp(1j * angles)
    return products


def track_phases(frame: Frame, products: np.ndarray, snr: np.ndarray) -> np.ndarray:
    """Each link's phase change, as unit phasors [data symbols, radios, streams], from `correlate`'s results."""
    if frame.is_broadcast:  # each listener has only its own pilots
        phases = _likeliest_phases(frame, products.swapaxes(0, 1)[..., None], snr[..., None]).swapaxes(0, 1)
    else:
        phases = _likeliest_phases(frame, products[None], snr[None])[0]
    angles = (
        (frame.interpolation @ phases.reshape(len(phases), -1)).astype(np.float32).reshape(-1, *snr.shape)
    )
    return np.cos(angles) + 1j * np.sin(angles)


def _likeliest_phases(frame: Frame, products: np.ndarray, snr: np.ndarray) -> np.ndarray:
    """The links' phases [receivers, groups, radios, streams], by Gauss-Newton steps from the strong links' angles."""
    smooth = _PhaseSmoother(frame, snr)
    snr = snr[:, None]
    phases = smooth(np.where(snr > UNWRAP_SNR, snr * _unwrapped(products), products.imag))
    for _ in range(REFINEMENTS):
        phases = smooth(snr * phases + (products * np.exp(-1j * phases)).imag)
    return phases


def _unwrapped(products: np.ndarray) -> np.ndarray:
    return np.unwrap(np.angle(products), axis=1)


class _PhaseSmoother:
    """A Wiener filter for the radios' phases. It is diagonal in the eigenvectors of the network and of time."""

    def __init__(self, frame: Frame, snr: np.ndarray) -> None:
        """snr: [receivers, radios, streams]. A link's angle has the variance 1 / (2 snr)."""
        receivers, self._radios, streams = snr.shape
        information = np.zeros((receivers, self._radios + streams, self._radios + streams))
        information[:, self._radios :, : self._radios] = 2 * snr.mT
        diagonal = np.arange(self._radios + streams)
        information[:, diagonal, diagonal] = 2 * np.concatenate([snr.sum(2), snr.sum(1)], axis=1)
        precision, self._modes = np.linalg.eigh(information, UPLO="L")
        walk, self._to_modes, self._to_groups = _time_modes(frame)
        prior = WANDER_RAD2[:, None, None, None] * walk[:, None]
        mode_snr = prior * precision.clip(0)[:, None]
        self._gains, self._penalty = prior / (1 + mode_snr), np.log1p(mode_snr).sum((2, 3))

    def __call__(self, weighted: np.ndarray) -> np.ndarray:
        """The links' smoothed phases, from their angles times their SNRs: [receivers, groups, radios, streams]."""
        evidence = (
            self._to_modes @ (2 * np.concatenate([weighted.sum(3), weighted.sum(2)], axis=2)) @ self._modes
        )
        likeliest = ((self._gains * evidence**2).sum((2, 3)) - self._penalty).argmax(0)
        gains = self._gains[likeliest, np.arange(len(likeliest))]
        phases = self._to_groups @ (gains * evidence) @ self._modes.mT
        return phases[..., : self._radios, None] + phases[..., None, self._radios :]


@lru_cache(maxsize=8)
def _time_modes(frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The walk's variance in each mode over the noise's, and the maps from groups to modes and back.

    The channel estimate's own error adds about as much to each group's angle as its noise does, and the same to all.
    """
    times = frame.tracking_rows.mean(1) - frame.estimate_row
    times /= times[-1]
    noise = np.eye(len(times)) + 1
    walk, modes = eigh((np.minimum.outer(times, times) + np.outer(times, times)) / 2, noise)
    return walk, modes.T, noise @ modes
