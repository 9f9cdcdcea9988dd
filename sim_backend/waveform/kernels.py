"""The waveform simulator's loops over samples, compiled with numba.

A *field* is the signal at a radio's antennas: float32 [antennas, 2, samples], with I and Q apart, which lets the filter
use vector instructions. A *tick* is a sample's number on a radio's own clock. A *knot* is a time at which a slowly
changing value is computed; between knots, it is interpolated.
White noise is a hash of a key and the tick, so it is the same however a capture is cut or ordered.
"""

import math

import numba
import numpy as np
from scipy.special import ndtri

compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})

KNOT_TICKS = 128
"""The spacing of the knots of an oscillator's phase."""
JITTER_TICKS = 8
"""The spacing of the fast phase noise's independent values, between which it is linear."""
PULSE_STEPS = 1024
"""The entries of an interpolation pulse's table, for each sample."""
STEPS = 4096
"""The size of the lookup tables below."""
CIRCLE = np.exp(2j * np.pi * np.arange(STEPS) / STEPS).astype(np.complex64)
"""Phasors, evenly spaced around the unit circle."""
RADIANS = np.float32(2 * np.pi / 2**32)
"""The angle of one unit of an integer phase."""
# Evenly spaced quantiles of a Gaussian, scaled to unit variance.
QUANTILES = ndtri((np.arange(STEPS) + 0.5) / STEPS)
QUANTILES /= QUANTILES.std()
RADII = np.sqrt(-np.log(np.arange(STEPS + 1).clip(1) / STEPS)).astype(np.float32)
"""The magnitude sqrt(-log u) of a CN(0, 1) draw, for evenly spaced u."""
TAIL_STEPS = 32
"""The number of first steps of RADII in which sqrt(-log u) is too steep to interpolate, and is computed."""


