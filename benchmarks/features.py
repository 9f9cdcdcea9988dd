"""Each feature through each interface, on a small input and on one ten times as large.

python benchmarks/features.py [JOB...] [--against CHECKOUT]

A figure is the processor time of this process and its children, on one thread, after a first call that loads
everything. With --against, each job runs in turn on this checkout of the project and on another. Short jobs are
repeated, and their medians are taken.
"""

import argparse
import itertools
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch

import otafl_hw as ota
from otafl_hw.measure import probe_updates

HERE = Path(__file__).resolve().parent
IDEAL, TAPS = {"uplink.scheme": "ideal"}, {"channel.model": "taps"}
BENCH = {"backend": "sionna-waveform"}
FREE = {"clock": "free", "ofdm.carrier_hz": 2.45e9}
WIDE = {"network.aps": 16, "ofdm.subcarrier_spacing_hz": 156_250}
MOST_REPEATS, REPEATING_S = 7, 20
JOBS: dict[str, tuple[str, Callable[[int], float], int]] = {}
"""By name: what is timed, the function from a size to its seconds, and the small size."""
_folders = (f"folder-{number}" for number in itertools.count())


def job(name: str, title: str, small: int, function: Callable[[int], float]) -> None:
    JOBS[name] = title, function, small


def processor_s() -> float:
    """The time of this process, and of its children whether they have ended or not."""
    own = psutil.Process()
    running = sum(sum(each.cpu_times()[:4]) for each in own.children(recursive=True))
    return time.process_time() + sum(own.cpu_times()[2:4]) + running


def timed(call: Callable[[], object]) -> float:
    began = processor_s()
    call()
    return processor_s() - began


def a_round(preset: str, settings: dict[str, Any], rounds: int = 6) -> float:
    """The median round of a run, with its evaluation and checkpoint."""
    ends: list[float] = []
    config = ota.load_config(preset, settings | {"training.rounds": rounds})
    ota.run(config, next(_folders), report=False, on_round=lambda _: ends.append(processor_s()))
    return float(median(np.diff(ends)))


def a_sum(preset: str, settings: dict[str, Any], size: int = 13_610) -> float:
    """A broadcast and a sum, as the median of rounds 2 to 4."""
    config = ota.load_config(preset, settings)
    rows = probe_updates(np.random.default_rng(0), config.network.clients, size)
    with ota.open_link(config) as link:
        return median([timed(lambda: (link.broadcast(rows[0]), link.aggregate(rows))) for _ in range(4)][1:])


def controller(settings: dict[str, Any], size: int) -> float:
    """The controller's part of a broadcast and a sum on the bench: all but the simulated air."""
    rows = probe_updates(np.random.default_rng(0), 4, size)
    with ota.open_link(ota.load_config("virtual-lab", BENCH | settings)) as link:
        air, times = link.phy.channel.air, []

        def order(orders: Any, simulate: Callable[[Any], int] = air.order) -> int:
            began = time.process_time()
            ticket = simulate(orders)
            times[-1] -= time.process_time() - began
            return ticket

        air.order = order
        for _ in range(3):
            times.append(-time.process_time())
            link.broadcast(rows[0])
            link.aggregate(rows)
            times[-1] += time.process_time()
    return median(times)


def link_time(settings: dict[str, Any], size: int) -> float:
    """The mean `link_time_s` of ten rounds on virtual radios. It is the lab's own time, and not the processor's."""
    return ota.measure_link(ota.load_config("virtual-lab", settings), 10, size=size)["link_time_s"]


def command(*words: str) -> float:
    return timed(
        lambda: subprocess.run([sys.executable, "-m", "otafl_hw", *words], check=True, capture_output=True)
    )


