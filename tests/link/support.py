import numpy as np

import otafl_hw as ota
from otafl_hw.measure import probe_updates
from phy.schemes.context import NO_CHANNEL
from phy.streams import stream

SMALL = {"network.clients": 6, "network.aps": 8, "network.antennas": 2, "network.side_m": 300}
EVERY_SYMBOL = {"channel.coherence_tones": 1, "channel.coherence_symbols": 1}


def small(*layers):
    merged = dict(SMALL)
    for layer in layers:
        merged |= layer
    return ota.load_config("demo", merged)


def bench(*layers):
    merged = {"backend": "sionna-waveform", "downlink.scheme": "ideal"}
    for layer in layers:
        merged |= layer
    return ota.load_config("virtual-lab", merged)


def updates(clients, size=2000, seed=0):
    return probe_updates(stream(seed, "test"), clients, size)


def mean_and_error(samples):
    samples = np.asarray(samples)
    return samples.mean(0), samples.std(0, ddof=1) / np.sqrt(len(samples))


class Half(ota.Codec):
    """Sends half, and remembers the rest."""

    calls = ()

    def encode(self, update, client):
        self.calls = [*self.calls, (client.round, client.index)]
        update += client.state.get("residual", 0)
        client.state["residual"] = update / 2
        return update / 2

    def decode(self, mean, server):
        self.server = server
        server.log(kept=0.5)
        return mean


class Flaky(ota.schemes.Ideal):
    """Exact, but the attempts in `spoiled` fail, and those in `lost` lose a client."""

    averages = True

    def __init__(self, spoiled=(), lost=()):
        self.spoiled, self.lost = spoiled, dict(lost)

    def send(self, transfer):
        attempt = self.state["attempts"] = self.state.get("attempts", -1) + 1
        if attempt in self.spoiled:
            raise ota.schemes.Spoiled("on purpose")
        transfer.blame(transfer.clients == self.lost.get(attempt), NO_CHANNEL)
        return super().send(transfer)