@compiled
def splitmix64(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 generator."""
    bits = key + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compiled
def sum_of_cosines(amplitudes: np.ndarray, angles: np.ndarray, steps: np.ndarray, sums: np.ndarray) -> None:
    """Add sinusoids in place: sums[n] += sum over k of amplitudes[k] cos(angles[k] + n steps[k])."""
    state = np.empty((4, len(angles)))
    real, imag, cos, sin = state[0], state[1], state[2], state[3]
    for k in range(len(angles)):
        real[k], imag[k] = amplitudes[k] * math.cos(angles[k]), amplitudes[k] * math.sin(angles[k])
        cos[k], sin[k] = math.cos(steps[k]), math.sin(steps[k])
    for n in range(len(sums)):
        total = sums[n]
        for k in range(len(real)):
            total += real[k]
        sums[n] = total
        for k in range(len(real)):
            real[k], imag[k] = real[k] * cos[k] - imag[k] * sin[k], real[k] * sin[k] + imag[k] * cos[k]


@compiled
def carrier(knots: np.ndarray, tick: int, count: int, jitter: np.ndarray, key: np.uint64) -> np.ndarray:
    """An oscillator's phasors from `tick` on. The phase is linear between `knots`, in turns, plus fast `jitter`.

    As in a hardware oscillator, phases are integers, 2^32 to a turn. So are the STEPS values of `jitter`.
    """
    phasors = np.empty((len(knots) - 1) * KNOT_TICKS, np.complex64)
    for knot in range(len(knots) - 1):
        phase, row = int(knots[knot] % 1 * 2**32), phasors[knot * KNOT_TICKS :]
        slope = int(np.rint((knots[knot + 1] - knots[knot]) * (2**32 / KNOT_TICKS)))
        first = (tick // KNOT_TICKS + knot) * (KNOT_TICKS // JITTER_TICKS)
        after = np.int64(jitter[np.int64(splitmix64(key, first)) & STEPS - 1])
        for step in range(KNOT_TICKS // JITTER_TICKS):
            before, after = after, np.int64(jitter[np.int64(splitmix64(key, first + step + 1)) & STEPS - 1])
            for n in range(JITTER_TICKS):
                shaken = phase + before + (after - before) * n // JITTER_TICKS
                near, rest = CIRCLE[shaken >> 20 & STEPS - 1], np.float32(shaken & 2**20 - 1) * RADIANS
                turned = complex(near.real - rest * near.imag, near.imag + rest * near.real)
                row[JITTER_TICKS * step + n] = turned
                phase += slope
    return phasors[tick % KNOT_TICKS :][:count]


@compiled
def convert(parts: np.ndarray, limit: np.float32, levels: np.float32) -> None:
    """Model a converter in place: clip to +-limit, then round to `levels` steps a unit, unless that is 0."""
    step = np.float32(1) / levels
    for n in range(len(parts)):
        part = min(max(parts[n], -limit), limit)
        parts[n] = np.rint(part * levels) * step if levels else part


@compiled
def mix_up(samples: np.ndarray, gains: np.ndarray, phasors: np.ndarray) -> np.ndarray:
    """Mix samples up to a field: samples[a, n] gains[a] phasors[n]."""
    field = np.empty((len(samples), 2, len(phasors)), np.float32)
    for antenna in range(len(samples)):
        row, gain, real, imag = samples[antenna], gains[antenna], field[antenna, 0], field[antenna, 1]
        for n in range(len(phasors)):
            value = row[n] * gain * phasors[n]
            real[n], imag[n] = value.real, value.imag
    return field


@compiled
def mix_down(
    field: np.ndarray, gains: np.ndarray, phasors: np.ndarray, noise: np.float32, tick: int, keys: np.ndarray
) -> np.ndarray:
    """Mix a field down to samples, and add noise: field[a, n] gains[a] conj(phasors[n]) + noise CN(0, 1)."""
    samples = np.empty((len(field), len(phasors)), np.complex64)
    radii = np.empty(len(phasors), np.float32)
    for antenna in range(len(field)):
        key = keys[antenna]
        row, gain, real, imag = samples[antenna], gains[antenna], field[antenna, 0], field[antenna, 1]
        for n in range(len(row)):
            bits = splitmix64(key, tick + n)
            step = bits >> np.uint64(52)
            share = np.float32(np.int32(bits & np.uint64(2**24 - 1)) + 1) * np.float32(2.0**-24)
            radius = RADII[step] + share * (RADII[step + np.uint64(1)] - RADII[step])
            if step < TAIL_STEPS:
                radius = np.float32(np.sqrt(-np.log((step + share) / STEPS)))
            row[n] = CIRCLE[bits >> np.uint64(32) & np.uint64(STEPS - 1)]
            radii[n] = radius * noise
        for n in range(len(row)):
            value = complex(real[n], imag[n]) * gain * phasors[n].conjugate()
            row[n] = value + complex(radii[n] * row[n].real, radii[n] * row[n].imag)
    return samples


@compiled
def taps_of(
    gains: np.ndarray, delays: np.ndarray, moves: np.ndarray, pulse: np.ndarray
) -> tuple[np.ndarray, int]:
    """Turn paths with fractional delays into a filter's taps.

    taps[k, a, l] = sum over p of gains[k, a, p] pulse(lag + l - delays[a, p] - moves[k]), and that lag.

    pulse starts at 0, in steps of 1 / PULSE_STEPS. A first axis of size 1 serves all.
    The taps are padded to a multiple of 8.
    """
    _, antennas, paths = gains.shape
    length, lag = len(pulse) // PULSE_STEPS, int(np.ceil(delays.min() + moves.min()))
    lags = int(np.ceil(delays.max() + moves.max())) - lag + length
    taps = np.zeros((max(len(gains), len(moves)), antennas, -(-lags // 8) * 8), np.complex64)
    for knot in range(len(taps)):
        for antenna in range(antennas):
            for path in range(paths):
                gain = gains[knot % len(gains), antenna, path]
                delay = delays[antenna % len(delays), path] + moves[knot % len(moves)]
                first, place = int(np.ceil(delay)) - lag, (np.ceil(delay) - delay) * PULSE_STEPS
                for n in range(length):
                    step = min(int(place), PULSE_STEPS - 1) + n * PULSE_STEPS
                    share = place + n * PULSE_STEPS - step
                    taps[knot, antenna, first + n] += gain * (
                        pulse[step] + share * (pulse[step + 1] - pulse[step])
                    )
    return taps, lag


@compiled
def convolve(
    heard: np.ndarray,
    first: int,
    count: int,
    sent: np.ndarray,
    offset: int,
    shift: np.ndarray,
    taps: np.ndarray,
    block: int,
) -> None:
    """Add a burst to a field, through a filter that changes in time.

    heard[o, first + n] += sum over i, l and m of taps(n)[o, i, l] shift(n)[m] sent[i, offset + n - l - m].

    shift: real [knots, lags]; taps: complex [knots, outputs, inputs, lags]. Each has a single knot if it is
    fixed; else they are `block` samples apart, and it is linear in between.
    """
    _, outputs, inputs, lags = taps.shape
    memory = lags + shift.shape[1] - 2
    window = np.empty((2, block + memory), np.float32)
    shifted, total = np.empty_like(window), np.empty_like(window)
    for start in range(0, count, block):
        size, knot, oldest = min(block, count - start), start // block, offset + start - memory
        begin, end = max(0, oldest), max(0, min(sent.shape[2], oldest + size + memory))
        for source in range(inputs):
            window[:], shifted[:] = 0, 0
            for part in range(2):
                _accumulate(window[part, begin - oldest :], sent[source, part, begin:end])
            if len(shift) > 1:
                _filter_real(shifted, window, _slope(shift[knot], shift[knot + 1], block), size + lags - 1)
                _ramp(shifted, 1 - lags)
            _filter_real(shifted, window, shift[knot % len(shift)], size + lags - 1)
            for sink in range(outputs):
                now, into = taps[knot % len(taps), sink, source], heard[sink]
                if len(taps) > 1:
                    total[:] = 0
                    _filter(
                        total[0], total[1], shifted, _slope(now, taps[knot + 1, sink, source], block), size
                    )
                    _ramp(total, np.int64(0))
                    for part in range(2):
                        _accumulate(into[part, first + start :], total[part, :size])
                _filter(into[0, first + start :], into[1, first + start :], shifted, now, size)


@compiled
def _accumulate(total: np.ndarray, values: np.ndarray) -> None:
    for n in range(len(values)):
        total[n] += values[n]


@compiled
def _slope(now: np.ndarray, then: np.ndarray, block: int) -> np.ndarray:
    """The taps' change in each sample, between two knots that are `block` apart."""
    slope = np.empty_like(now)
    for lag in range(len(now)):
        slope[lag] = (then[lag] - now[lag]) / block
    return slope


@compiled
def _ramp(values: np.ndarray, start: int) -> None:
    """Multiply sample n of I and Q by start + n, in place."""
    for part in range(2):
        for n in range(values.shape[1]):
            values[part, n] *= np.float32(np.int32(start + n))


@compiled
def _filter_real(total: np.ndarray, window: np.ndarray, taps: np.ndarray, size: int) -> None:
    """Add the output of a filter with real taps to `total`.

    total[n] += sum over l of taps[l] window[n + lags - 1 - l]. Eight taps at a time stay in registers.
    """
    for lag in range(0, len(taps), 8):
        t = taps[len(taps) - 8 - lag :]
        group = t[7], t[6], t[5], t[4], t[3], t[2], t[1], t[0]
        if not t[:8].any():
            continue
        for part in range(2):
            row, values = total[part], window[part, lag:]
            for n in range(size):
                x = row[n]
                for k in range(8):
                    x += group[k] * values[n + k]
                row[n] = x


@compiled
def _filter(real: np.ndarray, imag: np.ndarray, window: np.ndarray, taps: np.ndarray, size: int) -> None:
    """As `_filter_real`, but with complex taps, four at a time."""
    for lag in range(0, len(taps), 4):
        t = taps[len(taps) - 4 - lag :]
        group = t[3], t[2], t[1], t[0]
        if group[0] == 0 and group[1] == 0 and group[2] == 0 and group[3] == 0:
            continue
        i, q = window[0, lag:], window[1, lag:]
        for n in range(size):
            x, y = real[n], imag[n]
            for k in range(4):
                x = x + group[k].real * i[n + k] - group[k].imag * q[n + k]
                y = y + group[k].real * q[n + k] + group[k].imag * i[n + k]
            real[n], imag[n] = x, y
