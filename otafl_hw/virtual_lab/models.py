"""The USRPs that a virtual one can imitate."""

from dataclasses import dataclass

from otafl_hw.virtual_lab.types import Range


@dataclass(frozen=True)
class Model:
    name: str
    carrier_hz: Range
    gain_db: dict[str, Range]
    nominal_gain_db: dict[str, float]
    """Where the simulated air's levels hold."""
    master_clocks_hz: tuple[float, ...] = ()
    """The default first. With none, it is free to choose, as on a B210."""


MODELS = {
    "b210": Model(
        "B210",
        Range(70e6, 6e9, 2.384),
        {"tx": Range(0, 89.75, 0.25), "rx": Range(0, 76, 1)},
        {"tx": 50, "rx": 30},
    ),
    "x310": Model(
        "X310",
        Range(10e6, 6e9, 3052.3),
        {"tx": Range(0, 31.5, 0.5), "rx": Range(0, 31.5, 0.5)},
        {"tx": 5, "rx": 15},
        (200e6, 184.32e6),
    ),
}
