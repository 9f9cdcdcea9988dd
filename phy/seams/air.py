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
    """The least gap between two orders of one radio, which pads both ends of each for its transients."""
    return 2 * max(64, round(100e-6 * sample_rate_hz))


def client_name(index: int) -> str:
    return f"ue{index}"


def ap_name(index: int) -> str:
    return f"ap{index}"


@dataclass(frozen=True)
class Role:
    """A radio's place in the network: a client or an AP, with its index and antennas."""

    sends: Direction
    index: int
    """The radio's index among the clients, or among the APs."""
    antennas: int

    @property
    def is_client(self) -> bool:
        return self.sends == "uplink"


def roles_of(clients: int, aps: int, antennas: int) -> dict[str, Role]:
    """Every radio's role by its name, APs first. antennas: at each AP."""
    return {ap_name(index): Role("downlink", index, antennas) for index in range(aps)} | {
        client_name(index): Role("uplink", index, 1) for index in range(clients)
    }


@dataclass(frozen=True)
class Levels:
    """A radio's power at the antenna for a sample of magnitude 1, when it sends and when it receives."""

    full_scale_dbm: float
    rx_full_scale_dbm: float
    calibrated: bool = False


@dataclass(frozen=True)
class Hosted:
    """A recipe or a report, which travels in place of samples where a radio's modem runs on its own host."""

    text: bytes
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, np.complex64))
    """The complex numbers that go with the text: a precoder, or a channel estimate."""
    samples: np.ndarray = field(default_factory=lambda: np.zeros(0, np.complex64))
    """In a report under an audit, the samples that the host sent or captured."""


@dataclass(frozen=True)
class Emission:
    """The order to send samples, starting at a tick."""

    tick: int
    samples: np.ndarray
    follows: bool = False
    """Whether the radio rotates the samples by the phase that its `BeaconWatch` orders have measured."""
    hosted: Hosted | None = None
    """The recipe from which the radio's host makes the samples. `samples` then gives only their count."""

    @property
    def count(self) -> int:
        return self.samples.shape[-1]


@dataclass(frozen=True)
class Window:
    """The order to capture `count` samples, starting at a tick."""

    tick: int
    count: int
    hosted: Hosted | None = None
    """The recipe by which the radio's host reads the capture. It then returns a report, and no samples."""


@dataclass(frozen=True)
class BeaconWatch:
    """The order to capture a short beacon and track its phase. The capture stays with the radio."""

    tick: int
    pattern: np.ndarray
    """The samples [count] that the radio would capture of the beacon over a perfect link, within full scale."""
    fresh: bool
    """Whether to forget the beacons before this one."""
    wander: tuple[float, float]
    """The variances of the beacon's phase walk and frequency walk, in rad^2 a tick and rad^2 a tick^3."""
    hosted: Hosted | None = None

    @property
    def count(self) -> int:
        return len(self.pattern)


Order = Emission | Window | BeaconWatch


@dataclass(frozen=True)
class ExchangeResult:
    """The results of one exchange. Every radio that had a `Window` is in `captures`, `reports` or `faults`."""

    captures: dict[str, np.ndarray]
    faults: dict[str, str] = field(default_factory=dict)
    """Why a radio's burst or capture cannot be trusted, in words for the user."""
    missed: frozenset[str] = frozenset()
    """The radios that had a `BeaconWatch`, and found no beacon."""
    reports: dict[str, Hosted] = field(default_factory=dict)
    """The replies of the radios whose orders had a `Hosted` recipe."""


class Air(Protocol):
    """Carries timed samples between radios.

    An exchange is one order for each of some radios. Exchanges are ordered ahead, and in the order of their time.

    A radio needs `guard_ticks` between two orders. It needs `hosts.turnaround_s` between two that send, between two
    that capture, and from the end of a `BeaconWatch` to an emission that follows it. Otherwise the second one is late.
    """

    @property
    def levels(self) -> Mapping[str, Levels]:
        """Each radio's levels, by its name: ue0, ue1, ... and ap0, ap1, ..."""

    @property
    def time_doubt_s(self) -> float:
        """How far apart the network may have set two free-running clocks."""

    def start_round(self, index: int) -> set[str]:
        """Do as `recover` does. A simulated air also changes to this round's channel."""

    def recover(self) -> set[str]:
        """Drop the exchanges whose results were not asked for, and bring back the radios that can be.

        Returns those whose clock or phase has been reset since the last call.
        """

    def now(self) -> int:
        """The controller's time, in ticks. It is past the end of the latest exchange whose result was asked for."""

    def next_tick(self, sending: Mapping[str, int]) -> int:
        """The earliest start for an exchange in which these radios send for so many ticks.

        It leaves time to prepare and load the orders, and keeps to each radio's duty cycle.
        """

    def order(self, orders: Mapping[str, Order]) -> int:
        """Queue an exchange, and return its ticket at once. At most MAX_QUEUED may be waiting for `result`."""

    def result(self, ticket: int) -> ExchangeResult:
        """Wait for an exchange. Ask for each once, oldest first. A radio's fault is a result, not an exception."""

    def describe(self) -> dict[str, Any]:
        """JSON-ready facts for the manifest."""

    def close(self) -> None: ...
