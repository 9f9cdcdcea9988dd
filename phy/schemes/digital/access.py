"""Multiple access for the digital uplink: how clients share the channel, and their times at the Shannon rate.

Times are in OFDM symbols, and powers are shares of a client's limit.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

POWER_STEPS, SHARE_STEPS = 4, 20
"""The iterations that even out the clients' times, by their powers and by their shares of the band."""
OVERLOAD = 4
"""The most clients for each antenna that are tried at once."""
LARGEST_GROUP = 256
"""The most clients in a group, however many antennas there are."""
SHRINK = 0.7
"""Each size of group that is tried is this share of the one before."""


@dataclass(frozen=True)
class Demand:
    """The bits that each client has to send, and the channel that they go through.

    Channels are scaled so that the noise is 1, and a client that spreads its full power over the band sends at 1.
    """

    bits: np.ndarray
    """The length of each client's message: [clients]."""
    channel: np.ndarray
    """The receiver's channel estimate: [subbands, antennas, clients]."""
    missed: np.ndarray
    """The power of the channel estimate's error, which acts as noise: [antennas, clients]."""
    tones: int
    gap: float
    """The gap to capacity: the factor of SNR that a real code loses."""

    def rate(self, sinr: np.ndarray) -> np.ndarray:
        """The Shannon rate in bits a resource element, as a mean over the sub-bands: [subbands, ...] -> [...]."""
        return (np.log1p(sinr / self.gap).mean(0) / np.log(2)).clip(1e-300)


@dataclass(frozen=True)
class Slot:
    """A stretch of time in which some clients send together."""

    members: np.ndarray
    """The clients' places in the demand."""
    power: np.ndarray
    """Each member's power, as a share of its limit."""
    sending: np.ndarray
    """How long each member sends."""
    symbols: float
    """How long the slot lasts."""
    overlap: bool = True
    """Whether the clients use the same subcarriers, so that each needs pilots of its own over the whole band."""


def in_groups(demand: Demand, size: int) -> list[Slot]:
    """Spatial multiplexing: groups of up to `size` clients take turns, and a linear MMSE receiver separates each.

    A group lasts as long as its slowest client.

    With G = H^H Z^-1 H, for the channel H times the clients' amplitudes, and Z the noise and what the estimates miss,
    client k has the SINR 1 / [(I + G)^-1]_kk - 1. Clients of like strength go together. Those who would finish early
    lower their power, which also helps the others.
    """
    clients = len(demand.bits)
    order = np.argsort((abs(demand.channel) ** 2).sum((0, 1)), kind="stable")
    groups = np.array_split(order, -(-clients // size))
    # Groups are padded to one size by clients who have no power and no bits.
    members = np.stack([np.resize(group, len(groups[0])) for group in groups])
    real = np.arange(members.shape[1]) < np.array([len(group) for group in groups])[:, None]
    channel = torch.from_numpy(demand.channel[..., members]).transpose(1, 2).contiguous()
    missed, bits = demand.missed[:, members].swapaxes(0, 1), demand.bits[members] * real

    def rates(power: np.ndarray) -> np.ndarray:
        noise = 1 + missed @ power[..., None]
        whitened = channel * torch.from_numpy(np.sqrt(power[:, None] / noise))
        gram = whitened.mH @ whitened
        inverse = torch.linalg.inv(gram + torch.eye(gram.shape[-1]))
        wanted = (inverse * gram.mT).sum(-1).real  # 1 - [(I + G)^-1]_kk, without its rounding at a low SNR
        return demand.rate((wanted / inverse.diagonal(dim1=-2, dim2=-1).real).numpy().clip(0))

    power = real.astype(float)
    rate = rates(power)
    for _ in range(POWER_STEPS * (size > 1)):
        enough = bits / (bits / rate).max(1, keepdims=True)
        power = power * np.expm1(enough * np.log(2)) / np.expm1(rate * np.log(2))
        power /= power.max(1, keepdims=True)
        rate = rates(power)
    times = bits / (demand.tones * rate)
    return [
        Slot(group, own_power[: len(group)], own_times[: len(group)], float(own_times.max()))
        for group, own_power, own_times in zip(groups, power, times, strict=True)
    ]


def group_sizes(clients: int, antennas: int) -> Iterator[int]:
    """The sizes of groups that are worth trying, from the largest down to 1."""
    size = min(clients, OVERLOAD * antennas, LARGEST_GROUP)
    while size:
        yield size
        size = int(size * SHRINK)


def on_subcarriers(demand: Demand) -> list[Slot]:
    """OFDMA: each client has a share f of the subcarriers to itself, and 1 / f times the power on each.

    The shares are spread over the band, and sized so that all finish together. A client with less than one subcarrier
    sends on one, for part of the time.
    """
    gains, share = abs(demand.channel) ** 2, np.full(len(demand.bits), 1 / len(demand.bits))

    def needs(share: np.ndarray) -> np.ndarray:
        """The OFDM symbols that each client's resource elements would fill."""
        boost = np.minimum(1 / share, demand.tones)
        snr = np.einsum("bak,ak->bk", gains, boost / (1 + boost * demand.missed))
        return demand.bits / (demand.tones * demand.rate(snr))

    for _ in range(SHARE_STEPS):
        needed = needs(share)
        share = needed / needed.sum()
    times = needs(share) / share
    sending = times * np.minimum(1, share * demand.tones)
    return [Slot(np.arange(len(share)), np.ones(len(share)), sending, float(times.max()), overlap=False)]
