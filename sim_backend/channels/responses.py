"""Fits propagation paths to a frequency response that was measured.

All links share one grid of delays, finer than the band resolves. The gains are a ridge regression, and the
grid is cut to the shortest that explains the response, so that it takes little of the cyclic prefix.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from phy.seams.grid import used_bins
from phy.settings import Ofdm
from phy.units import to_db

MIN_POINTS, USUAL_POINTS, MAX_POINTS = 8, 48, 8192
"""The fewest, usual and most frequencies in a fit. A band with fewer than usual takes in those around it."""
DELAYS_PER_CELL = 4
"""Grid delays in each resolution cell, which is one over the span of the fitted frequencies."""
EXACT = 1e-6
"""A misfit under this share of a response's energy is not worth more delays."""
CAUTION_DB, MAX_MISFIT_DB = -40, -20
"""A misfit over the first level gets a note, and one over the second is refused."""
OUTLIER_SHARE = 0.3
"""A frequency with over this share of the misfit is named as an outlier. A lone wrong value keeps about half."""


@dataclass(frozen=True)
class PathFit:
    """The paths that were fitted to a response, and how well they fit."""

    gains: np.ndarray
    """The paths' complex gains: [clients, ..., paths]."""
    delays_s: np.ndarray
    """The delays, which all links share: [paths]."""
    misfit_db: float
    """The largest share of a client's energy that the paths leave out."""
    notes: list[str]


def fit_paths(response: np.ndarray, frequencies_hz: np.ndarray, ofdm: Ofdm) -> PathFit:
    """Fit paths to a response [clients, ..., frequencies], measured at these radio frequencies.

    A frequency counts as not measured if any link is NaN there, or all are 0. So does one at which all links hold
    one constant, as Wi-Fi chips leave in a null subcarrier, unless the paths explain it.
    """
    links = response.reshape(-1, len(frequencies_hz))
    measured = links.any(0) & ~np.isnan(links).any(0)
    links = links[np.nan_to_num(links).any(1)]
    constant = measured & (links == links[0]).all(0)
    if not constant.any() or constant[measured].all():
        return _fit(response, frequencies_hz, measured, ofdm)
    with suppress(ValueError):
        if (fit := _fit(response, frequencies_hz, measured, ofdm)).misfit_db <= CAUTION_DB:
            return fit
    fit = _fit(response, frequencies_hz, measured & ~constant, ofdm)
    note = (
        f"In channel.file all links hold one constant at {constant.sum()} frequencies, the first "
        f"{frequencies_hz[constant][0]:,.0f} Hz. They were left out as null subcarriers."
    )
    return replace(fit, notes=[note, *fit.notes])


def _fit(response: np.ndarray, frequencies_hz: np.ndarray, usable: np.ndarray, ofdm: Ofdm) -> PathFit:
    """Fit paths to the response at the `usable` frequencies. Raises ValueError if they leave too much unexplained."""
    by_client = response.reshape(len(response), -1, len(frequencies_hz))
    points = _points(frequencies_hz, usable, ofdm)
    offsets_hz, measured = frequencies_hz[points] - ofdm.carrier_hz, by_client[..., points].astype(complex)
    scale = np.sqrt((abs(measured) ** 2).sum((1, 2), keepdims=True))
    measured /= np.where(scale, scale, 1)

    delays_s = _widest_grid(measured, offsets_hz, ofdm)
    basis = np.exp(-2j * np.pi * np.outer(delays_s, offsets_hz)) / len(points) ** 0.5
    gram, matched = basis @ basis.conj().T, measured @ basis.conj().T
    links = matched.reshape(-1, len(delays_s))
    moments = links.conj().T @ links / np.count_nonzero(scale)

    def inverse(kept: slice, ridge: float) -> np.ndarray:
        return np.linalg.inv(gram[kept, kept] + ridge * np.eye(len(delays_s[kept])))

    def cost(kept: slice, ridge: float) -> float:
        """The misfit's energy, plus `ridge` times the gains'."""
        return 1 - np.vdot(moments[kept, kept], inverse(kept, ridge)).real

    noise = max(cost(slice(None), EXACT), EXACT)
    limit = cost(slice(None), noise) + 1.5 * noise
    kept = _shortest(len(delays_s), lambda kept: cost(kept, noise) <= limit)
    gains = matched[..., kept] @ inverse(kept, noise)

    residual = (abs(gains @ basis[kept] - measured) ** 2).sum(1)
    worst = residual.sum(1).argmax()
    misfit_db, outlier = to_db(residual[worst].sum()), _outlier(residual[worst], frequencies_hz[points])
    if misfit_db > MAX_MISFIT_DB:
        causes = (
            "That span is ofdm.cyclic_prefix, or less if the frequencies are far apart. The echoes are longer, or "
            "the data is noisy, or channel.axes or the order of channel.frequencies_hz is wrong, or null "
            "subcarriers hold junk: set them to NaN"
        )
        raise ValueError(
            f"paths within {1e6 * np.ptp(delays_s):.3g} us of each other leave {misfit_db:.1f} dB of client "
            f"{worst}'s response unexplained, and the limit is {MAX_MISFIT_DB} dB. {outlier or causes}"
        )
    _check_gaps(offsets_hz, np.ptp(delays_s[kept]), ofdm)
    gains *= scale / len(points) ** 0.5
    note = (
        f"The paths that were fitted to channel.file leave out up to {misfit_db:.1f} dB of a client's response. "
        f"{outlier or 'That is noise, or echoes beyond the cyclic prefix'}."
    )
    notes = [note] if misfit_db > CAUTION_DB else []
    return PathFit(gains.reshape(*response.shape[:-1], -1), delays_s[kept], misfit_db, notes)


