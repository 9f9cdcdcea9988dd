"""Finds the OFDM symbols that another system's bursts hit, by the power on the guard subcarriers.

No sender uses the guards, so they show the noise in every symbol, whether it holds pilots or data. They also show
what the senders leak, by phase noise, distortion and late echoes. That leak is much the same in all symbols of a
frame, and stays well under the power in the band. Wideband interference is as strong on the guards as in the band.
"""

import numpy as np
from scipy.special import gammainccinv, gammaincinv

from phy.seams.grid import Hits

FEWEST_GUARDS = 4
"""With fewer guard subcarriers than this, over all of a radio's antennas, nothing is detected."""
FALSE_ALARM = 1e-9
"""The probability that noise alone passes the threshold in one symbol."""
LEAST_RISE = 5
"""The least factor over the floor that counts. Leak varies more than noise, and is alike at all antennas."""
USUAL_LEAK, LARGEST_LEAK = 1e-3, 0.1
"""The senders' leak into the guards, as a share of the power in the band: of good radios, and at its worst."""
FAINT_RISE = 2
"""The factor over the floor from which a symbol is doubtful."""
FLOOR_QUANTILE = 1 / 3
"""The quantile of a frame's symbols that gives its floor and its leak. It is low, since many may be hit."""
STRETCH_SAMPLES = 32
"""The length of the stretches in which a capture is blanked."""


def find_hits(grid: np.ndarray, guards: np.ndarray) -> Hits:
    """Detect the interference in one radio's frame. grid: [antennas, symbols, tones]. guards: [..., guards]."""
    antennas, symbols, count = guards.shape
    terms = antennas * count
    if terms < FEWEST_GUARDS or symbols < 2:
        return Hits.none(symbols)
    level, in_band = _mean_power(guards), _mean_power(grid)
    beyond_leak = level > LARGEST_LEAK * _spread(in_band)  # an echo also leaks into the next symbol
    # Most of a short frame may be hit, so the quietest symbols first show which others can give the floor.
    suspect = beyond_leak & (level > _rise(terms, 2 / (symbols + 1)) * np.partition(level, 1)[1])
    floor = _low_quantile(level[~suspect])
    leak = _low_quantile((level / in_band.clip(1e-300))[~suspect])
    raised = level > _rise(terms, FLOOR_QUANTILE) * floor
    # Only the senders' power can leak, so the symbols that are clearly hit do not count towards it.
    senders = _spread(in_band * ~(raised & beyond_leak))
    strong = raised & (level > LARGEST_LEAK * senders)
    weak = raised & (level > max(USUAL_LEAK, LEAST_RISE * leak) * senders)
    # Distortion strikes single symbols, and interference lasts. So a weak hit needs company.
    lasting = weak & np.logical_and(*_neighbours(weak | strong))
    hit = strong | (weak & _spread(strong | lasting))
    faint = (level > FAINT_RISE * floor) & (level > max(USUAL_LEAK, FAINT_RISE * leak) * in_band)
    return Hits(level * hit, strong, faint | _spread(hit), np.array(level[~raised].mean()))


def spoiled_data(hits: Hits, data_rows: np.ndarray) -> np.ndarray:
    """Which data symbols must be sent again: [radios, data symbols] bool.

    Weak hits count only while most symbols have none, so that no leak can keep a symbol from ever arriving.
    """
    strong = hits.strong[:, data_rows]
    weak = hits.raised[:, data_rows] & ~strong
    rare = 2 * weak.sum(1) < (~strong).sum(1)
    return strong | (weak & rare[:, None])


def pilot_interference(hits: Hits, pilot_rows: np.ndarray) -> np.ndarray:
    """The interference's power in the full-band pilots: [radios, *pilot_rows.shape].

    Weak hits on the pilots alone do not count. Pilots are boosted, so an amplifier may distort them and nothing else.
    """
    shown = hits.strong.any(1) | np.delete(hits.raised, pilot_rows.ravel(), axis=1).any(1)
    return (hits.power * np.reshape(shown, (-1, 1)))[:, pilot_rows]


def blanked(capture: np.ndarray) -> np.ndarray:
    """Silence the stretches of a capture [antennas, samples] that are far louder than its median stretch.

    It is for a known signal of even power that fills most of the capture, where a gap does less harm than a hit.
    """
    starts = np.arange(0, capture.shape[1], STRETCH_SAMPLES)
    energy = np.add.reduceat((abs(capture) ** 2).sum(0), starts)
    loud = _spread(energy > LEAST_RISE * np.median(energy))
    return capture * ~np.repeat(loud, STRETCH_SAMPLES)[: capture.shape[1]]


def _rise(terms: int, quantile: float) -> float:
    """The factor over a quantile of the noise's levels, each a mean of so many terms, that chance does not reach."""
    return max(LEAST_RISE, gammainccinv(terms, FALSE_ALARM) / gammaincinv(terms, quantile))


def _low_quantile(values: np.ndarray) -> float:
    """The value at FLOOR_QUANTILE. `np.quantile` would take as long as the rest of the detection."""
    return float(np.sort(values)[int(FLOOR_QUANTILE * len(values))])


def _mean_power(values: np.ndarray) -> np.ndarray:
    """The mean power in each symbol: [antennas, symbols, subcarriers] -> [symbols]."""
    return np.vecdot(values, values).real.mean(0, dtype=float) / values.shape[2]


def _spread(values: np.ndarray) -> np.ndarray:
    """The largest of each value and its two neighbours."""
    return np.maximum(values, np.maximum(*_neighbours(values)))


def _neighbours(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value before each one along the last axis, and the value after it. Zero beyond the ends."""
    before, after = np.zeros_like(values), np.zeros_like(values)
    before[..., 1:], after[..., :-1] = values[..., :-1], values[..., 1:]
    return before, after
