"""Finding known samples in a capture."""

import numpy as np
from scipy import fft

FOUND = 25
"""A match scores about 1 by chance, and the template's length where it is perfect."""
CERTAIN = 100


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
        score = (abs(fft.ifft(spectrum * np.roll(pattern, step * shift))[:, : len(chance)]) ** 2).sum(
            0
        ) / chance
        if score.max() > best[1]:
            best = (max(1, int(score.argmax())), float(score.max()))
        if best[1] > CERTAIN:
            break
    return best if best[1] > FOUND else None
