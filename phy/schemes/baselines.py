"""The baseline uplinks: an ideal one, truncated channel inversion, and digital transmission in turns."""

import numpy as np
import torch
from torch import Tensor

from phy.beams import beam_gains
from phy.errors import InputError
from phy.schemes.base import Outcome, Scheme
from phy.schemes.combining import unseen_share
from phy.schemes.context import NO_CHANNEL
from phy.schemes.transfer import Transfer
from phy.seams.phy import BeamTarget, Chunk, Transmission
from phy.units import from_db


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
    shrinks. Several antennas are first joined into one, by the clients' strongest common direction.
    """

    sounds, unbiased, needs_mmse_csi = True, False, True

    def __init__(self, cutoff: float = 0.2) -> None:
        if not 0 <= cutoff < np.inf:
            raise InputError("uplink.options.cutoff: should be 0 or more")
        self.cutoff = cutoff

    def launch(self, transfer: Transfer) -> list[Transmission]:
        transfer.estimator()
        channel, _ = transfer.sound()
        assert transfer.strength is not None
        relative = channel / np.sqrt(transfer.strength)[:, None]
        beam = np.linalg.svd(relative, full_matrices=False)[2][:, 0]
        gain = beam_gains(beam, channel)
        active = abs(gain) ** 2 > self.cutoff * transfer.strength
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


class Digital(Scheme):
    """Clients take turns, each at its Shannon rate with MRC over all antennas, less `gap_db`.

    Only the sounding goes on air. The bits are quantised, assumed to arrive, and charged at that rate,
    with the pilots that each turn needs.
    """

    linear, averages, oracle, needs_mmse_csi = False, True, True, True

    def __init__(self, bits: int = 32, gap_db: float = 0.0) -> None:
        if not 1 <= bits <= 32 or not 0 <= gap_db <= 100:
            raise InputError("uplink.options: bits should be 1 to 32, and gap_db 0 to 100")
        self.bits, self.gap_db = bits, gap_db

    def send(self, transfer: Transfer) -> Outcome:
        context = transfer.context
        if context.power.alpha:
            raise InputError("uplink.alpha: `digital` has no analog scale; set uplink.power_dbm")
        chunk = next(transfer.sounding())  # enough sub-bands for an ergodic rate
        tone_mw = context.power.limit_mw / context.band.tones
        missed = chunk.error.diagonal(dim1=2, dim2=3).real.flatten(1).T.clamp(min=0)
        snr = (tone_mw * chunk.channel.abs().square() / (chunk.noise_mw[:, None] + tone_mw * missed)).sum(1)
        rate = context.band.tones * np.log2(1 + snr.double().cpu().numpy() / from_db(self.gap_db)).mean(0)
        transfer.blame(~(rate > 0), NO_CHANNEL)
        values = torch.view_as_real(transfer.symbols)
        turns = values[0].numel() * self.bits / rate  # in OFDM symbols
        transfer.spend(float(turns.sum()), np.full(len(rate), context.power.limit_mw), turns)
        for place, symbols in enumerate(turns):
            transfer.among(np.array([place])).spend_pilots(symbols)
        if self.bits < 32:  # stochastic rounding over each client's own range
            values = values.double()
            low = values.amin((1, 2), keepdim=True)
            step = (values.amax((1, 2), keepdim=True) - low).clamp(min=1e-300) / (2**self.bits - 1)
            dither = torch.from_numpy(context.rng.random(values.shape)).to(values)
            values = (low + step * ((values - low) / step + dither).floor()).float()
        return Outcome(transfer.tensor(transfer.weights) @ torch.view_as_complex(values), transfer.weights)
