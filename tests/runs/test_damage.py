"""Stored files that were damaged are refused by name, and left as they are."""

import json
import shutil
from pathlib import Path

import pytest
from torch import nn

import otafl_hw as ota
from tests.runs.parts import tiny

STORED = Path(__file__).parents[1] / "stored" / "version-2"


def partly_frozen():
    return nn.Sequential(nn.Linear(4, 500).requires_grad_(False), nn.Linear(500, 3))


def train(folder, rounds):
    config = tiny(training__rounds=rounds, model__name="tests.runs.test_damage:partly_frozen")
    return ota.run(config, folder, resume=True, report=False)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sound"), 1).folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "run")


DAMAGE = {
    "zeroed end": lambda content: content[:-4096] + bytes(4096),
    "flipped bit": lambda content: content[:-999] + bytes([content[-999] ^ 1]) + content[-998:],
    "other type": lambda content: content.replace(b'"F32"', b'"I32"', 1),
}


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "base.safetensors"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_tensors_are_neither_resumed_nor_handed_out(folder, name, damage):
    (folder / name).write_bytes(DAMAGE[damage]((folder / name).read_bytes()))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for use in (lambda: train(folder, 2), ota.load_run(folder).state_dict):
        with pytest.raises(ota.InputError, match=f"{name} is damaged"):
            use()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def put(path, key, value):
    *sections, last = key.split(".")
    entry = record = json.loads(path.read_text())
    for section in sections:
        entry = entry[section]
    entry[last] = value
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("value", [None, 0.5, [None]])
@pytest.mark.parametrize(
    "key", ["fingerprint", "config", "task", "link", "status", "changes", "threads", "config.training.rounds"]
)
def test_a_manifests_entry_of_the_wrong_type_is_named(folder, key, value):
    put(folder / "manifest.json", key, value)
    for use in (lambda: train(folder, 2), lambda: ota.report([folder]), lambda: ota.load_results(folder)):
        with pytest.raises(ota.InputError, match=rf"manifest\.json: {key}"):
            use()


def test_a_manifest_that_lost_its_fingerprint_does_not_pass_for_version_1(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"fingerprint"', '"fingerprinu"'))
    with pytest.raises(ota.InputError, match="fingerprint: it is missing"):
        train(folder, 2)


@pytest.mark.parametrize("key", ["runs", "fingerprints", "cautions", "figures", "tables"])
def test_a_studys_entry_of_the_wrong_type_is_named(tmp_path, key):
    study = shutil.copytree(STORED / "study", tmp_path / "study")
    put(study / "study.json", key, None)
    with pytest.raises(ota.InputError, match=rf"study\.json: {key}"):
        ota.load_results(study)
