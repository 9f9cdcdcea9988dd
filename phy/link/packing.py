"""From real vectors to complex symbols and back."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import prev_fast_len
from torch import Tensor


def pack(values: Tensor) -> Tensor:
    """Pack real values into complex symbols: [..., d] -> [..., ceil(d / 2)].

    Neighbours share a symbol, since layers differ in scale.
    """
    odd = values.shape[-1] % 2  # padding also copies, which a row at an odd address needs
    padded = torch.nn.functional.pad(values, (0, odd)) if odd or values.storage_offset() % 2 else values
    return torch.view_as_complex(padded.reshape(*values.shape[:-1], -1, 2).contiguous())


def unpack(symbols: Tensor, size: int) -> Tensor:
    """Undo `pack`, and drop its padding: [..., n] -> [..., size]."""
    return torch.view_as_real(symbols.resolve_conj()).flatten(-2)[..., :size]


def by_subcarrier(size: int, tones: int) -> Tensor:
    """The order that gives each subcarrier a run of consecutive entries, as in the cell-free paper.

    Every OFDM symbol then draws on all layers, and their powers are alike. Send `symbols[..., order]`.
    """
    return torch.argsort(torch.arange(size) % tones, stable=True).argsort()


@dataclass(frozen=True)
class Scrambler:
    """A unitary map that all clients share: random phases, a DFT over the whole vector, a permutation.

    It makes any update look Gaussian to the amplifier, and spreads the error evenly over the entries.
    """

    phases: list[tuple[slice, Tensor]]
    """For each DFT, the entries that it covers and their phases."""
    order: Tensor

    @classmethod
    def draw(cls, rng: np.random.Generator, size: int, device: str, fast: bool = False) -> "Scrambler":
        """Draw a scrambler for `size` symbols.

        fast: in place of one DFT of an awkward length, use two of the nearest good length, one from each end.
        """
        span = prev_fast_len(size, real=True) if fast else size
        phases = []
        for start in sorted({0, size - span}):
            angles = torch.from_numpy(2 * np.pi * rng.random(span)).to(device, torch.float32)
            phases.append((slice(start, start + span), torch.complex(angles.cos(), angles.sin())))
        return cls(phases, torch.from_numpy(rng.permutation(size)).to(device))

    def apply(self, symbols: Tensor) -> Tensor:
        symbols = symbols.clone()
        for part, phases in self.phases:
            symbols[..., part] = torch.fft.fft(symbols[..., part].mul_(phases), norm="ortho")
        return reorder(symbols, self.order)

    def undo(self, symbols: Tensor) -> Tensor:
        symbols = put_back(symbols, self.order)
        for part, phases in reversed(self.phases):
            symbols[..., part] = torch.fft.ifft(symbols[..., part], norm="ortho").mul_(phases.conj())
        return symbols


def reorder(symbols: Tensor, order: Tensor) -> Tensor:
    """Permute the last axis, as `symbols[..., order]` does, but several times faster."""
    return symbols.gather(-1, order.expand_as(symbols))


def put_back(symbols: Tensor, order: Tensor) -> Tensor:
    """Undo `reorder`."""
    return symbols.new_empty(symbols.shape).scatter_(-1, order.expand_as(symbols), symbols)
