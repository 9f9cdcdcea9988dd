"""Seeded results through the public names, to show that a change to the code moves none of them.

    python benchmarks/seeded.py before.json          # on the earlier commit: the file is written
    python benchmarks/seeded.py before.json [CASE]   # on the later one: it is compared

Run both on one machine with one thread count, since beam designs magnify rounding.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import otafl_hw as ota
from otafl_hw.virtual_lab.lab import VirtualLab

PARTS = "tests.edge.parts:"
TASK = {"data.name": PARTS + "toy", "model.name": "linear", "training.rounds": 3, "training.local_steps": 2}
CELL_FREE = TASK | {"network": {"clients": 6, "aps": 4, "side_m": 200}}
BENCH = TASK | {"backend": "sionna-waveform"}
EDGE = TASK | {"network.clients": 2, "network.aps": 1, "edge.enabled": True}
MULTICAST = {"downlink.scheme": "multicast"}
NORMED = {"model.name": PARTS + "normed"}
SOME = {"training.participants": 3, "training.scheduler": "random"}
STATEFUL = {"training.algorithm": "scaffold", "uplink.codecs": [PARTS + "Feedback", "low-rank"]}
RUNS = {
    "plain": ("demo", CELL_FREE),
    "cohort": ("demo", CELL_FREE | SOME | MULTICAST | NORMED),
    "stateful": ("demo", CELL_FREE | SOME | MULTICAST | STATEFUL),
    "largest": ("demo", CELL_FREE | SOME | {"training.scheduler": "largest", "uplink.scheme": "fsk-vote"}),
    "best channel": ("demo", CELL_FREE | SOME | {"training.scheduler": "best-channel", "uplink.codecs": ["private"]}),
    "differences": ("demo", CELL_FREE | SOME | MULTICAST | {"downlink.full_model_every": 3}),
    "joint": ("paper-beamforming", TASK | NORMED | {"network.clients": 6, "training.batch_size": 8}),
    "digital": ("demo", CELL_FREE | {"uplink.scheme": "digital", "uplink.options": {"bits": 4}}),
    "bench": ("virtual-lab", BENCH | NORMED | STATEFUL | {"clock": "free"}),
    "lost client": ("virtual-lab", BENCH | {"network.client_gain_db": [-140, -55], "seed": 1}),
    "motion": ("virtual-lab", BENCH | {"channel.speed_m_s": 3, "data.name": "mnist-5k", "faults.on_spoiled": "accept"}),
    "edge": ("virtual-lab", EDGE),
    "edge, stateful": ("virtual-lab", EDGE | NORMED | STATEFUL | {"downlink.full_model_every": 2}),
    "edge, audited": ("virtual-lab", EDGE | {"edge.audit": True, "uplink.payload": "models", "clock": "free"}),
}  # fmt: skip
BY_CABLE = ("client_network_bytes",)
"""Metrics that depend on how the messages are worded."""


def trained(preset, settings):
    with tempfile.TemporaryDirectory() as folder:
        run = ota.run(ota.load_config(preset, settings), Path(folder, "run"), report=False)
        weights = {name: each.flatten()[:200].tolist() for name, each in run.state_dict().items()}
        metrics = [{name: each[name] for name in each if name not in BY_CABLE} for each in run.metrics]
        return {"metrics": metrics, "weights": weights}


def link_alone():
    generator, results = torch.Generator().manual_seed(0), []
    config = ota.load_config("virtual-lab", {"backend": "sionna", "uplink.codecs": ["sign"]})
    with ota.open_link(config) as link:
        for last in (False, True, True):
            copies = link.broadcast(torch.randn(500, generator=generator))
            beside = {"counts": 1e6 * torch.rand(4, 10, generator=generator)}
            result = link.aggregate(copies - copies.mean(0) + 1, [1, 0, 2, 4], last=last, beside=beside)
            results.append([result.metrics, result.estimate.tolist(), result.beside["counts"].tolist()])
    return results


CASES = {name: lambda case=case: trained(*case) for name, case in RUNS.items()} | {
    "link alone": link_alone,
    "otafl link": lambda: ota.measure_link(ota.load_config("demo", CELL_FREE | SOME | MULTICAST), 3),
}


def differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return [line for name in old for line in differences(old[name], new[name], f"{path}.{name}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for n in range(len(old)) for line in differences(old[n], new[n], f"{path}.{n}")]
    numbers = isinstance(old, float) and isinstance(new, float)
    same = np.isclose(old, new, rtol=1e-4, atol=1e-6, equal_nan=True) if numbers else old == new
    return [] if same else [f"{path}: {old!r:.100} -> {new!r:.100}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    arguments = parser.parse_args()
    # The virtual radios' noise follows their clocks, so the edge clients' messages must take no time.
    VirtualLab.spend_round_trip = lambda lab, size: None
    results = json.loads(json.dumps({name: CASES[name]() for name in arguments.cases}))
    if not arguments.file.exists():
        arguments.file.write_text(json.dumps(results))
    before = json.loads(arguments.file.read_text())
    changed = {name: differences(before[name], each) for name, each in results.items()}
    for name, lines in changed.items():
        print(f"{name}: {len(lines)} differences", *lines[:4], sep="\n    ")
    raise SystemExit(any(changed.values()))
