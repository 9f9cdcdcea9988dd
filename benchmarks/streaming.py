"""The link on real oscillators and hosts: its error, its time, and where it breaks. Medians over the seeds.

Each figure is one round of `otafl link` on the reference bench.
"""

import argparse

import numpy as np

import otafl_hw as ota

SMALL, LARGE = 13_610, 454_922
FREE = {"clock": "free", "ofdm.carrier_hz": 2.45e9}
UPLINK = FREE | {"downlink.scheme": "ideal"}


def bench(settings):
    return ota.load_config("virtual-lab", {"backend": arguments.backend} | settings)


def show(label, settings, size):
    rounds = []
    for seed in range(arguments.seeds):
        try:
            rounds.append(ota.measure_link(bench(settings | {"seed": seed}), trials=1, size=size))
        except ota.LinkError:
            rounds.append({"uplink_nmse_db": np.inf, "link_time_s": np.inf, "notes": []})
    error_db, seconds = (
        np.median([each[key] for each in rounds]) for key in ("uplink_nmse_db", "link_time_s")
    )
    refused = sum(each["link_time_s"] == np.inf for each in rounds)
    again = sum(any("again" in note for note in each["notes"]) for each in rounds)
    print(
        f"{label:<52}{error_db:6.1f} dB {seconds:6.2f} s, {again} sent again, {refused} refused", flush=True
    )


def error():
    for clients in (8, 32):
        for size in (SMALL, LARGE):
            show(f"2.45 GHz, {clients} clients, {size:,} values", UPLINK | {"network.clients": clients}, size)


def carriers():
    for carrier_hz in (915e6, 3.5e9):
        for clients in (8, 32):
            settings = UPLINK | {"network.clients": clients, "ofdm.carrier_hz": carrier_hz}
            show(f"{carrier_hz / 1e9:g} GHz, {clients} clients", settings, SMALL)


def limits():
    eight = UPLINK | {"network.clients": 8}
    for factor in (2, 4, 8, 16):
        walks = {"phase_walk_deg_sqrt_s": 25.7 * factor, "frequency_walk_hz_sqrt_s": 5.75 * factor}
        show(f"an oscillator {factor} times worse", eight | {"impairments": walks}, SMALL)
    for turnaround_s in (0.01, 0.02, 0.04, 0.08):
        settings = {"hosts.turnaround_s": turnaround_s, "usrp.lead_time_s": 0.05 + turnaround_s}
        show(f"a turnaround of {1e3 * turnaround_s:g} ms", eight | settings, SMALL)


def duration():
    for rate, spacing_hz in ((1, 15_625), (10, 156_250)):
        for name, clock in (("shared", {}), ("free", FREE)):
            show(
                f"both links, {name}, {rate} MS/s", clock | {"ofdm.subcarrier_spacing_hz": spacing_hz}, LARGE
            )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (error, carriers, limits, duration)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--backend", default="sionna-waveform", help="`usrp` for the virtual lab")
    parser.add_argument("--seeds", type=int, default=15)
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name]()
