"""Correlated Rayleigh block fading, pilots and noise, on Sionna's flat-fading blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from phy.seams.phy import Burst
from phy.streams import stream
from sim_backend.layout import square_root
from sim_backend.scene import Scene
from sim_backend.seeding import channel, seeded

TILE_ENTRIES = 1 << 19
"""Channel coefficients drawn at a time. It keys the draws, so changing it changes every result."""


@dataclass(frozen=True)
class Tile:
    """A run of coherence blocks whose channels are drawn together, under one key.

    Blocks are numbered through the round: sub-band by sub-band, then in time. Tile `index` holds `size` of them, and a
    burst uses those from `start` to before `stop`.
    """

    index: int
    size: int
    start: int
    stop: int

    @property
    def part(self) -> slice:
        """The blocks in use, within the tile."""
        return slice(self.start - self.index * self.size, self.stop - self.index * self.size)


@dataclass(frozen=True)
class Blocks:
    """The coherence blocks that a burst covers. A block is one sub-band for one coherence time."""

    burst: Burst
    first: int
    """The index of the coherence time in which the burst starts."""

    @property
    def symbols(self) -> int:
        """The OFDM symbols in one block."""
        needed = -(-self.burst.size // self.burst.band.tones)
        return min(self.burst.band.coherent_symbols or needed, needed)

    @property
    def times(self) -> int:
        """The number of coherence times that the burst spans."""
        return -(-self.burst.size // (self.symbols * self.burst.band.tones)) if self.burst.size else 1

    @property
    def elements(self) -> int:
        """The resource elements in one block."""
        return self.symbols * self.burst.band.subband_tones

    def tiles(self, coefficients: int) -> Iterator[Tile]:
        """Split the blocks into tiles of bounded memory. coefficients: the channel coefficients in one block."""
        band = self.burst.band
        size = int(np.clip(TILE_ENTRIES // coefficients, 1, 2048 if band.coherent_symbols else band.subbands))
        start, stop = self.first * band.subbands, (self.first + self.times) * band.subbands
        for index in range(start // size, -(-stop // size)):
            yield Tile(index, size, max(start, index * size), min(stop, (index + 1) * size))

    def where(self, tile: Tile, elements: range, device: str) -> tuple[Tensor, Tensor]:
        """Each block's sub-band [blocks], and its elements' places in the payload [blocks, elements]."""
        band, block = self.burst.band, torch.arange(tile.start, tile.stop, device=device)[:, None]
        element = torch.arange(elements.start, elements.stop, device=device)
        subband = block % band.subbands
        symbol = (block // band.subbands - self.first) * self.symbols + element // band.subband_tones
        tone = subband * band.subband_tones + element % band.subband_tones
        place = torch.where(tone < band.tones, symbol * band.tones + tone, self.burst.size)
        return subband[:, 0], place.clamp(max=self.burst.size)


class PerLink:
    """Applies each link's matrix, [clients, aps, antennas, antennas], to vectors [blocks, all antennas, clients]."""

    def __init__(self, matrices: Tensor) -> None:
        self._small = matrices.shape[-1] <= 4
        self._matrices = matrices.permute(3, 1, 2, 0).contiguous() if self._small else matrices

    def __call__(self, vectors: Tensor) -> Tensor:
        vectors = vectors.unflatten(1, (self._matrices.shape[1], -1))
        if not self._small:
            return torch.einsum("nlac,blcn->blan", self._matrices, vectors).flatten(1, 2)
        # A batch of tiny matrix products is several times slower than this sum over columns.
        result = self._matrices[0] * vectors[:, :, :1]
        for column in range(1, len(self._matrices)):
            result.addcmul_(self._matrices[column], vectors[:, :, column, None])
        return result.flatten(1, 2)


class Fading:
    """Draws a scene's Rayleigh channels and noise, keyed by purpose, and applies them with Sionna."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        network = scene.network
        self.coefficients = network.clients * network.aps * network.antennas
        self._generate = channel.GenerateFlatFadingChannel(
            network.clients, network.aps * network.antennas, precision="single", device=scene.device
        )
        self._apply = channel.ApplyFlatFadingChannel(precision="single", device=scene.device)
        self._awgn = channel.AWGN(precision="single", device=scene.device)

    def tensor(self, values: np.ndarray) -> Tensor:
        """The values as complex64, on the scene's device."""
        return torch.tensor(values, dtype=torch.complex64, device=self._scene.device)

    def draws(
        self, tiles: Iterable[Tile], clients: np.ndarray, *key: str | int
    ) -> Iterator[tuple[Tile, Tensor]]:
        """Draw each tile's channels h ~ CN(0, R) for these clients: [blocks, all antennas, clients].

        The uncorrelated draw is made for all clients, so that a client's channel does not depend on who else sends.
        """
        few = 10 * len(clients) < len(self._roots)  # then only their channels are worth correlating
        correlate = PerLink(self._roots[clients] if few else self._roots)
        for tile in tiles:
            with seeded(stream(self._scene.seed, "fading", *key, tile.index), self._scene.device):
                white = self._generate(tile.size)[tile.part]
            yield tile, correlate(white[..., clients]) if few else correlate(white)[..., clients]

    def add_noise(self, values: Tensor, variance: float, *key: str | int) -> Tensor:
        """Add complex Gaussian noise. The same key gives the same noise."""
        with seeded(stream(self._scene.seed, *key), self._scene.device):
            return self._awgn(values, variance)

    def propagate(self, gains: Tensor, symbols: Tensor) -> Tensor:
        """Apply gains [blocks, outputs, inputs] to symbols [blocks, elements, inputs]: [blocks, outputs, elements]."""
        if symbols.shape[1] == 1:
            return self._apply(symbols, gains[:, None]).mT
        # Sionna's block takes one product for each element, which is many times slower than one for the whole block.
        return gains @ symbols.mT

    @cached_property
    def _roots(self) -> Tensor:
        return self.tensor(square_root(self._scene.layout.correlation))
