"""Whether a sender is there: from its two first pilots, and from its tracking pilots after them."""

import numpy as np
from scipy import fft

FALSE_ALARM = 1e-6
"""At most this often, an absent sender is taken to be there."""
OVERSAMPLING = 2
ECHO_SAMPLES = 4
STOP_SIGMAS = 4.5


def heard(pairs: np.ndarray, noise: np.ndarray, bins: np.ndarray, fft_size: int) -> np.ndarray:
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
    echoes = np.sum([np.roll(by_delay, resolution * step, -1) for step in range(ECHO_SAMPLES)], 0)
    surprise = np.log(radios * by_delay.shape[-1] / FALSE_ALARM)

    def beyond_chance(agreement: np.ndarray, terms: int) -> np.ndarray:
        """Bernstein's bound, for a sum of so many products of independent unit Gaussians."""
        return abs(agreement) > np.sqrt(terms * surprise) + surprise / 2

    return (
        beyond_chance(np.vecdot(*whitened).sum(1), antennas * tones)
        | beyond_chance(echoes, antennas * ECHO_SAMPLES).any(-1)
        | beyond_chance(by_delay, antennas).any(-1)
    )


def stopped(seen: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """[clients] bool: whether any tracking group holds under half of the amplitude due, by more than noise explains.

    seen: [groups, clients], and expected: [clients], as SNRs.
    """
    return ((seen < expected / 2) & (expected - seen > STOP_SIGMAS * np.sqrt(expected))).any(0)
