"""The USRP models that can be imitated, and the state of one virtual USRP."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from otafl_hw.hardware.settings import VIRTUAL_CHANNELS
from otafl_hw.virtual_lab.connection import AirConnection
from otafl_hw.virtual_lab.types import Range

UBX_MODULUS = 4095
"""A UBX tunes in this many steps of its daughterboard clock, which is 50 MHz unless set."""
ADC_RATIOS = ((20e6 + 1, 16), (23e6, 24), (41e6, 16), (58e6 + 1, 12), (float("inf"), 8))
"""An AD9361's converter rate over its master clock, for master clocks under each bound."""


@dataclass(frozen=True)
class UsrpModel:
    """The tuning ranges, gain ranges, master clocks and delay of one USRP model."""

    name: str
    front_end: str
    carrier_hz: Range
    gain_db: dict[str, Range]
    nominal_gain_db: dict[str, float]
    """The gains, by `tx` and `rx`, at which the simulated air's levels hold."""
    master_clocks_hz: tuple[float, ...] = ()
    """The master clocks that it supports, the default first. Empty if it can choose freely, as a B210 can."""
    pipeline: tuple[float, float] = (0, 0)
    """Its delay in each direction beyond a B210's: so many samples, and so many seconds."""

    def pipeline_samples(self, sample_rate_hz: float) -> float:
        return self.pipeline[0] + self.pipeline[1] * sample_rate_hz

    @property
    def has_ubx(self) -> bool:
        return "UBX" in self.front_end

    @property
    def is_b2x0(self) -> bool:
        return not self.master_clocks_hz


def ad9361_clock_hz(asked_hz: float) -> float:
    """The master clock that a B2x0's fractional PLL comes nearest to."""
    ratio = next(ratio for below_hz, ratio in ADC_RATIOS if asked_hz < below_hz)
    while asked_hz * ratio < 672e6:
        ratio *= 2
    step_hz = Fraction(40_000_000, 2_088_960 * ratio)
    return float(round(Fraction(asked_hz) / step_hz) * step_hz)


MODELS = {
    "b210": UsrpModel(
        "B210",
        "FE-RX2",
        Range(70e6, 6e9, 2.384),
        {"tx": Range(0, 89.75, 0.25), "rx": Range(0, 76, 1)},
        {"tx": 50, "rx": 30},
    ),
    "x310": UsrpModel(
        "X310",
        "UBX RX",
        Range(10e6, 6e9, 50e6 / UBX_MODULUS),
        {"tx": Range(0, 31.5, 0.5), "rx": Range(0, 31.5, 0.5)},
        {"tx": 5, "rx": 15},
        (200e6, 184.32e6),
        (4, 1.4e-6),  # estimated from its FPGA's filters
    ),
    "n310": UsrpModel(
        "N310",
        "Magnesium",
        Range(10e6, 6e9, 1),
        {"tx": Range(0, 65, 0.5), "rx": Range(0, 75, 0.5)},
        {"tx": 35, "rx": 30},
        (125e6, 122.88e6, 153.6e6),
        (20, 1e-6),  # assumed
    ),
}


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
    sets: int = 0
    fast: float = 0.0
    """The share by which the master clock runs over the one that was asked for."""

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
        self.has_gpsdo = (
            facts["gpsdo"] or "gpsdo-fitted" in air.faults
        ) and "gpsdo-unpowered" not in air.faults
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
