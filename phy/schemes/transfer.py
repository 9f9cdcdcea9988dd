"""What a scheme works with: one piece of payload, its limits, and the means to order and receive it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError
from phy.estimation import Estimator, trace
from phy.schemes.context import NO_CHANNEL, LinkContext, Missed, Spoiled
from phy.seams.air import ap_name, client_name
from phy.seams.phy import (
    UNUSABLE_GAIN,
    BeamTarget,
    Burst,
    Chunk,
    KnownStatistics,
    Overhead,
    Phy,
    PieceId,
    Pilots,
    Transmission,
)
from phy.units import from_db

MAX_SOUNDING_ENTRIES = 5 * 10**7


@dataclass(frozen=True)
class PieceReport:
    """What the senders tell the server of a piece: its size in complex symbols, and their energies."""

    size: int
    energy: np.ndarray
    """mean |x|^2: [senders]"""


class PieceSource(Protocol):
    """A piece, where its senders hold it."""

    def subband_energy(self) -> np.ndarray:
        """A further report: each sub-band's part of the energy, [subbands, senders]."""

    def radiate(self, rows: np.ndarray | slice) -> Tensor | None:
        """[rows, n], for the air alone. None where the senders put it on air themselves, on their own hosts."""

    def reveal(self) -> Tensor:
        """[senders, n], for an oracle. Raises InputError where the server may not see them."""


