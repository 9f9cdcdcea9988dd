"""An edge lab from `otafl deploy`'s folders, each host in a network namespace, and the bytes on its cables.

The radios are virtual, the keys are on, and each client trains on a file of its own.
It needs Linux with iproute2 and util-linux, but no root.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

OTAFL = [sys.executable, "-m", "otafl_hw"]
OWN_DATA = "import torch\n\n\ndef load():\n    return torch.load('digits.pt')\n"


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options))
    stack.callback(process.terminate)
    return process


def new_host(stack, number):
    """A namespace at 10.77.NUMBER.2, on a cable from this one. Returns the start of a command that runs there."""
    holder = start(stack, ["unshare", "-n", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE)
    holder.stdout.readline()
    inside = ["nsenter", "-n", "-t", str(holder.pid)]
    subprocess.run([*inside, "ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(f"ip link add to{number} type veth peer name back netns {holder.pid}".split(), check=True)
    for prefix, device, end in (([], f"to{number}", 1), (inside, "back", 2)):
        # With one segment a packet, each has its own headers, as on a wire.
        for line in (
            f"address add 10.77.{number}.{end}/24 dev {device}",
            f"link set {device} gso_max_segs 1 up",
        ):
            subprocess.run([*prefix, "ip", *line.split()], check=True)
    return inside


def carried(numbers):
    """Bytes both ways on these hosts' cables, Ethernet headers included."""
    links = json.loads(subprocess.run(["ip", "-s", "-j", "link"], capture_output=True, check=True).stdout)
    counts = {link["ifname"]: link["stats64"] for link in links}
    return sum(counts[f"to{number}"][way]["bytes"] for number in numbers for way in ("rx", "tx"))


def bring_up(stack, root, clients):
    """As docs/lab.md does. The clients are hosts 1 to `clients`. Returns the controller's experiment."""
    import torch

    from fl.data import datasets

    names = [*(f"ue{n}" for n in range(clients)), "ap0"]
    lab = {
        "extends": "virtual-lab",
        "model": {"name": "cnn-mnist"},
        "network": {"clients": clients, "aps": 1},
        "edge": {"enabled": True},
        "usrp": {"virtual_air": "air", "timeout_s": 30},
        "radios": {name: {"address": f"tcp://10.77.{n}.2:5600"} for n, name in enumerate(names, 1)},
    }
    (root / "lab.yaml").write_text(json.dumps(lab))
    subprocess.run([*OTAFL, "deploy", "lab.yaml", "--out", "lab"], cwd=root, check=True, capture_output=True)
    digits, processes = datasets.load("mnist-5k", None)[0], []
    for number, name in enumerate(names, 1):
        folder, inside = root / "lab" / f"host-10.77.{number}.2", new_host(stack, number)
        node = folder / f"{name}-node.yaml"
        node.write_text(node.read_text().replace("bands_hz: []", "bands_hz: [[902e6, 928e6]]"))
        processes.append(start(stack, [*inside, *OTAFL, "node", node], cwd=folder))
        if (client := folder / f"{name}-client.yaml").exists():
            own = digits.batch(torch.arange(number - 1, len(digits), clients))
            torch.save((own.inputs, own.targets), folder / "digits.pt")
            (folder / "own.py").write_text(OWN_DATA)
            client.write_text(client.read_text() + "data: {name: own:load}\n")
            processes.append(start(stack, [*inside, *OTAFL, "client", client], cwd=folder))
    for process in processes:
        assert process.stdout.readline().startswith("listening"), process.args
    return root / "lab" / "controller" / "lab.yaml"


def measure(experiment, clock, rounds, clients):
    import otafl_hw as ota

    config, cables = (
        ota.load_config(experiment, {"clock": clock, "training.rounds": rounds}),
        range(1, clients + 1),
    )
    counts, began = [carried(cables)], time.monotonic()
    run = ota.run(
        config, experiment.with_name(clock), report=False, on_round=lambda _: counts.append(carried(cables))
    )
    real, last, summary = carried(cables) - counts[0], counts[-1] - counts[-2], run.summary()
    updates, counted = (
        4 * run.manifest["task"]["parameters"] * clients * rounds,
        summary["client_network_bytes"],
    )
    print(
        f"{clock}: {run.outcome()}; {time.monotonic() - began:.0f} s\n"
        f"  updates {updates:,} bytes; client_network_bytes {counted:,} ({counted / updates:.2%}); "
        f"on the clients' cables, set-up included, {real:,} ({real / updates:.2%}); "
        f"in the last round {last:,} ({last * rounds / updates:.2%})",
        flush=True,
    )
    whole = all(each == ["sent"] * clients for each in run.column("client_status"))
    own_data = all(each["own_data"] for each in run.manifest["edge"]["clients"])
    return whole and own_data and real < 0.05 * updates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.inside:
        os.execvp("unshare", ["unshare", "-rn", sys.executable, *sys.argv, "--inside"])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        experiment = bring_up(stack, Path(folder), given.clients)
        passed = [measure(experiment, clock, given.rounds, given.clients) for clock in ("shared", "free")]
    sys.exit(0 if all(passed) else "a client was left out, or the cables carried 5% of the updates' size")
