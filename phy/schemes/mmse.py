"""MMSE combining for the sum, with the shrinkage of weak clients removed over the band."""

from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError
from phy.schemes.base import Outcome, Scheme
from phy.schemes.combining import Reception, weigh_over_band
from phy.schemes.mrc import choose_pilots
from phy.schemes.transfer import Transfer
from phy.seams.phy import Transmission
from phy.theory.closed_form import weigh


class Mmse(Scheme):
    """One receiver for all antennas. More clients than `group_size`, or than antennas, take turns."""

    needs_mmse_csi = True

    def __init__(self, group_size: int | None = None) -> None:
        if group_size is not None and group_size < 1:
            raise InputError("uplink.options.group_size: should be 1 or more")
        self.group_size = group_size

    def send(self, transfer: Transfer) -> Outcome:
        count = len(transfer.clients)
        groups = np.array_split(np.arange(count), -(-count // (self.group_size or transfer.antennas)))
        if len(groups) == 1:
            return self._turn(transfer)
        transfer.route.ledger.note(f"{count} clients took turns in {len(groups)} groups")
        return reduce(add, (self._turn(transfer.among(members)) for members in groups))

    def _turn(self, transfer: Transfer) -> Outcome:
        choose_pilots(transfer)
        return super().send(transfer)

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        return weigh_over_band(transfer, sent, mmse_beams)


def mmse_beams(seen: Reception) -> Tensor:
    """V = (H E H^H + Z)^-1 H, as Z^-1 H (I + E H^H Z^-1 H)^-1: its solves are clients x clients."""
    whitened = seen.at_aps(torch.linalg.inv(seen.disturbance), seen.channel).to(torch.complex128)
    inner = seen.energy[:, None] * (seen.channel.to(whitened).mH @ whitened)
    inner.diagonal(dim1=1, dim2=2).add_(1)
    return torch.linalg.solve(inner, whitened, left=False).to(seen.channel)


class LocalMmse(Scheme):
    """Local partial MMSE: an AP uses its estimates of the clients that it serves, and the rest's statistics."""

    needs_mmse_csi = True

    def send(self, transfer: Transfer) -> Outcome:
        choose_pilots(transfer)
        return super().send(transfer)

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
            heard = (local * seen.energy) @ local.mH + seen.disturbance + others
            return torch.linalg.solve(heard, local).flatten(1, 2).to(seen.channel)

        return weigh_over_band(transfer, sent, beams)
