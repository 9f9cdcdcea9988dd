"""Faults in a run, with real node processes behind a network that fails."""

import json
import signal
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime

import pytest
import torch

import otafl_hw as ota
from benchmarks.soak import FAULTS, soak
from otafl_hw.build.backends import open_ready_lab
from otafl_hw.config.load import dump_config
from otafl_hw.hardware.control import radios
from otafl_hw.measure import probe_updates
from phy.streams import stream
from tests.hardware.labs import burst, bursts_in, fit, flat, send, small, stream_bursts, until
from tests.hardware.rig import Mishap, Rig

UPDATES = probe_updates(stream(0, "faults"), 2, 2000)


@pytest.fixture(scope="module")
def rig():
    with Rig(flat({"downlink.scheme": "ideal"})) as rig:
        yield rig


def link_on(rig, **overrides):
    """The nodes are reached with patience. Only then does a short silence count as a fault."""
    link = ota.open_link(ota.load_config(rig.config, overrides))
    lab = link.phy.channel.air
    lab.patient, lab.impatient = lab._usrp, lab._usrp.model_copy(update={"timeout_s": 1.5})
    return link, lab


def is_mean_of(result, clients):
    mean = UPDATES[clients].mean(0)
    return (
        result.metrics["participants"] == clients and torch.dist(result.estimate, mean) < 0.02 * mean.norm()
    )


def test_a_lost_late_or_repeated_message_costs_nothing_and_sends_no_burst_twice(rig):
    mishaps = [(kind, reply) for kind in ("lose", "delay", "repeat") for reply in (False, True)]
    with closing(open_ready_lab(rig.config)) as lab:
        before = len(bursts_in(rig.log("ue0")))
        for kind, reply in mishaps:
            rig.relays["ue0"].mishaps.append(Mishap(kind, "send", reply))
            rig.relays["ap0"].mishaps.append(Mishap(kind, "capture", reply))
            captures, faults = send(lab)
            assert not faults and fit(captures["ap0"], burst())[1] < 1e-4
            assert not rig.relays["ue0"].mishaps
    assert len(bursts_in(rig.log("ue0"))) - before == len(mishaps)


@pytest.mark.parametrize("fault", ["killed", "frozen", "cut"])
def test_the_round_goes_on_without_a_client_which_then_rejoins(rig, fault):
    nodes = rig.nodes
    strike, heal = {
        "killed": (lambda: nodes.stop("ue1"), lambda: (nodes.start("ue1"), nodes.await_listening("ue1"))),
        "frozen": (
            lambda: nodes.processes["ue1"].send_signal(signal.SIGSTOP),
            lambda: nodes.processes["ue1"].send_signal(signal.SIGCONT),
        ),
        "cut": (
            lambda: setattr(rig.relays["ue1"], "cut", True),
            lambda: setattr(rig.relays["ue1"], "cut", False),
        ),
    }[fault]
    link, lab = link_on(rig, **{"faults.on_missing": "proceed"})
    with link:
        link.start_round(1)
        before = len(bursts_in(rig.log("ue1")))
        strike()
        try:
            lab._usrp = lab.impatient
            result = link.aggregate(UPDATES)
        finally:
            lab._usrp = lab.patient
            heal()
        assert is_mean_of(result, [0]) and "ue1" in json.dumps(result.metrics["notes"])
        assert len(bursts_in(rig.log("ue1"))) == before
        assert is_mean_of(link.aggregate(UPDATES), [0, 1])


def test_a_restarted_ap_is_waited_for_within_the_round(rig):
    link, _ = link_on(rig, **{"usrp.rejoin_s": 60})
    with link:
        link.start_round(1)
        rig.nodes.stop("ap0")
        rig.nodes.start("ap0")
        result = link.aggregate(UPDATES)
        assert is_mean_of(result, [0, 1]) and "restarted" in json.dumps(result.metrics["notes"])


def test_interference_is_never_accepted_and_too_few_radios_stop_the_link(rig):
    link, lab = link_on(rig, **{"faults.min_clients": 2, "faults.retries": 1})
    with link:
        assert is_mean_of(link.aggregate(UPDATES), [0, 1])
        lab.air.faults["ap0"].add("interference")
        with pytest.raises(ota.LinkError):
            link.aggregate(UPDATES)
        lab.air.faults["ap0"].clear()
        lab.air.faults["ue0"].add("no-reference")
        with pytest.raises(ota.LinkError, match=r"min_clients(?s:.*)ue0 .*10 MHz"):
            link.aggregate(UPDATES)


