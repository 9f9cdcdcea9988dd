"""Large models and many clients: the memory of a sum and of a run.

Each case runs in a process of its own.
"""

import argparse
import itertools
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import otafl_hw as ota

CLIENTS, PARAMETERS = 20, 11_200_000


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def a_sum(preset, settings, parameters, warm=True):
    """The gigabytes that a sum takes beyond the updates."""
    config = ota.load_config(preset, settings)
    updates = torch.randn(config.network.clients, parameters, generator=torch.Generator().manual_seed(0))
    with ota.open_link(config) as link:
        if warm:
            link.aggregate(updates[:, :2000])
        before = peak_gb()
        link.aggregate(updates)
    return peak_gb() - before


def a_run():
    width = PARAMETERS // 795
    layers = (torch.nn.Flatten(), torch.nn.Linear(784, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
    config = ota.load_config("demo", {"training.rounds": 2, "training.local_steps": 1})
    with tempfile.TemporaryDirectory() as folder:
        ota.run(config, folder, model=torch.nn.Sequential(*layers))
    return peak_gb()


def a_cohort(clients):
    """The seconds of the fastest round in which 20 of these clients train, and the run's gigabytes."""
    generator = torch.Generator().manual_seed(0)
    images, labels = torch.randn(60_000, 1, 28, 28, generator=generator), torch.arange(60_000) % 10
    training = {"rounds": 4, "batch_size": 6, "participants": 20, "scheduler": "random", "evaluate_every": 4}
    config = ota.load_config(
        "demo", {"network.clients": clients, "model.name": "cnn-mnist", "training": training}
    )
    with tempfile.TemporaryDirectory() as folder:
        ends = []
        data = (images, labels), (images[:100], labels[:100])
        ota.run(config, folder, data=data, on_round=lambda record: ends.append(time.perf_counter()))
    return min(later - earlier for earlier, later in itertools.pairwise(ends)), peak_gb()


def cohort(apart):
    (few_s, _), (many_s, many_gb) = (apart(a_cohort, clients) for clients in (20, 10_000))
    print(
        f"20 of 10,000 clients: {many_s / few_s:.2f} times a round of 20 ({few_s:.2f} s), in {many_gb:.2f} GB"
    )


def memory(apart):
    beyond_gb = apart(a_sum, "demo", {}, PARAMETERS, False)
    print(f"aggregate, {CLIENTS} x {PARAMETERS:,}, from a cold start: {beyond_gb:.2f} GB beyond the updates")
    print(f"a run of that size: {apart(a_run):.2f} GB in all")


def antennas(apart):
    for aps in (2, 16):
        settings = {"backend": "sionna-waveform", "network.aps": aps}
        small, large = (apart(a_sum, "virtual-lab", settings, size) for size in (200_000, 1_000_000))
        print(
            f"sionna-waveform, {2 * aps} antennas: {1e9 * (large - small) / 800_000:.0f} bytes a further parameter"
        )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (memory, cohort, antennas)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in parser.parse_args().cases:
            cases[name](lambda *call: pool.submit(*call).result())
