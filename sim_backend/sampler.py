"""An exact draw of a linear combiner's output, where every symbol has its own channel.

The combiner at AP l is v = B u, with B B^H = Q and u ~ CN(0, I). Given u, all that the AP receives is
Gaussian, so the channels themselves need not be drawn. With s_m what client m sends:

    t = sum_m conj(s_m) B^+ K_m^H B u          Y = sum_m |s_m|^2 B^H R_m B + noise B^H B
    output ~ CN( sum_l t^H u ,  sum_l (u^H Y u - |t|^2) )

The sums over clients are matrix products, with the symbols of a tile along the rows.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from phy.estimation import Estimator, hermitian
from phy.seams.phy import Combiner
from phy.theory.closed_form import channel_covariance, combiner_covariance
from sim_backend import kernels

TILE = 512
"""Symbols drawn at a time. It keys the draws, so changing it changes every result."""

Moments = Callable[[Tensor, Tensor, int], Tensor]
"""From (Re s, Im s), (|s|^2, 1) and a seed, to the conditional mean's two parts and the variance."""


def sample_sum(
    estimator: Estimator, combiner: Combiner, sent: Tensor, streams: Callable[[int], np.random.Generator]
) -> Tensor:
    """sent: [clients, n], in sqrt(mW). Returns [n]."""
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
    by_column = mixing.reshape(len(mixing), -1, mixing.shape[-1]).swapaxes(1, 2)
    aps, columns = np.nonzero(by_column.any(2))
    sparse = (by_column[aps, columns], columns.copy(), np.searchsorted(aps, np.arange(len(mixing) + 1)))
    return lambda parts, loads, seed: torch.from_numpy(
        kernels.moments(*sparse, power, parts.numpy(), loads.numpy(), np.uint64(seed))
    )
