"""`otafl deploy`: what each folder holds, what it refuses, and a run from the folders."""

import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

import otafl_hw as ota
from otafl_hw.config.conditions import unused_settings
from otafl_hw.config.load import presets
from otafl_hw.deployment.folders import deploy
from otafl_hw.edge.client.settings import ClientFile, read_client_file
from otafl_hw.hardware.keys import key_pair, public_key
from otafl_hw.hardware.node_file import read_node_file
from otafl_hw.runs import notices

ROOT = Path(__file__).parents[2]
OTAFL = [sys.executable, "-m", "otafl_hw"]
EDGE = {"edge.enabled": True}


def at(**addresses):
    return {f"radios.{name}.address": f"tcp://{address}" for name, address in addresses.items()}


def typed(path, band="[]"):
    """As the operator fills it in."""
    text = path.read_text().replace('device: ""', "device: serial=1")
    path.write_text(text.replace("bands_hz: []", f"bands_hz: {band}"))
    return read_node_file(path)


def test_each_host_gets_its_files_and_only_its_own_secret(tmp_path):
    own = {"model.name": "mine:Net", "model.options": {"weights": "/srv/a: #b.pt"}, "edge.audit": True}
    shared = at(ap0="192.0.2.10:5601", ue0="192.0.2.10:5600", ue1="192.0.2.10:5603", ue2="Pi.example:5600")
    made = deploy("lab-b210", EDGE | own | shared | at(ue3="[2001:db8::1]:5600"), tmp_path / "lab", "~/a")
    assert made["host-192.0.2.10"] == ["ap0-node", "ue0-node", "ue0-client", "ue1-node", "ue1-client"]
    assert made.keys() == {"host-192.0.2.10", "host-192.0.2.11", "host-pi.example", "host-2001_db8__1"}
    config = ota.load_config(tmp_path / "lab/controller/lab.yaml")
    secrets, listening = list(tmp_path.rglob("*.key_secret")), []
    assert sorted(path.parts[-3] for path in secrets) == sorted(["controller", *made])
    assert len(set(map(key_pair, secrets))) == 5 and {path.stat().st_mode & 0o777 for path in secrets} == {
        0o600
    }
    for name, radio in config.radios.items():
        (path,) = tmp_path.rglob(f"{name}-node.yaml")
        with pytest.raises(ota.InputError, match="`device` must name the radio"):
            read_node_file(path)
        door = node = typed(path)
        assert node.limits.bands_hz == [] and node.limits.max_tx_gain_db == radio.tx_gain_db
        if name.startswith("ue"):
            door = read_client_file(path.with_name(f"{name}-client.yaml"))
            assert (door.node, door.parts, door.audit) == (node.listen, ["mine:Net"], False)
            assert door.paths == ["/srv/a: #b.pt"]
            assert list(map(public_key, node.allow)) == [key_pair(door.key)[0]]
        assert door.listen == radio.address.replace("Pi.example", "0.0.0.0")
        assert key_pair(door.key)[0] == public_key(radio.key)
        assert list(map(public_key, door.allow)) == [key_pair(config.usrp.key)[0]]
        listening += [(path.parent, each.rpartition(":")[2]) for each in {node.listen, door.listen}]
    assert len(set(listening)) == len(listening) == 10


@pytest.mark.parametrize("keys", [True, False])
def test_the_controllers_folder_is_the_same_experiment_wherever_it_goes(tmp_path, keys):
    text = presets()["lab-x310"].read_text()
    for name in () if keys else ("ap0", "ue0", "ue1"):
        text = text.replace(f"key: keys/{name}.key, ", "").replace("  key: keys/controller", "  #")
    (tmp_path / "base.yaml").write_text(text)
    (source := tmp_path / "mine.yaml").write_text("extends: base.yaml\ntraining: {rounds: 7}\n")
    deploy(str(source), {"seed": 3, "uplink.scheme": "mmse"}, tmp_path / "lab", "~")
    assert not list(tmp_path.rglob("*client*")) and (tmp_path / "base.yaml").read_text() == text
    (tmp_path / "base.yaml").unlink()
    moved = (tmp_path / "lab/controller").rename(tmp_path / "moved")
    config = ota.load_config(moved / "lab.yaml")
    same = {"name": "mine", "seed": 3, "uplink.scheme": "mmse", "training.rounds": 7}
    same |= {f"radios.{name}.key": moved / f"keys/{name}.key" for name in config.radios}
    assert config == ota.load_config("lab-x310", same | {"usrp.key": moved / "keys/controller.key_secret"})
    assert not [key for key in unused_settings(config) if key.startswith("channel")]


