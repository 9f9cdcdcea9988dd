"""What the sums and broadcasts of one round share: the fading, the radios that are present, and the bill."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from phy.beams import Beams, joint_beams
from phy.errors import InputError
from phy.link.burst_length import BurstLengthControl
from phy.link.retries import RetryPolicy
from phy.link.segmentation import Segmentation, unit_for
from phy.link.senders import Transmitters
from phy.schemes.base import Scheme
from phy.schemes.context import LinkContext, PilotSettings, Power, RoundCosts
from phy.schemes.downlink import Downlink
from phy.schemes.transfer import PieceReport, Transfer
from phy.seams.air import client_name
from phy.seams.phy import Band, Phy, Receiver
from phy.settings import UNBIASED_DESIGNS, BeamSettings, Direction, DownlinkSettings, Faults, UplinkSettings
from phy.streams import stream
from phy.units import from_db

Key = tuple[str | int, ...]


@dataclass(frozen=True)
class LinkSettings:
    """The sections of a config that a link reads."""

    seed: int
    uplink: UplinkSettings
    downlink: DownlinkSettings
    beams: BeamSettings
    faults: Faults
    device: str = "cpu"
    round_interval_s: float | None = None
    """The time from one round's start to the next, where a simulated channel goes on in time."""
    network: PilotSettings = field(default_factory=PilotSettings)
    control_bits_per_symbol: float = 4

    def sends_models(self, scheme: Scheme) -> bool:
        """Whether the clients send their whole models up, and not only their changes."""
        slides = scheme.steers and self.beams.design not in UNBIASED_DESIGNS
        return (self.uplink.payload or ("models" if slides else "differences")) == "models"

    def context(
        self, phy: Receiver, band: Band, key: Key, costs: RoundCosts, unit: float = 1.0, **shared: Any
    ) -> LinkContext:
        """Gather the radios, limits and costs that a scheme gets for one payload. key: from `AirRound.key`."""
        up, down, rng = self.uplink, self.downlink, stream(self.seed, "scheme", *key)
        direction: Direction = "uplink" if key[0] == "uplink" else "downlink"
        if direction == "uplink":
            pilot_mw = None if up.pilot_power_dbm is None else from_db(up.pilot_power_dbm)
            power = Power(from_db(up.power_dbm), up.pilot_boost_db, up.alpha and up.alpha * unit, pilot_mw)
            csi = up.csi
        else:
            power = Power(from_db(down.power_dbm), down.pilot_boost_db)
            csi = down.csi or ("perfect" if up.csi == "perfect" else "mmse")
        shared |= {"design": self.beams.design, "accepts": self.faults.on_spoiled == "accept"}
        shared["network"] = self.network
        return LinkContext(phy, direction, band, power, csi, costs, rng, self.device, unit, **shared)


