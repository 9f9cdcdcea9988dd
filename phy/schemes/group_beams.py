"""Beams and precoders for several aligned sums on the same resource elements.

Each group takes the others for noise, at their full power. With C = L L^H the covariance of that and the receivers'
noise, it designs a beam for the whitened channel L^-1 h, as one sum does for h. So it nulls the others as far as its
antennas allow.
"""

import numpy as np

from phy.beams import beam_gains, uplink_beam
from phy.errors import InputError
from phy.schemes.transfer import Transfer
from phy.seams.phy import BeamTarget


def design(transfer: Transfer) -> tuple[np.ndarray, list[BeamTarget]]:
    """Sound the clients. Returns their precoder [subbands, clients], and each group's beam and gains."""
    context, groups = transfer.context, transfer.groups
    assert groups is not None
    if context.design != "unbiased":
        raise InputError(
            f"groups: `aligned` serves them under beams.design: unbiased, not `{context.design}`"
        )
    if ((groups.weights > 0).sum(0) > 1).any():
        raise InputError(
            "groups: under `aligned` a client precodes for one beam, so it can be in one group only"
        )
    channel, noise_mw = transfer.sound()
    precoder, beams = np.zeros(channel.shape[:2], complex), []
    for weights, aps in zip(groups.weights, groups.aps, strict=True):
        own, seen = weights > 0, channel * aps.repeat(context.phy.size.antennas)
        others = (seen * np.sqrt(transfer.budgets * transfer.energy / noise_mw)[:, None])[:, ~own]
        whitener = np.linalg.inv(np.linalg.cholesky(others.mT @ others.conj() + np.eye(seen.shape[2])))
        members = transfer.among(own)
        beam, powers = uplink_beam(
            "unbiased", seen[:, own] @ whitener.mT, weights[own], members.budgets, context.rng
        )
        beam = (beam[:, None] @ whitener.conj())[:, 0] * aps.repeat(context.phy.size.antennas)
        gain = beam_gains(beam, seen[:, own])
        aligned = np.sqrt(powers) * np.exp(-1j * np.angle(gain))
        precoder[:, own] = aligned * members.headroom(aligned)
        beams.append(beam / abs(gain * precoder[:, own]).sum(1, keepdims=True))
    gains = [beam_gains(beam, channel) * precoder for beam in beams]
    return precoder, [BeamTarget(*map(transfer.tensor, aim)) for aim in zip(beams, gains, strict=True)]
