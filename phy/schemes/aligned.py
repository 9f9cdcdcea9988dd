"""The phase-aligned uplink: a receive beam, and clients that pre-equalise from a sounding."""

import numpy as np
from torch import Tensor

from phy.beams import beam_gains, uplink_beam
from phy.errors import InputError
from phy.schemes import common_beam, group_beams
from phy.schemes.base import Outcome, Scheme, declare
from phy.schemes.client_correlation import client_correlation, extremes
from phy.schemes.combining import Reception, common_pilots, unseen_share
from phy.schemes.context import Spoiled
from phy.schemes.mmse import mmse_beams
from phy.schemes.reciprocal import Reciprocity
from phy.schemes.transfer import Transfer
from phy.seams.air import client_name
from phy.seams.phy import BeamTarget, Chunk, Transmission
from phy.seams.sharing import Sharing
from phy.units import from_db, ratio_db

LOST_ALIGNMENT_DB = -15
"""Misalignment over the signal, beyond what noise explains, at which a burst is refused."""
CHANGE, MORE_POWER = 0.1, 1.25
"""A beam is designed again once a channel has changed by the first share, or the power by the second factor."""
NOISE_LIMIT = 0.5
DRIFTED = 0.02
"""Reciprocal precoders are trimmed again once their phases have drifted by this much, in rad^2."""
SHAPE_ROOM = 0.95
"""The share of its amplitude limit at which a client is set, where its own shape decides its exact power."""
OUTLIER = 10
"""A client's weight is lowered only if it needs this many times the power that the median client needs."""


