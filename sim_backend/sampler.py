"""An exact draw of a linear combiner's output, where every symbol has its own channel.

The combiner at AP l is v = B u, with B B^H = Q and u ~ CN(0, I). Given u, all that the AP receives is
Gaussian, so the channels themselves need not be drawn. With s_m what client m sends, R_m its channel's
correlation and K_m that channel's covariance with v:

    t = sum_m conj(s_m) B^+ K_m^H B u          Y = sum_m |s_m|^2 B^H R_m B + noise B^H B
    output ~ CN( sum_l t^H u ,  sum_l (u^H Y u - |t|^2) )

The sums over clients are matrix products, with the symbols of a tile along the rows.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import scipy.linalg  # noqa: F401  (loads the BLAS that numba calls, so that its threads can be limited)
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from phy.estimation import Estimator, hermitian
from phy.seams.phy import Combiner
from phy.theory.closed_form import channel_covariance, combiner_covariance
from sim_backend.waveform.kernels import splitmix64

TILE = 512
"""Symbols drawn at a time. It keys the draws, so changing it changes every result."""

Moments = Callable[[Tensor, Tensor, int], Tensor]
"""Maps (Re s, Im s), (|s|^2, 1) and a seed to the output's conditional mean, as two parts, and its variance."""
compiled = numba.njit(fastmath=True, nogil=True, cache=True, error_model="numpy")


def sample_sum(
    estimator: Estimator, combiner: Combiner, sent: Tensor, streams: Callable[[int], np.random.Generator]
) -> Tensor:
    """Draw the combiner's output [n] for what the clients send, [clients, n] in sqrt(mW).

    streams: gives the generator for each tile.
    """
    moments = (_compiled if sent.device.type == "cpu" else _in_torch)(
        *_tables(estimator, combiner), sent.device
    )
    output = sent.new_empty(sent.shape[1])

    def draw(tile: int) -> None:
        rng, symbols = streams(tile), sent[:, tile * TILE : (tile + 1) * TILE]
        parts = torch.cat([symbols.real, symbols.imag])
        loads = torch.cat([symbols.real**2 + symbols.imag**2, parts.new_ones(1, parts.shape[1])])
        real, imaginary, variance = moments(parts, loads, int(rng.integers(2**63)))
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


def _in_torch(mixing: np.ndarray, power: np.ndarray, device: torch.device) -> Moments:
    """Make the `Moments` of `_tables` from torch's operations, for any device."""
    mixings, powers = torch.from_numpy(mixing).to(device), torch.from_numpy(power).to(device)

    def moments(parts: Tensor, loads: Tensor, seed: int) -> Tensor:
        generator, shape = torch.Generator(device).manual_seed(seed), (*power.shape[:2], parts.shape[1])
        u = torch.randn(shape, dtype=torch.complex64, device=device, generator=generator)
        t = (torch.complex(*(mixings @ parts).unbind(1)) * u[:, None]).sum(2)
        mean, outer = (t.conj() * u).sum((0, 1)), u[:, :, None] * u[:, None].conj()
        variance = ((powers @ loads) * (outer.real + outer.imag)).sum((0, 1, 2)) - t.abs().square().sum(
            (0, 1)
        )
        return torch.stack([mean.real, mean.imag, variance])

    return moments


def _compiled(mixing: np.ndarray, power: np.ndarray, device: torch.device) -> Moments:
    """Make the `Moments` of `_tables` from the numba kernel, for the CPU."""
    by_column = mixing.reshape(len(mixing), -1, mixing.shape[-1]).swapaxes(1, 2)
    aps, columns = np.nonzero(by_column.any(2))
    sparse = (by_column[aps, columns], columns.copy(), np.searchsorted(aps, np.arange(len(mixing) + 1)))
    return lambda parts, loads, seed: torch.from_numpy(
        _moments_kernel(*sparse, power, parts.numpy(), loads.numpy(), np.uint64(seed))
    )


@compiled
def _moments_kernel(
    mixing: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    power: np.ndarray,
    parts: np.ndarray,
    loads: np.ndarray,
    seed: np.uint64,
) -> np.ndarray:
    """The output's conditional mean, as two parts, and its variance: [3, symbols]. Compiled for the CPU.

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
    """Add one AP's terms to `sums` [3, symbols]: t^H u to the mean's two parts, and u^H Y u - |t|^2 to the variance."""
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
    """Fill two arrays with CN(0, 1) draws, by Box and Muller's method, from `position` on in SplitMix64's sequence.

    The logarithm and the sine are series good to float32, since calls to the C library would not vectorise.
    """
    f32, u64 = np.float32, np.uint64
    for i in range(len(real)):
        bits = splitmix64(seed, position + i + 1)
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