def _outlier(residual: np.ndarray, frequencies_hz: np.ndarray) -> str | None:
    """Names the frequency that holds much of the residual's energy [frequencies], if one does."""
    if residual.max() <= OUTLIER_SHARE * residual.sum():
        return None
    return (
        f"{residual.max() / residual.sum():.0%} of that lies at {frequencies_hz[residual.argmax()]:,.0f} Hz. If "
        "that is a null subcarrier or a spur, set it to NaN"
    )


def _shortest(count: int, suffices: Callable[[slice], bool]) -> slice:
    """A short slice of `count` delays that `suffices`.

    Each end is cut as far as it could be alone, and then both are widened until they suffice together.
    """
    last = bisect_left(range(count - 1), True, key=lambda last: suffices(slice(last + 1)))
    first = bisect_left(range(1, count), True, key=lambda first: not suffices(slice(first, None)))
    if first > last:
        first = last = (first + last) // 2
    spans = [slice(max(0, first - more), last + 1 + more) for more in range(count)]
    return spans[bisect_left(spans[:-1], True, key=suffices)]


def _points(frequencies_hz: np.ndarray, measured: np.ndarray, ofdm: Ofdm) -> np.ndarray:
    """The indices of the frequencies to fit, from the lowest up."""
    order = np.argsort(frequencies_hz)
    if not np.diff(frequencies_hz[order]).all():
        raise ValueError(
            "channel.frequencies_hz has a frequency twice; single precision is too coarse for them"
        )
    order = order[measured[order]]
    known_hz, slack_hz = frequencies_hz[order], ofdm.subcarrier_spacing_hz / 20
    low_hz, high_hz = ofdm.carrier_hz + used_bins(ofdm)[[0, -1]] * ofdm.subcarrier_spacing_hz
    if not len(order):
        raise ValueError("at every frequency, some client's response is NaN, or all are 0")
    if known_hz[0] > low_hz + slack_hz or known_hz[-1] < high_hz - slack_hz:
        raise ValueError(
            f"it covers {known_hz[0]:,.0f} to {known_hz[-1]:,.0f} Hz, but the subcarriers lie from "
            f"{low_hz:,.0f} to {high_hz:,.0f} Hz. Set ofdm.carrier_hz and a band that it covers; "
            "channel.frequencies_hz are radio frequencies, not offsets from the carrier"
        )
    if len(order) < MIN_POINTS:
        raise ValueError(f"it has {len(order)} frequencies, and a response needs {MIN_POINTS}")
    first, last = np.searchsorted(known_hz, [low_hz, high_hz])
    more = max(1, (USUAL_POINTS - (last - first)) // 2)
    chosen = order[max(0, first - more) : last + more]
    return chosen[np.linspace(0, len(chosen) - 1, min(len(chosen), MAX_POINTS)).round().astype(int)]


def _widest_grid(measured: np.ndarray, offsets_hz: np.ndarray, ofdm: Ofdm) -> np.ndarray:
    """The grid of delays, at most a cyclic prefix long, that holds the most energy.

    Frequencies d apart tell a delay only up to multiples of 1 / d. The grid takes at most half of that
    period, since all of it would fit anything, and its middle lies between -1/4 and 3/4 of it.
    """
    spacing_hz = max(np.median(np.diff(offsets_hz)), np.ptp(offsets_hz) / MAX_POINTS)
    bins = ((offsets_hz - offsets_hz[0]) / spacing_hz).round().astype(int)
    size = DELAYS_PER_CELL * bins[-1]
    taper, profile = np.sin(np.pi * (bins + 1) / (bins[-1] + 2)), np.zeros(size)
    for links in measured:
        spectrum = np.zeros((len(links), bins[-1] + 1), complex)
        spectrum[:, bins] = links * taper
        profile += (abs(np.fft.ifft(spectrum, size)) ** 2).sum(0)
    step_s = 1 / (size * spacing_hz)
    count = 1 + min(int(ofdm.cyclic_prefix / ofdm.sample_rate_hz / step_s), size // 2)
    energy = np.convolve(np.r_[profile, profile[: count - 1]], np.ones(count), "valid")
    middle = (energy.argmax() + count // 2 + size // 4) % size - size // 4
    return (middle - count // 2 + np.arange(count)) * step_s


def _check_gaps(offsets_hz: np.ndarray, span_s: float, ofdm: Ofdm) -> None:
    """Refuse a gap between measured frequencies over which the response changes too much to be interpolated."""
    used_hz = used_bins(ofdm) * ofdm.subcarrier_spacing_hz
    above = np.searchsorted(offsets_hz, used_hz).clip(1, len(offsets_hz) - 1)
    below_hz, above_hz = offsets_hz[above - 1], offsets_hz[above]
    nearest_hz = np.minimum(abs(used_hz - below_hz), abs(above_hz - used_hz))
    if nearest_hz.max() * max(span_s, 2 / np.ptp(offsets_hz)) > 0.5:
        low_hz, high_hz = (ofdm.carrier_hz + each[nearest_hz.argmax()] for each in (below_hz, above_hz))
        raise ValueError(
            f"it has nothing between {low_hz:,.0f} and {high_hz:,.0f} Hz, where subcarriers lie, and that gap "
            "is too wide to fill. Move ofdm.carrier_hz, or leave the gap empty with ofdm.dc_tones"
        )
