"""Runs with real client processes, on virtual radios."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import zmq

import otafl_hw as ota
from otafl_hw.build.backends import ranging_over
from otafl_hw.config.load import dump_config, load_config
from otafl_hw.edge import messages as m
from otafl_hw.edge.control.hosts import ClientHosts
from otafl_hw.round.messages import Rewind
from otafl_hw.virtual_lab.lab import VirtualLab
from phy.seams.air import Levels
from phy.seams.cable import Cable
from tests.edge import parts
from tests.edge.benches import PARTS, SMALL, Bench, check_residuals

FEEDBACK = {"uplink.codecs": [{"name": PARTS + "Feedback"}]}
AUDIT = {"edge.audit": True}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("edge")) as bench:
        yield bench


def column(run, name):
    return [record[name] for record in run.metrics]


def distance_db(run, other):
    ours, theirs = (
        torch.cat([v.flatten().float() for _, v in sorted(each.state_dict().items())])
        for each in (run, other)
    )
    return 10 * math.log10((ours - theirs).square().sum() / theirs.square().sum() + 1e-30)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.name": PARTS + "normed", "training.optimizer": "adam", "training.keep_optimizer_state": True},
        {"training.algorithm": "scaffold", "training.scheduler": "largest", "training.participants": 1},
        {"uplink.codecs": [{"name": PARTS + "Feedback"}, {"name": PARTS + "TwoStages"}]},
    ],
    ids=["statistics", "scaffold", "stages"],
)
def test_over_exact_links_the_hosts_learn_what_the_controller_would(bench, settings):
    settings = settings | {"uplink.scheme": "ideal", "downlink.scheme": "ideal"}
    edge, central = bench.run(settings | AUDIT), bench.run(settings | {"backend": "sionna-waveform"})
    assert distance_db(edge, central) < -100
    assert column(edge, "train_loss") == pytest.approx(column(central, "train_loss"), rel=1e-4)
    assert edge.metrics[-1].get("logged") == central.metrics[-1].get("logged")
    assert edge.manifest["task"]["client_samples"] == central.manifest["task"]["client_samples"]


TURNS = {"uplink.scheme": "mmse", "uplink.options": {"group_size": 1}}


@pytest.mark.parametrize(
    "settings",
    [
        {"uplink.scheme": "mmse", "clock": "free", "ofdm.burst_symbols": 4, "model.name": PARTS + "normed"},
        TURNS | {"downlink.full_model_every": 3, "uplink.scramble": False},
        FEEDBACK | {"uplink.scheme": "aligned"},
        {"beams.design": "joint"},
    ],
    ids=["free", "turns-and-differences", "aligned", "joint"],
)
def test_with_the_same_noise_an_edge_run_without_an_audit_equals_the_central_one(
    bench, monkeypatch, settings
):
    # The virtual radios' noise follows their clocks, so what the two runs send by cable must take no time.
    ticks = Cable._ticks
    monkeypatch.setattr(VirtualLab, "spend_round_trip", lambda lab, size: None)
    monkeypatch.setattr(Cable, "_ticks", lambda cable, samples, seconds=0.0: ticks(cable, 0, seconds))
    # A clip that never bites has central clients train in turn, as hosts do. Beams would magnify a batch's rounding.
    settings = settings | {"hosts.processing_samples_s": 1e12, "training.clip_norm": 1e6}
    edge, central = bench.run(settings), bench.run(settings | {"edge.enabled": False})
    assert column(edge, "uplink_nmse_db") == [None] * 3 and min(column(central, "uplink_nmse_db")) > -40
    assert distance_db(edge, central) < -100  # other noise gives -30 to -45
    for name in ("train_loss", "estimated_nmse_db", "client_weights", "client_power_mw", "downlink_noise"):
        ours, theirs = (np.array(column(each, name), float) for each in (edge, central))
        assert ours == pytest.approx(theirs, rel=1e-4, nan_ok=True), name
    assert column(edge, "link_time_s") == pytest.approx(column(central, "link_time_s"))


def test_amid_interference_the_hosts_send_and_receive_repairs(tmp_path):
    noisy = {"impairments.interference.share": 0.2, "data.name": "mnist-5k", "data.test_samples": 20}
    records = ota.run(load_config("virtual-lab", SMALL | noisy | AUDIT), tmp_path, report=False).metrics
    for record in records:
        assert record["participants"] == [0, 1] and record["interfered_bursts"] >= 2
        assert record["uplink_nmse_db"] < -22 and record["downlink_nmse_db"] < -18


def test_the_hosts_follow_shorter_bursts_and_report_damaged_copies(tmp_path):
    moving = {
        "channel.speed_m_s": 20,
        "faults.on_spoiled": "accept",
        "uplink.scheme": "mmse",
        "training.rounds": 1,
    }
    settings = SMALL | moving | AUDIT | {"data.name": "mnist-5k", "data.test_samples": 20}
    edge, central = (
        ota.run(load_config("virtual-lab", settings | each), tmp_path / name, report=False).metrics[0]
        for name, each in (("edge", {}), ("central", {"backend": "sionna-waveform"}))
    )
    assert len([note for note in edge["notes"] if "bursts were shortened" in note]) == 2
    assert (edge["missing_weight"], edge["uplink_symbols"]) == (0, central["uplink_symbols"])
    assert edge["spoiled_bursts"] == pytest.approx(central["spoiled_bursts"], abs=5)


def test_without_an_audit_only_reports_come_by_cable(bench, monkeypatch):
    def ranged(*arguments):
        """Its probes do cross the cable, once, and hold nothing of a client's."""
        ranging = ranging_over(*arguments)
        for relay in bench.relays.values():
            relay.bytes.clear()
        return ranging

    monkeypatch.setattr("otafl_hw.edge.control.opening.ranging_over", ranged)
    settings = {
        "data.name": "mnist-5k",
        "data.test_samples": 20,
        "model.name": "cnn-mnist",
        "training.rounds": 1,
    }
    record = bench.run(settings).metrics[0]
    # How many renewals and polls there are follows the host's load.
    counted = sum(
        n for ue in ("ue0", "ue1") for op, n in bench.relays[ue].bytes.items() if op not in ("renew", "poll")
    )
    assert counted < 0.05 * 2 * 4 * 454_922
    assert 0.5 * counted < record["client_network_bytes"] < 0.05 * 2 * 4 * 454_922
    assert record["uplink_nmse_db"] is record["downlink_nmse_db"] is None
    assert -35 < record["estimated_nmse_db"] < -20
    assert record["predicted_nmse_db"] == pytest.approx(record["estimated_nmse_db"], abs=2)


