"""An exact draw of a linear combiner's output, where every symbol has its own channel.

The combiner at AP l is v = B u, with B B^H = Q and u ~ CN(0, I). Given u, all that the AP receives is
Gaussian, so the channels themselves need not be drawn. With s_m what client m sends:

    t = sum_m conj(s_m) B^+ K_m^H B u          Y = sum_m |s_m|^2 B^H R_m B + noise B^H B
    output ~ CN( sum_l t^H u ,  sum_l (u^H Y u - |t|^2) )

The sums over clients are matrix products, with the symbols of a tile along the rows.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from phy.closed_form import channel_covariance, combiner_covariance
from phy.estimation import Estimator, hermitian
from phy.interface import Combiner

TILE = 512
"""Symbols drawn at a time. It keys the draws, so changing it changes every result."""
CACHE_ROWS = 160
"""Matrix entries a symbol that are worked on together, so that a tile's stay in the cache."""


def sample_sum(
    estimator: Estimator, combiner: Combiner, sent: Tensor, streams: Callable[[int], np.random.Generator]
) -> Tensor:
    """sent: [clients, n], in sqrt(mW). Returns [n]."""
    mixing, power = (torch.from_numpy(table).to(sent.device) for table in _tables(estimator, combiner))
    output = sent.new_empty(sent.shape[1])
    moments = _moments_compiled if sent.device.type == "cpu" else _moments

    def draw(tile: int) -> None:
        rng, symbols = streams(tile), sent[:, tile * TILE : (tile + 1) * TILE]
        parts = torch.cat([symbols.real, symbols.imag])
        loads = torch.cat([symbols.real**2 + symbols.imag**2, parts.new_ones(1, parts.shape[1])])
        real, imaginary, variance = moments(mixing, power, parts, loads, int(rng.integers(2**63)))
        noise = torch.from_numpy(rng.standard_normal((2, len(real)), dtype=np.float32)).to(real)
        noise *= (variance.clamp(min=0) / 2).sqrt()
        output[tile * TILE : (tile + 1) * TILE] = torch.complex(real + noise[0], imaginary + noise[1])

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(draw, range(-(-len(output) // TILE))))
    return output


def _tables(estimator: Estimator, combiner: Combiner) -> tuple[np.ndarray, np.ndarray]:
    """Real matrices that turn a symbol's (Re s, Im s) into t's matrix, and its (|s|^2, 1) into Y.

    mixing: [aps, 2, antennas, antennas, 2 clients]. power: [aps, antennas, antennas, clients + 1], where a
    Hermitian Y is packed as Re Y + Im Y. APs that serve nobody are left out.
    """
    values, vectors = np.linalg.eigh(combiner_covariance(estimator, combiner))
    active = values[:, -1] > 0
    values, vectors = values[active], vectors[active]
    kept = values > 1e-12 * values[:, -1:]
    roots = np.sqrt(np.where(kept, values, 1))[:, None]
    root, inverse = vectors * (kept[:, None] * roots), hermitian(vectors * (kept[:, None] / roots))
    mixing = (inverse @ hermitian(channel_covariance(estimator, combiner)[:, active]) @ root).astype(
        np.complex64
    )
    real, imaginary = np.moveaxis(mixing.real, 0, -1), np.moveaxis(mixing.imag, 0, -1)
    planes = np.stack([np.concatenate([real, imaginary], -1), np.concatenate([imaginary, -real], -1)], axis=1)
    noise = estimator.noise_mw * hermitian(root) @ root
    power = np.concatenate([hermitian(root) @ estimator.correlation[:, active] @ root, noise[None]])
    packed = np.moveaxis(power.real + power.imag, 0, -1)
    return np.ascontiguousarray(planes), np.ascontiguousarray(packed, dtype=np.float32)


def _moments(mixing: Tensor, power: Tensor, parts: Tensor, loads: Tensor, seed: int) -> Tensor:
    """The conditional mean's two parts and the variance, [3, symbols], in plain torch for accelerators."""
    generator = torch.Generator(parts.device).manual_seed(seed)
    shape = (*power.shape[:2], parts.shape[1])
    u = torch.randn(shape, dtype=torch.complex64, device=parts.device, generator=generator)
    t = (torch.complex(*(mixing @ parts).unbind(1)) * u[:, None]).sum(2)
    mean, outer = (t.conj() * u).sum((0, 1)), u[:, :, None] * u[:, None].conj()
    variance = ((power @ loads) * (outer.real + outer.imag)).sum((0, 1, 2)) - t.abs().square().sum((0, 1))
    return torch.stack([mean.real, mean.imag, variance])


def _moments_compiled(mixing: Tensor, power: Tensor, parts: Tensor, loads: Tensor, seed: int) -> Tensor:
    aps, antennas = power.shape[:2]
    symbols = parts.shape[1]
    step = max(1, max(CACHE_ROWS, len(parts)) // (2 * antennas**2))
    moments = np.zeros((3, symbols), np.float32)
    mixings, powers, rows, columns = mixing.numpy(), power.numpy(), parts.numpy(), loads.numpy()
    for first in range(0, aps, step):
        t = mixings[first : first + step].reshape(-1, len(rows)) @ rows
        y = powers[first : first + step].reshape(-1, len(columns)) @ columns
        _accumulate(t, y, antennas, np.uint64(seed), first * antennas, moments)
    return torch.from_numpy(moments)


@numba.njit(fastmath=True, nogil=True, cache=True, error_model="numpy")
def _accumulate(
    t: np.ndarray, y: np.ndarray, antennas: int, seed: np.uint64, first: int, moments: np.ndarray
) -> None:
    """Draw u for some APs, and add their terms to the moments. Every inner loop runs over the symbols."""
    symbols, square = t.shape[1], antennas * antennas
    u_re, u_im = np.empty((antennas, symbols), np.float32), np.empty((antennas, symbols), np.float32)
    t_re, t_im = np.empty(symbols, np.float32), np.empty(symbols, np.float32)
    mean_re, mean_im, variance = moments[0], moments[1], moments[2]
    for ap in range(len(y) // square):
        for a in range(antennas):
            fill_normal(u_re[a], u_im[a], seed, (first + ap * antennas + a) * symbols)
        for a in range(antennas):
            t_re[:], t_im[:] = 0, 0
            a_re, a_im = u_re[a], u_im[a]
            for b in range(antennas):
                entry = a * antennas + b
                m_re, m_im, packed = (
                    t[2 * ap * square + entry],
                    t[(2 * ap + 1) * square + entry],
                    y[ap * square + entry],
                )
                b_re, b_im = u_re[b], u_im[b]
                for i in range(symbols):
                    t_re[i] += m_re[i] * b_re[i] - m_im[i] * b_im[i]
                    t_im[i] += m_re[i] * b_im[i] + m_im[i] * b_re[i]
                for i in range(symbols):
                    variance[i] += packed[i] * (a_re[i] * (b_re[i] - b_im[i]) + a_im[i] * (b_re[i] + b_im[i]))
            for i in range(symbols):
                mean_re[i] += t_re[i] * a_re[i] + t_im[i] * a_im[i]
                mean_im[i] += t_re[i] * a_im[i] - t_im[i] * a_re[i]
                variance[i] -= t_re[i] * t_re[i] + t_im[i] * t_im[i]


@numba.njit(fastmath=True, nogil=True, cache=True, error_model="numpy")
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
