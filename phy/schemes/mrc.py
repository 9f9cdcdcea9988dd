"""Maximum-ratio combining: no transmit CSI, and each AP works from its own estimates."""

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError
from phy.estimation import Estimator
from phy.schemes import common_mrc, mrc_design
from phy.schemes.base import Outcome, Scheme
from phy.schemes.client_correlation import client_correlation, extremes
from phy.schemes.combining import (
    Reception,
    apply_combiner,
    common_pilots,
    is_crowded,
    random_phases,
    weigh_over_band,
)
from phy.schemes.transfer import Transfer
from phy.seams.phy import Combiner, KnownStatistics, Transmission
from phy.settings import MAX_FRAMED_INPUTS
from phy.theory.closed_form import predict, served_gain


class PaperMrc(Scheme):
    """Sifaou and Li's receiver: v = (1 / N) sum_n D_n hhat_n / c_n, with c_n = tr(D_n R_n).

    As published, it weighs all clients alike, whatever their data sizes, and is biased by MMSE estimates.
    """

    unbiased = False

    def launch(self, transfer: Transfer) -> list[Transmission]:
        transfer.shared_pilots = True
        return super().launch(transfer)

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        count = len(transfer.clients)
        estimator = transfer.estimator()
        if estimator is None:
            return weigh_over_band(transfer, sent, lambda seen: seen.channel, lambda own: 1 / (count * own))
        weights = estimator.serve / (count * transfer.scale * served_gain(estimator))[:, None]
        if sent.burst.sharing is None:
            return _combine(self, transfer, sent, estimator, Combiner(weights))
        # A frame's few paths do not average out to the statistics, so its own estimates predict the error.
        served = transfer.tensor(weights.T.repeat(transfer.context.phy.size.antennas, 0))
        return weigh_over_band(transfer, sent, lambda seen: served * seen.chunk.channel, np.ones_like)


class Mrc(Scheme):
    """MRC that gives every client its target weight, with whitening at each AP and power control."""

    separates = True

    def __init__(self, whiten: bool = True, power_control: bool = True) -> None:
        self.whiten, self.power_control = whiten, power_control

    def launch(self, transfer: Transfer) -> list[Transmission]:
        if transfer.groups:  # a design serves one sum, and a common pilot shows only that one
            return [transfer.transmit(transfer.scale * random_phases(transfer))]
        pilots = common_pilots(transfer) if self._may_share_pilots(transfer) else None
        # Known statistics can tell the clients of a pilot apart, if there are few on each.
        if pilots == 1 or (pilots and transfer.estimator() is None):
            return [common_mrc.launch(transfer, pilots, self.whiten)]
        estimator = choose_pilots(transfer, self.whiten)
        controls = self.power_control and not transfer.context.power.alpha
        if estimator is None and controls and is_crowded(transfer):
            estimator = _sounded_statistics(transfer)
        if estimator is None:
            return [transfer.transmit(transfer.scale * random_phases(transfer))]
        if estimator.static and estimator.csi == "additive":
            raise InputError(
                "uplink.csi: `additive` estimates would shrink the weights on a static channel; use `mmse`"
            )
        goal = mrc_design.Goal(estimator, transfer.weights, transfer.energy, self.whiten)
        if controls:
            design = mrc_design.control_power(goal, transfer.budgets)
        else:
            design = mrc_design.design(goal, np.full(len(transfer.clients), transfer.scale**2))
        if estimator.static:
            return [transfer.transmit(np.sqrt(design.powers) * random_phases(transfer))]
        transfer.memo["designed"] = estimator, design.combiner
        return [transfer.transmit(np.sqrt(design.powers))]

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        """Apply the designed combiner. Without one, remove the bias of the cross terms by weights over the band."""
        if sent.burst.pilots.precoded and sent.burst.shape and sent.burst.shape.kind == "random":
            return common_mrc.combine(transfer, sent)
        if "designed" in transfer.memo:
            return _combine(self, transfer, sent, *transfer.memo.pop("designed"))
        return weigh_over_band(transfer, sent, self._beams)

    def _may_share_pilots(self, transfer: Transfer) -> bool:
        """Whether the clients may send a common pilot. It needs power control, and this class's own receiver.

        On one antenna a common pilot hides how large the error is, so it is used there only if asked for or needed.
        """
        avoidable = transfer.context.network.pilots is None and len(transfer.clients) <= MAX_FRAMED_INPUTS
        if transfer.antennas == 1 and avoidable:
            return False
        return self.power_control and type(self).combine is Mrc.combine

    def _beams(self, seen: Reception) -> Tensor:
        """Each client's combining vector: its channel estimate, whitened by all that each AP receives if `whiten`."""
        if not self.whiten:
            return seen.channel
        local = seen.channel.unflatten(1, (len(seen.disturbance), -1))
        heard = torch.einsum("blan,blcn->lac", local * seen.energy, local.conj()) / len(local)
        return seen.at_aps(torch.linalg.inv(heard + seen.disturbance), seen.channel)


def choose_pilots(transfer: Transfer, whiten: bool = True) -> Estimator | None:
    """Share pilots as the network says, unless no receiver could then keep the clients' weights.

    Returns the channel estimator, or None where the channel's statistics are not known.
    """
    transfer.shared_pilots = True
    estimator = transfer.estimator()
    if estimator is None:
        return None
    goal = mrc_design.Goal(estimator, transfer.weights, transfer.energy, whiten)
    if not mrc_design.contaminated(goal, np.full(len(transfer.clients), transfer.scale**2)):
        return estimator
    transfer.context.costs.note(
        "clients that share a pilot cannot be told apart here, so each was given its own"
    )
    transfer.shared_pilots = False
    return transfer.estimator()


def _sounded_statistics(transfer: Transfer) -> Estimator:
    """Estimate the correlation matrices for power control, as means over the band of one sounding a round."""
    known, key = transfer.context.learnt, f"statistics {transfer.clients.tobytes().hex()}"
    if key not in known:
        (chunk,) = transfer.sounding()
        count, aps = chunk.error.shape[:2]
        local = chunk.channel.unflatten(1, (aps, -1))
        correlation = torch.einsum("blan,blcn->nlac", local, local.conj()) / len(local) + chunk.error
        served, noise_mw = np.ones((count, aps), bool), float(chunk.noise_mw.mean())
        known[key] = Estimator(
            correlation.numpy(force=True).astype(complex),
            served,
            np.arange(count),
            noise_mw,
            0,
            "perfect",
            True,
        )
    return known[key]


def _combine(
    scheme: Scheme, transfer: Transfer, sent: Transmission, estimator: Estimator, combiner: Combiner
) -> Outcome:
    """Apply a combiner whose error has a closed form.

    The simulator's shortcut is taken only for the built-in classes, since a subclass may change the receiver.
    """
    phy, precoder = transfer.context.phy, sent.burst.precoder
    assert isinstance(phy, KnownStatistics) and precoder is not None
    transfer.wait_for(sent)
    estimate = phy.shortcut(sent, combiner) if type(scheme) in (Mrc, PaperMrc) else None
    if estimate is None:
        estimate = apply_combiner(transfer, sent, combiner)
    prediction = predict(estimator, combiner, precoder[0].real.double().cpu().numpy(), transfer.energy)
    gains, energy, variance = prediction.gains, transfer.energy, prediction.variance
    mix = client_correlation(estimate, extremes(gains, energy) + variance, len(gains))
    bias = max(float(extremes(gains - transfer.weights, energy) @ mix), 0)
    return Outcome(estimate, gains.real, variance + bias, prediction.noise)