@pytest.mark.parametrize("audit", [False, True])
def test_a_clients_signals_are_recorded_on_its_host_unless_it_is_audited(bench, audit):
    run = bench.run({"record": True, "edge.audit": audit, "training.rounds": 2})
    here = {path.name for path in run.folder.glob("recordings/*/*")}
    there = {
        path.name for path in (bench.folder / "ue0" / run.manifest["edge"]["run"]).glob("recordings/*/*")
    }
    assert "ap0-captured.sigmf-data" in here
    assert {"ue0-sent.sigmf-meta", "ue0-captured.sigmf-data"} <= (here if audit else there)
    assert not any(name.startswith(("ue", "uplink")) for name in (there if audit else here))
    if audit:
        replayed = [
            each.result.metrics["uplink_nmse_db"]
            for each in ota.replay(load_config(bench.config, {"replay.dir": run.folder}))
        ]
        assert replayed == pytest.approx(column(run, "uplink_nmse_db"), abs=0.01)


def test_a_part_that_reads_the_truth_gets_it_under_an_audit(bench):
    run = bench.run({"uplink.scheme": PARTS + "Peeking", "training.scheduler": PARTS + "Nosy"} | AUDIT)
    assert all(0 < each["energy"] < 1 and len(each["participants"]) == 1 for each in run.metrics)


