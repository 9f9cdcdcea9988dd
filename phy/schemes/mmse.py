"""MMSE combining for the sum, with the shrinkage of weak clients removed over the band."""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError
from phy.schemes.base import Outcome, Scheme
from phy.schemes.combining import Reception, random_phases, weigh_over_band
from phy.schemes.mrc import choose_pilots
from phy.schemes.transfer import Transfer
from phy.seams.phy import Transmission
from phy.theory.closed_form import weigh

BURIED, STRONG = 0.5, 20
"""SNR thresholds: a direction under the first carries nothing, and a client over the second is strong."""
SAMPLED_BLOCKS = 8
"""The most blocks on which the channel's rank is judged."""


class Mmse(Scheme):
    """MMSE combining over all antennas. Clients take turns if they outnumber `group_size`, or the channel's rank."""

    needs_mmse_csi = separates = True

    def __init__(self, group_size: int | None = None) -> None:
        if group_size is not None and group_size < 1:
            raise InputError("uplink.options.group_size: should be 1 or more")
        self.group_size = group_size

    def launch(self, transfer: Transfer) -> list[Transmission]:
        count, context = len(transfer.clients), transfer.context
        rank = min(transfer.antennas, context.learnt.get("separable", count))
        most = self.group_size or (count if transfer.groups else rank)
        groups = np.array_split(np.arange(count), -(-count // most))
        if len(groups) > 1:
            context.costs.note(f"{count} clients took turns in {len(groups)} groups")
        turns = [transfer.among(members) for members in groups]
        for turn in turns:
            choose_pilots(turn)
        return [turn.transmit(turn.scale * random_phases(turn)) for turn in turns]

    def finish(self, transfer: Transfer, bursts: list[Transmission]) -> Outcome:
        transfer.wait_for(*bursts)
        return reduce(add, (self._turn(transfer.of(sent), sent) for sent in bursts))

    def _turn(self, transfer: Transfer, sent: Transmission) -> Outcome:
        """Receive one group's burst. If the channel cannot separate its clients, they send again in smaller groups."""
        count, context = len(transfer.clients), transfer.context
        if self.group_size or transfer.groups or (rank := separable(transfer, sent)) == count:
            return self.combine(transfer, sent)
        context.costs.note(f"the channel separated only {rank} of {count} clients, so they were sent again")
        context.learnt["separable"] = rank
        transfer.history[:] = [each for each in transfer.history if each is not sent]
        return Mmse.finish(self, transfer, Mmse.launch(self, transfer))

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        return weigh_over_band(transfer, sent, mmse_beams)


def separable(transfer: Transfer, sent: Transmission) -> int:
    """How many of a burst's clients can send together: all, unless the strong ones outnumber the channel's rank.

    The eigenvalues of E^1/2 H^H Z^-1 H E^1/2 are the SNRs of the directions in which the clients arrive, and its
    diagonal has each client's SNR alone. A dead antenna, or one that repeats another, adds no direction.
    """
    pilots = replace(sent, burst=replace(sent.burst, size=0))
    seen = Reception(transfer, sent, next(transfer.receive(pilots)))
    channel = seen.channel[:: -(-len(seen.channel) // SAMPLED_BLOCKS)] * seen.energy.sqrt()
    whitened = seen.at_aps(torch.linalg.inv(seen.disturbance), channel)
    snr = channel.to(torch.complex128).mH @ whitened.to(torch.complex128)
    directions = torch.linalg.eigvalsh(snr).mean(0)
    rank = int((directions > max(BURIED, 1e-9 * float(directions[-1]))).sum())
    strong = int((snr.diagonal(dim1=1, dim2=2).real.mean(0) > STRONG).sum())
    return rank if rank < strong else len(transfer.clients)


def mmse_beams(seen: Reception) -> Tensor:
    """The MMSE combining vectors, V = (H E H^H + Z)^-1 H: [blocks, antennas, clients].

    H is the channel, E the clients' energies, and Z the covariance of noise and estimation error. V is computed as
    Z^-1 H (I + E H^H Z^-1 H)^-1, whose solves are clients x clients.
    """
    whitened = seen.at_aps(torch.linalg.inv(seen.disturbance), seen.channel).to(torch.complex128)
    inner = seen.energy[:, None] * (seen.channel.to(whitened).mH @ whitened)
    inner.diagonal(dim1=1, dim2=2).add_(1)
    return torch.linalg.solve(inner, whitened, left=False).to(seen.channel)


class LocalMmse(Scheme):
    """Local partial MMSE: an AP uses its estimates of the clients that it serves, and the rest's statistics."""

    needs_mmse_csi = separates = True

    def launch(self, transfer: Transfer) -> list[Transmission]:
        choose_pilots(transfer)
        return [transfer.transmit(transfer.scale * random_phases(transfer))]

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        estimator, precoder = transfer.estimator(), sent.burst.precoder
        assert precoder is not None
        served, others = transfer.tensor(1.0), transfer.tensor(0.0)
        if estimator is not None:
            load = transfer.energy * precoder.abs().square().mean(0).cpu().numpy()
            others = transfer.tensor(weigh(load[:, None] * ~estimator.serve, estimator.covariance))
            served = transfer.tensor(estimator.serve.T[:, None])

        def beams(seen: Reception) -> Tensor:
            local = seen.channel.unflatten(1, (len(seen.disturbance), -1)) * served
            local = local.to(torch.complex128)
            if estimator is None:
                local = local * _hears(seen)[:, None, None]
            heard = (local * seen.energy) @ local.mH + seen.disturbance + others
            return torch.linalg.solve(heard, local).flatten(1, 2).to(seen.channel)

        return weigh_over_band(transfer, sent, beams)


def _hears(seen: Reception) -> Tensor:
    """Which APs have channel estimates clearly above their own error: [aps] bool. If no AP has, all count."""
    power = seen.chunk.channel.abs().square().mean((0, 2)).view(len(seen.disturbance), -1).mean(1)
    above = power > 2 * seen.chunk.error.diagonal(dim1=2, dim2=3).real.mean((0, 2))
    return above | ~above.any()
