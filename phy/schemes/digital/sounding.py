"""What the digital uplink measures of the channel: an estimate, its error, and how fast it ages."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from phy.schemes.context import NO_CHANNEL
from phy.schemes.transfer import Transfer
from phy.seams.phy import Band, Burst, Phy, allowed_change

SOUNDED_TOGETHER = 64
"""The most clients in one sounding."""
SAMPLED_LINKS, FEWEST_SUBBANDS = 12_000, 8
"""Rates are means over a sample of sub-bands: about SAMPLED_LINKS / clients, and no fewer than FEWEST_SUBBANDS."""
STRETCHES = (1, 2, 4, 8, 16)
"""The lengths of burst that are tried in motion, as multiples of the coherence."""
NARROWEST_COMB = 4
"""The fewest subcarriers on which a client's power is gathered in a tracking symbol."""


@dataclass(frozen=True)
class Sounding:
    """The clients' estimated channels, scaled so that |h|^2 is the SNR at full power, spread over the band."""

    channel: np.ndarray
    """The channel estimate: [subbands, antennas, clients]."""
    missed: np.ndarray
    """The power of the estimate's error: [antennas, clients]."""
    coherence: float
    """The coherence time in OFDM symbols. Infinite if no motion shows."""
    change: float
    """The share of its power by which a channel changes, as a mean over a burst of one coherence time."""

    def by_band(self, transfer: Transfer) -> Iterator[tuple[Band, np.ndarray]]:
        """Yield a band for each burst length worth trying, with the power of the estimate's error, ageing included.

        Short bursts need more pilots. In long ones the estimate ages, with the square of the time.
        """
        context, gain = transfer.context, (abs(self.channel) ** 2).mean(0)
        bands = [
            cast(Phy, context.phy).band("uplink", transfer.size, times * self.coherence)
            for times in STRETCHES
        ]
        for band in dict.fromkeys(bands):
            aged = self.change * ((band.max_symbols or 0) / self.coherence) ** 2
            yield band, self.missed + (aged + band.distortion) * gain


def sound(transfer: Transfer) -> Sounding:
    """Estimate the clients' channels from billed pilots, group by group. Raises Missed for those who have none."""
    context, clients = transfer.context, len(transfer.clients)
    tone_mw = context.power.limit_mw / context.band.tones
    channels, errors = [], []
    for members in np.array_split(np.arange(clients), -(-clients // SOUNDED_TOGETHER)):
        group = transfer.among(members)
        chunk = next(group.sounding())  # enough sub-bands for an ergodic rate
        snr = tone_mw / chunk.noise_mw.double().numpy(force=True)[:, None]
        step = -(-len(chunk.channel) // max(SAMPLED_LINKS // clients, FEWEST_SUBBANDS))
        channels.append(np.sqrt(snr) * chunk.channel[::step].numpy(force=True))
        errors.append(snr * chunk.error_variance.numpy(force=True).clip(0))
    subbands = min(map(len, channels))
    channel = np.concatenate([each[:subbands] for each in channels], axis=2)
    gain = (abs(channel) ** 2).mean((0, 1))
    transfer.blame(~(gain > 0), NO_CHANNEL)
    if "motion" not in context.learnt:  # once a round, and on the last group alone
        gathered = min(len(members), context.band.tones // NARROWEST_COMB or 1)
        pilot_snr = transfer.pilots.power_mw / tone_mw * gathered * gain[members]
        context.learnt["motion"] = _coherence(group), float(allowed_change(1 / pilot_snr).mean())
    return Sounding(channel, np.concatenate(errors, axis=1), *context.learnt["motion"])


def _coherence(transfer: Transfer) -> float:
    """The coherence time in OFDM symbols, as the tracking pilots of one burst without data show it.

    It is not billed, since the bursts of bits would show the same. Without frames, the channel fades in whole blocks.
    """
    context, band = transfer.context, transfer.context.band
    if band.max_symbols is None:
        return np.inf
    size = transfer.size if transfer.piece else band.max_symbols * band.tones  # a host sends only pieces
    silence = torch.zeros(1, len(transfer.clients), dtype=torch.complex64, device=context.device)
    burst = Burst("uplink", transfer.clients, band, transfer.pilots, size, silence, piece=transfer.piece)
    phy = cast(Phy, context.phy)
    return phy.wait_for(phy.transmit(burst)).coherence