@pytest.mark.parametrize(("trouble", "words"), [("nan", "not finite"), ("exit", "a part gave up")])
def test_a_client_that_fails_is_left_out_of_that_round(bench, trouble, words):
    run = bench.run(
        {"training.algorithm": PARTS + "Troubled", "training.algorithm_options": {"trouble": trouble}} | AUDIT
    )
    assert column(run, "participants") == column(run, "trained") == [[0, 1], [0], [0, 1]]
    assert words in run.metrics[1]["client_status"][1]
    assert run.metrics[1]["missing_weight"] == 0.5
    assert run.metrics[1]["senders_nmse_db"] < -20 and run.metrics[1]["uplink_nmse_db"] is None


@pytest.mark.parametrize("least", [1, 2])
def test_a_slow_client_misses_its_deadline_and_keeps_its_lease(bench, monkeypatch, least):
    stalled, given_up, renewed = bench.folder / "stalled", ClientHosts._given_up, []

    def only_for_the_stalled(self, client, end, deadline_s):
        """The others may take as long as the test's host needs. It waits for a renewal to pass the client."""
        if client == 1 and stalled.exists():
            renewed.append(self._peers[client].heard_at)
        return given_up(self, client, end if client == 1 and len(set(renewed)) > 2 else math.inf, deadline_s)

    def release(record):
        if record["round"] == 3:
            stalled.unlink()
            renewed.clear()

    monkeypatch.setattr(ClientHosts, "_given_up", only_for_the_stalled)
    options = {"trouble": "stall", "folder": str(bench.folder)}
    settings = {"training.algorithm": PARTS + "Troubled", "training.algorithm_options": options}
    settings |= {"edge.deadline_s": 0.01, "faults.on_missing": "proceed", "faults.min_clients": least}
    try:
        if least == 2:
            with pytest.raises(ota.LinkError, match=r"ue1 +it missed the deadline of 0\.01 s"):
                bench.run(settings)
        else:
            run = bench.run(settings, on_round=release)
            assert column(run, "participants") == [[0, 1], [0], [0]]
            assert "deadline" in run.metrics[1]["client_status"][1]
            assert "still at work" in run.metrics[2]["client_status"][1]
            assert not run.manifest["link"]["radios"]["ue1"]["faults"]
    finally:
        stalled.unlink(missing_ok=True)


def test_a_codecs_state_survives_a_clients_death_before_and_after_its_signal_counts(bench, monkeypatch):
    ask, loads = ClientHosts.ask, []

    def dying_once_loaded(self, commands, *rest):
        answers = ask(self, commands, *rest)
        loads.extend({each.op for each in commands.values()} & {"prepare"})
        if loads == ["prepare"] * 2:
            loads.append("killed")
            bench.restart("ue1-client")
        return answers

    monkeypatch.setattr(ClientHosts, "ask", dying_once_loaded)
    parts.AT_SERVER[3] = lambda: bench.restart("ue0-client")
    run = bench.run(FEEDBACK | {"training.rounds": 4, "downlink.full_model_every": 9})
    assert column(run, "participants") == [[0, 1], [0], [0, 1], [0, 1]]
    check_residuals(run.metrics)
    assert "the downlink sent the whole model, since a client lacks the last one" in run.metrics[3]["notes"]


def test_a_client_obeys_only_the_controller_that_holds_its_node(bench):
    setup = m.Setup(run="0" * 16, index=0, settings={}, sizes=None, classes=(), levels=Levels(0, 0))
    with zmq.Context() as context, context.socket(zmq.DEALER) as other:
        other.connect(bench.nodes.addresses["ue0"])
        for number, (command, words) in enumerate([(setup, "holds no lease"), (Rewind(), "another run")]):
            other.send_multipart(m.encode(m.CommandRequest(id=number, session="made up", command=command)))
            assert words in m.decode(m.CommandReply, other.recv_multipart())[0].fault.message


def interrupt():
    raise KeyboardInterrupt


def test_hosts_that_outlive_the_controller_go_back_to_its_checkpoint(bench, tmp_path):
    parts.AT_SERVER[3] = interrupt
    with pytest.raises(KeyboardInterrupt):
        bench.run(FEEDBACK, tmp_path / "run")
    run = bench.run(FEEDBACK | {"training.rounds": 4}, tmp_path / "run", resume=True)
    assert column(run, "participants") == [[0, 1]] * 4
    check_residuals(run.metrics)
    shutil.rmtree(bench.folder / "ue1" / run.manifest["edge"]["run"])
    run = bench.run(FEEDBACK | {"training.rounds": 5}, tmp_path / "run", resume=True)
    assert "its state of round 4 is missing" in run.metrics[4]["client_status"][1]