@pytest.mark.parametrize(
    ("source", "overrides", "checkout", "words"),
    [
        ("demo", {}, "~", "only `usrp`"),
        ("virtual-lab", {}, "~", "starts its own nodes"),
        ("lab-x310", at(ue0="0.0.0.0:5600"), "~", "at which the controller reaches"),
        ("lab-x310", at(ue0="localhost:5600", ue1="127.0.0.1:05600"), "~", "ue0 has the same host and port"),
        ("lab-x310", {"network.clients": 3}, "~", "the network needs ue2"),
        ("lab-x310", {"radios": 3}, "~", "radios"),
        ("lab-x310", EDGE | {"model.name": "__main__:Net"}, "~", "no code is sent"),
        ("lab-x310", {}, "/opt\nExecStartPre=/bin/false", "control character"),
        ("lab-x310", {}, "relative", "should begin with"),
    ],
)
def test_what_cannot_be_deployed_is_named_and_leaves_nothing(tmp_path, source, overrides, checkout, words):
    with pytest.raises(ota.InputError, match=words):
        deploy(source, overrides, tmp_path / "lab", checkout)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    deploy("lab-x310", {}, tmp_path / "lab", "~")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    with pytest.raises(ota.InputError, match="exists"):
        deploy("lab-x310", {}, tmp_path / "lab", "~")
    assert before and {path: path.read_bytes() for path in before} == before


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_finds_the_programs_under_an_odd_path(tmp_path):
    checkout = tmp_path / "100%h $HOME; ü #1"
    deploy("lab-x310", EDGE, tmp_path / "lab", str(checkout))
    verify = ["systemd-analyze", "verify", *tmp_path.glob("lab/host-192.0.2.11/*.service")]
    missing = subprocess.run(verify, capture_output=True, text=True, check=False).stderr
    for environment in (".venv", ".venv-node"):
        program = checkout / environment / "bin/otafl"
        assert str(program) in missing
        program.parent.mkdir(parents=True)
        program.touch(0o755)
    done = subprocess.run(verify, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "otafl" not in done.stderr


def test_the_example_client_file_is_valid_and_gives_no_update_away():
    file = read_client_file(ROOT / "examples/nodes/client.yaml")
    assert not file.audit and file.node == ClientFile().node


def admits_a_stranger(address):
    """Whether a node talks to a process without keys. The handshake tells, so nothing is timed."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            stranger.connect(address)
            event = recv_monitor_message(monitor)["event"]
            stranger.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_a_lab_runs_from_its_folders_once_the_band_is_typed_and_only_a_client_reaches_its_node():
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
            ports = [each.getsockname()[1] for each in (one, two)]
        lab = {"network.clients": 1, "network.aps": 1, "training.rounds": 1, "usrp.virtual_air": root / "air"}
        lab |= EDGE | at(ap0=f"127.0.0.1:{ports[0]}", ue0=f"127.0.0.1:{ports[1]}") | {"usrp.timeout_s": 30}
        lab |= {"data.name": "tests.runs.parts:blobs", "model.name": "torch.nn:Linear"}
        lab |= {"model.options": {"in_features": 4, "out_features": 3}}
        settings = [f"--set={key}={value}" for key, value in lab.items()]
        subprocess.run([*OTAFL, "deploy", "virtual-lab", "--out", root / "lab", *settings], check=True)
        folder, config = root / "lab/host-localhost", ota.load_config(root / "lab/controller/lab.yaml")
        for path in folder.glob("ue0-*.yaml"):  # this machine may have a use for the port
            path.write_text(path.read_text().replace("tcp://127.0.0.1:5601", f"ipc://{root}/inner"))

        def start(*names):
            processes = []
            for name in names:
                command = [*OTAFL, name.partition("-")[2], folder / f"{name}.yaml"]
                processes.append(
                    stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE))
                )
                stack.callback(processes[-1].terminate)
            assert all(each.stdout.readline().startswith(b"listening") for each in processes)
            return processes

        typed(folder / "ap0-node.yaml", "[[902e6, 928e6]]")
        node = start("ue0-node", "ue0-client", "ap0-node")[0]
        with pytest.raises(ota.LinkError, match=r"ue0 .* outside its limits.bands_hz \(none\)"):
            ota.run(config, root / "refused", report=False)
        assert '"burst"' not in (folder / "ue0-node.emissions.jsonl").read_text()
        node.terminate()
        node.wait()
        typed(folder / "ue0-node.yaml", "[[902e6, 928e6]]")
        start("ue0-node")
        run = ota.run(config, root / "run", report=False)
        assert not admits_a_stranger(f"ipc://{root}/inner")
    assert run.metrics[0]["client_status"] == ["sent"] and run.metrics[0]["estimated_nmse_db"] < -15
    assert "Not audited" in " ".join(notices.of_run(run.manifest, run.metrics))


def test_the_roles_of_one_device_get_one_node_one_client_and_one_key(tmp_path):
    shared = at(ue0="192.0.2.11:5600", ue1="192.0.2.11:5600") | {"radios.ue1.tx_gain_db": 7}
    channels = {"radios.ue0.channels": [0], "radios.ue1.channels": [1]}
    made = deploy("lab-x310", EDGE | shared | channels, tmp_path / "lab", "~/a")
    assert made == {"host-192.0.2.10": ["ap0-node"], "host-192.0.2.11": ["ue0-node", "ue0-client"]}
    radios = ota.load_config(tmp_path / "lab/controller/lab.yaml").radios
    assert radios["ue0"].key == radios["ue1"].key != radios["ap0"].key
    assert typed(tmp_path / "lab/host-192.0.2.11/ue0-node.yaml").limits.max_tx_gain_db == 7
    with pytest.raises(ota.InputError, match="starts its own nodes"):
        deploy("lab-one-b210", {}, tmp_path / "one", "~/a")
