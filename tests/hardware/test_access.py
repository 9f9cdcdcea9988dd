"""Who may reach a node: node files, keys, and a lab across network namespaces."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import zmq

from otafl_hw import InputError, LinkError, load_config
from otafl_hw.build.backends import open_ready_lab
from otafl_hw.config.load import dump_config
from otafl_hw.hardware import wire
from otafl_hw.hardware.keys import key_pair, make_keys, public_key
from otafl_hw.hardware.node_file import read_node_file
from otafl_hw.storage.reading import write_yaml
from tests.hardware.labs import send, small

OTAFL = [sys.executable, "-m", "otafl_hw"]
ROOT = Path(__file__).parents[2]


def node_file(folder, name, **keys):
    data = {
        "virtual": {"air": "air", "name": name},
        "limits": {"bands_hz": [[902e6, 928e6]], "max_tx_gain_db": 50},
    }
    (folder / f"{name}.yaml").write_text(write_yaml(data | keys))
    return folder / f"{name}.yaml"


def curve(name):
    return {"key": f"keys/{name}.key_secret", "allow": ["keys/controller.key"]}


@contextmanager
def node(path, prefix=()):
    with subprocess.Popen([*prefix, *OTAFL, "node", path], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("listening")
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0


def test_keys_are_private_and_never_replaced(tmp_path):
    ((public, secret),) = make_keys(["ap0", "ap0"], tmp_path / "keys")
    assert secret.stat().st_mode & 0o077 == 0 and key_pair(secret)[0] == public_key(public)
    before = secret.read_bytes()
    with pytest.raises(InputError, match="exist already"):
        make_keys(["ue0", "ap0"], tmp_path / "keys")
    assert secret.read_bytes() == before and not (tmp_path / "keys" / "ue0.key").exists()
    secret.write_bytes(b"\xef\xbb\xbf" + before.replace(b"\n", b"\r\n"))
    assert key_pair(secret)[0] == public_key(public)


def test_what_is_no_key_is_named(tmp_path):
    ((public, _),) = make_keys(["a"], tmp_path)
    (tmp_path / "short.key").write_text('curve\n    public-key = "abc"\n')
    for path, words in (
        (public, "only a public"),
        (tmp_path / "short.key", "not a key"),
        (tmp_path, "key file"),
    ):
        with pytest.raises(InputError, match=words):
            key_pair(path)
    with pytest.raises(InputError, match="cannot name a key"):
        make_keys(["../up"], tmp_path)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"listen": "tcp://0.0.0.0:5600"}, "set `key` and `allow`"),
        ({"listen": "tcp://*:5600"}, "set `key` and `allow`"),
        ({"listen": "tcp://127.0.0.1.example.org:5600"}, "set `key` and `allow`"),
        ({"listen": "tcp://0.0.0.0:5600", "key": "a.key_secret"}, "go together"),
        ({"virtual": None}, "must name the radio"),
        ({"gnuradio": {"rx_tap": "tcp://0.0.0.0:5700"}}, "not encrypted"),
        ({"limits": {"bands_hz": [[928e6, 902e6]]}}, "lowest, highest"),
        ({"limits": {"max_ahead_s": 30}}, "outlive the lease"),
    ],
)
def test_an_unsafe_node_file_is_refused(tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        read_node_file(node_file(tmp_path, "ue0", **keys))


def test_the_templates_are_valid_and_cannot_transmit_as_shipped():
    for name in ("lab-b210", "lab-x310", "lab-gpsdo"):
        assert not load_config(name).usrp.virtual and load_config(name, {"usrp.virtual": True})
    files = [read_node_file(path) for path in (ROOT / "examples" / "nodes").glob("?[23]10.yaml")]
    assert files and not any(file.limits.bands_hz for file in files)


def test_the_node_imports_no_virtual_device_and_nothing_heavy():
    program = "import sys, otafl_hw.hardware.node.server; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"otafl_hw.virtual_lab", "otafl_hw.config", "torch", "scipy"} & set(loaded.split())


def test_a_node_answers_garbage_on_its_socket_and_keeps_its_address(folder):
    address = f"ipc://{folder}/ue0"
    path = node_file(folder, "ue0", listen=address)
    with node(path), zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        second = subprocess.run([*OTAFL, "node", path], capture_output=True, text=True, timeout=60)
        assert second.returncode == 2 and "in use" in second.stderr
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(address)
        replies = []
        for frames in (
            [b""],
            [b"\x80\x04", b"x"],
            wire.encode(wire.Request(id=1, command=wire.Claim(controller="a"))),
        ):
            socket.send_multipart(frames)
            replies.append(wire.decode(wire.Reply, socket.recv_multipart())[0])
    assert [reply.fault and reply.fault.kind for reply in replies] == ["malformed", "malformed", None]


def test_curve_admits_only_listed_controllers(folder):
    make_keys(["controller", "stranger", "ap0", "ue0"], folder / "keys")
    names, keys = ("ap0", "ue0"), folder / "keys"
    radios = {name: {"address": f"ipc://{folder}/{name}", "key": keys / f"{name}.key"} for name in names}
    lab = {"usrp.virtual_air": folder / "air", "usrp.key": keys / "controller.key_secret", "radios": radios}
    config = small(lab | {"network.clients": 1})
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(node(node_file(folder, name, listen=radios[name]["address"], **curve(name))))
        for overrides, words in (
            ({"usrp.key": keys / "stranger.key_secret"}, "ue0 +its node refused this controller's key"),
            (
                {"radios.ue0.key": keys / "ap0.key", "radios.ap0.key": None},
                "2 of 2(?s:.*)must be its public key",
            ),
        ):
            with pytest.raises(LinkError, match=words):
                open_ready_lab(load_config(config, overrides | {"usrp.timeout_s": 0.5}))
        assert (folder / "ue0.emissions.jsonl").read_text() == ""
        air = open_ready_lab(config)
        stack.callback(air.close)
        assert send(air)[1] == {}


@pytest.fixture
def namespaces():
    """One for the controller, and one for each of three nodes at the end of a cable from it."""
    tag = f"otafl{secrets.token_hex(3)}"
    names = [f"{tag}-{index}" for index in range(4)]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("network namespaces cannot be made: they need root and iproute2")
    with ExitStack() as stack:
        stack.callback(ip, f"netns delete {names[0]}")
        for index, name in enumerate(names[1:], 1):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add to{index} type veth peer name back netns {name}")
            for space, device, host in ((names[0], f"to{index}", 1), (name, "back", 2)):
                ip(f"-n {space} address add 10.77.{index}.{host}/24 dev {device}")
                ip(f"-n {space} link set {device} up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_a_lab_runs_over_curve_with_its_nodes_started_by_hand_in_namespaces(folder, namespaces):
    names = ["ap0", "ue0", "ue1"]
    subprocess.run([*OTAFL, "keys", "controller", *names], cwd=folder, check=True, capture_output=True)
    radios = {
        name: {"address": f"tcp://10.77.{index}.2:5600", "key": folder / "keys" / f"{name}.key"}
        for index, name in enumerate(names, 1)
    }
    usrp = {"virtual_air": folder / "air", "key": folder / "keys" / "controller.key_secret"}
    (folder / "lab.yaml").write_text(
        dump_config(small({"usrp": usrp, "radios": radios, "usrp.timeout_s": 30}))
    )
    with ExitStack() as stack:
        for name, inside in zip(names, namespaces[1:], strict=True):
            stack.enter_context(
                node(node_file(folder, name, listen="tcp://0.0.0.0:5600", **curve(name)), inside)
            )
        command = [*namespaces[0], *OTAFL, "link", os.fspath(folder / "lab.yaml"), "--trials", "2", "--json"]
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout)
    assert figures["uplink_nmse_db"] < -20
    assert figures["link"]["radios"]["ue1"]["address"] == "tcp://10.77.3.2:5600"


@pytest.mark.parametrize("line", ["log: ~no-such-user/log", "virtual: {air: ~no-such-user/air, name: ue0}"])
def test_a_path_in_the_home_of_no_user_is_named(line, tmp_path):
    (path := tmp_path / "node.yaml").write_text(f"device: serial=0\n{line}\n")
    with pytest.raises(InputError, match=r"~no-such-user/\w+ begins with `~NAME`"):
        read_node_file(path)
