"""The analog downlink: one beam a sub-band for all clients, and an equaliser at each."""

import numpy as np
import torch
from torch import Tensor

from phy.beams import Beams, downlink_beam, joint_beams
from phy.schemes.base import Outcome
from phy.schemes.transfer import Transfer
from phy.seams.phy import Chunk, Transmission


def multicast(transfer: Transfer, design: str, plan: Beams | None) -> list[Outcome]:
    """One outcome a client."""
    if plan is None:
        channel, _ = transfer.sound()
        beam = downlink_beam(
            design,
            channel,
            transfer.weights,
            _budgets(transfer),
            transfer.route.phy.size.aps,
            transfer.route.rng,
        )
    else:
        beam = plan.downlink
    precoder = transfer.tensor(beam)
    return equalise(transfer, transfer.transmit(precoder * transfer.headroom(precoder)))


def equalise(transfer: Transfer, sent: Transmission) -> list[Outcome]:
    """MMSE per sub-band, from the beamformed pilot. Each client then removes the shrinkage over the band."""
    energy = float(transfer.energy[0])
    moments = torch.zeros(3, len(transfer.clients), dtype=torch.float64, device=transfer.symbols.device)

    def receiver(chunk: Chunk) -> Tensor:
        gain = chunk.channel[..., 0]
        disturbance = chunk.noise_mw + energy * chunk.error.real.flatten()
        taps = gain.conj() / (gain.abs().square() + disturbance / energy)
        through = (taps * gain).real.double()
        used = (chunk.where < sent.burst.size).sum(1).double() / sent.burst.size
        moments.add_(used @ torch.stack([through, through.square(), taps.abs().square() * disturbance]))
        return taps[..., None] * chunk.received

    outputs = transfer.gather(sent, receiver)
    mean, square, noise = moments.cpu().numpy()
    transfer.blame(~(mean > 0), "no usable channel")
    mse = (energy * (square - mean**2).clip(0) + noise) / mean**2
    return [Outcome(output / gain, mse=error) for output, gain, error in zip(outputs, mean, mse, strict=True)]


def plan_jointly(uplink: Transfer, downlink: Transfer, drift_weight: float) -> Beams:
    """Sound both links and minimise H. The powers are laid out over all the network's clients."""
    (up, up_noise_mw), (down, down_noise_mw) = uplink.sound(), downlink.sound()
    size = uplink.route.phy.size
    beams = joint_beams(
        up, down, up_noise_mw, down_noise_mw, uplink.budgets, _budgets(downlink), drift_weight, size.aps
    )
    powers = np.zeros((len(up), size.clients))
    powers[:, uplink.clients] = beams.powers
    return Beams(beams.downlink, beams.uplink, powers)


def _budgets(transfer: Transfer) -> float:
    return float(transfer.budgets[0])
