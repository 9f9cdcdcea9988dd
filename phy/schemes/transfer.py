"""What a scheme works with: one piece of payload, its limits, and the means to send and receive it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError
from phy.estimation import Estimator, trace
from phy.seams.air import ap_name, client_name
from phy.seams.phy import (
    UNUSABLE_GAIN,
    Band,
    BeamTarget,
    Burst,
    Chunk,
    KnownStatistics,
    Phy,
    Pilots,
    Transmission,
)
from phy.settings import Csi, Direction
from phy.units import from_db

MAX_SOUNDING_ENTRIES = 5 * 10**7


class Missed(Exception):
    """Some radios were not heard whole. The link sends again, or goes on without them."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(faults)
        self.faults = faults


class Spoiled(Exception):
    """What arrived cannot be trusted, and no one radio is to blame. The link sends again."""


@dataclass(frozen=True)
class Power:
    limit_mw: float
    """Of a client, or of an AP, summed over the subcarriers."""
    pilot_boost_db: float
    alpha: float | None = None
    pilot_mw: float | None = None


@dataclass
class RoundCosts:
    """What a round has cost and shown so far, on both links, failed attempts included."""

    client_power_mw: np.ndarray
    airtime_s: float = 0.0
    pilot_airtime_s: float = 0.0
    energy_mj: float = 0.0
    pilot_energy_mj: float = 0.0
    side_channel_bytes: int = 0
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class LinkContext:
    """What all pieces of one payload share."""

    phy: Phy
    direction: Direction
    band: Band
    power: Power
    csi: Csi
    ledger: RoundCosts
    rng: np.random.Generator
    absent: frozenset[str] = frozenset()
    """Radios that the link has given up on for this round."""


