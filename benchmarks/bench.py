"""The reference bench: NMSE for each clock and scheme, each draw with its own seed, and the time of a round."""

import argparse
import time

import numpy as np

import otafl_hw as ota
from otafl_hw.measure import probe_updates
from phy.units import from_db, to_db

SIZE = 13_610
CASES = {
    "mmse, 4 clients": {"uplink.scheme": "mmse", "downlink.scheme": "ideal"},
    "aligned, 4 clients": {},
    "aligned, 8 clients": {"network.clients": 8, "downlink.scheme": "ideal"},
}


def bench(settings):
    return ota.load_config("virtual-lab", {"backend": "sionna-waveform"} | settings)


def draws(settings, count):
    return [ota.measure_link(bench(settings | {"seed": seed}), trials=1, size=SIZE) for seed in range(count)]


def show(label, runs, key):
    median, ninetieth = np.percentile([run[key] for run in runs], [50, 90])
    resent = sum(any("again" in note for note in run["notes"]) for run in runs)
    print(f"{label:<36}{median:6.1f} /{ninetieth:6.1f} dB, {resent} sent again", flush=True)


def round_s(clock):
    updates, times = probe_updates(np.random.default_rng(0), 4, SIZE), []
    with ota.open_link(bench({"clock": clock})) as link:
        for _ in range(21):
            began = time.perf_counter()
            link.broadcast(updates[0])
            link.aggregate(updates)
            times.append(time.perf_counter() - began)
    return np.median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50, help="0 times the rounds only")
    count = parser.parse_args().draws
    for clock in ("shared", "gpsdo", "free"):
        print(f"{clock}: a round, both links and the simulated air, takes {round_s(clock):.3f} s")
        for label, settings in CASES.items() if count else ():
            runs = draws(settings | {"clock": clock}, count)
            show(f"  {label}", runs, "uplink_nmse_db")
            if "downlink_nmse_db" in runs[0]:
                show("  multicast, worst of 4 clients", runs, "downlink_nmse_db")
    for scheme in ("mmse", "aligned") if count else ():
        for backend in ("sionna", "sionna-waveform"):
            settings = {"backend": backend, "impairments.enabled": False, "downlink.scheme": "ideal"}
            runs = draws(settings | {"uplink.scheme": scheme}, count)
            mean_db = to_db(np.mean([from_db(run["uplink_nmse_db"]) for run in runs]))
            print(f"perfect radios, {scheme} on {backend}: mean {mean_db:.2f} dB")
