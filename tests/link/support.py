import numpy as np

import otafl_hw as ota
from otafl_hw.measure import probe_updates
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