@dataclass
class Transfer:
    route: LinkContext
    clients: np.ndarray
    weights: np.ndarray
    """q: [clients], the intended weights."""
    symbols: Tensor
    """[clients, n] on the uplink, [1, n] on the downlink."""
    shared_pilots: bool = False
    history: list[Transmission] = field(default_factory=list)
    """The data bursts sent so far."""
    strength: np.ndarray | None = None
    """[clients]: mean power gain to an antenna, once something has shown it."""

    @cached_property
    def energy(self) -> np.ndarray:
        """mean |x|^2 of each row of `symbols`. An empty row gets a trace of it, to keep its budget finite."""
        energy = _mean_square(self.symbols)
        return energy.clip(1e-12 * energy.max())

    @property
    def budgets(self) -> np.ndarray:
        """The largest mean |precoder|^2 that each row's power limit allows."""
        power = self.route.power
        if power.alpha:
            return np.full(len(self.energy), power.alpha**2)
        return power.limit_mw / (self._width * self.energy)

    @property
    def scale(self) -> float:
        """The largest amplitude that all clients can share: the paper's alpha."""
        return float(self.budgets.min() ** 0.5)

    @property
    def pilots(self) -> Pilots:
        power = self.route.power
        data_mw = (
            power.alpha**2 * self.energy.max() if power.alpha else power.limit_mw / self.route.band.tones
        )
        pilot_mw = power.pilot_mw or float(data_mw) * from_db(power.pilot_boost_db)
        return Pilots(pilot_mw, self.route.csi, self.shared_pilots)

    @property
    def antennas(self) -> int:
        """In all, at the APs that are present."""
        size = self.route.phy.size
        return size.antennas * sum(ap_name(ap) not in self.route.absent for ap in range(size.aps))

    def among(self, members: np.ndarray) -> "Transfer":
        """The share of some of the clients, given by their places in `clients`."""
        return replace(
            self,
            clients=self.clients[members],
            weights=self.weights[members],
            symbols=self.symbols[members],
            strength=None,
        )

    def estimator(self) -> Estimator | None:
        """The channel's statistics and the estimator that follows from them, where they are known."""
        if not isinstance(self.route.phy, KnownStatistics):
            return None
        estimator = self.route.phy.estimator(self.clients, self.pilots, self.route.band)
        self.strength = trace(estimator.correlation).mean(1) / estimator.correlation.shape[-1]
        self.blame(self.strength < UNUSABLE_GAIN, "no usable channel")
        return estimator

    def sounding(self) -> Iterator[Chunk]:
        return self.receive(
            self._send(Burst(self.route.direction, self.clients, self.route.band, self.pilots))
        )

    def sound(self) -> tuple[np.ndarray, float]:
        """The channel [subbands, clients, antennas], such that a beam's gain is conj(h) @ w, and the noise.

        That beam is applied as w^H y on the uplink, and as w x on the downlink.
        """
        if self.route.band.subbands * len(self.clients) * self.antennas > MAX_SOUNDING_ENTRIES:
            raise InputError(
                f"sub-bands x clients x antennas is over the limit of {MAX_SOUNDING_ENTRIES:,} for a sounding: "
                "lower ofdm.tones, or raise channel.coherence_tones"
            )
        chunks = list(self.sounding())
        channel = torch.cat([chunk.channel for chunk in chunks])
        channel = channel.mT if self.route.direction == "uplink" else channel.conj()
        self.blame(channel.abs().sum(2).amin(0).cpu().numpy() == 0, "no usable channel")
        return channel.numpy(force=True).astype(complex), float(chunks[0].noise_mw.mean())

    def power_mw(self, precoder: Tensor) -> np.ndarray:
        """What each sending radio would spend, as a mean over the data symbols."""
        band, gain = self.route.band, precoder.abs().square().double()
        if len(precoder) == 1:
            spent = gain[0].cpu().numpy() * _mean_square(self.symbols)
        else:
            subband = (
                torch.arange(self.symbols.shape[1], device=gain.device) % band.tones // band.subband_tones
            )
            energy = gain.new_zeros(len(gain), len(self.symbols))
            energy.index_add_(0, subband, self.symbols.abs().square().double().T)
            spent = (gain * energy).sum(0).cpu().numpy() / self.symbols.shape[1]
        radios = len(self.clients) if self.route.direction == "uplink" else self.route.phy.size.aps
        return self._width * spent.reshape(radios, -1).sum(1)

    def headroom(self, precoder: Tensor) -> float:
        """The factor that brings the most loaded radio exactly to its limit."""
        if self.route.power.alpha:
            return self.route.power.alpha / float(precoder.abs().square().mean(0).max().sqrt())
        return float(np.sqrt(self.route.power.limit_mw / self.power_mw(precoder).max()))

    def tensor(self, values: np.ndarray | Tensor | float) -> Tensor:
        return torch.as_tensor(values).to(self.symbols)

    def transmit(self, precoder: np.ndarray | Tensor | float, aim: BeamTarget | None = None) -> Transmission:
        """Send `precoder * symbols`. precoder: one amplitude, [inputs] or [subbands, inputs]."""
        route, uplink = self.route, self.route.direction == "uplink"
        inputs = len(self.clients) if uplink else route.phy.size.aps * route.phy.size.antennas
        factors = torch.atleast_2d(self.tensor(precoder)).expand(-1, inputs)
        power_mw = self.power_mw(factors)
        if not route.power.alpha and not power_mw.max() <= route.power.limit_mw * (1 + 1e-4):
            raise InputError(
                f"the {route.direction} scheme asks for {power_mw.max():.4g} mW, over the limit of "
                f"{route.power.limit_mw:.4g} mW: scale its precoder by `transfer.headroom(precoder)`"
            )
        pilots = replace(self.pilots, precoded=not uplink)
        size = self.symbols.shape[1]
        seconds = route.band.symbol_s * -(-size // route.band.tones)
        self.spend(seconds, power_mw, route.band.symbol_s * size / self._width)
        route.ledger.side_channel_bytes += 4 * len(self.symbols) + 8 * factors.numel()
        sent = self._send(
            Burst(route.direction, self.clients, route.band, pilots, self.symbols, factors, aim)
        )
        self.history.append(sent)
        return sent

    def spend(self, airtime_s: float, power_mw: np.ndarray, sending_s: float | np.ndarray) -> None:
        """Count data in the round's totals. power_mw: of each sending radio."""
        ledger = self.route.ledger
        ledger.airtime_s += airtime_s
        ledger.energy_mj += float((power_mw * sending_s).sum())
        if self.route.direction == "uplink":
            ledger.client_power_mw[self.clients] = np.maximum(ledger.client_power_mw[self.clients], power_mw)

    def receive(self, sent: Transmission) -> Iterator[Chunk]:
        for chunk in self.route.phy.receive(sent):
            if self.strength is None and self.route.direction == "uplink":
                self.strength = chunk.channel.abs().square().mean((0, 1)).cpu().numpy()
            yield chunk

    def gather(self, sent: Transmission, receiver: Callable[[Chunk], Tensor]) -> Tensor:
        """Run `receiver`, from a chunk to [blocks, ..., elements], over a burst. Returns [..., n]."""
        gathered = None
        for chunk in self.receive(sent):
            values = receiver(chunk).movedim(0, -2)
            if gathered is None:
                gathered = values.new_zeros(*values.shape[:-2], sent.burst.size + 1)
            gathered[..., chunk.where] = values
        assert gathered is not None
        return gathered[..., :-1]

    @property
    def _width(self) -> int:
        return min(self.route.band.tones, self.symbols.shape[1])

    def _send(self, burst: Burst) -> Transmission:
        sent, ledger = self.route.phy.transmit(burst), self.route.ledger
        seconds, energy_mj = (
            burst.band.symbol_s * part for part in (sent.overhead_symbols, sent.overhead_energy)
        )
        ledger.airtime_s += seconds
        ledger.pilot_airtime_s += seconds
        ledger.energy_mj += energy_mj
        ledger.pilot_energy_mj += energy_mj
        for name, value in sent.metrics.items():
            ledger.metrics[name] = max(value, ledger.metrics.get(name, value))
        if burst.direction == "downlink" and not burst.size:  # the clients report their estimates
            ledger.side_channel_bytes += 8 * burst.band.subbands * len(self.clients) * self.antennas
        if faults := {name: why for name, why in sent.faults.items() if name not in self.route.absent}:
            raise Missed(faults)
        return sent

    def blame(self, members: np.ndarray, why: str) -> None:
        """Raise Missed for the clients marked in `members`, if there are any."""
        if members.any():
            raise Missed({client_name(client): why for client in self.clients[members]})


def _mean_square(symbols: Tensor) -> np.ndarray:
    return np.array([float(torch.view_as_real(row).square().sum()) for row in symbols]) / symbols.shape[1]
