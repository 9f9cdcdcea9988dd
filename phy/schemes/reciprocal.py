"""`beams.design: reciprocal`: one beam for both links, and the clients' precoders, learnt over the air.

The APs send a pilot through their beam x, and client k hears f_k on each subcarrier. Once the chains are calibrated,
its uplink through the same beam is c_k f_k, so it can precode with the inverse and report only one number. To improve
the beam, all clients send one pilot together, each shaped by conj(f) / |f|^4. What an antenna hears of that is the
gradient of sum_k 1 / |f_k|^2 for its part of x.

A *chain* is a radio's transmit and receive hardware, with the calibration factor c. A *mark* is a few resource elements
that one client has to itself. To *trim* is to correct the chains' phases and delays by the marks.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from phy.beams import uplink_beam
from phy.beams.calibration import Chains, balance, best_delays, calibrate, client_chains
from phy.schemes.common_beam import ap_turns, through_beam
from phy.schemes.context import NO_CHANNEL
from phy.schemes.transfer import Transfer
from phy.seams.phy import OWN_PILOTS, FramedLink
from phy.seams.sharing import Marks, Shape, ShapeKind, Sharing

BATCH = 256
"""The most clients in one sounding of a calibration."""
EXCHANGES = 3
"""The gradient steps on the beam in each round. Each is one exchange of pilots."""
STEP = 1.0
MOST_STEPS = 30
"""Gradient step n moves the beam by up to STEP / sqrt(n), and n stops growing at MOST_STEPS."""
CHANGED_DB = 1
"""If the median client's gain has changed by this between rounds, the gradient steps start again at n = 1."""
TRIM_TONES, TRIM_FRAMES = 3, 4
"""The fewest subcarriers in a mark for trimming, and the most frames that one trim may take."""
TRIM_DELAYS = np.linspace(-1.5, 1.5, 31)
"""The corrections of a client's delay that a trim tries, in samples."""
AGED = 0.1
"""A calibration has aged if the trimmed marks are still wrong by this share of their power."""
STARTS = 8
"""The random starting points from which the APs' phases are fitted."""
NUMBER_BYTES = 4
"""The size of one number on the side channel."""

# The keys in `LinkContext.kept`, which checkpoints store.
BEAM = "beam"
"""The downlink's beam: [tones, antennas]."""
STEPS = "beam's steps"
"""The number n of the latest gradient step."""
LEVELS = "beam's levels"
"""Each client's latest gain through the beam: [clients]."""
SERVED = "beam's clients"
"""Which clients the beam was made for: [clients] bool."""
TRIMMED = "trimmed"
"""Whether the chains have been trimmed since the latest gradient steps."""
ANTENNAS, CLIENTS = "antennas' chains", "clients' chains"
"""The chains' magnitudes, phases and delays: [3, antennas] and [3, clients]."""


@dataclass(frozen=True)
class Precoding:
    """A receive beam and the precoders that align the clients to it: beam^H h (precoder x shape) is each weight."""

    beam: np.ndarray
    """The receive beam: [tones, antennas]."""
    precoder: np.ndarray
    """The part of each client's precoder that the server sets, equal on all subcarriers: [clients]."""
    shape: Shape
    """The part that each client makes itself, from the beam pilot that it heard."""


