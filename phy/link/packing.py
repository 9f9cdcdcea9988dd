"""From real vectors to complex symbols and back."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def pack(values: Tensor) -> Tensor:
    """Neighbours share a symbol, since layers differ in scale: [..., d] -> [..., ceil(d / 2)]."""
    odd = values.shape[-1] % 2  # padding also copies, which a row at an odd address needs
    padded = torch.nn.functional.pad(values, (0, odd)) if odd or values.storage_offset() % 2 else values
    return torch.view_as_complex(padded.reshape(*values.shape[:-1], -1, 2).contiguous())


def unpack(symbols: Tensor, size: int) -> Tensor:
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

    phases: Tensor
    order: Tensor

    @classmethod
    def draw(cls, rng: np.random.Generator, size: int, device: str) -> "Scrambler":
        phases = np.exp(2j * np.pi * rng.random(size)).astype(np.complex64)
        return cls(torch.from_numpy(phases).to(device), torch.from_numpy(rng.permutation(size)).to(device))

    def apply(self, symbols: Tensor) -> Tensor:
        return torch.fft.fft(symbols * self.phases, norm="ortho")[..., self.order]

    def undo(self, symbols: Tensor) -> Tensor:
        return torch.fft.ifft(put_back(symbols, self.order), norm="ortho") * self.phases.conj()


def put_back(symbols: Tensor, order: Tensor) -> Tensor:
    """The inverse of `symbols[..., order]`."""
    restored = torch.empty_like(symbols)
    restored[..., order] = symbols
    return restored
