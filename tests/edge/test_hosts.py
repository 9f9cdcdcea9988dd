"""What a client's host keeps to itself, and which states and data it refuses to go on from."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import zmq

import otafl_hw as ota
from otafl_hw.hardware import wire
from otafl_hw.hardware.control.peer import NodeCall
from tests.edge import parts
from tests.edge.benches import PARTS, SMALL, Bench, check_residuals

FEEDBACK = {"uplink.codecs": [{"name": PARTS + "Feedback"}]}
PRIVATE = {"uplink.codecs": ["private"]}
QUOTING = {"training.algorithm": PARTS + "Quoting", "training.rounds": 2}
STORED = Path(__file__).parents[1] / "stored" / "version-2"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """Its clients round `parts.frozen` differently from this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTAFL_TEST_HOST", "1")
        bench = Bench(tmp_path_factory.mktemp("hosts"))
    with bench:
        yield bench


def rounds(count):
    return {"training.rounds": count}


def swapped(bench):
    radios = bench.config.radios
    return {"radios.ue0.address": radios["ue1"].address, "radios.ue1.address": radios["ue0"].address}


def states(bench, name, run):
    return bench.folder / name / run.manifest["edge"]["run"]


def stored_text(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir() if path.is_file())


def test_two_clients_with_one_folder_each_find_their_own_residual(bench):
    (bench.folder / "ue0").mkdir(exist_ok=True)
    shutil.rmtree(bench.folder / "ue1", ignore_errors=True)
    (bench.folder / "ue1").symlink_to("ue0")
    try:
        run = bench.run(FEEDBACK | rounds(3), bench.run(FEEDBACK | rounds(2)).folder, resume=True)
    finally:
        (bench.folder / "ue1").unlink()
    assert run.column("participants") == [[0, 1]] * 3
    check_residuals(run.metrics)


def test_swapped_addresses_are_refused_on_resume_and_nothing_is_lost(bench):
    run = bench.run(FEEDBACK | rounds(1))
    with pytest.raises(ota.InputError, match=r"2 of 2 clients(?s:.*)another client's state.*swapped"):
        bench.run(FEEDBACK | rounds(2) | swapped(bench), run.folder, resume=True)
    check_residuals(bench.run(FEEDBACK | rounds(2), run.folder, resume=True).metrics)


def test_swapped_states_of_format_version_2_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    monkeypatch.syspath_prepend(tmp_path / "project")
    for old, new in (("ue0", "spare"), ("ue1", "ue0"), ("spare", "ue1")):
        Path("edge/clients", old).rename(Path("edge/clients", new))
    with pytest.raises(ota.InputError, match="another client's state"):
        ota.run(ota.load_config("edge/config.yaml", rounds(2)), "edge", resume=True, report=False)
    del sys.modules["stored_parts_2"]


def test_a_copy_of_a_run_is_refused_once_the_original_has_gone_on(bench, tmp_path):
    original = bench.run(FEEDBACK | rounds(1)).folder
    copy = shutil.copytree(original, tmp_path / "copy")
    bench.run(FEEDBACK | rounds(2), original, resume=True)
    with pytest.raises(ota.InputError, match="another copy of this run's folder"):
        bench.run(FEEDBACK | rounds(2), copy, resume=True)
    run = bench.run(FEEDBACK | rounds(3), original, resume=True)
    assert run.column("participants") == [[0, 1]] * 3
    check_residuals(run.metrics)


def test_a_clients_folder_is_its_users_alone_when_it_records(bench):
    run = bench.run(rounds(1) | {"record": True})
    folder = states(bench, "ue0", run)
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o755)  # as format version 2 left it
    bench.run(rounds(2) | {"record": True}, run.folder, resume=True)
    assert folder.stat().st_mode & 0o077 == 0


def test_an_errors_text_leaves_the_host_only_under_an_audit(bench):
    run = bench.run(QUOTING)
    assert run.metrics[1]["participants"] == [0] and "log says why" in run.metrics[1]["client_status"][1]
    assert b"Jane Doe" not in stored_text(run.folder)
    assert "Jane Doe" in (bench.nodes.folder / "ue1-client.err").read_text()
    assert "Jane Doe" in bench.run(QUOTING | {"edge.audit": True}).metrics[1]["client_status"][1]