@dataclass
class AirRound:
    """A round as the radios see it: its keys of randomness, its joint design, who is still in, and its bill.

    As everywhere in `phy`, a client here is one transmitter, which may carry several of the experiment's clients.
    """

    phy: Phy
    settings: LinkSettings
    index: int
    weights: np.ndarray
    """The transmitters' weights, in any unit, with 0 for those that sit the round out: [transmitters]."""
    burst_length: BurstLengthControl
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    """What the link has measured of its radios and channels in earlier rounds."""
    steer_model: Callable[..., None] | None = None
    """The channel model's `steer`, if it has one."""
    counts: Counter[str] = field(default_factory=Counter)
    """How many aggregations, and payloads of each name, this round has had."""
    before: Counter[str] = field(default_factory=Counter)
    """The `counts` of earlier rounds with this index, so that a repeated round gets fresh randomness."""
    plan: Beams | None = None
    """The round's joint design of beams and powers, once it is made."""

    def __post_init__(self) -> None:
        self.costs = RoundCosts(np.zeros(len(self.weights)))
        self.retries = RetryPolicy(self.phy, self.settings.faults, self.costs)
        self.reached = np.ones(len(self.weights), bool)
        """Which transmitters have received all that was broadcast: [transmitters] bool."""
        self.attempts = 1
        self._learnt: dict[str, Any] = {}

    @property
    def planned(self) -> np.ndarray:
        """Which transmitters the joint design lets send; all if there is none. [transmitters] bool."""
        return np.ones(len(self.weights), bool) if self.plan is None else self.plan.powers.sum(0) > 0

    @property
    def present(self) -> np.ndarray:
        """Which transmitters have not been given up in this round: [transmitters] bool."""
        return np.array([client_name(each) not in self.retries.absent for each in range(len(self.weights))])

    def count(self, what: str) -> tuple[int, int]:
        """Count one more of `what`. Returns how many came before it in this round, and in all rounds of this index."""
        self.counts[what] += 1
        return self.counts[what] - 1, self.counts[what] - 1 + self.before[what]

    def key(self, direction: Direction, name: str = "") -> Key:
        """A new key for a payload's randomness."""
        count = self.count(f"{direction} {name}")[1]
        return (direction, self.index, *((name, count) if name or count else ()))

    @contextmanager
    def timed(self, direction: Direction) -> Iterator[None]:
        """Bill the time that the block takes on the radios' clocks, where there are any."""
        start_s, link = self.phy.now_s(), getattr(self.costs, direction)
        yield
        if start_s is not None and (end_s := self.phy.now_s()) is not None:
            link.time_s = (link.time_s or 0) + end_s - start_s

    def segment(
        self, key: Key, transmitters: Transmitters, senders: np.ndarray, part: Scheme | Downlink
    ) -> tuple[Segmentation, LinkContext]:
        """Decide how a payload is scaled and cut, from its length and its senders' reported peaks."""
        settings, length = self.settings, transmitters.length
        unit = unit_for(transmitters.peak(senders)) if part.linear else 1.0
        context = self._context(key, length, unit, self.burst_length if part.linear else None)
        handling = (part.sounds, part.linear, settings.uplink.scramble, settings.device)
        return Segmentation(settings.seed, key, senders, length, unit, context.band, *handling), context

    def steer(self, /, **settings: Any) -> None:
        """Steer the channel, and drop all that pilots have shown of it."""
        if self.steer_model is None:
            raise InputError("channel.model: `steer` needs a channel model of your own with a method `steer`")
        self.steer_model(**settings)
        self.count("steer")
        self.phy.forget_soundings()
        self._learnt.clear()
        self.kept.clear()
        self.plan = None

    def needs_plan(self, scheme: Scheme) -> bool:
        """Whether the round's joint design is still to be made. Its first payload fixes it."""
        return self.settings.beams.design == "joint" and scheme.steers and self.plan is None

    def plan_jointly(self, clients: np.ndarray, length: int, energy: float) -> None:
        """Sound both links, and fix the joint design of beams and powers for payloads of this length and energy."""
        size = -(-length // 2)
        up, down = (self._context((direction, self.index), length) for direction in ("uplink", "downlink"))

        def attempt(clients: np.ndarray) -> Beams:
            weights, mean = np.full(len(clients), 1 / len(clients)), (energy or length) / size
            uplink = Transfer(up, clients, weights, PieceReport(size, np.full(len(clients), mean)))
            downlink = Transfer(down, clients, weights, PieceReport(size, np.array([mean])))
            (h_up, up_noise_mw), (h_down, down_noise_mw) = uplink.sound(), downlink.sound()
            budgets = (uplink.budgets, float(downlink.budgets[0]))
            drift, aps = self.settings.beams.drift_weight, self.phy.size.aps
            beams = joint_beams(h_up, h_down, up_noise_mw, down_noise_mw, *budgets, drift, aps)
            powers = np.zeros((len(h_up), len(self.weights)))
            powers[:, clients] = beams.powers
            return Beams(beams.downlink, beams.uplink, powers)

        with self.timed("downlink"):
            self.plan = self.retries.with_retries(clients, attempt)

    def sound(self, length: int, energy: float) -> tuple[np.ndarray, float, float | None]:
        """Sound all clients' uplink, with pilots that suit a payload of this length and total energy.

        Returns the channel [subbands, clients, antennas], zero for a client that was not heard, and a subcarrier's
        noise and power limit in mW.
        """
        size, context = -(-length // 2), self._context(("uplink", self.index, "sounding"), length)

        def attempt(clients: np.ndarray) -> tuple[np.ndarray, float]:
            report = PieceReport(size, np.full(len(clients), (energy or length) / size))
            heard, noise_mw = Transfer(
                context, clients, np.full(len(clients), 1 / len(clients)), report
            ).sound()
            channel = np.zeros((len(heard), len(self.weights), heard.shape[2]), complex)
            channel[:, clients] = heard
            return channel, noise_mw

        limit_mw = None if context.power.alpha else context.power.limit_mw / min(context.band.tones, size)
        return *self.retries.with_retries(np.arange(len(self.weights)), attempt), limit_mw

    def _context(
        self, key: Key, length: int, unit: float = 1.0, burst_length: BurstLengthControl | None = None
    ) -> LinkContext:
        direction: Direction = "uplink" if key[0] == "uplink" else "downlink"
        band = self.phy.band(direction, -(-length // 2))
        if burst_length and (shortened := burst_length.band(direction, -(-length // 2))) != band:
            self.costs.note(f"the {direction}'s bursts were shortened, since the channel changes")
            band = shortened
        shared = {"plan": self.plan, "absent": self.retries.absent, "learnt": self._learnt, "kept": self.kept}
        other = "downlink" if direction == "uplink" else "uplink"
        return self.settings.context(
            self.phy,
            band,
            key,
            self.costs,
            unit,
            update_coherence=burst_length and burst_length.update_coherence,
            reverse=cache(lambda: self._context((other, self.index, "pilots"), length)),
            steer=self.steer,
            repeats=lambda: self.retries.repeats,
            **shared,
        )
