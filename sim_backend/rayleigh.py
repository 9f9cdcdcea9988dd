"""The frequency-domain simulator for correlated Rayleigh fading, whose statistics the receiver knows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy import association
from phy.estimation import Estimator
from phy.schemes.combining import combiner_beams
from phy.schemes.context import NO_CHANNEL
from phy.seams.air import client_name
from phy.seams.phy import (
    UNUSABLE_GAIN,
    Band,
    Burst,
    Chunk,
    Combiner,
    Overhead,
    Pilots,
    Size,
    Transmission,
    Verdict,
)
from phy.seams.sharing import random_shape
from phy.settings import Direction
from phy.streams import stream
from phy.units import from_db, to_db
from sim_backend.fading import TILE_ENTRIES, Blocks, Fading, PerLink, Tile
from sim_backend.layout import square_root
from sim_backend.scene import Scene

SOUNDING_SYMBOLS = 2
"""The fewest OFDM symbols that pilots fill in a sub-band, for a sounding or through a downlink beam."""


@dataclass(frozen=True)
class _Trace:
    """What `receive` needs to draw a burst's channels and noise again."""

    round: int
    serial: int
    blocks: Blocks
    estimator: Estimator | None
    """The channel estimator, or None for pilots that are sent through a beam."""
    pilot_noise: str
    """The key of the pilots' noise. Only a sounding and its data share it, since they share their pilots."""
    symbols: Tensor | None