@pytest.mark.parametrize("fault", ["frozen", "deaf to orders"])
def test_a_silent_node_costs_one_timeout_however_much_is_queued(rig, monkeypatch, fault):
    with closing(open_ready_lab(rig.config)) as lab:
        before, waits, gather = len(bursts_in(rig.log("ue1"))), [], radios.gather

        def counted(calls, timeout_s):
            waits.extend(silent := [call for call in calls if call.peer.name == "ue1"])
            return gather(calls, 2 if silent else timeout_s)

        if fault == "frozen":
            rig.nodes.processes["ue1"].send_signal(signal.SIGSTOP)
        else:
            rig.relays["ue1"].mishaps.extend([Mishap("lose", "send")] * 100)
        with monkeypatch.context() as patch:
            patch.setattr(radios, "gather", counted)
            exchanges = [lab.result(ticket) for ticket in stream_bursts(lab, 8, ["ue0", "ue1"])]
        rig.nodes.processes["ue1"].send_signal(signal.SIGCONT)
        rig.relays["ue1"].mishaps.clear()
        assert len(waits) == 1 and all(each.faults.keys() == {"ue1"} for each in exchanges)
        assert all(fit(each.captures["ap0"], burst())[1] < 1e-4 for each in exchanges)
        lab.recover()
        assert not send(lab, ["ue1"])[1] and len(bursts_in(rig.log("ue1"))) == before + 1


def test_a_controller_closes_though_a_node_is_frozen(rig):
    lab = open_ready_lab(rig.config)
    rig.nodes.processes["ue0"].send_signal(signal.SIGSTOP)
    lab.close()
    assert rig.log("ap0")[-1]["reason"] == "the controller let go"
    rig.nodes.stop("ue0")
    rig.nodes.start("ue0")


def test_virtual_nodes_cannot_pass_for_real_ones(rig):
    gains = {f"radios.{name}.{way}_gain_db": 0 for name in rig.relays for way in ("tx", "rx")}
    with pytest.raises(ota.LinkError, match=r"its radio is virtual, but usrp\.virtual is false"):
        open_ready_lab(ota.load_config(rig.config, gains | {"usrp.virtual": False}))


def test_leases_outlast_training_and_lapse_when_the_controller_is_killed(tmp_path):
    """The run is then resumed, on the same nodes."""
    lease_s = 3
    training = {"rounds": 12, "local_steps": 1}
    with Rig(small({"training": training}), lease_s=lease_s, max_ahead_s=1) as rig:
        with closing(open_ready_lab(rig.config)) as lab:
            time.sleep(lease_s + 0.5)
            assert not send(lab)[1]
        (tmp_path / "lab.yaml").write_text(dump_config(rig.config))
        metrics = tmp_path / "run" / "metrics.jsonl"
        command = [sys.executable, "-m", "otafl_hw", "run", "lab.yaml", "--out", "run"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
            try:
                until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 2, 180)
            finally:
                process.kill()
        killed_at = time.time()
        for name in rig.relays:
            until(lambda name=name: rig.log(name)[-1]["event"] == "disarmed")
            disarmed_at = datetime.fromisoformat(rig.log(name)[-1]["time"]).timestamp()
            assert disarmed_at - killed_at < lease_s + 2  # for a busy host to wake the node
        run = ota.run(ota.load_config(tmp_path / "lab.yaml"), out=tmp_path / "run", resume=True)
        assert [row["round"] for row in run.metrics] == list(range(1, 13))


def test_a_short_soak_with_every_fault_accepts_nothing_wrong():
    outcome = soak(
        len(FAULTS), {"usrp.rejoin_s": 60, "usrp.timeout_s": 3, "clock": "free"}, FAULTS, longest_s=0.5
    )
    assert set(outcome["faults"]) == set(FAULTS) and outcome["accepted"] == len(FAULTS)
    assert outcome["wrong"] == outcome["bursts_sent_twice"] == outcome["bursts_after_the_lease"] == 0