@dataclass
class Transfer:
    """One piece of a payload, as a scheme or a downlink gets it, with the means to send and receive it."""

    context: LinkContext
    clients: np.ndarray
    """Those who send on the uplink, or listen on the downlink."""
    weights: np.ndarray
    """q: [clients], the intended weights."""
    report: PieceReport
    source: PieceSource | None = None
    """None for a transfer that only sounds."""
    piece: PieceId | None = None
    rows: np.ndarray | slice = field(default_factory=lambda: slice(None))
    """Its senders' places in the report and the source."""
    shared_pilots: bool = False
    history: list[Transmission] = field(default_factory=list)
    """The data bursts that the estimate is made of."""
    strength: np.ndarray | None = None
    """[clients]: mean power gain to an antenna, once something has shown it."""
    memo: dict[str, Any] = field(default_factory=dict)
    """For a scheme to pass something from `launch` to `finish`."""
    damage: list[str] = field(default_factory=list)
    """Why what arrived is spoiled, where `faults.on_spoiled` accepts it."""

    @property
    def size(self) -> int:
        """n, the piece's complex symbols."""
        return self.report.size

    @property
    def unit(self) -> float:
        """The values are the symbols times this. It is 1, unless they are too tiny or too huge for float32."""
        return self.context.unit

    @property
    def symbols(self) -> Tensor:
        """The truth: [clients, n] on the uplink, [1, n] on the downlink. No real receiver has it."""
        return self._source.reveal()[self.rows]

    @cached_property
    def energy(self) -> np.ndarray:
        """mean |x|^2 of each sender. An empty row gets a trace of it, to keep its budget finite."""
        energy = self.report.energy[self.rows]
        return energy.clip(1e-12 * (energy.max() or self.report.energy.max()))

    @property
    def budgets(self) -> np.ndarray:
        """The largest mean |precoder|^2 that each sender's power limit allows."""
        power = self.context.power
        if power.alpha:
            return np.full(len(self.energy), power.alpha**2)
        return power.limit_mw / (self._width * self.energy)

    @property
    def scale(self) -> float:
        """The largest amplitude that all clients can share: the paper's alpha."""
        return float(self.budgets.min() ** 0.5)

    @property
    def pilots(self) -> Pilots:
        power, tones = self.context.power, self.context.band.tones
        data_mw = power.alpha**2 * self.energy.max() if power.alpha else power.limit_mw / tones
        pilot_mw = power.pilot_mw or float(data_mw) * from_db(power.pilot_boost_db)
        return Pilots(pilot_mw, self.context.csi, self.shared_pilots)

    @property
    def antennas(self) -> int:
        """In all, at the APs that are present."""
        size = self.context.phy.size
        return size.antennas * sum(ap_name(ap) not in self.context.absent for ap in range(size.aps))

    def among(self, members: np.ndarray) -> "Transfer":
        """The share of some of the clients, given by their places in `clients`."""
        if not (np.size(members) and self.clients[members].size):
            raise InputError("`transfer.among` needs at least one client: skip a group that is empty")
        rows = np.arange(len(self.report.energy))[self.rows][members] if self._uplink else self.rows
        return replace(
            self, clients=self.clients[members], weights=self.weights[members], rows=rows, strength=None
        )

    def of(self, sent: Transmission) -> "Transfer":
        """The share of those who took part in one of its bursts."""
        clients = sent.burst.clients
        share = (
            self if len(clients) == len(self.clients) else self.among(np.searchsorted(self.clients, clients))
        )
        share.shared_pilots = sent.burst.pilots.shared
        return share

    def estimator(self) -> Estimator | None:
        """The channel's statistics and the estimator that follows from them, where they are known."""
        if not hasattr(self.context.phy, "estimator"):  # `isinstance` of a protocol is slow
            return None
        estimator = cast(KnownStatistics, self.context.phy).estimator(
            self.clients, self.pilots, self.context.band
        )
        self.strength = trace(estimator.correlation).mean(1) / estimator.correlation.shape[-1]
        self.blame(self.strength < UNUSABLE_GAIN, NO_CHANNEL)
        return estimator

    def sounding(self) -> Iterator[Chunk]:
        return self.receive(self._send(self._order(), None))

    def sound(self) -> tuple[np.ndarray, float]:
        """The channel [subbands, clients, antennas], such that a beam's gain is conj(h) @ w, and the noise.

        That beam is applied as w^H y on the uplink, and as w x on the downlink.
        """
        if self.context.band.subbands * len(self.clients) * self.antennas > MAX_SOUNDING_ENTRIES:
            raise InputError(
                f"sub-bands x clients x antennas is over the limit of {MAX_SOUNDING_ENTRIES:,} for a sounding: "
                "lower ofdm.tones, or raise channel.coherence_tones"
            )
        chunks = list(self.sounding())
        channel = torch.cat([chunk.channel for chunk in chunks])
        channel = channel.mT if self._uplink else channel.conj()
        self.blame(channel.abs().sum(2).amin(0).cpu().numpy() == 0, NO_CHANNEL)
        return channel.numpy(force=True).astype(complex), float(chunks[0].noise_mw.mean())

    def power_mw(self, precoder: Tensor) -> np.ndarray:
        """What each sending radio would spend, as a mean over the data symbols."""
        gain = torch.atleast_2d(precoder).abs().double().square().cpu().numpy()
        energy = self.report.energy[None] if len(gain) == 1 else self._source.subband_energy()
        radios = len(self.clients) if self._uplink else self.context.phy.size.aps
        return self._width * (gain * energy[:, self.rows]).sum(0).reshape(radios, -1).sum(1)

    def headroom(self, precoder: np.ndarray | Tensor | float) -> float:
        """The factor that brings the most loaded radio exactly to its limit."""
        factors, power = self._factors(precoder), self.context.power
        if power.alpha:
            return power.alpha / float(factors.abs().square().mean(0).max().sqrt())
        loaded_mw = self.power_mw(factors).max()
        return float(np.sqrt(power.limit_mw / loaded_mw)) if loaded_mw else 1.0

    def tensor(self, values: np.ndarray | Tensor | float) -> Tensor:
        """The values as a complex64 tensor on the link's device."""
        if values is None:
            raise InputError(
                f"the {self.context.direction} scheme gave None for a beam, a precoder or an estimate: "
                "is a `return` missing?"
            )
        return torch.as_tensor(values).to(self.context.device, torch.complex64)

    def transmit(self, precoder: np.ndarray | Tensor | float, aim: BeamTarget | None = None) -> Transmission:
        """Have `precoder * symbols` sent. precoder: one amplitude, [inputs] or [subbands, inputs]."""
        context, factors = self.context, self._factors(precoder)
        power_mw = self.power_mw(factors)
        if not context.power.alpha and not power_mw.max() <= context.power.limit_mw * (1 + 1e-4):
            raise InputError(
                f"the {context.direction} scheme asks for {power_mw.max():.4g} mW, over the limit of "
                f"{context.power.limit_mw:.4g} mW: scale its precoder by `transfer.headroom(precoder)`"
            )
        self.spend(-(-self.size // context.band.tones), power_mw, self.size / self._width)
        context.costs.side_channel_bytes += 4 * len(self.energy) + 8 * factors.numel()
        if self._uplink and len(factors) > 1:  # the energies by sub-band
            context.costs.side_channel_bytes += 4 * factors.numel()
        pilots = replace(self.pilots, precoded=not self._uplink)
        order = replace(
            self._order(), pilots=pilots, size=self.size, precoder=factors, target=aim, piece=self.piece
        )
        self.history.append(self._send(order, self._source.radiate(self.rows)))
        return self.history[-1]

    def spend(self, symbols: float, power_mw: np.ndarray, sending: float | np.ndarray) -> None:
        """Bill data that takes so many OFDM symbols. Each radio sends at `power_mw` for `sending` of them."""
        self.context.charge(symbols, self.context.band.symbol_s * float((power_mw * sending).sum()))
        if self._uplink:
            highest = self.context.costs.client_power_mw
            highest[self.clients] = np.maximum(highest[self.clients], power_mw)

    def spend_pilots(self, symbols: float) -> None:
        """Bill the pilots that so many OFDM symbols of data need, beyond those of the sounding before them."""
        order = self._order()
        data = replace(order, size=int(np.ceil(symbols * self.context.band.tones)))
        self._charge(self._phy.overhead(data) + self._phy.overhead(order) * -1)

    def wait_for(self, *bursts: Transmission) -> None:
        """Raises Missed for all the radios that were not heard whole in any of these bursts."""
        costs, faults = self.context.costs, dict[str, str]()
        for sent in bursts:
            verdict = self.context.phy.wait_for(sent)
            for name, value in verdict.metrics.items():
                costs.measure(name, value)
            for text in verdict.notes:
                costs.note(text)
            if self.context.update_coherence:
                self.context.update_coherence(sent.burst, verdict.coherence)
            faults |= {name: why for name, why in verdict.faults.items() if name not in self.context.absent}
        if faults:
            raise Missed(faults)

    def receive(self, sent: Transmission) -> Iterator[Chunk]:
        self.wait_for(sent)
        for chunk in self.context.phy.receive(sent):
            if self.strength is None and self._uplink:
                self.strength = chunk.channel.abs().square().mean((0, 1)).cpu().numpy()
            yield chunk

    def gather(self, sent: Transmission, receiver: Callable[[Chunk], Tensor]) -> Tensor:
        """Run `receiver`, from a chunk to [blocks, ..., elements], over a burst. Returns [..., n]."""
        gathered = None
        for chunk in self.receive(sent):
            values = receiver(chunk).movedim(0, -2)
            if gathered is None:
                gathered = values.new_empty(*values.shape[:-2], sent.burst.size + 1)
            gathered[..., chunk.where] = values
        assert gathered is not None
        return gathered[..., :-1]

    def log(self, /, **values: float | Tensor) -> None:
        """Each number becomes a metric of the round: its mean, if it is logged several times."""
        self.context.costs.logged.append(values)

    def spoil(self, why: str, members: np.ndarray | None = None) -> None:
        """What arrived is damaged. Have it sent again, unless `faults.on_spoiled` accepts it.

        members: on the downlink, marks the clients whose copies are.
        """
        if self.context.accepts:
            self.damage.append(why)
        elif members is None:
            raise Spoiled(why)
        else:
            self.blame(members, why)

    def blame(self, members: np.ndarray, why: str) -> None:
        """Raise Missed for the clients marked in `members`, if there are any."""
        if members.any():
            raise Missed({client_name(client): why for client in self.clients[members]})

    @property
    def _uplink(self) -> bool:
        return self.context.direction == "uplink"

    @property
    def _width(self) -> int:
        return min(self.context.band.tones, self.size)

    @property
    def _source(self) -> PieceSource:
        assert self.source is not None
        return self.source

    @property
    def _phy(self) -> Phy:
        if not hasattr(self.context.phy, "transmit"):
            raise InputError("a recording can be received again, but nothing new can be sent")
        return cast(Phy, self.context.phy)

    def _factors(self, precoder: np.ndarray | Tensor | float) -> Tensor:
        size, factors = self.context.phy.size, torch.atleast_2d(self.tensor(precoder))
        shape = (self.context.band.subbands, len(self.clients) if self._uplink else size.aps * size.antennas)
        if factors.ndim > 2 or any(
            got not in (1, wanted) for got, wanted in zip(factors.shape, shape, strict=True)
        ):
            raise InputError(
                f"the {self.context.direction} scheme's precoder has shape {list(factors.shape)}, "
                f"but should be one number, [{shape[1]}] or {list(shape)}"
            )
        return factors.expand(-1, shape[1])

    def _order(self) -> Burst:
        return Burst(self.context.direction, self.clients, self.context.band, self.pilots)

    def _charge(self, overhead: Overhead) -> None:
        self.context.charge(overhead.symbols, self.context.band.symbol_s * overhead.energy, pilots=True)

    def _send(self, order: Burst, symbols: Tensor | None) -> Transmission:
        sent = self._phy.transmit(order, symbols)
        self._charge(sent.overhead)
        # After a downlink sounding, the clients report their estimates.
        if not self._uplink and not order.size and sent.overhead.symbols:
            self.context.costs.side_channel_bytes += (
                8 * order.band.subbands * len(self.clients) * self.antennas
            )
        return sent
