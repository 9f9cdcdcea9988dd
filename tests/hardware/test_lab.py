"""Whole labs: bringing them up, what they deliver, and leaving nothing behind."""

import signal
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import psutil
import pytest

from otafl_hw import InputError, LinkError, load_config, measure_link, open_link, run
from otafl_hw.build.backends import modem_over, open_ready_lab, ranging_over
from otafl_hw.build.parts import link_parts, link_settings
from otafl_hw.conformance import check_link
from otafl_hw.hardware.control.timing import LabTime
from otafl_hw.hardware.wire import Reply
from otafl_hw.measure import run_trials, summarise
from otafl_hw.round.link import Link, local_clients
from otafl_hw.round.server import LinkState
from phy.units import to_db
from tests.hardware.labs import RATE, burst, fit, flat, node_processes, send, small, until


def test_one_message_names_every_radio_at_fault_and_nothing_is_left():
    threads, files = threading.active_count(), psutil.Process().num_fds()
    planted = {"ap0": ["no-pps"], "ue0": ["no-reference"], "ue1": ["second-off"], "ue2": ["no-gps"]}
    config = small({"network.clients": 4, "clock": "gpsdo", "usrp.virtual_faults": planted})
    with pytest.raises(LinkError) as caught:
        open_ready_lab(config)
    title, *lines = str(caught.value).splitlines()
    assert title == "4 of 5 radios are not ready"
    for line, name, words in zip(lines, planted, ["no PPS", "10 MHz", "-1 s off", "GPS"], strict=True):
        assert line.split()[0] == name and words in line
    assert not node_processes()
    assert threading.active_count() == threads and psutil.Process().num_fds() <= files


def test_real_radios_that_do_not_answer_are_named_and_never_simulated(folder):
    radio = {"tx_gain_db": 0, "rx_gain_db": 0}
    radios = {name: radio | {"address": f"ipc://{folder}/{name}"} for name in ("ap0", "ue0", "ue1")}
    config = small({"usrp.virtual": False, "usrp.timeout_s": 0.2, "radios": radios})
    with pytest.raises(LinkError, match=r"3 of 3 radios(?s:.*)ue1 +no answer at ipc://.*otafl node"):
        open_link(config)


def test_a_missing_driver_is_named():
    with pytest.raises(LinkError, match=r"1 of 2 radios(?s:.*)ue0 .*cannot import gnuradio"):
        open_ready_lab(small({"network.clients": 1, "radios.ue0.driver": "gnuradio"}))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"usrp.virtual": False}, "the network needs ap0, ue0, ue1"),
        ({"radios.client1.rx_gain_db": 3}, "named ue0"),
        ({"network.antennas": 4}, "at most 2"),
        ({"network.clients": 100}, "limit of 64"),
        ({"radios.ue0.address": "192.0.2.1"}, "tcp://HOST:PORT"),
        ({"usrp.virtual": False, "radios.ue0.address": "tcp://192.0.2.1:5600"}, "ue0.key"),
        ({"usrp.virtual": False, "radios.ue0.address": "tcp://127.0.0.1:5600"}, "ue0.tx_gain_db"),
    ],
)
def test_a_lab_that_cannot_work_is_a_config_error(overrides, words):
    with pytest.raises(InputError, match=words):
        small(overrides)


def test_the_phase_does_not_depend_on_when_a_burst_starts():
    """An X310's synthesiser misses the carrier by up to 1.5 kHz."""
    with closing(open_ready_lab(flat({"usrp.virtual_model": "x310", "network.clients": 1}))) as lab:
        first = fit(send(lab)[0]["ap0"], burst())[0]
        shifted = np.pad(burst(), ((0, 0), (200, 0)))
        second = fit(send(lab, samples=shifted, delay=777)[0]["ap0"], shifted)[0]
        assert second == pytest.approx(first, rel=0.01)


