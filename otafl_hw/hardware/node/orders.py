"""Lays a timed order out for the device: its roles' parts become one padded burst or capture on all channels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from otafl_hw.hardware.wire import (
    MAX_SAMPLES,
    Open,
    Part,
    RadioError,
    SendOrder,
    TimedOrder,
    WatchOrder,
    is_within_full_scale,
)
from phy.seams.air import guard_ticks
from phy.seams.following import Follower


@dataclass(frozen=True)
class LoadedOrder:
    """A burst or a capture on all open channels, from its first part's start to its last one's end, with padding."""

    tick: int
    count: int
    rows: Mapping[str, list[int]]
    """For the role of each part, the places of its channels among the open ones."""
    samples: np.ndarray | None
    """A burst's samples, [open channels, count]."""

    @property
    def used_rows(self) -> list[int]:
        return [row for rows in self.rows.values() for row in rows]

    def turned(self, followers: Mapping[str, Follower]) -> "LoadedOrder":
        """The burst, with the samples of each of these roles rotated by the phase that its follower has tracked."""
        assert self.samples is not None
        burst = self.samples.copy()
        for role, follower in followers.items():
            burst[self.rows[role]] = follower.turned(self.tick, burst[self.rows[role]])
        return replace(self, samples=clip_to_full_scale(burst))

    def cut(self, capture: np.ndarray, first: int, part: Part) -> np.ndarray:
        """One part's samples [its channels, count], from a capture of all open channels that began at `first`."""
        return capture[self.rows[part.role], part.tick - first : part.tick - first + part.count]


def load(order: TimedOrder, samples: np.ndarray, opened: Open) -> LoadedOrder:
    """Check an order against the roles that the radio was opened with, and lay its parts out."""
    sends = isinstance(order, SendOrder)
    rows = {part.role: _rows(part.role, opened, sends) for part in order.parts}
    if len(rows) < len(order.parts):
        raise RadioError("malformed", "an order has one part for each role")
    start = min(part.tick for part in order.parts)
    span = max(part.tick + part.count for part in order.parts) - start
    if len(opened.channels) * span > MAX_SAMPLES:
        raise RadioError("oversized", f"over {MAX_SAMPLES} samples at once: lower ofdm.burst_symbols")
    sizes = [_payload_size(order, part, len(rows[part.role])) for part in order.parts]
    if samples.size != sum(sizes):
        raise RadioError("malformed", f"{samples.size} samples came where {sum(sizes)} belong")
    pad = guard_ticks(opened.sample_rate_hz) // 2
    tick, count = start - pad, span + 2 * pad
    if not sends:
        if not is_within_full_scale(samples):
            raise RadioError("bad_samples", "a beacon's pattern must be finite and within full scale")
        return LoadedOrder(tick, count, rows, None)
    burst = np.zeros((len(opened.channels), count), np.complex64)
    for part, own in zip(order.parts, np.split(samples, np.cumsum(sizes[:-1], dtype=int)), strict=True):
        burst[rows[part.role], part.tick - tick : part.tick - tick + part.count] = own.reshape(-1, part.count)
    return LoadedOrder(tick, count, rows, burst)


def _payload_size(order: TimedOrder, part: Part, channels: int) -> int:
    """How many of a message's samples belong to a part: a burst for each channel, one beacon pattern, or none."""
    if isinstance(order, SendOrder):
        return channels * part.count
    return part.count if isinstance(order, WatchOrder) else 0


def _rows(name: str, opened: Open, sends: bool) -> list[int]:
    """The places of a role's channels among the open ones. Refuses a role that was not opened for this direction."""
    if (role := opened.roles.get(name)) is None:
        raise RadioError("malformed", f"it was not opened with a role {name!r}")
    if sends and role.tx_gain_db is None:
        raise RadioError("limit", f"{name} was opened only to listen: give it a tx_gain_db")
    if not sends and role.rx_gain_db is None:
        raise RadioError("limit", f"{name} was opened only to send")
    return opened.rows(name)


def clip_to_full_scale(burst: np.ndarray) -> np.ndarray:
    """Clip I and Q in place, since a rotation can take a sample that was within full scale past it."""
    np.clip(burst.view(np.float32), -1, 1, out=burst.view(np.float32))
    return burst
