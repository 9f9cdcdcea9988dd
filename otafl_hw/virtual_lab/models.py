"""The USRP models that a virtual lab can imitate: their tuning steps, gains, master clocks and delays."""

from dataclasses import dataclass
from fractions import Fraction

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
    """Its delay in each direction beyond a B210's, as the sum of (samples, seconds)."""

    def pipeline_samples(self, sample_rate_hz: float) -> float:
        return self.pipeline[0] + self.pipeline[1] * sample_rate_hz

    @property
    def has_ubx(self) -> bool:
        return "UBX" in self.front_end

    @property
    def is_b2x0(self) -> bool:
        return not self.master_clocks_hz


def ad9361_clock_hz(asked_hz: float) -> float:
    """Round a master clock to the nearest that a B2x0's fractional PLL can make."""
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
