"""The frequency-domain simulator for multipath channels: perfect radios, and a channel matrix a resource element."""

from typing import Any

import numpy as np
import torch

from phy.seams.grid import Arrival, FrameJob, PendingFrame, used_bins
from phy.seams.phy import Overhead
from phy.settings import Direction
from phy.streams import stream
from sim_backend.channels.propagation import Propagation
from sim_backend.seeding import channel, seeded


class SimulatedGrid:
    """The `GridChannel` that multiplies each resource element by the channel's response, and adds noise."""

    preamble_symbols = 0

    def __init__(self, propagation: Propagation, gap_s: float) -> None:
        """gap_s: the time between frames, so that a moving client's channel ages as it would on air."""
        self._propagation, self._gap_s, self._scene = propagation, gap_s, propagation.scene
        self._awgn = channel.AWGN(precision="single", device=self._scene.device)
        self.start_round(0)

    def start_round(self, index: int) -> None:
        self._round, self._frames, self._time_s = index, 0, 0.0
        self._propagation.start_round(index)

    def now_s(self) -> float:
        return self._time_s

    def carry(
        self,
        direction: Direction,
        clients: np.ndarray,
        grid: np.ndarray,
        sounding: bool,
        job: FrameJob | None = None,
    ) -> PendingFrame:
        scene, symbols, start_s = self._scene, grid.shape[1], self._time_s
        times_s = start_s + scene.ofdm.symbol_s * (np.arange(symbols) + 0.5)
        frequencies_hz = used_bins(scene.ofdm) * scene.ofdm.subcarrier_spacing_hz
        truth = self._propagation.response(direction, times_s, frequencies_hz)[..., clients]
        truth = truth if direction == "uplink" else truth.swapaxes(2, 3)
        equation = "toi,ist->ost" if len(truth) == 1 else "stoi,ist->ost"
        clean = torch.einsum(equation, torch.from_numpy(truth).squeeze(0), torch.from_numpy(grid))
        with seeded(stream(scene.seed, "noise", self._round, self._frames), scene.device):
            received = self._awgn(clean.contiguous(), self._propagation.noise_mw(direction)).cpu().numpy()
        self._frames += 1
        self._time_s += symbols * scene.ofdm.symbol_s + self._gap_s
        return PendingFrame(Overhead(0, 0), lambda: Arrival(received, start_s, channel=truth))

    def describe(self) -> dict[str, Any]:
        return {"channel": self._propagation.describe()}

    def close(self) -> None:
        pass
