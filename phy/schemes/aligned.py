"""The phase-aligned uplink: a receive beam, and clients that pre-equalise from a sounding."""

import numpy as np
import torch
from torch import Tensor

from phy.beams import Beams, uplink_beam
from phy.schemes.base import Outcome, Scheme
from phy.schemes.combining import Reception
from phy.schemes.mmse import mmse_beams
from phy.schemes.transfer import Spoiled, Transfer
from phy.seams.phy import BeamTarget, Chunk, Transmission
from phy.units import from_db, ratio_db

LOST_ALIGNMENT_DB = -15
"""Misalignment over the signal, beyond what noise explains, at which a burst is refused."""


class Aligned(Scheme):
    sounds = steers = needs_mmse_csi = True
    design = "unbiased"
    plan: Beams | None = None
    """The round's joint design, with powers for all the network's clients."""

    def send(self, transfer: Transfer) -> Outcome:
        channel, _ = transfer.sound()
        if self.plan is None:
            beam, powers = uplink_beam(
                self.design, channel, transfer.weights, transfer.budgets, transfer.route.rng
            )
        else:
            beam, powers = self.plan.uplink, self.plan.powers[:, transfer.clients]
        gain = np.einsum("ba,bka->bk", beam.conj(), channel)
        precoder = np.sqrt(powers) * np.exp(-1j * np.angle(gain))
        precoder *= transfer.headroom(transfer.tensor(precoder))
        amplitude = abs(gain * precoder)
        total = amplitude.sum(1, keepdims=True)
        if not total.all():
            raise Spoiled("the joint design silenced all of this round's clients in a sub-band")
        aim = BeamTarget(transfer.tensor(beam / total), transfer.tensor(amplitude / total))
        return self.combine(transfer, transfer.transmit(precoder, aim))

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        """Correct the beam by what the burst's own pilots show of the drift since the sounding.

        v = w + (H E H^H + Z)^-1 H E conj(rho - w^H H), which is w itself if nothing has changed.
        """
        aim, symbols = sent.burst.aimed(), transfer.symbols
        gram = symbols @ symbols.mH / symbols.shape[1]
        wanted = transfer.tensor(transfer.weights)
        mean_gain = torch.zeros_like(wanted)
        totals = dict.fromkeys(("bias", "misalignment", "disturbance", "noise"), 0.0)

        def receiver(chunk: Chunk) -> Tensor:
            seen = Reception(transfer, sent, chunk)
            beam, gains = aim.beam[chunk.subband, :, None], aim.gains[chunk.subband, None]
            beam = beam + mmse_beams(seen) @ (seen.energy * (gains - beam.mH @ seen.channel)).mH
            actual = beam.mH @ seen.channel
            mean_gain.add_((seen.used[:, None] * actual[:, 0]).sum(0))
            for name, error in (
                ("bias", (actual - wanted) @ gram @ (actual - wanted).mH),
                ("misalignment", (actual - gains) @ gram @ (actual - gains).mH),
                ("disturbance", beam.mH @ seen.at_aps(seen.disturbance, beam)),
                ("noise", beam.mH @ seen.at_aps(seen.noise, beam)),
            ):
                totals[name] += float(seen.used @ error.real.flatten())
            return (beam.mH @ chunk.received)[:, 0]

        estimate = transfer.gather(sent, receiver)
        signal = float(transfer.weights**2 @ transfer.energy)
        signal = max(signal, float((wanted @ gram @ wanted).real))
        if totals["misalignment"] > from_db(LOST_ALIGNMENT_DB) * signal + 4 * totals["disturbance"]:
            raise Spoiled(
                f"phase alignment did not hold from sounding to data ({ratio_db(totals['misalignment'], signal):.0f}"
                " dB of error). Shorten the delay between bursts, share a clock, or set uplink.scheme: mmse, "
                "which needs no alignment and lets groups take turns"
            )
        gains = mean_gain.real.double().cpu().numpy()
        return Outcome(estimate, gains, totals["bias"] + totals["disturbance"], totals["noise"])
