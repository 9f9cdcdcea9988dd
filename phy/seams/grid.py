"""The seam between a frame of resource elements and what carries it: the modem, or a simulated channel."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from phy.settings import Direction, Ofdm


def used_bins(ofdm: Ofdm) -> np.ndarray:
    """The subcarriers' signed indices, in rising order: half on each side of the empty ones at DC."""
    upper = np.arange(int(ofdm.tones) // 2) + (ofdm.dc_tones + 1) // 2
    return np.concatenate([-upper[::-1], upper])


@dataclass(frozen=True)
class Arrival:
    grid: np.ndarray
    """[outputs, symbols, tones]; zero for a radio that gave nothing."""
    time_s: float
    """When the frame began."""
    faults: dict[str, str] = field(default_factory=dict)
    channel: np.ndarray | None = None
    """The truth, [symbols or 1, tones, outputs, inputs], from a simulator of resource grids."""
    overhead_symbols: float = 0.0
    """What the grid channel added: preamble and beacons."""
    overhead_energy: float = 0.0
    record: dict[str, Any] | None = None
    """JSON-ready: all that is needed to demodulate a recording of it again."""


class GridChannel(Protocol):
    @property
    def preamble_symbols(self) -> int:
        """The symbols that it adds to each frame."""

    def start_round(self, index: int) -> None: ...

    def carry(self, direction: Direction, clients: np.ndarray, grid: np.ndarray, coherent: bool) -> Arrival:
        """grid: [inputs, symbols, tones]. `coherent`: keep the phase of the frame before."""

    def describe(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


@runtime_checkable
class Radios(Protocol):
    """A grid channel whose radios have oscillators of their own."""

    @property
    def drifts(self) -> bool: ...

    def recover(self) -> None: ...

    def correct(self, residual_hz: dict[str, float], time_s: float) -> None:
        """From `time_s` on, also undo these frequency offsets."""

    def diagnostics(self) -> dict[str, Any]: ...