def test_a_virtual_lab_keeps_its_clients_errors_in_their_folders(tmp_path):
    run = ota.run(ota.load_config("virtual-lab", SMALL | QUOTING), tmp_path / "run", report=False)
    assert "Jane Doe" in (run.folder / "clients/ue1/errors.log").read_text()


def test_a_path_as_a_mappings_key_must_be_listed(bench, tmp_path):
    (secret := tmp_path / "secret").touch()
    settings = {"data.name": PARTS + "cells", "data.options": {"files": {str(secret): 1}}}
    with pytest.raises(ota.InputError, match=r"key 1 of data\.options\.files is .* list it under `paths`"):
        bench.run(settings)


def test_a_frozen_layer_that_a_host_rounds_differently_gets_advice_that_works(bench):
    with pytest.raises(ota.InputError, match=r"`0\.weight` differs.*another processor.*Save them to a file"):
        bench.run({"model.name": PARTS + "frozen"})
    torch.save(parts.frozen()[0].state_dict(), bench.folder / "frozen.pt")
    options = {"file": str(bench.folder / "frozen.pt")}
    run = bench.run(rounds(1) | {"model.name": PARTS + "frozen", "model.options": options})
    assert run.metrics[0]["participants"] == [0, 1]


def test_after_a_run_a_hosted_order_gets_nothing_of_its_update(bench, monkeypatch):
    sent, send = [], NodeCall.send

    def noting(call):
        if call.peer.name == "ue0":
            sent.append(call._frames)
        send(call)

    monkeypatch.setattr(NodeCall, "send", noting)
    bench.run(rounds(1) | {"record": True, "edge.audit": True})
    frames = [each for each in sent if wire.is_hosted(each)][-1]
    order = wire.decode_hosted(wire.Request, frames)[0]
    assert order.command.op == "send" and b"piece" in frames[1]
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(bench.nodes.addresses["ue0"])

        def ask(number, session, command, *rest):
            header, empty = wire.encode(wire.Request(id=number, session=session, command=command))
            socket.send_multipart([header, *(rest or [empty])])
            return wire.decode(wire.Reply, socket.recv_multipart()[:2])[0]

        replies = [ask(1, order.session, order.command, *frames[1:])]
        session = ask(2, "", wire.Claim(controller="another")).session
        replies.append(ask(3, session, order.command, *frames[1:]))
        ask(4, session, wire.Release())
    assert [each.fault.kind for each in replies] == ["no_run"] * 2


def test_a_controller_that_claims_a_restarted_node_again_keeps_its_client(bench):
    def restart(record):
        if record["round"] == 1:
            bench.restart("ue1")

    run = bench.run(rounds(2) | {"downlink.full_model_every": 9}, on_round=restart)
    assert run.column("participants") == [[0, 1]] * 2
    assert not [note for note in run.metrics[1]["notes"] if "whole model" in note]


@pytest.fixture
def own_data(bench):
    """Restarts client 1 with this `data` in its file, until the test ends."""
    yield lambda **data: bench.restart("ue1-client", data=data)
    bench.restart("ue1-client", data={})


def test_a_bad_cell_of_a_hosts_own_table_stays_there_even_under_an_audit(bench, own_data):
    own_data(options={"cell": "Jane Doe"})
    for audit in (False, True):
        with pytest.raises(ota.InputError, match="its data cannot be loaded") as refusal:
            bench.run({"data.name": PARTS + "cells", "edge.audit": audit})
        assert "Jane" not in str(refusal.value)


def test_under_a_concealing_codec_a_client_notices_other_data_itself(bench, own_data, tmp_path):
    def save(shift):
        inputs, targets = parts.points(30, 0)
        torch.save({"inputs": inputs + shift, "targets": targets}, tmp_path / "own.pt")

    def resume(count):
        return bench.run(PRIVATE | rounds(count), run.folder, resume=True)

    own_data(name=PARTS + "from_file", options={"file": str(tmp_path / "own.pt")})
    save(0)
    run = bench.run(PRIVATE | rounds(1))
    save(1)
    with pytest.raises(ota.InputError, match=r"ue1 +its data has changed"):
        resume(2)
    save(0)
    assert resume(2).column("participants") == [[0, 1]] * 2
    shutil.rmtree(states(bench, "ue1", run))
    with pytest.raises(ota.InputError, match=r"ue1 .*cannot tell whether its data has changed"):
        resume(3)
