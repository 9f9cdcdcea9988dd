"""The controller and its nodes on the host's clock. The times are long, so that a busy host keeps them."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pytest

from otafl_hw.build.backends import open_ready_lab
from otafl_hw.storage.reading import write_yaml
from tests.hardware.labs import RATE, bursts_in, small, stream_bursts

TIMEOUT_S = 1.5


@pytest.fixture
def lab(folder, request):
    radios = {
        name: {"address": f"ipc://{folder}/{name}", "tx_gain_db": 0, "rx_gain_db": 0}
        for name in ("ap0", "ue0")
    }
    with ExitStack() as stack:
        nodes = {}
        for name, radio in radios.items():
            file = {"listen": radio["address"], "device": "none", "limits": {"bands_hz": [[902e6, 928e6]]}}
            (folder / f"{name}.yaml").write_text(write_yaml(file))
            command = [sys.executable, "-m", "tests.hardware.timed_node", folder / f"{name}.yaml"]
            nodes[name] = stack.enter_context(
                subprocess.Popen(command, cwd=request.config.rootpath, stdout=subprocess.PIPE)
            )
            stack.callback(nodes[name].kill)
        assert all(node.stdout.readline() for node in nodes.values())
        usrp = {"virtual": False, "lead_time_s": 0.3, "timeout_s": TIMEOUT_S, "rejoin_s": 0}
        config = small(
            {"clock": "free", "network.clients": 1, "network.antennas": 1, "radios": radios}
            | {f"usrp.{key}": value for key, value in usrp.items()}
        )
        lab = stack.enter_context(closing(open_ready_lab(config)))
        lab.nodes = nodes
        lab.sent = lambda: len(
            bursts_in(map(json.loads, (folder / "ue0.emissions.jsonl").read_text().splitlines()))
        )
        yield lab


def test_a_capture_comes_back_while_later_bursts_wait_and_a_recovery_drops_those(lab):
    tickets = stream_bursts(lab, 2, gap=RATE)
    exchange = lab.result(tickets[0])
    assert not exchange.faults and exchange.captures["ap0"] == pytest.approx(0.1)
    assert lab.recover() == {"ap0", "ue0"}
    time.sleep(1.1)
    assert lab.sent() == 1
    assert not any(lab.result(ticket).faults for ticket in stream_bursts(lab, 3, gap=RATE // 5))
    assert lab.sent() == 4


def test_a_frozen_node_costs_one_timeout_and_sends_nothing_when_it_wakes(lab):
    lab.nodes["ue0"].send_signal(signal.SIGSTOP)
    began, tickets = time.monotonic(), stream_bursts(lab, 5, gap=RATE // 5)
    exchanges = [lab.result(ticket) for ticket in tickets]
    lab.recover()
    assert time.monotonic() - began < 2 * TIMEOUT_S
    assert all(each.faults.keys() == {"ue0"} and "ap0" in each.captures for each in exchanges)
    lab.nodes["ue0"].send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert lab.sent() == 0
