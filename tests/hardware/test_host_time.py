"""The real controller and nodes on the host's clock. The times are long, so that a busy host keeps them."""

import json
import signal
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest
import zmq

import otafl_hw as ota
from otafl_hw.build.backends import open_ready_lab
from otafl_hw.drivers import check_driver
from otafl_hw.hardware.control import peer
from otafl_hw.hardware.control.processes import local_nodes
from otafl_hw.hardware.settings import LabSettings
from tests.hardware.labs import CARRIER, RATE, bursts_in, small, stream_bursts
from tests.hardware.rig import Relay
from tests.hardware.wall_clock import WallClockRadio

TIMEOUT_S = 1.5
GENEROUS = {
    "usrp.lead_time_s": 0.4,
    "hosts.turnaround_s": 0.1,
    "faults.retries": 8,
    "faults.on_missing": "retry",
}


def node(folder, name, options=""):
    return {
        "driver": "tests.hardware.wall_clock:WallClockRadio",
        "device": f"{folder}{options}",
        "log": folder / f"{name}.jsonl",
        "environment": None,
        "limits": {"bands_hz": [[902e6, 928e6]], "max_tx_gain_db": 60, "max_ahead_s": 10, "lease_s": 20},
    }


def pair(folder, overrides=(), options=""):
    """One client and one AP of one antenna, each on a local node."""
    names = {"ap0": "", "ue0": options}
    return small(
        {"clock": "free", "network.clients": 1, "network.antennas": 1, "usrp.virtual": False}
        | {
            "radios": {
                name: {"address": f"local://{name}", "tx_gain_db": 0, "rx_gain_db": 0} for name in names
            }
        }
        | {"usrp.nodes": {name: node(folder, name, own) for name, own in names.items()}}
        | GENEROUS
        | dict(overrides)
    )


@pytest.fixture
def lab(folder):
    with closing(open_ready_lab(pair(folder, {"usrp.timeout_s": TIMEOUT_S}))) as lab:
        lab.sent = lambda: len(bursts_in(map(json.loads, (folder / "ue0.jsonl").read_text().splitlines())))
        yield lab


def test_a_capture_comes_back_while_later_bursts_wait_and_a_recovery_drops_those(lab):
    tickets = stream_bursts(lab, 2, gap=RATE)
    exchange = lab.result(tickets[0])
    assert not exchange.faults and exchange.captures["ap0"].shape == (1, 2512)
    assert 0 < lab.describe()["radios"]["ue0"]["timing_margin_s"] < 0.5
    assert lab.recover() == {"ap0", "ue0"}
    time.sleep(1.1)
    assert lab.sent() == 1
    assert not any(lab.result(ticket).faults for ticket in stream_bursts(lab, 3, gap=RATE // 5))
    assert lab.sent() == 4


def test_a_frozen_node_costs_one_timeout_and_sends_nothing_when_it_wakes(lab):
    lab.nodes.processes["ue0"].send_signal(signal.SIGSTOP)
    began, tickets = time.monotonic(), stream_bursts(lab, 5, gap=RATE // 5)
    exchanges = [lab.result(ticket) for ticket in tickets]
    lab.recover()
    assert time.monotonic() - began < 3 * TIMEOUT_S
    assert all(each.faults.keys() == {"ue0"} and "ap0" in each.captures for each in exchanges)
    lab.nodes.processes["ue0"].send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert lab.sent() == 0


def test_one_file_and_one_command_train_on_one_device(folder):
    settings = {
        "usrp.nodes.b210": node(folder, "b210", ",delay=150"),
        "model.name": "linear",
        "training.rounds": 1,
    }
    run = ota.run(ota.load_config("lab-one-b210", GENEROUS | settings), folder / "run", report=False)
    assert run.status == "finished" and run.metrics[0]["uplink_nmse_db"] < -30
    assert (
        not run.manifest["link"]["virtual"]
        and run.manifest["link"]["radios"]["ue1"]["advance_samples"] == 300
    )
    assert json.loads((folder / "b210.jsonl").read_text().splitlines()[-1])["event"] == "disarmed"


def test_two_devices_agree_on_a_pps_edge(folder):
    figures = ota.measure_link(pair(folder, {"clock": "shared", "downlink.scheme": "ideal"}), 1, size=500)
    assert figures["uplink_nmse_db"] < -30 and figures["link"]["radios"]["ue0"]["time"]["error_s"] == 0


def test_free_clocks_are_found_over_a_network_with_100_ms_of_jitter(folder):
    config = pair(folder, {"downlink.scheme": "ideal", "usrp.lead_time_s": 0.5})
    with ExitStack() as stack:
        nodes = stack.enter_context(closing(local_nodes(LabSettings.of(config), {})))
        nodes.start_all()
        stack.callback((context := zmq.Context()).destroy, linger=0)
        addresses = nodes.addresses | {"ue0": f"ipc://{folder}/wifi"}
        relay = stack.enter_context(closing(Relay(context, addresses["ue0"], nodes.addresses["ue0"])))
        rng = np.random.default_rng(0)
        relay.delay_s = lambda reply: 0 if reply else rng.uniform(0.06, 0.1)
        reached = ota.load_config(config, {f"radios.{name}.address": at for name, at in addresses.items()})
        figures = ota.measure_link(reached, 1, size=500)
    assert figures["uplink_nmse_db"] < -30
    assert abs(figures["diagnostics"]["radios"]["ue0"]["clock_offset_samples"]) > 0.015 * RATE


def test_a_node_survives_an_opening_that_outlasts_the_heartbeats(folder, monkeypatch):
    """An opening of 60 s with the usual renewals and heartbeats, ten times as fast."""
    monkeypatch.setattr(peer, "RENEW_PERIOD_S", peer.RENEW_PERIOD_S / 10)
    monkeypatch.setattr(peer, "HEARTBEAT_MS", peer.HEARTBEAT_MS // 10)
    connect, monitors = peer.Peer.connect, []

    def monitored(self):
        socket = connect(self)
        monitors.append(socket.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        return socket

    monkeypatch.setattr(peer.Peer, "connect", monitored)
    with closing(open_ready_lab(pair(folder, {"usrp.setup_timeout_s": 30}, ",opens_s=6"))) as lab:
        assert not lab.result(stream_bursts(lab, 1)[0]).faults
        assert lab.nodes.processes["ue0"].poll() is None and not any(each.poll(0) for each in monitors)


class Hasty(WallClockRadio):
    def send(self, tick, samples, wait_s):
        return int


class Short(WallClockRadio):
    def receive(self, tick, count, wait_s):
        return super().receive(max(tick, self.now() + 10_000), count - 1, wait_s)


@pytest.mark.parametrize(
    ("make", "broken"),
    [
        (WallClockRadio, []),
        (Hasty, ["is confirmed, and not before", "burst whose tick has passed"]),
        (Short, ["finite complex64", "`receive` raises", "at once"]),
    ],
)
def test_the_drivers_conformance_test_names_each_broken_promise(folder, make, broken):
    lines = check_driver(make, str(folder), carrier_hz=CARRIER, channels=[0, 1], transmits=True)
    assert len(lines) == len(broken) and all(words in line for words, line in zip(broken, lines, strict=True))
