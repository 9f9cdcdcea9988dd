"""The virtual lab with its nodes on UHD's real types, and on real GNU Radio flowgraphs."""

import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import zmq

from otafl_hw import LinkError, check_conformance, load_config
from otafl_hw.build.backends import open_ready_lab
from tests.hardware.labs import burst, fit, flat, kinds, send, until
from tests.hardware.rig import Rig

ROOT = Path(__file__).parents[2]
LIGHT = ROOT / ".venv-light" / "bin"
RADIO = {"usrp.virtual_environment": ROOT / ".venv-radio", "usrp.timeout_s": 60}

BLOCKS = """
import numpy, time
from gnuradio import blocks, gr
class Stalls(gr.sync_block):
    def __init__(self):
        super().__init__("stalls", [numpy.complex64], [numpy.complex64])
    def start(self):
        time.sleep(1e6)
def halve():
    return blocks.multiply_const_cc(0.5)
def turn():
    return blocks.multiply_const_cc(1j)
def hoard():
    return blocks.keep_one_in_n(8, 2)
"""


@pytest.mark.parametrize(
    "drivers",
    [
        {"usrp.driver": "uhd"},
        {"usrp.driver": "gnuradio"},
        {"radios.ap1.driver": "gnuradio", "radios.ue0.driver": "gnuradio"},
    ],
    ids=["uhd", "gnuradio", "both"],
)
def test_the_lab_conforms(drivers):
    findings = check_conformance(load_config("virtual-lab", RADIO | drivers))
    assert findings and [finding for finding in findings if not finding.passed] == []


def test_a_users_blocks_are_in_the_path_and_the_tap_shows_the_capture():
    with Rig(flat(RADIO | {"usrp.driver": "gnuradio", "network.clients": 1})) as rig:
        nodes = rig.nodes
        (nodes.folder / "mine.py").write_text(BLOCKS)
        tap = f"ipc://{nodes.folder}/tap"
        with (
            closing(open_ready_lab(rig.config)) as lab,
            zmq.Context() as context,
            context.socket(zmq.SUB) as watcher,
        ):
            plain = fit(send(lab)[0]["ap0"], burst())[0]
            rig.restart("ue0", gnuradio={"tx_block": "mine:halve"})
            rig.restart("ap0", gnuradio={"rx_block": "mine:turn", "rx_tap": tap})
            assert lab.recover() == {"ap0", "ue0"}
            watcher.subscribe(b"")
            watcher.connect(tap)
            until(lambda: send(lab) and watcher.poll(100))
            capture = send(lab)[0]["ap0"]
            assert fit(capture, burst())[0] == pytest.approx(0.5j * plain, rel=0.01)
            tapped = []
            while watcher.poll(1000):
                tapped.append(np.frombuffer(watcher.recv(), np.complex64))
            padding = 100
            step = 1 / 32767  # the capture has come by cable, in 16 bits
            assert abs(np.concatenate(tapped)[-capture.shape[1] - padding : -padding]) == pytest.approx(
                abs(capture[0]), abs=step
            )
            rig.restart("ue0", gnuradio={"tx_block": "mine:hoard"})
            lab.recover()
            assert kinds(send(lab)[1]) == {"ue0": "device"}


def test_a_flowgraph_that_cannot_start_is_a_fault_and_the_node_still_stops():
    with Rig(flat(RADIO | {"usrp.driver": "gnuradio", "network.clients": 1})) as rig:
        nodes = rig.nodes
        (nodes.folder / "mine.py").write_text(BLOCKS)
        rig.restart("ap0", device="master_clock_rate=32e6")
        rig.restart("ue0", gnuradio={"rx_block": "mine:Stalls"})
        with pytest.raises(LinkError, match=r"ap0 .*30\.72 MHz.*\n.*ue0 .*did not start"):
            open_ready_lab(rig.config)
        for process in nodes.processes.values():
            process.terminate()
            process.wait(60)


def test_under_python_3_10_the_other_commands_say_what_they_need(tmp_path):
    def otafl(*arguments):
        return subprocess.run([LIGHT / "otafl", *arguments], cwd=tmp_path, capture_output=True, text=True)

    assert otafl("--version").stdout.startswith("otafl ") and "node" in otafl("--help").stdout
    assert otafl("keys", "ue0").returncode == 0 and (tmp_path / "keys" / "ue0.key").exists()
    for command in ("run", "client"):
        refused = otafl(command, "any.yaml")
        (line,) = refused.stderr.splitlines()
        assert refused.returncode == 2 and "needs Python 3.11 or newer, and this is 3.10." in line


def test_every_module_of_a_node_imports_under_python_3_10():
    folder = ROOT / "otafl_hw" / "hardware" / "node"
    modules = [path.stem for path in folder.glob("*.py") if "from gnuradio" not in path.read_text()]
    script = "; ".join(f"import otafl_hw.hardware.node.{name}" for name in modules)
    subprocess.run([LIGHT / "python", "-c", script], check=True)


def test_a_node_runs_from_the_light_install():
    python = LIGHT / "python"
    listed = subprocess.run([python, "-m", "pip", "list"], capture_output=True, text=True, check=True).stdout
    assert "otafl" in listed and not any(name in listed for name in ("torch", "sionna", "scipy"))
    with Rig(flat({"network.clients": 1})) as rig:
        rig.nodes.stop("ap0")
        command = [python.with_name("otafl"), "node", rig.nodes.folder / "ap0.yaml"]
        with subprocess.Popen(command) as node:
            try:
                with closing(open_ready_lab(rig.config)) as lab:
                    assert fit(send(lab)[0]["ap0"], burst())[1] < 1e-4
                    numpy = lab.describe()["radios"]["ap0"]["numpy"]
                    assert numpy.startswith("1.24")
            finally:
                node.terminate()