class RayleighPhy:
    """The `Phy` for Rayleigh block fading, with `KnownStatistics`. Channels are drawn only when a burst is received."""

    def __init__(self, scene: Scene, nominal_tones: int, unbiased: bool = True) -> None:
        """nominal_tones, unbiased: the uplink's subcarriers and receiver, for the association and the link budget."""
        self._unbiased = unbiased
        self._scene, self._nominal_tones, self._fading = scene, nominal_tones, Fading(scene)
        self.size = Size(scene.network.clients, scene.network.aps, scene.network.antennas)
        self._gain = scene.layout.gain
        self._pilots = scene.network.pilots or scene.network.clients
        self._estimator: tuple[object, Estimator] | None = None
        self.start_round(0)

    def band(self, direction: Direction, payload: int, coherence: float = np.inf) -> Band:
        ofdm, channel = self._scene.ofdm, self._scene.channel
        tones = (direction == "downlink" and ofdm.downlink_tones) or (
            payload if ofdm.tones == "model" else ofdm.tones
        )
        subband_tones = min(channel.coherence_tones or tones, tones)
        return Band(tones, subband_tones, ofdm.symbol_s, coherent_symbols=channel.coherence_symbols)

    def start_round(self, index: int) -> None:
        self._round, self._serial = index, 0
        self._time = {"uplink": 0, "downlink": 0}
        self._pilot_sets = {"uplink": 0, "downlink": 0}
        self._sounded: dict[str, object] = {}

    def forget_soundings(self) -> None:
        self._sounded = {}

    def recover(self) -> None:
        self.forget_soundings()

    def estimator(
        self, clients: np.ndarray, pilots: Pilots, band: Band, direction: Direction = "uplink"
    ) -> Estimator:
        shared = pilots.shared and self._scene.network.pilots is not None
        length = self._pilot_length(direction, len(clients), pilots, band)
        key = (clients.tobytes(), pilots.power_mw, pilots.csi, shared, length, direction)
        if self._estimator is None or self._estimator[0] != key:
            self._estimator = None  # frees the old matrices before the new ones are made
            chosen = self._shared if shared else self._own
            correlation, noise_mw = self._scene.layout.correlation, self.noise_mw(direction)
            if len(clients) < len(correlation):
                correlation = correlation[clients]
            antennas = self.size.antennas if direction == "downlink" else 1  # which share their radio's power
            noise = noise_mw * antennas / (length * pilots.power_mw)
            estimator = Estimator(
                correlation,
                chosen.serve[clients],
                chosen.pilot[clients],
                noise_mw,
                noise,
                pilots.csi,
                self._scene.channel.static,
            )
            self._estimator = (key, estimator)
        return self._estimator[1]

    def transmit(self, burst: Burst, symbols: Tensor | None = None) -> Transmission:
        """Advance the round's time and bill the pilots. Nothing is drawn yet.

        Data that directly follows its own sounding reuses those pilots, so it has their noise, and does not pay again.
        """
        direction, band, pilots = burst.direction, burst.band, burst.pilots
        if burst.shape and burst.precoder is not None:
            phases = torch.from_numpy(random_shape(burst.shape.key, burst.clients, band.subbands))
            burst = replace(burst, precoder=burst.precoder * phases.to(burst.precoder))
        blocks = Blocks(burst, self._time[direction])
        estimator = None if pilots.precoded else self.estimator(burst.clients, pilots, band, direction)
        sounding = (blocks.first, burst.clients.tobytes(), pilots)
        sounded = burst.size > 0 and self._sounded.get(direction) == sounding
        self._sounded[direction] = None if burst.size else sounding
        self._serial += 1
        self._pilot_sets[direction] += not sounded
        if burst.size and band.coherent_symbols:
            self._time[direction] += blocks.times
        pilot_noise = f"pilot noise{self._pilot_sets[direction] - 1 or ''}"
        trace = _Trace(self._round, self._serial, blocks, estimator, pilot_noise, symbols)
        return Transmission(burst, self.overhead(burst) * (1 - sounded / blocks.times), trace)

    def has_room(self) -> bool:
        return False

    def now_s(self) -> None:
        return None

    def wait_for(self, sent: Transmission) -> Verdict:
        dead = sent.burst.clients[self._gain[sent.burst.clients].mean(1) < UNUSABLE_GAIN]
        return Verdict({client_name(client): NO_CHANNEL for client in dead})

    def overhead(self, burst: Burst) -> Overhead:
        """The airtime and energy of the pilots, which are sent in each coherence block."""
        direction, band, pilots = burst.direction, burst.band, burst.pilots
        if pilots.precoded:
            power_mw = burst.precoded_pilot_mw(self.size.aps)
        else:
            power_mw = pilots.power_mw * (len(burst.clients) if direction == "uplink" else self.size.aps)
        length = self._pilot_length(direction, len(burst.clients), pilots, band)
        return Overhead(1 / band.tones, power_mw) * (length * band.subbands * Blocks(burst, 0).times)

    def receive(self, sent: Transmission) -> Iterator[Chunk]:
        burst, trace, fading = sent.burst, sent.trace, self._fading
        outputs = self.size.aps * self.size.antennas if burst.direction == "uplink" else len(burst.clients)
        noise_mw = torch.full((outputs,), self.noise_mw(burst.direction), device=self._scene.device)
        for tile, channel, estimate, error in self._channels(sent):
            if not burst.size:
                subband, where = trace.blocks.where(tile, range(0), self._scene.device)
                share = torch.ones_like(subband) / burst.band.subbands
                yield Chunk(estimate[..., :0], estimate, error, noise_mw, subband, where, share)
                continue
            for subband, where, symbols, key in self._parts(sent, tile, outputs):
                gains = channel * burst.precoder_at(subband)
                gains = gains if burst.direction == "uplink" else gains.sum(2, keepdim=True)
                received = fading.add_noise(fading.propagate(gains, symbols), float(noise_mw[0]), *key)
                share = (where < burst.size).sum(1) / burst.size
                yield Chunk(received, estimate, error, noise_mw, subband, where, share)

    def shortcut(self, sent: Transmission, combiner: Combiner) -> Tensor | None:
        """Draw a combiner's output [n] without the antennas' signals. None if that is off, or cannot be done."""
        burst, trace = sent.burst, sent.trace
        assert burst.precoder is not None
        if not self._scene.channel.shortcuts or len(burst.precoder) > 1:
            return None
        if trace.blocks.elements == 1 and not self._scene.channel.static:
            from sim_backend.sampler import sample_sum  # loads numba

            purpose = (self._scene.seed, "shortcut", trace.round, trace.serial)
            return sample_sum(
                trace.estimator,
                combiner,
                burst.precoder.T * trace.symbols,
                lambda tile: stream(*purpose, tile),
            )
        # Within a block, the combiner leaves one gain a client and one noise term.
        estimates, beams_of = trace.symbols.new_zeros(burst.size + 1), combiner_beams(combiner, trace.symbols)
        for tile, channel, estimate, _ in self._channels(sent):
            beams = beams_of(estimate)[:, None]
            gains, length = beams.conj() @ channel * burst.precoder, beams.norm(dim=2, keepdim=True)
            for _, where, symbols, key in self._parts(sent, tile, 1):
                summed = gains @ symbols.mT
                noise = self._fading.add_noise(torch.zeros_like(summed), self.noise_mw("uplink"), *key)
                estimates[where] = (summed + length * noise)[:, 0]
        return estimates[:-1]

    def noise_mw(self, direction: Direction) -> float:
        """The noise power per subcarrier, at one antenna."""
        return self._scene.noise_mw(direction, float(self._gain.sum(0).mean()))

    def true_uplink(self, tones: int, symbols: int) -> Tensor:
        """The round's channel over so many OFDM symbols: [coherence times, tones, antennas, clients]."""
        band, everyone = self.band("uplink", tones), np.arange(self.size.clients)
        blocks = Blocks(Burst("uplink", everyone, band, Pilots(0), symbols * tones), 0)
        drawn = torch.cat([channel for _, channel in self._draws(blocks, "uplink", self._round)])
        return drawn.unflatten(0, (blocks.times, -1))[:, torch.arange(tones) // band.subband_tones]

    def describe(self) -> dict[str, Any]:
        serve, noise_mw = self._shared.serve, self.noise_mw("uplink")
        rows = [
            {
                "client": client_name(client),
                "best_ap": int(gain.argmax()),
                "best_gain_db": to_db(gain.max()),
                "serving_aps": int(serve[client].sum()),
                "pilot": int(self._shared.pilot[client]),
                "noise_dbm": to_db(noise_mw),
            }
            for client, gain in enumerate(self._gain)
        ]
        if self._scene.uplink.alpha is None:
            for row, served in zip(rows, self.size.antennas * (serve * self._gain).sum(1), strict=True):
                row["combined_snr_db"] = to_db(self._tone_mw * served / noise_mw)
        serving = [np.flatnonzero(aps).tolist() for aps in serve]
        return {"serving": serving, "pilots": self._shared.pilot.tolist(), "link_budget": rows}

    def diagnostics(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._estimator = None

    def _parts(
        self, sent: Transmission, tile: Tile, outputs: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, tuple[str | int, ...]]]:
        """Split a tile's data into parts of bounded size.

        Each has its sub-bands, its places in the payload, its symbols [blocks, elements, streams], and its noise's
        key.
        """
        burst, trace = sent.burst, sent.trace
        step = max(16, 2 * TILE_ENTRIES // (tile.size * (outputs + len(trace.symbols))))
        for start in range(0, trace.blocks.elements, step):
            elements = range(start, min(start + step, trace.blocks.elements))
            subband, where = trace.blocks.where(tile, elements, self._scene.device)
            symbols = trace.symbols.T[where.clamp(max=burst.size - 1)] * (where < burst.size)[..., None]
            yield subband, where, symbols, ("noise", trace.round, trace.serial, tile.index, start)

    def _channels(self, sent: Transmission) -> Iterator[tuple[Tile, Tensor, Tensor, Tensor]]:
        """For each tile: the channel [blocks, outputs, inputs], its estimate, and the error's covariance."""
        burst, trace = sent.burst, sent.trace
        estimator, uplink = trace.estimator, burst.direction == "uplink"
        observe = None if estimator is None else _Observer(estimator, self._fading)
        side = "uplink" if self._scene.channel.reciprocal else burst.direction
        for tile, channel in self._draws(trace.blocks, side, trace.round):
            key = (trace.pilot_noise, burst.direction, trace.round, tile.index)
            if observe is None:
                subband = trace.blocks.where(tile, range(0), self._scene.device)[0]
                channel = channel if uplink else channel.mT
                yield tile, channel, *self._through_beam(sent, channel, subband, (*key, trace.serial))
            elif uplink:
                yield tile, channel, observe(channel, tile, key), observe.error
            else:
                error = observe.error.diagonal(dim1=2, dim2=3).flatten(1).T[..., None, None]
                yield tile, channel.mT, observe(channel, tile, key).mT, error

    def _draws(self, blocks: Blocks, side: Direction, index: int) -> Iterator[tuple[Tile, Tensor]]:
        """Draw the blocks' true channels in round `index`, tile by tile. A static channel is always round 0's."""
        tiles, drawn_in = blocks.tiles(self._fading.coefficients), 0 if self._scene.channel.static else index
        return self._fading.draws(tiles, blocks.burst.clients, side, drawn_in)

    def _through_beam(
        self, sent: Transmission, channel: Tensor, subband: Tensor, key: tuple[str | int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Estimate the channel from one precoded pilot, by least squares. Returns each output's gain, and its error."""
        burst = sent.burst
        assert burst.precoder is not None
        gain = (channel * burst.precoder_at(subband)).sum(2, keepdim=True)
        boost = burst.pilot_gain(self.size.aps)
        length = self._pilot_length(burst.direction, len(burst.clients), burst.pilots, burst.band)
        variance = self.noise_mw(burst.direction) / (boost * length)
        variance *= burst.pilots.csi != "perfect"
        antennas = self.size.antennas if burst.direction == "uplink" else 1
        error = variance * torch.eye(antennas).to(gain).expand(1, gain.shape[1] // antennas, -1, -1)
        return self._fading.add_noise(gain, variance, *key), error

    def _pilot_length(self, direction: Direction, clients: int, pilots: Pilots, band: Band) -> int:
        """The resource elements that pilots take in each coherence block."""
        if pilots.precoded and direction == "uplink":
            return 1
        if pilots.shared:
            return self._scene.network.pilots or clients
        inputs = clients if direction == "uplink" else self.size.aps * self.size.antennas
        return max(1 if pilots.precoded else inputs, SOUNDING_SYMBOLS * band.subband_tones)

    @property
    def _tone_mw(self) -> float:
        """A client's power on one subcarrier, when it spreads its limit over the band."""
        return from_db(self._scene.uplink.power_dbm) / self._nominal_tones

    @cached_property
    def _shared(self) -> association.Association:
        """The association for the network's number of pilots, which clients may share."""
        return self._associate(self._pilots)

    @cached_property
    def _own(self) -> association.Association:
        """The association if every client has a pilot of its own."""
        return self._shared if self._pilots >= self.size.clients else self._associate(self.size.clients)

    def _associate(self, pilots: int) -> association.Association:
        network, uplink, noise_mw = self._scene.network, self._scene.uplink, self.noise_mw("uplink")
        boosted_mw = self._tone_mw * from_db(uplink.pilot_boost_db)
        pilot_mw = boosted_mw if uplink.pilot_power_dbm is None else from_db(uplink.pilot_power_dbm)
        load = association.OperatingPoint(
            self._tone_mw / noise_mw, pilots * pilot_mw / noise_mw, network.antennas, self._unbiased
        )
        usable, threshold = min(pilots, network.clients), from_db(network.threshold_db)
        return association.associate(network.association, self._gain, usable, threshold, load)


class _Observer:
    """Sends the pilots through a channel, and applies the estimator to what arrives."""

    def __init__(self, estimator: Estimator, fading: Fading) -> None:
        self._estimator, self._fading = estimator, fading
        self.error = fading.tensor(estimator.error)
        matrices = square_root(estimator.error) if estimator.csi == "additive" else estimator.matrices
        self._matrices = PerLink(fading.tensor(matrices))
        self._pilot = torch.from_numpy(np.unique(estimator.pilot, return_inverse=True)[1]).to(
            self.error.device
        )

    def __call__(self, channel: Tensor, tile: Tile, key: tuple[str | int, ...]) -> Tensor:
        csi = self._estimator.csi
        if csi == "perfect":
            return channel
        silence = channel.new_zeros(tile.size, channel.shape[1], len(self._estimator.groups))
        noise = self._fading.add_noise(silence, self._estimator.pilot_noise if csi == "mmse" else 1.0, *key)[
            tile.part
        ]
        if csi == "additive":
            return channel + self._matrices(noise)
        if channel.is_cpu:
            received = noise.index_add_(2, self._pilot, channel)
        else:  # there index_add_ adds in no fixed order
            received = noise + channel @ torch.nn.functional.one_hot(self._pilot, noise.shape[2]).to(channel)
        return self._matrices(received[..., self._pilot])
