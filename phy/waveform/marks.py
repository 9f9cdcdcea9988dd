"""The receiver of a frame with shared pilots: it reads the clients' marks, and finds who is missing."""

from dataclasses import replace

import numpy as np

from phy.seams.grid import Hits
from phy.seams.sharing import LEAK, MarkLayout, Marks, Sharing
from phy.waveform.frame import Frame
from phy.waveform.receiver import FrameReading

FADED = 0.03
"""A mark with less than this share of its expected power counts as missing."""
FEW_CLIENTS = 24
"""Among more clients than this, some mark fades further by chance, so the share falls.

On 4 antennas, the chance of a fade goes with the fourth power of its depth.
"""
SIGMAS = 3


def read_marks(
    frame: Frame, layout: MarkLayout, grid: np.ndarray, reading: FrameReading, hits: Hits, amplitude: float
) -> Marks:
    """Take the marks out of a frame [outputs, symbols, tones]. amplitude: the pilots' over that of a unit input.

    Under one pilot for all, each AP's tracked phase is undone in them, as it is in the data.
    """
    rows = grid.reshape(*reading.noise.shape, *grid.shape[1:])[:, :, frame.mark_rows].astype(complex)
    if frame.streams == 1 and len(reading.turn):
        rows *= reading.turn[-1, :, :, None, None].conj()
    power = (abs(rows) ** 2).mean(1)
    noise = np.broadcast_to(reading.noise.mean(1)[:, None, None], power.shape)
    floor = noise + LEAK * (power.mean(2, keepdims=True) + power[..., ::-1])
    hit = np.any(hits.raised[:, frame.mark_rows], axis=0, keepdims=True).T
    symbol, tone = np.nonzero((layout.owner >= 0) & ~hit)
    sent = amplitude * layout.amplitude[symbol, tone] * frame.chirps[0, tone]
    noise, floor = (each[:, symbol, tone] / abs(sent) ** 2 for each in (noise, floor))
    return Marks(
        rows[:, :, symbol, tone] / sent, layout.owner[symbol, tone], tone, noise, floor, layout.clients
    )


def missing_marks(marks: Marks, expected: np.ndarray) -> np.ndarray:
    """The clients whose marks are missing, [clients] bool. expected: each link's power in them, [clients, aps].

    A mark's power over the expected one is averaged over the APs that would hear it, which evens out its fading. A
    client counts as missing only if noise cannot explain so low a figure, so a weak one is never lost by chance.
    """
    weights = marks.trust(expected) / expected.clip(1e-300)
    total, terms = (weights * expected).sum(1), marks.values.shape[1] * marks.counts.clip(1)
    seen = (weights * marks.mean(marks.energy)).sum(1)
    spread = np.sqrt(((weights * marks.mean(marks.noise)) ** 2).sum(1) / terms)
    faded = FADED * min(1, FEW_CLIENTS / marks.clients) ** (1 / 4)
    return (seen < faded * total) & (SIGMAS * spread < FADED * total)


def by_client(reading: FrameReading, sharing: Sharing) -> FrameReading:
    """Turn the estimates of plain shared pilots into each client's, by its share of its pilot's mean gain."""
    assert sharing.gains is not None
    on_pilot = np.zeros((sharing.pilots, sharing.gains.shape[1]))
    np.add.at(on_pilot, sharing.pilot, sharing.gains)
    share, pilot = (sharing.gains / on_pilot[sharing.pilot].clip(1e-300)).T[:, None], sharing.pilot
    error = sharing.gains.T[:, None] * (1 - share) + share**2 * reading.error[..., pilot]
    channel = share[..., None] * reading.channel[:, :, pilot]
    return replace(reading, channel=channel, error=error, turn=reading.turn[..., pilot])
