"""Where pilots and data lie in a burst.

    pilots 1..P  pilots P..1  two blank symbols  data  tracking  data  tracking ...

Each input sends two full-band pilots alone, in mirrored order, so that all estimates refer to one instant.
The blanks show the noise. In a tracking symbol, each input has a comb of subcarriers to itself.
Under interference, the pilots are repeated: 1..P 1..P P..1 P..1.
Clients that share a pilot count as one input, and the frame ends with their marks.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

BLANKS = 2
COMB_TONES = 4
"""The fewest subcarriers that an input has in a tracking symbol."""
BEAM_PILOTS = 3
"""Pairs of pilots in a frame with one precoded pilot. It cannot be smoothed over the band, so it is repeated."""


@dataclass(frozen=True)
class Frame:
    """The positions and values of the pilots, blank symbols and data in one burst's resource grid."""

    tones: int
    streams: int
    """The number of inputs that have pilots of their own."""
    data_symbols: int
    tracking_period: int
    precoded: bool
    """Whether the pilots pass through the precoder, as the data does."""
    repeats: int = 1
    """How many times the frame holds its full-band pilots."""
    uplink: bool = False
    marks: int = 0
    """The number of symbols that hold the clients' marks."""

    @property
    def is_broadcast(self) -> bool:
        """Whether the clients listen to one beam, each by itself."""
        return self.precoded and not self.uplink

    @property
    def slots(self) -> int:
        """The number of full-band pilot symbols before their mirror images."""
        return (BEAM_PILOTS if self.precoded and self.streams == 1 else self.streams) * self.repeats

    @cached_property
    def pilot_rows(self) -> np.ndarray:
        """The rows of the full-band pilots: [first or mirrored, copies, streams]."""
        first = np.arange(self.slots).reshape(-1, self.streams)
        return np.stack([first, 2 * self.slots - 1 - first])

    @property
    def blanks(self) -> slice:
        """The rows of the blank symbols, in which the noise is measured."""
        return slice(2 * self.slots, 2 * self.slots + BLANKS)

    @property
    def estimate_row(self) -> float:
        """The instant that the channel estimates refer to: between the first pilots and their mirror images."""
        return self.slots - 0.5

    @cached_property
    def chirps(self) -> np.ndarray:
        """The first and the second pilot, [2, tones]. Both have low peaks, and they hardly correlate."""
        chirp = np.exp(1j * np.pi * np.arange(self.tones) ** 2 / self.tones).astype(np.complex64)
        return np.stack([chirp, chirp.conj()])

    @cached_property
    def combs(self) -> np.ndarray:
        """The tracking pilots, [streams, symbols of one group, tones]. Each has the energy of a full-band pilot."""
        symbols = -(-self.streams // (self.tones // COMB_TONES))
        teeth = -(-self.streams // symbols)
        stream = np.arange(self.streams)[:, None, None]
        mask = (np.arange(symbols)[:, None] == stream // teeth) & (
            np.arange(self.tones) % teeth == stream % teeth
        )
        return (mask * np.sqrt(self.tones / mask.sum((1, 2), keepdims=True)) * self.chirps[0]).astype(
            np.complex64
        )

    @cached_property
    def _teeth(self) -> np.ndarray:
        """A mask [symbols of one tracking group x tones, streams]: 1 on the elements of each stream's comb."""
        return (self.combs != 0).reshape(self.streams, -1).T.astype(float)

    def expected_tracking(self, channel: np.ndarray) -> np.ndarray:
        """The tracking pilots as a channel would give them: [..., streams, tones] -> [..., group's symbols, tones]."""
        return np.einsum("...st,syt->...yt", channel, self.combs)

    def sum_combs(self, group: np.ndarray) -> np.ndarray:
        """Sum over each stream's comb: [..., symbols of one group, tones] -> [..., streams]."""
        return group.reshape(*group.shape[:-2], -1) @ self._teeth

    @cached_property
    def data_rows(self) -> np.ndarray:
        """The row of each data symbol in the grid."""
        symbol = np.arange(self.data_symbols)
        return self.blanks.stop + symbol + symbol // self.tracking_period * self.combs.shape[1]

    @cached_property
    def tracking_rows(self) -> np.ndarray:
        """The rows of the tracking pilots, [groups, symbols of one group]. The last group ends the burst."""
        ends = np.minimum(
            np.arange(0, self.data_symbols, self.tracking_period) + self.tracking_period, self.data_symbols
        )
        return self.data_rows[ends - 1, None] + 1 + np.arange(self.combs.shape[1])

    @cached_property
    def interpolation(self) -> np.ndarray:
        """Weights [data symbols, groups] that interpolate the tracking groups linearly, from 0 at the pilots."""
        knots = np.concatenate([[self.estimate_row], self.tracking_rows.mean(1)])
        return np.stack([np.interp(self.data_rows, knots, unit) for unit in np.eye(len(knots))[1:]], axis=1)

    @property
    def symbols(self) -> int:
        """All of the frame's symbols: pilots, blanks, data, tracking and marks."""
        return self.blanks.stop + self.data_symbols + self.tracking_rows.size + self.marks

    @property
    def mark_rows(self) -> slice:
        return slice(self.symbols - self.marks, self.symbols)

    @property
    def pilot_energy(self) -> int:
        """The energy of one input's pilots and mark, at unit power per subcarrier."""
        return (2 * self.slots // self.streams + len(self.tracking_rows) + bool(self.marks)) * self.tones

    def pilot_grid(self) -> np.ndarray:
        """The grid [streams, symbols, tones] with pilots at unit power, and with the data left empty."""
        grid = np.zeros((self.streams, self.symbols, self.tones), np.complex64)
        grid[np.arange(self.streams), self.pilot_rows] = self.chirps[:, None, None]
        grid[:, self.tracking_rows] = self.combs[:, None]
        return grid

    def shared_grid(self, pilot: np.ndarray, marks: np.ndarray) -> np.ndarray:
        """The same for clients on these pilots, with their marks [clients, mark symbols, tones]."""
        grid = self.pilot_grid()[pilot]
        grid[:, self.mark_rows] = marks * self.chirps[0]
        return grid

    def carrying(
        self, pilots: np.ndarray, symbols: np.ndarray | None, precoder: np.ndarray, limit_mw: float = np.inf
    ) -> np.ndarray:
        """Fill a grid of pilots with precoded data. `pilots` may be overwritten.

        pilots: rows of `pilot_grid`, scaled. symbols: [rows or 1, n], if there is data. precoder: [tones or 1, inputs].
        limit_mw: an input whose data would pass this mean power sends its whole frame more softly.
        """
        factors = precoder.T[:, None].astype(np.complex64, copy=False)
        grid = pilots * factors if self.precoded else pilots
        if symbols is None:
            return grid
        data = np.zeros((len(symbols), self.data_symbols * self.tones), np.complex64)
        data[:, : symbols.shape[1]] = symbols
        grid[:, self.data_rows] = sent = data.reshape(len(data), -1, self.tones) * factors
        if limit_mw < np.inf:
            power_mw = np.vecdot(sent, sent).real.sum(1) * min(self.tones / symbols.shape[1], 1)
            grid *= np.sqrt(limit_mw / np.maximum(power_mw, limit_mw))[:, None, None]
        return grid
