"""MRC from precoded pilots that many clients send together, at a cost that does not grow with their number.

Client k sends its pilot and its data through one precoder b_k, with a random phase on each subcarrier. AP l then hears
r_l = sum_k b_k h_kl, which is the very sum that MRC combines with: v_l = a_l r_l. A client's own term gives it the mean
gain |b_k|^2 sum_l a_l E|h_kl|^2, which its power sets to its weight. Its leak through the others' terms has zero mean.
"""

import numpy as np
import torch
from torch import Tensor

from phy.schemes.base import Outcome
from phy.schemes.client_correlation import client_correlation, extremes
from phy.schemes.transfer import Transfer
from phy.seams.air import ap_name
from phy.seams.phy import BeamTarget, Chunk, Transmission
from phy.seams.sharing import Shape

STEPS = 30
"""The fixed-point iterations that find the clients' powers and the APs' weights a_l."""
PILOT_GAIN = 4
"""About how much less noise an estimate from the pilots has than one data symbol."""


def launch(transfer: Transfer, pilots: int, whiten: bool) -> Transmission:
    """Set the clients' powers from their mean gains, and order the burst on this number of shared pilots."""
    sharing, context = transfer.share(pilots), transfer.context
    gains, noise_mw = transfer.mean_gains()
    size, serve = context.phy.size, np.zeros((sharing.pilots, gains.shape[1]), bool)
    np.logical_or.at(serve, sharing.pilot, True if sharing.serve is None else sharing.serve)
    serve &= [ap_name(ap) not in context.absent for ap in range(size.aps)]
    members = (sharing.pilot == np.arange(sharing.pilots)[:, None]).astype(float)
    powers = transfer.budgets
    for _ in range(STEPS):
        heard = members @ (gains * (powers * transfer.energy)[:, None])
        received = heard.sum(0) + noise_mw if whiten else 1
        weights = serve * heard / (heard + noise_mw / PILOT_GAIN) / received
        reach = size.antennas * (weights[sharing.pilot] * gains).sum(1)
        transfer.blame(~(reach > 0), "no AP that serves it hears it")
        powers = transfer.weights / reach
        powers /= (powers / transfer.budgets).max()
    weights *= transfer.weights.sum() / (powers @ reach)
    aim = BeamTarget(
        transfer.tensor(weights.repeat(size.antennas, 1)), transfer.tensor(transfer.weights[None])
    )
    shape = Shape("random", int(context.rng.integers(2**62)))
    return transfer.transmit(np.sqrt(powers), aim, sharing=sharing, shape=shape)


def combine(transfer: Transfer, sent: Transmission) -> Outcome:
    """Combine with the received pilots, z = v^H y / d, and predict the error.

    Each block's divisor d is the sum of all clients' gains as the pilots show it, plus a floor against fades. The
    estimate is then scaled so that this sum is right over the burst. `aim.beam` holds a_l: [pilots, antennas].
    """
    aim, energy, wanted = sent.burst.aimed(), transfer.energy, transfer.weights
    weights, floor = aim.beam.real.T, wanted.sum() / transfer.antennas
    sums = np.zeros(4)  # the means of `terms` over the burst

    def receiver(chunk: Chunk) -> Tensor:
        errors = chunk.error_variance
        beams = (weights * chunk.channel).sum(2)
        whole = (beams.conj() * chunk.channel.sum(2)).sum(1) - (weights * errors).sum()
        divisor = torch.complex(whole.real.clamp(min=0) + floor, whole.imag)
        beams, whole = beams / divisor.conj()[:, None], whole / divisor
        strength = beams.abs().square()
        terms = [
            whole.real,
            whole.abs().square(),
            strength @ chunk.noise_mw,
            strength @ _mean_power(chunk, errors),
        ]
        sums[:] += (torch.stack(terms).double() @ chunk.share.double()).cpu().numpy()
        return transfer.ap_outputs(beams, chunk)

    outputs = transfer.gather(sent, receiver)
    gain, gain_squared, noise, leak = sums
    if not gain > 0:
        transfer.blame(np.ones(len(wanted), bool), "its pilots were not heard")
    scale = wanted.sum() / gain
    estimate, noise = transfer.sum_aps(outputs * scale), scale**2 * noise
    level = wanted @ energy / wanted.sum()
    # Independent symbols leak through each other's terms. Identical ones pass as the pilots did, and only fade.
    independent = level * scale**2 * leak
    identical = (wanted @ np.sqrt(energy) / wanted.sum()) ** 2 * (scale**2 * gain_squared - wanted.sum() ** 2)
    errors = noise + np.array([independent, identical])
    mix = client_correlation(estimate, extremes(wanted, energy) + errors, len(wanted))
    return Outcome(estimate, wanted, max(float(errors @ mix), noise), noise, independent_mse=float(errors[0]))


def _mean_power(chunk: Chunk, errors: Tensor) -> Tensor:
    """The power that all clients together bring to each antenna, for symbols of unit energy: [antennas]."""
    return (chunk.channel.abs().square().mean(0) - errors).sum(1).clamp(min=0)
