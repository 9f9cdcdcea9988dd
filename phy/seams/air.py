"""The seam between the modem and whatever carries samples: a simulator, radios or a recording.

Samples are C-contiguous complex64 [antennas, samples]; full scale is 1, for I and Q separately.
A tick is one sample period on the clock of the radio that it is given to.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from phy.settings import Direction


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
class Emission:
    tick: int
    samples: np.ndarray


@dataclass(frozen=True)
class Window:
    tick: int
    count: int


@dataclass(frozen=True)
class Exchange:
    """What came back. Every radio that was asked to listen is in `captures` or in `faults`."""

    captures: dict[str, np.ndarray]
    faults: dict[str, str] = field(default_factory=dict)
    """Why a radio's burst or capture cannot be trusted, in words for the user."""


class Air(Protocol):
    @property
    def levels(self) -> Mapping[str, Levels]:
        """By radio name: ue0, ue1, ... and ap0, ap1, ..."""

    def start_round(self, index: int) -> set[str]:
        """Returns the radios whose clock or phase has been reset since the last call."""

    def recover(self) -> set[str]:
        """After a fault, bring back the radios that can be. Returns those whose clock or phase was reset."""

    def next_tick(self) -> int:
        """The earliest tick that leaves time to prepare and load an exchange."""

    def exchange(self, emissions: Mapping[str, Emission], windows: Mapping[str, Window]) -> Exchange:
        """Send and capture, each radio at its own tick. A radio's fault is a result, not an exception."""

    def describe(self) -> dict[str, Any]:
        """JSON-ready facts for the manifest."""

    def close(self) -> None: ...