def study(runs: int, step: str) -> float:
    """A study of tiny link measurements under 10 seeds, or the same command again, or its report."""
    path, folder = Path(f"study-{runs}.yaml"), Path(f"study-{runs}")
    tiny = {"model.name": "linear", "network.clients": 2, "network.aps": 1}
    powers = np.linspace(-20, 20, runs // 10).round(2).tolist()
    settings = {"base": "demo", "measure": "link", "trials": 1, "seeds": 10, "set": tiny}
    path.write_text(json.dumps(settings | {"vary": {"uplink.power_dbm": powers}}))
    if step == "run":
        shutil.rmtree(folder, ignore_errors=True)
    elif not folder.exists():
        ota.sweep(path, folder, workers=1)
    return timed(lambda: ota.report([folder]) if step == "report" else ota.sweep(path, folder, workers=1))


def report(clients: int) -> float:
    settings = {"model.name": "linear", "network.clients": clients, "training.rounds": 5}
    run = ota.run(ota.load_config("demo", settings), next(_folders), report=False)
    return timed(lambda: ota.report([run.folder]))


def flower(size: int) -> float:
    from flwr.serverapp.strategy import FedAvg
    from flwr.supercore.task_identity import TaskIdentity

    from otafl_hw.flower import OverTheAir
    from tests.flower.apps import LocalGrid, client_app, experiment, record

    TaskIdentity._task_id = TaskIdentity._run_id = TaskIdentity._node_id = 1  # as in a ServerApp
    step = np.random.default_rng(0).standard_normal(size, np.float32)
    grid = LocalGrid(client_app(lambda index, arrays, _: {"w": arrays["w"] + np.roll(step, index)}))
    strategy = OverTheAir(FedAvg(fraction_evaluate=0), experiment({}))
    return timed(lambda: strategy.start(grid, record({"w": step}), 3)) / 3


def bare_channel(size: int) -> float:
    air, x = ota.open_channel("demo"), torch.ones(20, size, dtype=torch.complex64, requires_grad=True)
    return timed(lambda: [air(x, round).abs().sum().backward() for round in range(1, 11)]) / 10


def clients(count: int, **settings: Any) -> dict[str, Any]:
    return {"network.clients": count} | {key.replace("__", "."): value for key, value in settings.items()}


job(
    "linear",
    "`ota.run`, a round of `linear` on the ideal link; clients",
    20,
    lambda n: a_round("demo", IDEAL | clients(n, model__name="linear")),
)
job(
    "dense",
    "The same for a 784-128-10 network",
    20,
    lambda n: a_round("demo", IDEAL | clients(n, model__name="dense_model:network")),
)
job("demo", "A round of `demo`, with convolutions; clients", 20, lambda n: a_round("demo", clients(n), 4))
job(
    "low-rank",
    "The same with `low-rank`",
    4,
    lambda n: a_round("demo", clients(n, uplink__codecs=[{"name": "low-rank"}])),
)
job(
    "edge",
    "A round of edge clients on virtual radios; local steps",
    5,
    lambda n: a_round("virtual-lab", {"edge.enabled": True, "training.local_steps": n}),
)
job(
    "mrc",
    "`open_link`, both links under `mrc` on `taps`; clients",
    100,
    lambda n: a_sum("demo", TAPS | clients(n)),
)
job("mrc-200", "The same", 20, lambda n: a_sum("demo", TAPS | clients(n)))
job(
    "mmse",
    "Under `mmse` in Rayleigh fading; values",
    20_000,
    lambda n: a_sum("demo", {"uplink.scheme": "mmse"}, n),
)
job("digital", "Under `digital`; values", 20_000, lambda n: a_sum("demo", {"uplink.scheme": "digital"}, n))
job("waveform", "The bench on `sionna-waveform`; values", 45_000, lambda n: a_sum("virtual-lab", BENCH, n))
job("lab", "The bench on virtual radios; values", 45_000, lambda n: a_sum("virtual-lab", {}, n))
job("work", "The controller's part of that, on a shared clock", 45_492, lambda n: controller({}, n))
job("work-free", "The same on free clocks at 2.45 GHz", 45_492, lambda n: controller(FREE, n))
job("work-16", "The same with 16 APs at 10 MS/s, on a shared clock", 45_492, lambda n: controller(WIDE, n))
job("time", "`link_time_s` on virtual radios, on a shared clock", 45_492, lambda n: link_time({}, n))
job("time-free", "The same on free clocks at 915 MHz", 45_492, lambda n: link_time({"clock": "free"}, n))
job("channel", "`open_channel`, forward and backward; symbols", 1000, bare_channel)
job("flower", "A round under Flower; values", 50_000, flower)
job(
    "command",
    "`otafl run demo`, from start to report; rounds",
    3,
    lambda n: command("run", "demo", "--set", f"training.rounds={n}", "--out", next(_folders)),
)
job("link", "`otafl link demo`; trials", 10, lambda n: command("link", "demo", "--trials", str(n)))
job("report", "`ota.report` of a run; clients", 100, report)
job("study", "`ota.sweep` of tiny link measurements; runs", 200, lambda n: study(n, "run"))
job("study-again", "The same command again", 200, lambda n: study(n, "repeat"))
job("study-report", "Its report", 200, lambda n: study(n, "report"))


def serve() -> None:
    """Time each job and size that comes on standard input. `null` stands for one that this checkout cannot do."""
    results, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)  # Flower's account of each round
    # A shared machine's cores differ in speed, so all checkouts get the same.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    a_round("demo", {}, 2)
    for line in sys.stdin:
        name, size = line.split()
        try:
            seconds = JOBS[name][1](int(size))
        except (ota.InputError, ota.LinkError, AttributeError) as error:
            print(f"{name}: {error}")
            seconds = None
        print(json.dumps(seconds), file=results, flush=True)


def start(checkout: Path, folder: str) -> subprocess.Popen[str]:
    paths = os.pathsep.join(map(str, (checkout.resolve(), HERE)))
    return subprocess.Popen(
        [sys.executable, "-c", "import features; features.serve()"],
        cwd=tempfile.mkdtemp(dir=folder),
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "FLWR_TELEMETRY_ENABLED": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def medians(timers: list[subprocess.Popen[str]], name: str, size: int) -> list[float | None]:
    """Each checkout's median time for a job, or None where it refuses."""
    times: list[list[float | None]] = [[] for _ in timers]
    deadline = time.monotonic() + REPEATING_S
    while len(times[0]) < MOST_REPEATS and time.monotonic() < deadline:
        for timer, found in zip(timers, times, strict=True):
            print(name, size, file=timer.stdin, flush=True)
            found.append(json.loads(timer.stdout.readline()))
    return [None if None in found else median(found) for found in times]


def compare(names: list[str], checkouts: list[Path]) -> None:
    with tempfile.TemporaryDirectory(prefix="otafl-") as folder:
        timers = [start(checkout, folder) for checkout in checkouts]
        for name in names:
            title, _, small = JOBS[name]
            cells = []
            for size in (small, 10 * small):
                own, *other = medians(timers, name, size)
                ratio = f" ({other[0] / own:.1f})" if own and any(other) else ""
                cells.append(f"{size:,}: {own:.3g} s{ratio}" if own else f"{size:,}: refused")
            print(f"| `{name}` | {title} | {' | '.join(cells)} |", flush=True)
        for timer in timers:
            timer.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--against", type=Path, help="another checkout; in brackets, its time over ours")
    arguments = parser.parse_args()
    compare(arguments.jobs, [HERE.parent, *filter(None, [arguments.against])])