class Reciprocity:
    """Learns the beam and the precoders for one transfer's clients. Beam and calibration are kept across rounds."""

    def __init__(self, transfer: Transfer) -> None:
        self._context, self._clients = transfer.context, transfer.clients
        self._kept, self._phy = transfer.context.kept, cast(FramedLink, transfer.context.phy)
        self._up, self._down = transfer.towards("uplink"), transfer.towards("downlink")

    def beam(self) -> np.ndarray:
        """The downlink's beam [tones, antennas]. The first call of a round improves it, as does one for new clients.

        The beam may hardly reach a client that it was not made for. A few clients are then sounded, and many start
        again with large steps.
        """
        kept, learnt = self._kept, self._context.learnt
        restarted = self._phy.take_restart() or BEAM not in kept
        has_strangers = not restarted and not kept[SERVED][self._clients].all()
        if restarted or (has_strangers and len(self._clients) <= OWN_PILOTS):
            self._calibrate()
        elif has_strangers:
            if (new := np.flatnonzero(self._chains(CLIENTS).gains[self._clients] == 0)).size:
                self._calibrate_clients(new)
            kept |= {STEPS: np.array(0), TRIMMED: np.array(False)}
            learnt.pop(BEAM, None)
        if BEAM not in learnt:
            if not kept[TRIMMED]:  # no sum has done it since the last round's steps
                self._trimmed()
            for _ in range(EXCHANGES):
                self._improve()
            learnt[BEAM], kept[TRIMMED], kept[SERVED] = True, np.array(False), self._members()
        return kept[BEAM].astype(complex)

    def precoding(self) -> Precoding:
        """Align the clients to the beam. A calibration that no longer serves is made again.

        One frame of marks may be wrong by chance, and a second costs far less than a calibration.
        """
        self.beam()
        for _ in range(2):
            precoding, error = self._trimmed()
            if error <= AGED or "calibrated" in self._context.learnt:
                return precoding
        self._context.costs.note("calibrated the radios again, since the marks showed that it had aged")
        self._calibrate()
        return self._trimmed()[0]

    def _calibrate(self) -> None:
        """Calibrate all chains afresh. The soundings also give the first beam."""
        kept, frequencies, everyone = self._kept, self._phy.frequencies, self._context.phy.size.clients
        kept.pop(BEAM, None)  # a calibration that fails must be made again
        up, down, scale = self._sound(np.arange(len(self._clients)))
        antennas = calibrate(up * scale, down * scale, frequencies)
        self._keep(ANTENNAS, antennas)
        self._keep(CLIENTS, Chains(np.zeros(everyone, complex), np.zeros(everyone)))
        self._keep_clients(self._clients, client_chains(up * scale, down * scale, antennas, frequencies))
        beam, _ = uplink_beam("unbiased", up, self._up.weights, self._up.budgets, self._context.rng)
        kept[BEAM] = _unit(beam.conj() * _inverse(antennas.over(frequencies))).astype(np.complex64)
        kept |= {STEPS: np.array(MOST_STEPS), LEVELS: np.zeros(everyone), TRIMMED: np.array(True)}
        kept[SERVED] = self._members()
        self._context.learnt.update({BEAM: True, "calibrated": True})

    def _calibrate_clients(self, places: np.ndarray) -> None:
        """Calibrate only the clients at these places, against the antennas' known chains."""
        up, down, scale = self._sound(places)
        chains = client_chains(up * scale, down * scale, self._chains(ANTENNAS), self._phy.frequencies)
        self._keep_clients(self._clients[places], chains)

    def _sound(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sound some clients both ways. Returns both channels, [tones, clients, antennas], and their `balance`."""
        ups, downs = list[np.ndarray](), list[np.ndarray]()
        for batch in np.array_split(places, -(-len(places) // BATCH)):
            (up, up_mw), (down, down_mw) = self._up.among(batch).sound(), self._down.among(batch).sound()
            ups.append(up)
            downs.append(down.conj())
        noise = max(up_mw / self._up.pilots.power_mw, down_mw / self._down.pilots.power_mw)
        self._context.costs.count("calibrations")
        self._bill(3 * len(places))
        up, down = np.concatenate(ups, axis=1), np.concatenate(downs, axis=1)
        return up, down, balance(up, down, noise)

    def _hear(self) -> np.ndarray:
        """Send the beam pilot. Returns each client's gain through the beam, which is all that it reports."""
        sent = self._down.send_pilots(self._kept[BEAM])
        self._down.wait_for(sent)
        levels = self._context.phy.wait_for(sent).beam_levels
        self._down.blame(~(levels > 0), NO_CHANNEL)
        self._bill(len(levels))
        return levels

    def _improve(self) -> None:
        """Take one gradient step on the beam. Clients that need more power count for more."""
        kept, levels = self._kept, self._hear()
        before, kept[LEVELS][self._clients] = kept[LEVELS][self._clients], levels
        if "stepped" not in self._context.learnt and before.any():
            change_db = np.median(abs(20 * np.log10(levels[before > 0] / before[before > 0])))
            kept[STEPS] = kept[STEPS] * (change_db < CHANGED_DB)
        self._context.learnt["stepped"], kept[STEPS] = True, np.minimum(kept[STEPS] + 1, MOST_STEPS)
        chains = self._chains(CLIENTS).gains[self._clients]
        needs = self._up.weights / (levels * abs(chains))
        sent = self._up.send_pilots(needs**2 / (levels * chains), self._sharing(0), self._shape("gradient"))
        heard = next(self._up.receive(sent)).channel[..., 0].numpy(force=True)
        beam, gradient = kept[BEAM], _unit((heard * self._antennas()).conj())
        across = gradient - beam * np.vecdot(beam, gradient)[:, None]
        kept[BEAM] = _unit(beam + STEP / np.sqrt(kept[STEPS]) * across).astype(np.complex64)

    def _trimmed(self) -> tuple[Precoding, float]:
        """Let the clients precode, and correct each chain's phase and delay by their marks.

        Returns the precoding, and the share of the marks' power that is still wrong.
        """
        kept, levels, weights = self._kept, self._hear(), self._up.weights
        kept[LEVELS][self._clients], errors = levels, []
        todo = np.ones(len(levels), bool)
        for _ in range(TRIM_FRAMES):  # again only for the marks that interference hit
            precoding = self._precoding(levels)
            sent = self._up.send_pilots(precoding.precoder, self._sharing(TRIM_TONES), precoding.shape)
            if (marks := self._up.marks(sent)) and marks.owner.size:
                errors.append(self._trim(marks, precoding.beam.conj(), weights))
                todo &= marks.counts == 0
            if not todo.any():
                break
        kept[TRIMMED] = np.array(True)
        self._bill(2 * len(levels))
        return self._precoding(levels), errors[-1] if errors else 0.0

    def _trim(self, marks: Marks, receive: np.ndarray, weights: np.ndarray) -> float:
        """Correct the APs' phases and the clients' phases and delays, so that each mark arrives as its client's weight.

        receive: the antenna weights, [tones, antennas]. Returns the share of the marks' power that is still wrong.
        """
        parts, variance = through_beam(marks, receive)
        parts, variance = parts / weights[marks.owner], variance / weights[marks.owner] ** 2
        turns = self._ap_turns(parts, 1 / (1 + variance / AGED))
        turns = turns * np.exp(-1j * np.angle(turns.sum()))
        seen, frequencies = np.zeros((len(receive), marks.clients), complex), self._phy.frequencies
        seen[marks.tone, marks.owner] = turns @ parts
        clear = marks.mean(variance) < AGED
        delays = best_delays(seen, frequencies, TRIM_DELAYS) * (marks.counts > 1) * clear
        seen *= np.exp(2j * np.pi * np.outer(frequencies, delays))
        phases = np.exp(1j * np.angle(seen.sum(0)) * clear)
        antennas, clients = self._chains(ANTENNAS), self._chains(CLIENTS)
        self._keep(ANTENNAS, replace(antennas, gains=antennas.gains * turns.repeat(marks.values.shape[1])))
        own = self._clients
        self._keep_clients(own, Chains(clients.gains[own] * phases, clients.delays[own] + delays))
        wrong = marks.mean(abs((seen / phases)[marks.tone, marks.owner] - 1) ** 2 - variance)
        # A weak client's precoder is noisy at best, so one client counts only once a burst has failed.
        return float(np.max(wrong) if self._context.repeats() else np.median(wrong))

    def _ap_turns(self, parts: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """Fit the APs' phase corrections [aps] to the marks' magnitudes. trust: each mark's weight in judging a fit.

        Without a shared clock the phases may be any, so a fit from a random start is taken if it is twice as good.
        """

        def misfit(turns: np.ndarray) -> float:
            return float(trust @ (abs(turns @ parts) - 1) ** 2)

        near = ap_turns(parts, np.ones(len(parts)))
        starts = np.exp(2j * np.pi * self._context.rng.random((STARTS, len(parts))))
        far = min((ap_turns(parts, start) for start in starts), key=misfit)
        return far if 2 * misfit(far) < misfit(near) else near

    def _precoding(self, levels: np.ndarray) -> Precoding:
        precoder = self._up.weights / (levels * self._chains(CLIENTS).gains[self._clients])
        return Precoding((self._kept[BEAM] * self._antennas()).conj(), precoder, self._shape("inverse"))

    def _shape(self, kind: ShapeKind) -> Shape:
        power = self._up.context.power
        limit_mw = np.inf if power.alpha else power.limit_mw
        return Shape(kind, delays=self._chains(CLIENTS).delays[self._clients], limit_mw=limit_mw)

    def _members(self) -> np.ndarray:
        """Which of the network's clients are in this transfer: [clients] bool."""
        return np.isin(np.arange(self._context.phy.size.clients), self._clients)

    def _sharing(self, mark_tones: int) -> Sharing:
        """One pilot for all clients, with marks of at least this many subcarriers."""
        return Sharing.one_pilot(len(self._clients), mark_tones, self._context.rng)

    def _antennas(self) -> np.ndarray:
        """The antennas' calibration factors: [tones, antennas]."""
        return self._chains(ANTENNAS).over(self._phy.frequencies)

    def _chains(self, key: str) -> Chains:
        magnitudes, phases, delays = self._kept[key]
        return Chains(magnitudes * np.exp(1j * phases), delays)

    def _keep(self, key: str, chains: Chains) -> None:
        self._kept[key] = np.stack([abs(chains.gains), np.angle(chains.gains), chains.delays])

    def _keep_clients(self, clients: np.ndarray, chains: Chains) -> None:
        self._kept[CLIENTS][:, clients] = abs(chains.gains), np.angle(chains.gains), chains.delays

    def _bill(self, numbers: int) -> None:
        """Bill this many numbers on the side channel."""
        self._context.costs.side_channel_bytes += NUMBER_BYTES * numbers


def _unit(beams: np.ndarray) -> np.ndarray:
    return beams / np.linalg.norm(beams, axis=1, keepdims=True).clip(1e-150)


def _inverse(values: np.ndarray) -> np.ndarray:
    """1 / values, and 0 for an antenna that was not heard."""
    return values.conj() / (abs(values) ** 2).clip(1e-300)
