"""Estimates the channel's coherence time from how far a burst's tracking pilots move from its first pilots."""

import numpy as np

from phy.seams.phy import allowed_change
from phy.waveform.frame import Frame

UNSEEN_NOISE = 1e-2
"""The most noise, relative to the signal, that radios are taken to add to pilots and not to blank symbols."""
SIGMAS = 4
"""The standard deviations by which a change must exceed the noise to count as motion."""


def coherent_symbols(
    frame: Frame,
    tracking: np.ndarray,
    channel: np.ndarray,
    noise: np.ndarray,
    drift: float,
    used: np.ndarray,
    clean: np.ndarray,
) -> float:
    """The number of symbols for which one channel estimate stays valid. Infinite if no change is seen.

    tracking: [radios, antennas, groups, symbols, tones]. channel: [radios, antennas, streams, tones], from the
    first pilots. noise: [radios, antennas], in the same units. drift: the change that the burst was planned to bear.
    used: [clients] bool, whose pilots count. clean: [groups] bool, the tracking groups that no interference hit.

    The change over a time t is |h(t) - h(0)|^2 / |h|^2, with each link's phase taken out. Motion makes it a t^2,
    whose mean over a burst of T is a T^2 / 3. Noise and distortion add the same to a stretch of time as to its first
    half, so their difference gives a. Motion also shows in both halves, and a radio that stops in only one.
    """
    groups = int(clean.sum())
    if groups < 2:
        return np.inf
    radios, streams = (used, slice(None)) if frame.is_broadcast else (slice(None), used)
    noise = noise[radios]
    points = np.stack([frame.expected_tracking(channel[radios]), *np.moveaxis(tracking[radios], 2, 0)[clean]])
    times = [frame.estimate_row, *frame.tracking_rows[clean].mean(1)]
    teeth = frame.sum_combs(np.ones(points.shape[-2:]))[streams]
    # The listeners of a beam are judged one by one. The clients of a sum count equally, over all APs.
    pooled = () if frame.is_broadcast else -2

    def product(a: int | slice, b: int | slice) -> np.ndarray:
        """The correlation |a^H b| of two instants' pilots, over each stream's comb: [..., radios, streams]."""
        return abs(frame.sum_combs((points[a].conj() * points[b]).sum(-3))[..., streams])

    energy = product(slice(None), slice(None))
    level = energy.mean(0).sum(pooled, keepdims=True).clip(1e-300)

    def share(values: np.ndarray) -> np.ndarray:
        return (values.sum(pooled, keepdims=True) / level).mean(-1)

    def change(a: int | slice, b: int | slice) -> np.ndarray:
        return share(energy[a] + energy[b] - 2 * product(a, b))

    noisy, rate = share(noise.sum(1)[:, None] * teeth), 0.0
    # One stretch shows the noise only roughly. All the steps from a group to the next show it well.
    step = np.median(change(slice(1, -1), slice(2, None)), 0)
    margin = np.exp(SIGMAS / (teeth.min() * (1 if frame.is_broadcast else noise.size)) ** 0.5)
    # Motion goes on to the burst's end. So a change that stays as small as noise bounds what short stretches show.
    largest = change(0, slice(1, None)).max(0)
    bound = np.where(largest < UNSEEN_NOISE, largest / (times[-1] - times[0]) ** 2, np.inf)
    for end in {groups, *(2**power for power in range(1, groups.bit_length()))}:
        half = end // 2
        early, late, whole = change(0, half), change(half, end), change(0, end)
        early_span, late_span = times[half] - times[0], times[end] - times[half]
        interference = share(energy[end] - energy[0]).clip(0)
        # An amplifier distorts the first pilots and the tracking ones differently, which only the first half shows.
        distortion = (early - late * (early_span / late_span) ** 2).clip(0)
        floor = np.minimum(np.maximum(early, step), 2 * (noisy + interference) + distortion + UNSEEN_NOISE)
        growth = (whole - margin * floor) / ((early_span + late_span) ** 2 - early_span**2)
        rates = np.min([growth, early / early_span**2, late / late_span**2, bound], 0)
        rate = max(rate, float((rates / (3 * (allowed_change(noisy) + drift))).max()))
    return rate**-0.5 if rate else np.inf
