"""The seam between the modem and whatever carries samples: a simulator, radios or a recording.

Samples are C-contiguous complex64 [antennas, samples]; full scale is 1, for I and Q separately.
A tick is one sample period on the clock of the radio that it is given to.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from phy.settings import Direction

MAX_QUEUED = 128


def guard_ticks(sample_rate_hz: float) -> int:
    """Between two orders of one radio: it pads both ends of each, for its transients."""
    return 2 * max(64, round(100e-6 * sample_rate_hz))


def client_name(index: int) -> str:
    return f"ue{index}"


def ap_name(index: int) -> str:
    return f"ap{index}"


@dataclass(frozen=True)
class Role:
    """What a radio is in the network. Its name is only a label."""

    sends: Direction
    index: int
    """Among the clients, or among the APs."""
    antennas: int

    @property
    def is_client(self) -> bool:
        return self.sends == "uplink"


def roles_of(clients: int, aps: int, antennas: int) -> dict[str, Role]:
    """By radio name, APs first. antennas: at each AP."""
    return {ap_name(index): Role("downlink", index, antennas) for index in range(aps)} | {
        client_name(index): Role("uplink", index, 1) for index in range(clients)
    }


@dataclass(frozen=True)
class Levels:
    """The power, at the antenna, of a sample of magnitude 1."""

    full_scale_dbm: float
    rx_full_scale_dbm: float
    calibrated: bool = False


@dataclass(frozen=True)
class Hosted:
    """What travels in place of samples, where a radio's modem runs on its own host."""

    text: bytes
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, np.complex64))
    samples: np.ndarray = field(default_factory=lambda: np.zeros(0, np.complex64))
    """In a reply: those that the host shows to an audit."""


@dataclass(frozen=True)
class Emission:
    tick: int
    samples: np.ndarray
    follows: bool = False
    """The radio turns it by the phase that its `BeaconWatch`es have shown."""
    hosted: Hosted | None = None
    """In any order: its host makes or reads the samples from this. Those here then only give their count."""

    @property
    def count(self) -> int:
        return self.samples.shape[-1]


@dataclass(frozen=True)
class Window:
    tick: int
    count: int
    hosted: Hosted | None = None


@dataclass(frozen=True)
class BeaconWatch:
    """A window in which the radio looks for a beacon itself. The capture stays with it."""

    tick: int
    pattern: np.ndarray
    """[count]: what it would capture of the beacon over a perfect link."""
    fresh: bool
    """Forget the beacons before it."""
    wander: tuple[float, float]
    """Of the beacon's phase: the variances of its two random walks, in rad^2 a tick and in rad^2 a tick^3."""
    hosted: Hosted | None = None

    @property
    def count(self) -> int:
        return len(self.pattern)


Order = Emission | Window | BeaconWatch


@dataclass(frozen=True)
class ExchangeResult:
    """What came back. Every radio that had a `Window` is in `captures`, `reports` or `faults`."""

    captures: dict[str, np.ndarray]
    faults: dict[str, str] = field(default_factory=dict)
    """Why a radio's burst or capture cannot be trusted, in words for the user."""
    missed: frozenset[str] = frozenset()
    """Those that watched, and found no beacon."""
    reports: dict[str, Hosted] = field(default_factory=dict)
    """The replies to hosted orders."""


class Air(Protocol):
    """An exchange is one order for each of some radios. Exchanges are ordered ahead, and in the order of their time.

    A radio needs `guard_ticks` between two orders. It needs `hosts.turnaround_s` between two that send, between two
    that capture, and from the end of a `BeaconWatch` to an emission that follows it. Otherwise the second one is late.
    """

    @property
    def levels(self) -> Mapping[str, Levels]:
        """By radio name: ue0, ue1, ... and ap0, ap1, ..."""

    def start_round(self, index: int) -> set[str]:
        """As `recover`, and a simulated air takes this round's channel."""

    def recover(self) -> set[str]:
        """Drop the exchanges whose results were not asked for, and bring back the radios that can be.

        Returns those whose clock or phase has been reset since the last call.
        """

    def now(self) -> int:
        """The controller's time. It is past the latest result that was asked for."""

    def next_tick(self, sending: Mapping[str, int]) -> int:
        """The earliest start for an exchange in which these radios send for so many ticks.

        It leaves time to prepare and load the orders, and keeps to each radio's duty cycle.
        """

    def order(self, orders: Mapping[str, Order]) -> int:
        """Returns at once, with a ticket. At most MAX_QUEUED may be waiting for `result`."""

    def result(self, ticket: int) -> ExchangeResult:
        """Waits for it. Each is asked for once, oldest first. A radio's fault is a result, not an exception."""

    def describe(self) -> dict[str, Any]:
        """JSON-ready facts for the manifest."""

    def close(self) -> None: ...
