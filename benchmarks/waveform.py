"""The waveform simulator beside Sionna's ApplyTimeChannel, on the reference bench, with equal threads.

python benchmarks/waveform.py [--threads N] [--repeats N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from phy.seams.air import Emission, Window
from phy.settings import DownlinkSettings, HostSettings, Ofdm, UplinkSettings
from phy.streams import complex_normal, stream
from sim_backend.scene import Scene
from sim_backend.seeding import channel
from sim_backend.settings import OSCILLATORS, Channel, Impairments, Network
from sim_backend.waveform.air import WaveformAir

FRAME, SOUNDING, BEACON = 12_000, 800, 5_000
NETWORK = Network(clients=4, aps=2, antennas=2, client_gain_db=(-65, -55))
BENCH = Scene(0, NETWORK, Channel(model="taps", snr_db=30), Ofdm(), UplinkSettings(), DownlinkSettings())
SAMPLES = 0.25 * complex_normal(stream(0, "benchmark"), 4, FRAME)
CLIENTS = {f"ue{n}": SAMPLES[n : n + 1] for n in range(4)}
APS = {f"ap{n}": SAMPLES[2 * n : 2 * n + 2] for n in range(2)}
UP, DOWN = (CLIENTS, APS), (APS, CLIENTS)
ROUND = [(*DOWN, BEACON), (*DOWN, SOUNDING), (*DOWN, FRAME), (*UP, SOUNDING), (*UP, FRAME)]


def simulate(air: WaveformAir, exchanges: list[tuple[dict, dict, int]]) -> None:
    for senders, receivers, count in exchanges:
        tick = air.next_tick({})
        emissions = {name: Emission(tick, samples[:, :count]) for name, samples in senders.items()}
        air.result(air.order(emissions | {name: Window(tick - 32, count + 64) for name in receivers}))


def simulate_round(air: WaveformAir) -> None:
    air.start_round(1)
    simulate(air, ROUND)


def baseline(chunk: int) -> Callable[[], None]:
    """Channel and noise alone, with Sionna's default lags and one response for the whole frame."""
    rate_hz = BENCH.ofdm.sample_rate_hz
    l_min, l_max = channel.time_lag_discrete_time_channel(rate_hz)
    apply = channel.ApplyTimeChannel(chunk, l_max - l_min + 1, device="cpu")
    a = torch.from_numpy(complex_normal(stream(0, "taps"), 1, 2, 2, 4, 1, 3, 1))
    tau = (torch.arange(3) / rate_hz).expand(1, 2, 4, 3)
    frame = torch.from_numpy(SAMPLES)[None, :, None]

    def run() -> None:
        response = channel.cir_to_time_channel(rate_hz, a, tau, l_min, l_max)
        for piece in frame.split(chunk, -1):
            apply(piece, response, 1e-3)

    return run


def median_ms(jobs: dict[str, Callable[[], None]], repeats: int) -> dict[str, float]:
    """The jobs take turns, so that a change of load meets them all. Each turn begins with a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            job()
            start = time.perf_counter()
            job()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(taken) for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    airs = {"perfect radios": WaveformAir(BENCH, Impairments(enabled=False), "shared", HostSettings(), 0.05)}
    airs |= {
        f"{clock} clock": WaveformAir(BENCH, Impairments(), clock, HostSettings(), 0.05)
        for clock in OSCILLATORS
    }
    jobs = {"whole frame": baseline(FRAME)} | {f"pieces of {n}": baseline(n) for n in (500, 1000, 3000)}
    chunkings = list(jobs)
    for name, air in airs.items():
        jobs |= {name: partial(simulate, air, ROUND[-1:]), f"{name} round": partial(simulate_round, air)}
    with threadpool_limits(options.threads):
        ms = median_ms(jobs, options.repeats)
    whole_ms, best_ms = ms["whole frame"], np.min([ms[name] for name in chunkings])
    print(f"An uplink frame of {FRAME:,} samples, 4 clients to 4 antennas, {options.threads} thread(s)")
    for name in chunkings:
        print(f"  ApplyTimeChannel, {name:<15}{ms[name]:7.1f} ms")
    for name in airs:
        print(
            f"  Medium, {name:<25}{ms[name]:7.1f} ms  {whole_ms / ms[name]:4.1f}x the whole frame, "
            f"{best_ms / ms[name]:4.1f}x the best pieces; a round {ms[f'{name} round']:.0f} ms"
        )


if __name__ == "__main__":
    main()
