"""A learnt transceiver for a sum at one antenna: trained through `ota.open_channel`, then run as a scheme on radios.

On each subcarrier, a small network sees the clients' channels. It sets each client's power and the receiver's scale.
The best such rule is known, as the scheme `power-control`, so the result can be judged.

Try: otafl sweep transceiver.yaml
"""

import numpy as np
import torch
from torch import nn

import otafl_hw as ota


def decide(network: nn.Module, reach: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The clients' precoders [subbands, clients], at most 1 in size, and the receiver's scale [subbands, 1].

    reach: [subbands, clients], the complex gains at full power, over the noise's amplitude.
    """
    level = reach.abs().square().log1p() / 2
    weakest = level.amin(1, keepdim=True)
    boost, scale = network(torch.stack([level - weakest, weakest.expand_as(level)], 2)).unbind(2)
    amplitude = (boost + weakest - level).exp().clamp(max=1)
    return reach.sgn().conj() * amplitude, (scale.mean(1, keepdim=True) - weakest).exp()


def train(clients: int, snr_db: float, steps: int = 500) -> nn.Module:
    """Minimise the sum's squared error in Rayleigh fading, by gradients that pass through the channel."""
    bench = {"clients": clients, "aps": 1, "antennas": 1, "client_gain_db": [-60, -60]}
    fading = {"snr_db": snr_db, "coherence_tones": 1}
    air = ota.open_channel(ota.load_config("demo", {"network": bench, "channel": fading, "ofdm.tones": 256}))
    rng = torch.Generator().manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2))
    for values in network.parameters():
        nn.init.normal_(values, std=0.3, generator=rng)
    optimizer = torch.optim.Adam(network.parameters())
    for round in range(1, steps + 1):
        precoder, scale = decide(network, air.channel(round)[:, 0] * (air.power_mw / air.noise_mw) ** 0.5)
        symbols = torch.randn(clients, air.subcarriers, dtype=torch.complex64, generator=rng)
        received = air(air.power_mw**0.5 * precoder.T * symbols, round)[0] / air.noise_mw**0.5
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - round / steps)
        optimizer.zero_grad()
        (scale[:, 0] * received - symbols.sum(0)).abs().square().mean().backward()
        optimizer.step()
    return network.requires_grad_(False)


class Learnt(ota.schemes.Aligned):  # whose receiver follows the radios' drift since the sounding
    """Trains for so many `clients` at a `channel.snr_db`, and then applies the network to each sounding."""

    steers = unbiased = False

    def __init__(self, clients: int = 4, snr_db: float = 20) -> None:
        self.network = train(clients, snr_db)

    def launch(self, transfer: ota.Transfer) -> list[ota.Transmission]:
        channel, noise_mw = transfer.sound()
        if transfer.antennas > 1:
            raise ota.InputError("Learnt serves one antenna: set network.aps and network.antennas to 1")
        size = np.mean(transfer.weights * np.sqrt(transfer.energy))  # the network knows terms of size 1
        full = channel[..., 0] * np.sqrt(transfer.budgets)
        precoder, scale = decide(
            self.network, transfer.tensor(full * size / transfer.weights / noise_mw**0.5)
        )
        beam = transfer.tensor(scale * size / noise_mw**0.5)
        aim = ota.schemes.BeamTarget(beam, gains=beam * transfer.tensor(full) * precoder)
        return [transfer.transmit(precoder * transfer.tensor(np.sqrt(transfer.budgets)), aim)]
