"""What a scheme works with: one piece of payload, its limits, and the means to order and receive it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from phy import association
from phy.errors import InputError
from phy.estimation import Estimator, trace
from phy.schemes.context import NO_CHANNEL, LinkContext, Missed, Spoiled
from phy.schemes.fronthaul import Fronthaul
from phy.schemes.groups import Groups
from phy.schemes.mean_gains import MeanGains
from phy.seams.air import ap_name, client_name
from phy.seams.phy import (
    OWN_PILOTS,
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
from phy.seams.sharing import Marks, Shape, Sharing
from phy.settings import Direction
from phy.units import from_db

MAX_SOUNDING_ENTRIES = 5 * 10**7
MARK_TERMS = 8
"""A mark has enough subcarriers to be heard this often, over all antennas, or four."""


@dataclass(frozen=True)
class PieceReport:
    """What the senders tell the server of a piece: its size in complex symbols, and their energies."""

    size: int
    energy: np.ndarray
    """Each sender's mean |x|^2: [senders]."""


class PieceSource(Protocol):
    """Access to the symbols of one piece, which its senders hold in this process or on their own hosts."""

    def subband_energy(self) -> np.ndarray:
        """Each sub-band's part of each sender's energy, as they report it: [subbands, senders]."""

    def radiate(self, rows: np.ndarray | slice) -> Tensor | None:
        """The symbols [rows, n], for the backend alone. None where the senders transmit from their own hosts."""

    def reveal(self) -> Tensor:
        """The true symbols [senders, n], for an oracle. Raises InputError where the server may not see them."""


