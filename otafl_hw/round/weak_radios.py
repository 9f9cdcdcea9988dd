"""Finds the radios whose weak channels cause a sum's error, and says what would help.

A weak radio harms a linear receiver in two ways, whatever the scheme:

- *Noise.* Giving it the gain g lets in noise of at least g^2 / SNR, where the SNR is summed over all antennas. Giving
  it less than its weight w costs (w - g)^2 instead. The two together are its *floor*, the least NMSE that it causes.
- *Near-far.* If the strong radios do not send more softly, they leak into what the receiver must amplify for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from otafl_hw.storage.tensors import Tensors
from phy.estimation import trace
from phy.link.metrics import Sum, energy
from phy.seams.air import client_name
from phy.seams.phy import KnownStatistics, Phy, Transmission
from phy.units import from_db, ratio_db

POOR_DB = -10
"""Above this NMSE, weak radios are looked for."""
DROWNED_DB = 10
"""Above this NMSE, the weakest radio is named even if the others are hardly stronger."""
WEAK_DB = 15
"""A radio is weak if its channel is this far under the strongest one's."""
EXPLAINS = 0.02
"""Noise is the cause if the weak radios' floors are this share of the error. Real receivers lie well above them."""
UNDER_WEIGHTED = 0.9
"""The note also gives the share of its weight that a radio gets, if that is under this."""
MOST_NAMED = 3
_GIVEN = "weak radios named"


@dataclass
class Advice:
    """Whether a link has given its note on weak radios. It does so once, since the figures change every round."""

    given: bool = False

    def state_dict(self) -> Tensors:
        return {_GIVEN: torch.tensor(True)} if self.given else {}

    def load_state_dict(self, tensors: Tensors) -> None:
        self.given = _GIVEN in tensors


@dataclass(frozen=True)
class Arrivals:
    """How strongly the radios that sent a piece reach the APs. All arrays are [radios that sent]."""

    radios: np.ndarray
    channel_snr: np.ndarray
    """The SNR over all antennas, for 1 mW on a subcarrier."""
    drive: np.ndarray
    """The mean |precoder|^2."""

    @classmethod
    def of(cls, phy: Phy, bursts: Sequence[Transmission]) -> "Arrivals":
        """Read each radio's SNR and drive from a piece's bursts, which have arrived. Nothing is sent."""
        found: dict[int, tuple[float, float]] = {}
        for sent in bursts:
            assert sent.burst.precoder is not None
            drives = sent.burst.precoder.abs().double().square().mean(0).tolist()
            for radio, snr, drive in zip(sent.burst.clients, _channel_snr(phy, sent), drives, strict=True):
                if drive and snr:
                    found[radio] = snr, drive
        snrs, drives = np.array(list(found.values())).reshape(-1, 2).T
        return cls(np.array(list(found), int), snrs, drives)


def weak_radios_note(
    arrivals: Arrivals, summed: Sum, nmse_db: float, unit: float, sounds: bool
) -> str | None:
    """The note that names the cause of a large error, or None if it is small or has another cause.

    summed: over transmitters. unit: the factor from symbols to values. sounds: whether the scheme uses transmit CSI,
    and so evens out what arrives.
    """
    if nmse_db <= POOR_DB or not arrivals.radios.size or not summed.estimate.any():
        return None
    weights, gains = summed.target_weights[arrivals.radios], summed.gains[arrivals.radios]
    gains = np.where(np.isnan(gains), weights, gains)
    # The mean's energy in a complex symbol, which stands for each radio's. The estimate holds the error too.
    signal = 2 * float(energy(summed.estimate)) / len(summed.estimate) / unit**2 / (1 + from_db(nmse_db))
    snr = arrivals.channel_snr * arrivals.drive * signal

    is_weak = _far_under_the_largest(arrivals.channel_snr)
    if nmse_db > DROWNED_DB:
        is_weak[arrivals.channel_snr.argmin()] = True
    floors = is_weak * ((weights - gains).clip(0) ** 2 + gains**2 / snr)
    by_noise = floors.sum() >= EXPLAINS * from_db(nmse_db)
    by_near_far = not sounds and (is_weak & _far_under_the_largest(snr / weights**2)).any()
    if not (by_noise or by_near_far):
        return None

    def describe(place: int) -> str:
        under_db = ratio_db(arrivals.channel_snr.max(), arrivals.channel_snr[place])
        text = f"{client_name(arrivals.radios[place])} is {under_db:.0f} dB under the strongest"
        share = gains[place] / weights[place]
        return f"{text} and gets {share:.0%} of its weight" if share < UNDER_WEIGHTED else text

    worst_first = [place for place in np.argsort(-floors) if floors[place] >= floors.max() / 10]
    named = ", ".join(map(describe, worst_first[:MOST_NAMED]))
    if (more := len(worst_first) - MOST_NAMED) > 0:
        named += f", and {more} more"
    remedies = ["Even out the gains, by the radios' places or attenuators"]
    if by_noise:
        remedies.append("raise the transmit power")
    if by_near_far:
        remedies.append("set uplink.scheme: aligned, under which the strong send more softly")
    remedies.append("or leave the weak out, with training.scheduler: best-channel")
    return f"weak radios raise the uplink NMSE to {nmse_db:.1f} dB: {named}. {'; '.join(remedies)}"


def _far_under_the_largest(powers: np.ndarray) -> np.ndarray:
    return powers <= powers.max() / from_db(WEAK_DB)


def _channel_snr(phy: Phy, sent: Transmission) -> np.ndarray:
    """Each sender's SNR over all antennas for 1 mW, from the channel's statistics or the burst's pilots: [senders]."""
    burst = sent.burst
    if burst.sharing and burst.sharing.gains is not None:
        return phy.size.antennas * burst.sharing.gains.sum(1) / burst.sharing.noise_mw
    if hasattr(phy, "estimator"):  # `isinstance` of a protocol is slow
        estimator = cast(KnownStatistics, phy).estimator(burst.clients, burst.pilots, burst.band)
        return trace(estimator.correlation).sum(1) / estimator.noise_mw
    chunk = next(phy.receive(replace(sent, burst=replace(burst, size=0))))
    if burst.pilots.precoded:  # aligned clients on one pilot, whose precoders undo their channels
        aim = burst.aimed()
        noise = float((aim.beam.abs().double().square() * chunk.noise_mw).sum(1).mean())
        return aim.gains.abs().double().square().mean(0).numpy(force=True) / (burst.mark_power * noise)
    missed = chunk.error_variance  # an MMSE estimate shrinks a weak channel
    gain = chunk.channel.abs().double().square().mean(0) + missed
    return (gain / chunk.noise_mw[:, None]).nansum(0).numpy(force=True)