def test_a_dead_antenna_hears_only_noise_and_sends_nothing():
    with closing(
        open_ready_lab(flat({"network.clients": 1, "usrp.virtual_faults.ap0": ["dead-antenna"]}))
    ) as lab:
        capture = send(lab)[0]["ap0"]
        assert fit(capture[:1], burst())[1] < 1e-4 < 0.99 < fit(capture[1:], burst())[1]
        samples = burst(antennas=2)
        assert fit(send(lab, ["ap0"], ["ue0"], samples)[0]["ue0"], samples)[1] < 1e-4


def test_a_restart_changes_the_phase_and_is_reported():
    with closing(open_ready_lab(small({"network.clients": 1, "channel.static": True}))) as lab:
        assert lab.start_round(1) == {"ap0", "ue0"} and lab.start_round(1) == set()
        before = send(lab)[0]["ap0"]
        lab.join(["ue0"])
        assert lab.start_round(2) == {"ue0"}
        assert abs(np.angle(np.vdot(before, send(lab)[0]["ap0"]))) > 0.3


def test_results_do_not_depend_on_the_hosts_load():
    def captures(hold_up):
        with closing(open_ready_lab(small())) as lab:
            lab.start_round(1)
            if hold_up:
                process = lab.nodes.processes["ue1"]
                process.send_signal(signal.SIGSTOP)
                threading.Timer(0.6, process.send_signal, [signal.SIGCONT]).start()
            return [send(lab, ["ue0", "ue1"])[0]["ap0"] for _ in range(3)], lab.next_tick({})

    (calm, calm_tick), (busy, busy_tick) = captures(False), captures(True)
    assert calm_tick == busy_tick and np.array_equal(calm, busy)


def test_a_network_too_slow_to_set_a_free_clock_is_named():
    class Clock:
        seconds = 0.0

        def now(self):
            return self.seconds

    class Node:
        def __init__(self, round_trip_s):
            self.round_trip_s, self.facts, self.fault = round_trip_s, {}, None

        def drop(self, fault):
            self.fault = fault

    def ask(peers, command):
        clock.seconds += peers[0].round_trip_s
        return {
            peer: Reply(id=1, now=round((clock.seconds - peer.round_trip_s / 2 + 7) * RATE)) for peer in peers
        }

    clock, wireless, distant = Clock(), Node(0.18), Node(0.3)
    assert LabTime(RATE, clock, ask).set_roughly([wireless, distant]) == [wireless]
    assert wireless.offset == pytest.approx(6 * RATE, abs=1) and "0.15 s" in distant.fault.message


BENCH = load_config("virtual-lab", {"usrp.timeout_s": 30})


@pytest.fixture(scope="module")
def bench():
    with closing(open_ready_lab(BENCH)) as lab:
        yield lab


def link_over(lab, scheme, config=BENCH):
    config = load_config(config, {"uplink.scheme": scheme})
    parts, settings = link_parts(config), link_settings(config)
    clients = local_clients(config.network.clients, parts, settings)
    return Link(modem_over(lab, config, ranging_over(lab, config)), settings, LinkState(clients, parts))


@pytest.mark.parametrize("scheme", ["mrc", "mmse", "aligned"])
def test_the_virtual_lab_conforms(bench, scheme):
    assert [finding for finding in check_link(link_over(bench, scheme)) if not finding.passed] == []


def test_the_virtual_lab_is_within_a_decibel_of_the_waveform_backend(bench):
    """Both draw the same channels, so only noise and oscillators differ."""
    lab = summarise(run_trials(link_over(bench, "aligned"), 12, 13_610))
    simulated = measure_link(load_config(BENCH, {"backend": "sionna-waveform"}), 12, size=13_610)
    for key in ("uplink_nmse_db", "downlink_nmse_db"):
        assert lab[key] == pytest.approx(simulated[key], abs=1)
    assert bench.describe()["virtual"] is True