@dataclass
class Transfer:
    """One piece of a payload, as a scheme or a downlink gets it, with the means to send and receive it."""

    context: LinkContext
    clients: np.ndarray
    """The indices of the clients that send on the uplink, or listen on the downlink."""
    weights: np.ndarray
    """q: [clients], the intended weights."""
    report: PieceReport
    source: PieceSource | None = None
    """Where the piece's symbols are. None for a transfer that only sounds."""
    piece: PieceId | None = None
    rows: np.ndarray | slice = field(default_factory=lambda: slice(None))
    """The places of this transfer's senders in `report` and `source`."""
    shared_pilots: bool = False
    """Whether its clients share plain pilots as `network.pilots` says."""
    history: list[Transmission] = field(default_factory=list)
    """The data bursts that the estimate is made of."""
    strength: np.ndarray | None = None
    """[clients]: each client's mean power gain to an antenna, once pilots or statistics have shown it."""
    memo: dict[str, Any] = field(default_factory=dict)
    """A dict in which a scheme may pass values from `launch` to `finish`."""
    damage: list[str] = field(default_factory=list)
    """Why what arrived is spoiled, where `faults.on_spoiled` accepts it."""
    groups: Groups | None = None
    """The groups of `clients`, if several sums share the burst. They have `weights` [groups, clients] and `aps`."""
    group: int | None = None
    """The number of the group whose sum is being received. `weights` is then that group's, with 0 for the others."""
    fronthaul: Fronthaul | None = None
    _sharing: Sharing | None = None

    @property
    def size(self) -> int:
        """n, the number of complex symbols in the piece."""
        return self.report.size

    @property
    def unit(self) -> float:
        """The factor from symbols to values. It is 1, unless the values are too tiny or too huge for float32."""
        return self.context.unit

    @property
    def rng(self) -> np.random.Generator:
        """A generator keyed by seed, round and payload. Draw from it alone, and a run repeats and resumes exactly."""
        return self.context.rng

    @property
    def symbols(self) -> Tensor:
        """The true symbols: [clients, n] on the uplink, [1, n] on the downlink. No real receiver has them."""
        return self._source.reveal()[self.rows]

    @cached_property
    def energy(self) -> np.ndarray:
        """Each sender's mean |x|^2. A row of zeros gets a tiny energy, to keep its budget finite."""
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
        """The power, the kind of estimate and the sharing of this transfer's pilots."""
        power, tones = self.context.power, self.context.band.tones
        data_mw = power.alpha**2 * self.energy.max() if power.alpha else power.limit_mw / tones
        pilot_mw = power.pilot_mw or float(data_mw) * from_db(power.pilot_boost_db)
        return Pilots(pilot_mw, self.context.csi, self.shared_pilots)

    @property
    def antennas(self) -> int:
        """The total number of antennas at the APs that are present. With `groups`, the fewest that any may use."""
        present = self._present_aps & (self.groups.aps if self.groups else True)
        return self.context.phy.size.antennas * int(present.sum(-1).min())

    def among(self, members: np.ndarray) -> "Transfer":
        """The same transfer for only some of its clients, given by their places in `clients`."""
        if not (np.size(members) and self.clients[members].size):
            raise InputError("`transfer.among` needs at least one client: skip a group that is empty")
        rows = np.arange(len(self.report.energy))[self.rows][members] if self._uplink else self.rows
        return replace(
            self,
            clients=self.clients[members],
            weights=self.weights[members],
            rows=rows,
            strength=None,
            groups=self.groups and self.groups.among(members),
            _sharing=None,
        )

    def for_group(self, group: int) -> "Transfer":
        """The same transfer, as the receiver of one group's sum sees it."""
        assert self.groups is not None
        return replace(self, weights=self.groups.weights[group], group=group)

    def of(self, sent: Transmission) -> "Transfer":
        """The same transfer for only the clients that took part in the burst `sent`."""
        clients = sent.burst.clients
        share = (
            self if len(clients) == len(self.clients) else self.among(np.searchsorted(self.clients, clients))
        )
        share.shared_pilots, share._sharing = sent.burst.pilots.shared, sent.burst.sharing
        return share

    def estimator(self) -> Estimator | None:
        """The channel's statistics and the estimator that follows from them, where they are known."""
        if not self._has_statistics:
            return self._measured_estimator()
        estimator = cast(KnownStatistics, self.context.phy).estimator(
            self.clients, self.pilots, self.context.band
        )
        self.strength = trace(estimator.correlation).mean(1) / estimator.correlation.shape[-1]
        self.blame(self.strength < UNUSABLE_GAIN, NO_CHANNEL)
        return estimator

    def towards(self, direction: Direction) -> "Transfer":
        """A transfer for the same clients that sends only pilots, in this direction."""
        if direction == self.context.direction:
            return replace(self, history=[], shared_pilots=False, _sharing=None)
        assert self.context.reverse is not None
        energy = np.full(len(self.clients) if direction == "uplink" else 1, self.energy.mean())
        return Transfer(self.context.reverse(), self.clients, self.weights, PieceReport(self.size, energy))

    def mean_gains(self) -> tuple[np.ndarray, float]:
        """Each client's mean power gain to one antenna of each AP, [clients, aps], and the noise in mW.

        Where no statistics are given, clients that are new to the link are sounded first, a few at a time.
        """
        context, size = self.context, self.context.phy.size
        if self._has_statistics:
            estimator = self.estimator()
            assert estimator is not None
            return trace(estimator.correlation) / size.antennas, estimator.noise_mw
        known = MeanGains(context.kept)
        unknown = known.unknown(self.clients)
        for start in range(0, len(unknown), OWN_PILOTS):
            few = self.towards("uplink").among(unknown[start : start + OWN_PILOTS])
            (chunk,) = few.sounding()
            error = chunk.error.diagonal(dim1=2, dim2=3).real.mean(2)[..., None]
            power = chunk.channel.abs().square().unflatten(1, (size.aps, -1)).mean(2).permute(2, 1, 0) + error
            known.take_sounding(few.clients, power.cpu().numpy(), float(chunk.noise_mw.mean()), size.clients)
        self.strength = known.of(self.clients).mean(1)
        return known.of(self.clients), known.noise_mw

    def share(self, pilots: int) -> Sharing:
        """Deal the clients to so many pilots, and to the APs that serve them, by their mean gains."""
        context, (gains, noise_mw) = self.context, self.mean_gains()
        one_pilot = Sharing.one_pilot(len(gains), min(4, -(-MARK_TERMS // self.antennas)), context.rng)
        if pilots == 1:
            return replace(one_pilot, gains=gains, noise_mw=noise_mw)
        key = f"association {self.clients.tobytes().hex()}"
        if key not in context.learnt:
            data, pilot = context.power.limit_mw / context.band.tones, self.pilots.power_mw
            load = association.OperatingPoint(
                data / noise_mw, pilot / noise_mw, context.phy.size.antennas, True
            )
            rule, threshold = context.network.association, from_db(context.network.threshold_db)
            context.learnt[key] = association.associate(rule, gains.clip(1e-30), pilots, threshold, load)
        chosen = context.learnt[key]
        dealt = np.unique(chosen.pilot, return_inverse=True)[1]
        return replace(one_pilot, pilot=dealt, gains=gains, noise_mw=noise_mw, serve=chosen.serve)

    def marks(self, sent: Transmission) -> Marks | None:
        """Wait for a burst with shared pilots, and return its clients' marks. None where a channel has no frames."""
        self.wait_for(sent)
        return self.context.phy.wait_for(sent).marks

    def update_mean_gains(self) -> None:
        """Average the marks of this transfer's bursts into the clients' mean gains."""
        present = self._present_aps
        for sent in self.history:
            burst = sent.burst
            if burst.sharing and burst.sharing.gains is not None and (marks := self.marks(sent)):
                MeanGains(self.context.kept).take_marks(burst.clients, marks, burst.mark_power, present)

    def send_pilots(
        self, precoder: np.ndarray, sharing: Sharing | None = None, shape: Shape | None = None
    ) -> Transmission:
        """Have pilots sent through a precoder of any scale, without data. They are billed."""
        factors, pilots = self._factors(precoder), self._precoded_pilots()
        return self._send(
            replace(self._order(), pilots=pilots, precoder=factors, sharing=sharing, shape=shape), None
        )

    def sounding(self) -> Iterator[Chunk]:
        """Send pilots without data, which are billed, and yield the channel estimates in chunks."""
        return self.receive(self._send(self._order(), None))

    def sound(self) -> tuple[np.ndarray, float]:
        """Measure the channel by pilots. Returns it as [subbands, clients, antennas], and the noise in mW.

        On the uplink y = h x: an antenna receives the sum over clients of h times what each sends, and a beam w
        gives w^H y. On the downlink h is conjugated: a client receives conj(h) @ w from the antennas' weights w.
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
        """The power at which each radio would send under this precoder, as a mean over the data symbols."""
        gain = torch.atleast_2d(precoder).abs().double().square().cpu().numpy()
        energy = self.report.energy[None] if len(gain) == 1 else self._source.subband_energy()
        radios = len(self.clients) if self._uplink else self.context.phy.size.aps
        return self._width * (gain * energy[:, self.rows]).sum(0).reshape(radios, -1).sum(1)

    def headroom(self, precoder: np.ndarray | Tensor | float) -> float:
        """The factor on this precoder that brings the most loaded radio exactly to its power limit."""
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

    def transmit(
        self,
        precoder: np.ndarray | Tensor | float,
        aim: BeamTarget | None = None,
        *,
        sharing: Sharing | None = None,
        shape: Shape | None = None,
        held: bool = False,
    ) -> Transmission:
        """Have `precoder * symbols` sent. precoder: one amplitude, [inputs] or [subbands, inputs].

        sharing, shape: for clients that send their pilots together, through their precoders. held: whether the
        senders have the precoder already, so that only its scale goes by cable.
        """
        context, factors = self.context, self._factors(precoder)
        power_mw = self.power_mw(factors)
        if not context.power.alpha and not power_mw.max() <= context.power.limit_mw * (1 + 1e-4):
            raise InputError(
                f"the {context.direction} scheme asks for {power_mw.max():.4g} mW, over the limit of "
                f"{context.power.limit_mw:.4g} mW: scale its precoder by `transfer.headroom(precoder)`"
            )
        self.spend(-(-self.size // context.band.tones), power_mw, self.size / self._width)
        context.costs.side_channel_bytes += 4 * len(self.energy) + (4 if held else 8 * factors.numel())
        if self._uplink and len(factors) > 1:  # the energies by sub-band
            context.costs.side_channel_bytes += 4 * factors.numel()
        pilots = self.pilots if self._uplink and sharing is None else self._precoded_pilots()
        order = replace(
            self._order(), pilots=pilots, size=self.size, precoder=factors, target=aim, piece=self.piece
        )
        if sharing:
            order = replace(order, sharing=sharing, shape=shape)
        self.history.append(self._send(order, self._source.radiate(self.rows)))
        return self.history[-1]

    def spend(self, symbols: float, power_mw: np.ndarray, sending: float | np.ndarray) -> None:
        """Bill data that takes so many OFDM symbols. Each radio sends at `power_mw` for `sending` of them."""
        self.context.charge(symbols, self.context.band.symbol_s * float((power_mw * sending).sum()))
        if self._uplink:
            self.context.costs.client_energy_mj[self.clients] += (
                self.context.band.symbol_s * power_mw * sending
            )
            highest = self.context.costs.client_power_mw
            highest[self.clients] = np.maximum(highest[self.clients], power_mw)

    def further_pilots(self, symbols: float) -> Overhead:
        """The pilots that so many OFDM symbols of data need, beyond those of the sounding before them."""
        order = self._order()
        data = replace(order, size=int(np.ceil(symbols * self.context.band.tones)))
        return self._phy.overhead(data) + self._phy.overhead(order) * -1

    def wait_for(self, *bursts: Transmission) -> None:
        """Wait until these bursts have arrived. Raises Missed for all radios that were not heard whole in them."""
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
        """Wait for a burst, and yield its data and channel estimates in chunks of bounded size."""
        self.wait_for(sent)
        for chunk in self.context.phy.receive(sent):
            if self.strength is None and self._uplink and not sent.burst.pilots.precoded:
                self.strength = chunk.channel.abs().square().mean((0, 1)).cpu().numpy()
            yield self._at_own_aps(chunk)

    def gather(self, sent: Transmission, receiver: Callable[[Chunk], Tensor]) -> Tensor:
        """Run `receiver`, from a chunk to [blocks, ..., elements], over a burst. Returns [..., n].

        On the uplink, values that interference spoiled are replaced by others, so that a mean over the result holds.
        The link drops them, and has them sent again.
        """
        gathered = None
        for chunk in self.receive(sent):
            values = receiver(chunk).movedim(0, -2)
            if gathered is None:
                gathered = values.new_empty(*values.shape[:-2], sent.burst.size + 1)
            gathered[..., chunk.where] = values
        assert gathered is not None
        if self._uplink and (lost := self.lost(sent)):
            symbol = np.arange(sent.burst.size) // sent.burst.band.tones
            spoiled = np.isin(symbol, np.concatenate(list(lost.values())))
            stand_ins = np.resize(np.flatnonzero(~spoiled), spoiled.sum())
            gathered[..., np.flatnonzero(spoiled)] = gathered[..., stand_ins]
        return gathered[..., :-1]

    def ap_outputs(self, beams: Tensor, chunk: Chunk) -> Tensor:
        """Each AP's part of v^H y, for beams v [blocks, antennas]: [blocks, aps, elements].

        Unless the scheme has a `fronthaul` step, the parts are added at once, to [blocks, 1, elements].
        """
        parts = self.context.phy.size.aps if self.fronthaul else 1
        rows = beams.to(chunk.received).conj().unflatten(1, (parts, 1, -1))
        return (rows @ chunk.received.unflatten(1, (parts, -1)))[:, :, 0]

    def sum_aps(self, outputs: Tensor) -> Tensor:
        """Carry the gathered `ap_outputs` to the server, through any `fronthaul` step, and add them: [n]."""
        return self.fronthaul.carry(outputs) if self.fronthaul else outputs[0]

    def lost(self, *bursts: Transmission) -> dict[str, np.ndarray]:
        """The OFDM symbols that interference spoiled in any of these bursts, for each radio that lost some."""
        lost: dict[str, np.ndarray] = {}
        for sent in bursts:
            for name, symbols in self.context.phy.wait_for(sent).lost.items():
                if name not in self.context.absent:
                    lost[name] = np.union1d(lost.get(name, symbols), symbols)
        return lost

    def log(self, /, **values: float | Tensor) -> None:
        """Add each number to the round's metrics. One that is logged several times gets its mean."""
        self.context.costs.logged.append(values)

    def charge(self, /, **costs: float | Tensor) -> None:
        """Add each number to a cost of your own, which is summed over the round and totalled over the run."""
        self.context.costs.charged.append(costs)

    def steer(self, /, **settings: Any) -> None:
        """Call the channel model's `steer`. The fading stays, and earlier soundings are dropped."""
        if self.context.steer is None:
            raise InputError("`steer` needs the radios, which neither a recording nor a client's host has")
        self.context.steer(**settings)
        self.context.designed.clear()

    def spoil(self, why: str, members: np.ndarray | None = None) -> None:
        """Declare what arrived damaged. It is sent again, unless `faults.on_spoiled` accepts it.

        members: on the downlink, marks the clients whose copies are damaged.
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
    def _present_aps(self) -> np.ndarray:
        return np.array([ap_name(ap) not in self.context.absent for ap in range(self.context.phy.size.aps)])

    def _at_own_aps(self, chunk: Chunk) -> Chunk:
        """The chunk with zeros at the APs that may not receive this group's sum."""
        if self.groups is None or self.group is None or (aps := self.groups.aps[self.group]).all():
            return chunk
        mask = self.tensor(aps.repeat(self.context.phy.size.antennas)[:, None])
        error = chunk.error * self.tensor(aps[:, None, None])
        return replace(chunk, received=chunk.received * mask, channel=chunk.channel * mask, error=error)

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
        return Burst(
            self.context.direction,
            self.clients,
            self.context.band,
            self.pilots,
            sharing=self._plain_sharing(),
        )

    @property
    def _has_statistics(self) -> bool:
        return hasattr(self.context.phy, "estimator")  # `isinstance` of a protocol is slow

    def _precoded_pilots(self) -> Pilots:
        """Pilots through the precoder. A client's then have the peaks of data, and so get no boost."""
        pilots, power = replace(self.pilots, precoded=True), self.context.power
        if not self._uplink or power.pilot_mw:
            return pilots
        return replace(pilots, power_mw=pilots.power_mw / from_db(max(power.pilot_boost_db, 0)))

    def _plain_sharing(self) -> Sharing | None:
        """How the clients share pilots that are not precoded, in a frame. None if each has its own."""
        pilots = self.context.network.pilots or len(self.clients)
        if not self.shared_pilots or self._has_statistics:
            return None
        if self._sharing is None and pilots < len(self.clients):
            self._sharing = self.share(pilots)
        return self._sharing

    def _measured_estimator(self) -> Estimator | None:
        """The estimator of a frame's shared pilots, for uncorrelated antennas with the measured mean gains."""
        if (sharing := self._plain_sharing()) is None or sharing.gains is None:
            return None
        correlation = sharing.gains.clip(1e-30)[..., None, None] * np.eye(
            self.context.phy.size.antennas, dtype=complex
        )
        serve = np.ones(sharing.gains.shape, bool) if sharing.serve is None else sharing.serve
        pilot_noise = sharing.noise_mw / (2 * self.pilots.power_mw)
        return Estimator(
            correlation, serve, sharing.pilot, sharing.noise_mw, pilot_noise, self.context.csi, True
        )

    def _bill_pilots(self, overhead: Overhead, shares: np.ndarray) -> None:
        """Bill pilots. On the uplink, the clients bear their energy in the ratio of `shares` [clients]."""
        energy_mj = self.context.band.symbol_s * overhead.energy
        self.context.charge(overhead.symbols, energy_mj, pilots=True)
        if self._uplink:
            shares = shares if shares.any() else np.ones(len(self.clients))
            self.context.costs.client_energy_mj[self.clients] += energy_mj * shares / shares.sum()

    def _send(self, order: Burst, symbols: Tensor | None) -> Transmission:
        sent = self._phy.transmit(order, symbols)
        self._bill_pilots(sent.overhead, order.mark_power)
        # After a downlink sounding, the clients report their estimates.
        if not self._uplink and order.is_sounding and sent.overhead.symbols:
            self.context.costs.side_channel_bytes += (
                8 * order.band.subbands * len(self.clients) * self.antennas
            )
        return sent