class Aligned(Scheme):
    """The server designs a receive beam from a sounding, and each client precodes to arrive in phase through it.

    Under the unbiased design the neediest client sets the noise for all. Where that noise would pass `noise_limit`
    times the median update's energy, the clients who need far more power than the rest get less weight.
    """

    sounds = steers = needs_mmse_csi = separates = True
    noise_limit: float | None = NOISE_LIMIT

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        declare(cls, "separates", False, if_it_has="launch")  # it is `launch` that designs the groups' beams

    def __init__(self, noise_limit: float | None = NOISE_LIMIT) -> None:
        if noise_limit is not None and not noise_limit > 0:
            raise InputError("uplink.options.noise_limit: should be over 0, or null to keep every weight")
        if noise_limit != NOISE_LIMIT:  # else a subclass's own default stands
            self.noise_limit = noise_limit

    def launch(self, transfer: Transfer) -> list[Transmission]:
        if transfer.groups:
            precoder, transfer.memo["aims"] = group_beams.design(transfer)
            return [transfer.transmit(precoder)]
        if transfer.context.design == "reciprocal":
            return [_launch_reciprocal(transfer)]
        channel, noise_mw = transfer.sound()
        if (plan := transfer.context.plan) is None:
            beam, powers = _refreshed(transfer, channel) or self._designed(transfer, channel, noise_mw)
        else:
            beam, powers = plan.uplink, plan.powers[:, transfer.clients]
        gain = beam_gains(beam, channel)
        precoder = np.sqrt(powers) * np.exp(-1j * np.angle(gain))
        precoder *= transfer.headroom(precoder)
        amplitude = abs(gain * precoder)
        total = amplitude.sum(1, keepdims=True)
        if not total.all():
            raise Spoiled("the joint design silenced all of this round's clients in a sub-band")
        aim = BeamTarget(transfer.tensor(beam / total), transfer.tensor(amplitude / total))
        may_share = transfer.context.design == "unbiased" and type(self).combine is Aligned.combine
        shares = may_share and transfer.context.band.checks and common_pilots(transfer) == 1
        return [transfer.transmit(precoder, aim, sharing=_one_pilot(transfer) if shares else None)]

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        """Correct the beam by what the burst's own pilots show of the drift since the sounding.

        v = w + (H E H^H + Z)^-1 H E conj(rho - w^H H), which is w itself if nothing has changed.
        """
        if sent.burst.pilots.precoded and not (sent.burst.shape and sent.burst.shape.kind == "random"):
            outcome, alignment = common_beam.combine(transfer, sent)
            _require_alignment(transfer, alignment.misalignment, alignment.signal, alignment.noise)
            if alignment.drift > DRIFTED:
                transfer.context.designed.clear()
            return outcome
        aim = sent.burst.aimed() if transfer.group is None else transfer.memo["aims"][transfer.group]
        energy, mean_gain = transfer.energy, np.zeros(len(transfer.clients))
        totals = {name: np.zeros(2) for name in ("signal", "bias", "misalignment", "disturbance", "noise")}

        def receiver(chunk: Chunk) -> Tensor:
            seen = Reception(transfer, sent, chunk)
            beam, gains = aim.beam[chunk.subband, :, None], aim.gains[chunk.subband, None]
            unseen = gains * unseen_share(transfer, chunk)
            beam = beam + mmse_beams(seen) @ (seen.energy * (gains - unseen - beam.mH @ seen.channel)).mH
            arrived = beam.mH @ seen.channel + unseen
            share, actual, aimed = (
                each.numpy(force=True) for each in (chunk.share, arrived[:, 0], gains[:, 0])
            )
            mean_gain[:] += share @ actual.real
            for name, target in (("signal", 0), ("bias", transfer.weights), ("misalignment", aimed)):
                totals[name] += share @ extremes(actual - target, energy)
            for name, covariance in (("disturbance", seen.disturbance), ("noise", seen.noise)):
                totals[name] += float(chunk.share @ (beam.mH @ seen.at_aps(covariance, beam)).real.flatten())
            return transfer.ap_outputs(beam[..., 0], chunk)

        estimate = transfer.sum_aps(transfer.gather(sent, receiver))
        mix = client_correlation(estimate, totals["signal"] + totals["disturbance"], len(energy))
        total = {name: max(float(both @ mix), 0) for name, both in totals.items()}
        wanted = extremes(transfer.weights, energy)
        signal = float(max(wanted[0], wanted @ mix))
        _require_alignment(transfer, total["misalignment"], signal, total["disturbance"])
        return Outcome(estimate, mean_gain, total["bias"] + total["disturbance"], total["noise"])

    def _designed(
        self, transfer: Transfer, channel: np.ndarray, noise_mw: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The receive beam [subbands, antennas] and the clients' powers [subbands, clients]."""
        context, weights = transfer.context, transfer.weights
        beam, powers = uplink_beam(context.design, channel, weights, transfer.budgets, context.rng)
        if context.design != "unbiased":
            return beam, powers
        amplitude = (abs(beam_gains(beam, channel)) * powers**0.5).sum(1) / weights.sum()
        if self._is_drowned(transfer, noise_mw * np.mean(amplitude**-2)):
            affordable = _affordable_weights(transfer, channel)
            if (lowered := affordable < weights).any():
                beam, powers = uplink_beam("unbiased", channel, affordable, transfer.budgets, context.rng)
            for name in map(client_name, transfer.clients[lowered]):
                context.costs.note(f"lowered the weight of {name}, who set the noise for all")
        arrivals = powers * abs(beam_gains(beam, channel)) ** 2
        context.designed[transfer.clients.tobytes().hex()] = channel, beam, arrivals
        return beam, powers

    def _is_drowned(self, transfer: Transfer, noise: float) -> bool:
        """Whether a sum's noise is over `noise_limit` times the larger of the median update's energy and the sum's."""
        if self.noise_limit is None or not (sending := _have_values(transfer)).any():
            return False
        energy = max(np.median(transfer.energy[sending]), transfer.weights**2 @ transfer.energy)
        return noise > self.noise_limit * energy


def _launch_reciprocal(transfer: Transfer) -> Transmission:
    """Order a burst whose clients make their own precoders. One alignment serves a payload, until a repeat."""
    context = transfer.context
    key = f"precoding {context.repeats()} {transfer.clients.tobytes().hex()}"
    if key not in context.designed:
        context.designed[key] = Reciprocity(transfer).precoding()
    precoding = context.designed[key]
    scale = SHAPE_ROOM * transfer.headroom(precoding.precoder)
    aim = BeamTarget(transfer.tensor(precoding.beam / scale), transfer.tensor(transfer.weights[None]))
    sharing = _one_pilot(transfer)
    return transfer.transmit(
        scale * precoding.precoder, aim, sharing=sharing, shape=precoding.shape, held=True
    )


def _one_pilot(transfer: Transfer) -> Sharing:
    return Sharing.one_pilot(len(transfer.clients), common_beam.MARK_TONES, transfer.context.rng)


def _require_alignment(transfer: Transfer, misalignment: float, signal: float, disturbance: float) -> None:
    """Declare a burst spoiled whose clients were out of phase by more than noise explains."""
    if misalignment > from_db(LOST_ALIGNMENT_DB) * signal + 4 * disturbance:
        transfer.spoil(
            f"phase alignment did not hold from sounding to data ({ratio_db(misalignment, signal):.0f}"
            " dB of error). For drifting oscillators, shorten ofdm.burst_symbols or hosts.turnaround_s, or share "
            "a clock. For moving clients, shorten hosts.planning_s and usrp.lead_time_s. Or set uplink.scheme: "
            "mmse, which needs no alignment and lets groups take turns"
        )


def _affordable_weights(transfer: Transfer, channel: np.ndarray) -> np.ndarray:
    """The weights [clients], lowered for each client that would cause far more noise than the median client."""
    needs = transfer.weights**2 / (transfer.budgets * (abs(channel) ** 2).mean((0, 2)))
    cap = OUTLIER * np.median(needs[_have_values(transfer)])
    return transfer.weights * np.sqrt(cap / np.maximum(needs, cap))


def _have_values(transfer: Transfer) -> np.ndarray:
    """Which clients' pieces are not all zeros: [clients] bool."""
    return transfer.report.energy[transfer.rows] > 0


def _refreshed(transfer: Transfer, channel: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """An earlier piece's beam, with the powers that give the same arrivals now; or None if it no longer serves."""
    if not (designed := transfer.context.designed.get(transfer.clients.tobytes().hex())):
        return None
    before, beam, arrivals = designed
    change = (abs(channel - before) ** 2).sum((0, 2)) / (abs(before) ** 2).sum((0, 2))
    powers = arrivals / (abs(beam_gains(beam, channel)) ** 2).clip(1e-300)
    load = (powers.mean(0) / transfer.budgets).max()
    return (beam, powers) if change.max() < CHANGE and 1 / MORE_POWER < load < MORE_POWER else None