def test_free_running_radios_align_eight_clients_on_four_antennas():
    overrides = {"clock": "free", "network.clients": 8, "downlink.scheme": "ideal", "usrp.timeout_s": 30}
    figures = measure_link(load_config("virtual-lab", overrides), 15, size=13_610)
    assert np.median(figures["trial_nmse_db"]) < -27


@pytest.fixture(scope="module")
def ideal_accuracy(tmp_path_factory):
    ideal = {"backend": "sionna-waveform", "uplink.scheme": "ideal", "downlink.scheme": "ideal"}
    return run(load_config("virtual-lab", ideal), out=tmp_path_factory.mktemp("ideal")).metrics[-1][
        "test_accuracy"
    ]


@pytest.mark.parametrize("clock", ["shared", "free"])
def test_the_virtual_lab_trains_to_within_a_point_of_ideal_and_says_what_it_is(
    tmp_path, ideal_accuracy, clock
):
    trained = run(load_config("virtual-lab", {"clock": clock, "usrp.timeout_s": 30}), out=tmp_path)
    assert trained.metrics[-1]["test_accuracy"] >= ideal_accuracy - 0.01
    assert '"virtual": true' in (tmp_path / "manifest.json").read_text()
    assert "virtual" in (tmp_path / "report.html").read_text().replace("virtual-lab", "")


def test_offsets_between_radios_and_between_chains_are_absorbed():
    """Radios 100 ns apart and chains 200 ns apart, as labs report them, cost under 1 dB."""
    config = small({"downlink.scheme": "ideal", "impairments.timing_offset_samples": 0})

    def delayed(samples, delays_s):
        ramp = np.exp(-2j * np.pi * np.outer(delays_s, np.fft.fftfreq(samples.shape[1], 1 / RATE)))
        return np.fft.ifft(np.fft.fft(samples) * ramp).astype(np.complex64)

    def error_db():
        return to_db(
            np.mean([10 ** (0.1 * x) for x in summarise(run_trials(link, 6, 8000))["trial_nmse_db"]])
        )

    lab = open_ready_lab(config)
    medium, capture, emit = lab.medium, lab.medium.capture, lab.medium.emit
    with link_over(lab, "aligned", config) as link:
        plain = error_db()
        medium.capture = lambda *order: delayed(capture(*order), [0, 200e-9])
        medium.emit = lambda name, tick, x, gain: emit(
            name, tick, delayed(x, [100e-9 * (name == "ue1")]), gain
        )
        assert error_db() == pytest.approx(plain, abs=1)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


HOLD_A_LAB = """
import time
from contextlib import closing
from otafl_hw.build.backends import open_ready_lab
from tests.hardware.labs import send, small
with closing(open_ready_lab(small({"network.clients": 1}))) as lab:
    print(lab.nodes.folder, flush=True)
    while True:
        send(lab)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_node_outlives_its_lab_though_it_is_frozen(folder, monkeypatch, request, ending):
    monkeypatch.setenv("TMPDIR", str(folder))
    # The controller ignores SIGHUP, as under nohup, so that the kernel's own hang-up ends no node.
    command = [
        sys.executable,
        "-c",
        f"import signal; signal.signal(2, signal.default_int_handler); signal.signal(1, signal.SIG_IGN){HOLD_A_LAB}",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=request.config.rootpath, text=True, **pipes) as controller:
        try:
            assert controller.stdout.readline().startswith(str(folder))
            nodes, helpers = node_processes(controller.pid), psutil.Process(controller.pid).children()
            nodes[0].suspend()
            until(lambda: nodes[0].status() == psutil.STATUS_STOPPED)
        finally:
            controller.send_signal(ending)
    assert len(nodes) == 2
    try:
        until(lambda: not any(map(is_alive, helpers)))
    finally:
        for node in filter(is_alive, nodes):
            node.kill()
    assert ending == signal.SIGKILL or not list(folder.glob("otafl-*"))
