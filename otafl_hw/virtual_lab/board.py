"""The state of one virtual USRP: its device time, and the settings of its channels."""

import math
from dataclasses import dataclass
from typing import Any

from otafl_hw.hardware.settings import VIRTUAL_CHANNELS
from otafl_hw.virtual_lab.connection import AirConnection
from otafl_hw.virtual_lab.models import MODELS


@dataclass
class RfChain:
    """The settings and the lock state of one transmit or receive channel."""

    lo_hz: float
    antenna: str
    mixer_hz: float = 0.0
    gain_db: float = 0.0
    locks_at: float = 0.0
    tunings: int = 0
    readings: int = 0
    """How often its lock sensor has been read."""


@dataclass
class Timekeeper:
    """A virtual USRP's device time: the air's time counted at `rate`, plus `base`. PPS edges come at whole seconds."""

    air: AirConnection
    base: int
    source: str = "internal"
    pending: tuple[int, int] | None = None
    """A time that was set for a coming PPS edge: the edge's tick on the air, and `base` from then on."""
    latched: int = 0
    """The device time at the latest PPS edge."""
    sets: int = 0
    """How often the time has been set."""
    fast: float = 0.0
    """The relative error of the master clock, which a B2x0 rounds to its PLL's steps."""

    @property
    def rate(self) -> float:
        """The device's ticks in a second of the air's time."""
        return self.air.rate * (1 + self.fast)

    def counted(self, air_tick: int) -> int:
        """The device's ticks that have passed by this tick of the air."""
        return air_tick + round(air_tick * self.fast)

    def on_air(self, tick: int) -> int:
        """Convert a device time to the air's tick."""
        return tick - self.base - round((tick - self.base) * self.fast)

    def edge(self, later: int = 0) -> int:
        """The air's tick of the latest PPS edge, or of the one `later` seconds after it."""
        return round((math.floor(self.air.tick / self.air.rate) + later) * self.air.rate)

    @property
    def has_pps(self) -> bool:
        return self.source == "internal" or "no-pps" not in self.air.faults

    def now(self) -> int:
        """The device time. Reading it also applies a pending time, and latches the latest PPS edge."""
        tick = self.air.look()
        if self.pending and tick >= self.pending[0] and self.has_pps:
            self.base, self.pending = self.pending[1], None
        if self.has_pps:
            self.latched = self.counted(self.edge()) + self.base + 10 * ("slip" in self.air.faults)
        return self.counted(tick) + self.base

    def lose(self) -> None:
        """Restart the device time at an arbitrary value, as a real USRP does when its clocking changes."""
        self.base, self.pending = 12_345 - self.counted(self.air.look()), None


class Board:
    """The state that a virtual USRP's control calls and its streamers share: model, time and channels."""

    def __init__(self, air: AirConnection, uhd_types: Any) -> None:
        facts = air.attach()
        is_fitted = facts["gpsdo"] or "gpsdo-fitted" in air.faults
        self.has_gpsdo = is_fitted and "gpsdo-unpowered" not in air.faults
        self.air, self.types, self.model = air, uhd_types, MODELS[facts["model"]]
        self.serial = f"virtual-{facts['name']}"
        self.channels = VIRTUAL_CHANNELS[facts["model"]]
        self.ports = {"tx": "TX/RX", "rx": "RX2" if facts["duplex"] else "TX/RX"}
        """The ports that have antennas."""
        self.air_carrier_hz: float = facts["carrier_hz"]
        self.time = Timekeeper(air, 0)
        self.time.lose()
        self.chains = {
            way: [RfChain(self.air_carrier_hz / 2, antenna) for _ in range(self.channels)]
            for way, antenna in (("tx", "TX/RX"), ("rx", "RX2"))
        }
