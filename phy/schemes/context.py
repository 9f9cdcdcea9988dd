"""What all the pieces of a payload share: the radios, the limits, and the round's bill."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from phy.beams import Beams
from phy.seams.phy import Band, Burst, Interfered, Receiver
from phy.settings import Csi, Direction
from phy.units import to_db


class Lasting(str):
    """A reason for missing a radio that no retry can mend."""


NO_CHANNEL = Lasting("no usable channel")


class Missed(Exception):
    """Some radios were not heard whole. The link sends again, or goes on without them."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(faults)
        self.faults = faults

    @property
    def interfered(self) -> bool:
        """Whether interference is the only cause."""
        return all(isinstance(why, Interfered) for why in self.faults.values())


class Spoiled(Exception):
    """What arrived cannot be trusted, and no one radio is to blame. The link sends again."""


@dataclass(frozen=True)
class Power:
    """The transmit power settings of one direction."""

    limit_mw: float
    """The power limit of a client, or of an AP, summed over the subcarriers."""
    pilot_boost_db: float
    alpha: float | None = None
    """A fixed amplitude for all clients, in place of the limit."""
    pilot_mw: float | None = None


@dataclass(frozen=True)
class PilotSettings:
    """The keys of the config's `network` that say how clients share pilots."""

    pilots: int | None = None
    association: str = "scalable"
    threshold_db: float = -40


@dataclass
class LinkCosts:
    """The resource elements, airtime and energy that one direction has used in a round, pilots included."""

    symbols: float = 0.0
    """The number of resource elements."""
    airtime_s: float = 0.0
    energy_mj: float = 0.0
    pilot_airtime_s: float = 0.0
    time_s: float | None = None
    """The time that passed on the radios' clocks, waiting included."""


@dataclass
class RoundCosts:
    """What a round has cost and shown so far, failed attempts included."""

    client_power_mw: np.ndarray
    uplink: LinkCosts = field(default_factory=LinkCosts)
    downlink: LinkCosts = field(default_factory=LinkCosts)
    pilot_energy_mj: float = 0.0
    side_channel_bytes: int = 0
    ideal_symbols: int = 0
    """What the ideal downlink's broadcasts would have taken, at two values a symbol."""
    notes: list[str] = field(default_factory=list)
    measured: dict[str, float] = field(default_factory=dict)
    """The worst of each figure that is taken more than once a round, and counts that are not 0."""
    logged: list[dict[str, Any]] = field(default_factory=list)
    """What schemes and downlinks gave to `transfer.log`."""
    charged: list[dict[str, Any]] = field(default_factory=list)
    """What they gave to `transfer.charge`."""

    def __post_init__(self) -> None:
        self.client_energy_mj = np.zeros(len(self.client_power_mw))

    def measure(self, name: str, value: float) -> None:
        """Record a figure. If it is measured several times in a round, the highest value is kept."""
        self.measured[name] = max(value, self.measured.get(name, value))

    def count(self, name: str) -> None:
        """Add one to the count of this name."""
        self.measured[name] = self.measured.get(name, 0) + 1

    def note(self, text: str) -> None:
        """Add a note for the user to the round's record, unless it is there already."""
        if text not in self.notes:
            self.notes.append(text)

    def channel_uses(self, control_symbols: float) -> int:
        """All that the round has taken of the channel: both links, ideal broadcasts, and the side channel's symbols."""
        return round(self.uplink.symbols + self.downlink.symbols + self.ideal_symbols + control_symbols)

    def metrics(self) -> dict[str, Any]:
        """The costs, figures and notes so far, under their names in a round's record."""
        up, down = self.uplink, self.downlink
        return {
            "tx_power_dbm": to_db(float(self.client_power_mw.max())),
            "client_power_mw": self.client_power_mw.tolist(),
            "energy_mj": up.energy_mj + down.energy_mj,
            "pilot_energy_mj": self.pilot_energy_mj,
            "airtime_s": up.airtime_s + down.airtime_s,
            "pilot_airtime_s": up.pilot_airtime_s + down.pilot_airtime_s,
            "uplink_symbols": round(up.symbols),
            "downlink_symbols": round(down.symbols),
            "uplink_airtime_s": up.airtime_s,
            "downlink_airtime_s": down.airtime_s,
            "uplink_pilot_airtime_s": up.pilot_airtime_s,
            "downlink_pilot_airtime_s": down.pilot_airtime_s,
            "uplink_energy_mj": up.energy_mj,
            "downlink_energy_mj": down.energy_mj,
            "link_time_s": None
            if up.time_s is down.time_s is None
            else (up.time_s or 0) + (down.time_s or 0),
            "uplink_time_s": up.time_s,
            "downlink_time_s": down.time_s,
            "side_channel_bytes": self.side_channel_bytes,
            "notes": list(self.notes),
            **self.measured,
        }


@dataclass(frozen=True)
class LinkContext:
    """The radios, limits and costs that a scheme works with, for all the pieces of one payload."""

    phy: Receiver
    direction: Direction
    band: Band
    power: Power
    csi: Csi
    costs: RoundCosts
    rng: np.random.Generator
    device: str = "cpu"
    unit: float = 1.0
    """The payload's values are its symbols times this."""
    design: str = "unbiased"
    """The config's `beams.design`."""
    accepts: bool = False
    """Whether spoiled bursts are accepted, as under `faults.on_spoiled: accept`."""
    update_coherence: Callable[[Burst, float], None] | None = None
    """A callback that gets each burst with the coherence that its pilots showed, in symbols."""
    plan: Beams | None = None
    """The round's joint design, with powers for all the network's clients."""
    absent: Container[str] = frozenset()
    """Radios that the link has given up on for this round."""
    learnt: dict[str, Any] = field(default_factory=dict)
    """A dict in which a scheme may note what it finds out about the round's channel. Each round starts empty."""
    designed: dict[str, Any] = field(default_factory=dict)
    """A dict in which a scheme may keep beams that serve several pieces. Each payload starts empty."""
    network: PilotSettings = PilotSettings()
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    """What the link has measured of its radios and channels. It lasts from round to round, and is checkpointed."""
    reverse: Callable[[], "LinkContext"] | None = None
    """Gives a context for pilots in the other direction."""
    steer: Callable[..., None] | None = None
    """Steers the channel, and drops what pilots have shown of it."""
    repeats: Callable[[], int] = int
    """Counts the round's repeated attempts. Each ends what earlier pilots have shown."""

    def charge(self, symbols: float, energy_mj: float, pilots: bool = False) -> None:
        """Bill the airtime of so many OFDM symbols, and their energy."""
        link: LinkCosts = getattr(self.costs, self.direction)
        link.symbols += symbols * self.band.tones
        link.airtime_s += symbols * self.band.symbol_s
        link.energy_mj += energy_mj
        if pilots:
            link.pilot_airtime_s += symbols * self.band.symbol_s
            self.costs.pilot_energy_mj += energy_mj
