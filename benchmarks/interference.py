"""The reference bench amid another system's bursts: how many rounds arrive, how well, and at what cost.

python benchmarks/interference.py [--rounds 50] [--values 13610] [--shares 0 0.05 0.2] [--set KEY=VALUE]...

The bursts last 0.3 ms, 35 dB over the noise, unless `--set` changes them. `--set backend=usrp` uses the virtual lab.
"""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np

import otafl_hw as ota
from otafl_hw.config.load import parse_settings
from otafl_hw.measure import probe_updates
from phy.streams import stream
from phy.units import from_db, to_db

SHARE = "impairments.interference.share"


def whole_rounds(overrides: Mapping[str, Any], rounds: int, values: int) -> list[dict[str, Any]]:
    """Broadcast and sum random updates. Returns the metrics of the rounds that arrived with all clients."""
    config, records = ota.load_config("virtual-lab", {"backend": "sionna-waveform", **overrides}), []
    with ota.open_link(config) as link:
        for index in range(1, rounds + 1):
            updates = probe_updates(stream(config.seed, "probe", index), config.network.clients, values)
            try:
                link.start_round(index)
                link.broadcast(updates[0])
                records.append(link.aggregate(updates).metrics)
            except ota.LinkError as error:
                print(f"round {index}: {error}")
    return [record for record in records if len(record["participants"]) == config.network.clients]


def summary(records: list[dict[str, Any]]) -> str:
    """The means over the rounds, as one line."""

    def mean(name: str) -> float:
        return float(np.mean([record[name] for record in records]))

    def mean_db(name: str) -> float:
        return to_db(float(np.mean([from_db(record[name]) for record in records])))

    return (
        f"NMSE {mean_db('uplink_nmse_db'):.1f} dB up, {mean_db('downlink_nmse_db'):.1f} dB down; "
        f"{mean('uplink_symbols'):.0f} symbols up, {mean('downlink_symbols'):.0f} down; {mean('link_time_s'):.2f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--values", type=int, default=13_610)
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.05, 0.2])
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for share in arguments.shares:
        arrived = whole_rounds(
            parse_settings(arguments.set) | {SHARE: share}, arguments.rounds, arguments.values
        )
        print(
            f"{share:4.0%}: {len(arrived)} of {arguments.rounds} arrived.",
            summary(arrived) if arrived else "",
        )
