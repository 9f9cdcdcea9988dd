"""The sampler's inner loops, compiled for the CPU. Each runs over a tile's symbols, so that it vectorises."""

import numba
import numpy as np
import scipy.linalg  # noqa: F401  (loads the BLAS that numba calls, so that its threads can be limited)

compiled = numba.njit(fastmath=True, nogil=True, cache=True, error_model="numpy")


@compiled
def moments(
    mixing: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    power: np.ndarray,
    parts: np.ndarray,
    loads: np.ndarray,
    seed: np.uint64,
) -> np.ndarray:
    """The conditional mean's two parts and the variance: [3, symbols].

    An AP's combiner correlates only with the clients on the pilots that it serves, so `mixing` holds only
    their columns, one AP after another: those of AP l are columns[starts[l] : starts[l + 1]].
    """
    aps, antennas, symbols = power.shape[0], power.shape[1], parts.shape[1]
    square = antennas * antennas
    sums, chosen = np.zeros((3, symbols), np.float32), np.empty_like(parts)
    t, y = np.empty((2 * square, symbols), np.float32), np.empty((square, symbols), np.float32)
    u = np.empty((2, antennas * symbols), np.float32)
    for ap in range(aps):
        first, count = starts[ap], starts[ap + 1] - starts[ap]
        for place in range(count):
            source, target = parts[columns[first + place]], chosen[place]
            for i in range(symbols):
                target[i] = source[i]
        np.dot(mixing[first : first + count].T, chosen[:count], t)
        np.dot(power[ap].reshape(square, -1), loads, y)
        fill_normal(u[0], u[1], seed, ap * antennas * symbols)
        _add_terms(t, y, u[0].reshape(antennas, -1), u[1].reshape(antennas, -1), sums)
    return sums


@compiled
def _add_terms(t: np.ndarray, y: np.ndarray, u_re: np.ndarray, u_im: np.ndarray, sums: np.ndarray) -> None:
    antennas, symbols = u_re.shape
    t_re, t_im = np.zeros(symbols, np.float32), np.zeros(symbols, np.float32)
    mean_re, mean_im, variance = sums[0], sums[1], sums[2]
    for a in range(antennas):
        a_re, a_im = u_re[a], u_im[a]
        for b in range(antennas):
            entry = a * antennas + b
            m_re, m_im, packed, b_re, b_im = t[entry], t[len(y) + entry], y[entry], u_re[b], u_im[b]
            for i in range(symbols):
                t_re[i] += m_re[i] * b_re[i] - m_im[i] * b_im[i]
                t_im[i] += m_re[i] * b_im[i] + m_im[i] * b_re[i]
            for i in range(symbols):
                variance[i] += packed[i] * (a_re[i] * (b_re[i] - b_im[i]) + a_im[i] * (b_re[i] + b_im[i]))
        for i in range(symbols):
            mean_re[i] += t_re[i] * a_re[i] + t_im[i] * a_im[i]
            mean_im[i] += t_re[i] * a_im[i] - t_im[i] * a_re[i]
        for i in range(symbols):
            variance[i] -= t_re[i] * t_re[i] + t_im[i] * t_im[i]
            t_re[i] = t_im[i] = 0


@compiled
def fill_normal(real: np.ndarray, imaginary: np.ndarray, seed: np.uint64, position: int) -> None:
    """CN(0, 1) by Box and Muller's method, from the SplitMix64 sequence of `seed`, starting at `position`.

    The logarithm and the sine are series good to float32, since calls to the C library would not vectorise.
    """
    f32, u64 = np.float32, np.uint64
    for i in range(len(real)):
        bits = seed + u64(position + i + 1) * u64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
        bits ^= bits >> u64(31)
        uniform = (f32(np.int32(bits >> u64(33))) + f32(0.5)) * f32(2.0**-31)
        exponent = np.int32(f32(uniform).view(np.int32) - np.int32(0x3F3504F3)) >> 23  # mantissa around 1
        mantissa = np.int32(f32(uniform).view(np.int32) - (exponent << 23)).view(np.float32)
        s = (mantissa - f32(1)) / (mantissa + f32(1))
        z = s * s
        series = s * (f32(2) + z * (f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * f32(2 / 9)))))
        radius = np.sqrt(abs(series + f32(np.int32(exponent)) * f32(0.6931471805599453)))
        x = f32(np.int32(bits)) * f32(np.pi * 2.0**-32)  # half the angle, within a quarter turn of zero
        z = x * x
        sine = x * (
            f32(1)
            + z
            * (
                f32(-1 / 6)
                + z * (f32(1 / 120) + z * (f32(-1 / 5040) + z * (f32(1 / 362880) + z * f32(-1 / 39916800))))
            )
        )
        cosine = f32(1) + z * (
            f32(-1 / 2)
            + z
            * (
                f32(1 / 24)
                + z
                * (f32(-1 / 720) + z * (f32(1 / 40320) + z * (f32(-1 / 3628800) + z * f32(1 / 479001600))))
            )
        )
        real[i] = radius * (cosine * cosine - sine * sine)
        imaginary[i] = radius * f32(2) * sine * cosine
