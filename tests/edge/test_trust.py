"""What a client takes from a controller, and what is refused before a run."""

import sys

import pytest
import torch

import otafl_hw as ota
from otafl_hw.build import tasks
from otafl_hw.config.load import load_config
from otafl_hw.edge import agreement
from otafl_hw.edge import messages as m
from otafl_hw.edge.client.admission import admit
from otafl_hw.edge.client.settings import ClientFile, read_client_file
from phy.seams.air import Levels
from tests.edge import parts
from tests.edge.benches import ALLOWED, PARTS, SMALL


def setup_of(settings, sizes=((200,), 3)):
    """With every section, as a controller that ignores the protocol would send them."""
    told = load_config("virtual-lab", SMALL).model_dump(mode="json")
    for key, value in settings.items():
        section, _, name = key.partition(".")
        told[section][name] = value
    return m.Setup(run="0" * 16, index=1, settings=told, sizes=sizes, classes=(), levels=Levels(0, 0))


@pytest.mark.parametrize(
    "settings",
    [
        {key: "planted:part"}
        for key in (
            *(
                "data.name",
                "data.collate",
                "data.partition",
                "model.name",
                "training.algorithm",
                "training.loss",
            ),
            *("training.optimizer", "uplink.scheme", "downlink.scheme"),
        )
    ]
    + [{"uplink.codecs": [{"name": "planted:part"}]}, {"training.loss": "planted.part"}]
    + [
        {"uplink.codecs": [{"name": "planted.part"}]},
        {"training.loss": "planted"},
        {"data.collate": "planted"},
    ],
    ids=str,
)
def test_a_client_imports_only_what_its_file_lists(settings, tmp_path, monkeypatch, caplog):
    (tmp_path / "planted.py").write_text("def part(*arguments): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ota.InputError) as refusal:
        admit(ClientFile(parts=ALLOWED), setup_of(settings))
    assert "list it under `parts`" in str(refusal.value) or "module:name" in f"{refusal.value} {caplog.text}"
    assert "planted" not in sys.modules


def test_what_a_client_is_not_told_has_no_effect_on_it(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def part(*arguments): ...")
    monkeypatch.syspath_prepend(tmp_path)
    keys = ("training.scheduler", "training.on_round", "training.lr_schedule", "channel.model", "data.dir")
    admitted = admit(ClientFile(parts=ALLOWED), setup_of(dict.fromkeys(keys, "planted:part")))
    assert "planted" not in sys.modules
    assert admitted.config.data.dir is None and admitted.ready.size == 45


@pytest.mark.parametrize("text", ["/etc/hosts", "~", "..\\up", "pyproject.toml"])
def test_a_client_hands_its_parts_only_the_paths_that_its_file_lists(text):
    settings = {"training.algorithm": PARTS + "Troubled"}
    setup = setup_of(settings | {"training.algorithm_options": {"trouble": "none", "folder": [{"at": text}]}})
    with pytest.raises(ota.InputError, match=r"algorithm_options\.folder\.0\.at is .* list it under `paths`"):
        admit(ClientFile(parts=ALLOWED), setup)
    assert admit(ClientFile(parts=ALLOWED, paths=[text]), setup).method.algorithm.folder == [{"at": text}]


def test_why_its_own_data_failed_stays_on_the_host(caplog):
    data = {"name": PARTS + "from_file", "options": {"file": "patients.pt"}}
    with pytest.raises(ota.InputError, match="its own data cannot be loaded") as refusal:
        admit(ClientFile(data=data), setup_of({}))
    assert "patients" not in str(refusal.value) and "patients" in caplog.text


def test_its_own_columns_are_held_against_the_controllers(caplog):
    config = load_config("virtual-lab", SMALL | {"data.name": "python:object"})
    names = tasks.build_task(config, (None, parts.table())).test.names
    setup = m.Setup.model_validate_json(setup_of({}).model_copy(update={"names": names}).model_dump_json())
    assert admit(ClientFile(data={"name": PARTS + "table"}), setup).ready.size == 60
    with pytest.raises(ota.InputError, match="its own data cannot be loaded"):
        admit(ClientFile(data={"name": PARTS + "table", "options": {"flipped": True}}), setup)
    assert "columns in different orders" in caplog.text


def test_a_client_listens_on_loopback_unless_it_has_keys(tmp_path):
    path = tmp_path / "client.yaml"
    path.write_bytes(b"\xef\xbb\xbfdata: {dir: digits}\r\n")
    file = read_client_file(path)
    assert (file.listen, file.audit, file.parts) == ("tcp://127.0.0.1:5600", False, [])
    assert (file.data.dir, file.folder) == (tmp_path / "digits", tmp_path / "client.runs")
    for text, words in (
        ("listen: tcp://0.0.0.0:5600", "set `key`"),
        ("node: tcp://10.0.0.1:1", "on this host"),
    ):
        path.write_text(text)
        with pytest.raises(ota.InputError, match=words):
            read_client_file(path)


def test_another_model_or_other_code_is_named(tmp_path, monkeypatch):
    (tmp_path / "own_loss.py").write_text("from torch.nn.functional import cross_entropy")
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"model.name": PARTS + "wide", "training.loss": "own_loss:cross_entropy"}
    config, file = (
        load_config("virtual-lab", SMALL | settings),
        ClientFile(parts=[*ALLOWED, *settings.values()]),
    )
    task = tasks.build_task(config)
    ours = agreement.fingerprints(config, task.learner, False) | agreement.data_fingerprint(task.test)

    def difference():
        return agreement.difference(admit(file, setup_of(settings, None)).ready.shared, ours)

    assert difference() is None
    monkeypatch.setenv("OTAFL_TEST_HOST", "1")
    assert "`0.weight` differs from the controller's: torch.float32 [4, 200]" in difference()
    (tmp_path / "own_loss.py").write_text("from torch.nn.functional import nll_loss as cross_entropy")
    del sys.modules["own_loss"]  # as on a host that has another file
    assert difference().startswith("module own_loss differs")


@pytest.mark.parametrize(
    ("settings", "objects", "words"),
    [
        ({"uplink.scheme": "ideal"}, {}, "edge.audit"),
        ({"uplink.scheme": "digital"}, {}, "edge.audit"),
        ({"training.scheduler": PARTS + "Nosy"}, {}, "round.norms"),
        ({"downlink.scheme": PARTS + "Whole"}, {}, "`equalise`"),
        ({}, {"model": torch.nn.Linear(200, 3)}, "`model.name: module:name`"),
        ({}, {"codecs": [parts.Feedback()]}, "uplink.codecs.0.name"),
        ({}, {"data": parts.toy()}, "`data.name: module:name`"),
    ],
)
def test_what_hosts_cannot_do_is_refused_before_anything_starts(
    settings, objects, words, tmp_path, monkeypatch
):
    monkeypatch.setattr("otafl_hw.edge.control.opening.open_ready_lab", None)
    with pytest.raises(ota.InputError, match=words):
        ota.run(load_config("virtual-lab", SMALL | settings), tmp_path / "run", **objects)
    assert not list(tmp_path.glob("run/*"))


def test_the_controller_needs_only_a_published_sets_test_files(tmp_path):
    images, labels = (b"\0\0\x08" + bytes([n]) + (10).to_bytes(4) for n in (3, 1))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(images + (28).to_bytes(4) * 2 + bytes(range(245)) * 32)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(labels + bytes(range(10)))
    config = load_config("virtual-lab", {"data.name": "mnist", "data.dir": tmp_path, "edge.enabled": True})
    assert len(tasks.build_task(config).test) == 10


def test_a_scheme_that_reads_the_symbols_without_saying_so_is_refused_when_it_does(tmp_path):
    with pytest.raises(ota.InputError, match=r"edge\.audit"):
        ota.run(load_config("virtual-lab", SMALL | {"uplink.scheme": PARTS + "Peeking"}), tmp_path / "run")
