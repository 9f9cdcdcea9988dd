"""The baseline uplinks: an ideal one, and truncated channel inversion."""

import numpy as np
from torch import Tensor

from phy.beams import beam_gains
from phy.errors import InputError
from phy.schemes.base import Outcome, Scheme
from phy.schemes.combining import unseen_share
from phy.schemes.transfer import Transfer
from phy.seams.phy import BeamTarget, Chunk, Transmission

ONE_ANTENNAS_CUTOFF = 0.2
"""The default `cutoff` of truncated inversion for a single receive antenna."""


class Ideal(Scheme):
    """The exact weighted mean, at no cost."""

    linear, averages, oracle, exact = False, True, True, True

    def send(self, transfer: Transfer) -> Outcome:
        return Outcome(
            transfer.tensor(transfer.weights) @ transfer.symbols, transfer.weights, mse=0.0, noise=0.0
        )


class TruncatedInversion(Scheme):
    """Each client inverts its channel, and stays silent where that fades under `cutoff` times its mean.

    As published (Zhu, Wang and Huang, 2020), the receiver does not make up for the silent ones, so the mean
    shrinks. Several antennas are first joined into one, by the clients' strongest common direction. That
    gathers more power, which pays for deeper fades, so the default `cutoff` is 0.2 over the root of their number.
    """

    sounds, unbiased, needs_mmse_csi = True, False, True

    def __init__(self, cutoff: float | None = None) -> None:
        if cutoff is not None and not 0 <= cutoff < np.inf:
            raise InputError("uplink.options.cutoff: should be 0 or more")
        self.cutoff = cutoff

    def launch(self, transfer: Transfer) -> list[Transmission]:
        transfer.estimator()
        channel, _ = transfer.sound()
        assert transfer.strength is not None
        relative = channel / np.sqrt(transfer.strength)[:, None]
        beam = np.linalg.svd(relative, full_matrices=False)[2][:, 0]
        gain = beam_gains(beam, channel)
        cutoff = ONE_ANTENNAS_CUTOFF / transfer.antennas**0.5 if self.cutoff is None else self.cutoff
        active = abs(gain) ** 2 > cutoff * transfer.strength
        precoder = transfer.tensor(np.where(active, transfer.weights / np.where(active, gain, 1), 0))
        if not transfer.power_mw(precoder).any():
            return []
        scale = transfer.headroom(precoder)
        aim = BeamTarget(transfer.tensor(beam / scale), transfer.tensor(active * transfer.weights))
        return [transfer.transmit(scale * precoder, aim)]

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        """Combine by the designed beam, and report the gains that the burst's own pilots show through it."""
        aim, gains = sent.burst.aimed(), np.zeros(len(transfer.clients))

        def receiver(chunk: Chunk) -> Tensor:
            beam = aim.beam[chunk.subband, :, None].conj()
            arrived = (beam * chunk.channel * sent.burst.precoder_at(chunk.subband)).sum(1)
            arrived += aim.gains[chunk.subband] * unseen_share(transfer, chunk)
            gains[:] += chunk.share.numpy(force=True) @ arrived.real.numpy(force=True)
            return (beam * chunk.received).sum(1)

        return Outcome(transfer.gather(sent, receiver), gains)