def test_a_client_whose_state_has_a_flipped_bit_stays_out(bench):
    run = bench.run(FEEDBACK | {"training.rounds": 1})
    [path] = (bench.folder / "ue1" / run.manifest["edge"]["run"]).glob("state-*")
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    record = bench.run(FEEDBACK | {"training.rounds": 2}, run.folder, resume=True).metrics[1]
    assert record["participants"] == [0] and "missing or damaged" in record["client_status"][1]


def test_a_client_that_holds_a_modules_old_code_is_refused(tmp_path, monkeypatch):
    text = "import otafl_hw as ota\nclass Scaled(ota.Codec):\n def encode(self, update, client): return update * 1"
    (module := tmp_path / "edited_codec.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    settings = {"uplink.codecs": [{"name": "edited_codec:Scaled"}], "training.rounds": 1}
    with Bench(tmp_path, parts=[PARTS + "toy", "edited_codec:Scaled"]) as bench:
        bench.run(settings)
        module.write_text(text + "00")
        del sys.modules["edited_codec"]  # as in a new controller
        with pytest.raises(ota.InputError, match=r"module edited_codec differs.*restart `otafl client`"):
            bench.run(settings)
    del sys.modules["edited_codec"]


def test_a_killed_virtual_lab_resumes_and_leaves_no_process(tmp_path):
    codec = {"name": PARTS + "Feedback", "options": {"fatal_round": 2, "marker": str(tmp_path / "killed")}}
    (tmp_path / "lab.yaml").write_text(
        dump_config(load_config("virtual-lab", SMALL | {"uplink.codecs": [codec]}))
    )
    script = "import sys, otafl_hw as ota; ota.run(sys.argv[1], sys.argv[2], report=False)"
    root = Path(__file__).parents[2]
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "lab.yaml", tmp_path / "run"], cwd=root)
    assert killed.returncode == -9
    before = {each.pid for each in psutil.Process().children(recursive=True)}
    run = ota.run(tmp_path / "lab.yaml", tmp_path / "run", resume=True, report=False)
    assert column(run, "participants") == [[0, 1]] * 3
    check_residuals(run.metrics)
    assert {each.pid for each in psutil.Process().children(recursive=True)} <= before


def test_hosts_train_on_their_own_data_which_the_controller_cannot_open(tmp_path):
    with Bench(tmp_path, audit=False) as bench:
        for name, count, classes in (("ue0", 30, 3), ("ue1", 90, 2)):
            inputs, targets = parts.points(count, count, classes)
            torch.save({"inputs": inputs, "targets": targets}, tmp_path / f"{name}.pt")
            data = {"name": PARTS + "from_file", "options": {"file": str(tmp_path / f"{name}.pt")}}
            bench.restart(f"{name}-client", data=data, parts=[])
        opened = []
        sys.addaudithook(
            lambda event, what: event == "open" and str(what[0]).endswith(".pt") and opened.append(what)
        )
        settings = {"data.name": PARTS + "only_test", "training.rounds": 5}
        run = bench.run(settings, tmp_path / "run")
        assert not opened
        assert run.manifest["task"]["client_samples"] == [30, 90]
        assert run.metrics[-1]["client_weights"] == pytest.approx([0.25, 0.75], abs=0.02)
        assert run.metrics[-1]["test_loss"] < 0.8 * run.metrics[0]["test_loss"]
        torch.save({"inputs": inputs + 1, "targets": targets}, tmp_path / "ue1.pt")
        with pytest.raises(ota.InputError, match="the data of ue1 has changed"):
            bench.run(settings | {"training.rounds": 6}, tmp_path / "run", resume=True)
        with pytest.raises(
            ota.InputError, match=r"2 of 2 clients are not ready\n.*does not say `audit: true`"
        ):
            bench.run(settings | AUDIT)
