"""The checks that all commands share: whether a config can run, and whether it is the same experiment."""

import pytest

import otafl_hw as ota
from otafl_hw import identity, validation
from otafl_hw.recordings.files import may_continue
from otafl_hw.validation import check_config

TRAINING = ["run", "resume", "check simulation", "check lab", "sweep training"]


@pytest.mark.parametrize("purpose", [*TRAINING, "deploy"])
def test_every_command_refuses_a_part_that_edge_clients_cannot_import(purpose):
    config = ota.load_config("virtual-lab", {"edge.enabled": True, "model.name": "__main__:Net"})
    with pytest.raises(ota.InputError, match=r"model\.name: with edge\.enabled"):
        check_config(config, purpose)


@pytest.mark.parametrize("purpose", TRAINING)
def test_a_missing_device_is_refused_before_any_data_is_read(purpose, tmp_path):
    config = ota.load_config("demo", {"device": "cuda:99", "data.name": "mnist", "data.dir": tmp_path})
    with pytest.raises(ota.InputError, match="torch finds no cuda:99"):
        check_config(config, purpose)


def test_a_studys_cases_build_a_shared_task_once(monkeypatch):
    built, known = [], {}
    monkeypatch.setattr(validation, "payload_shapes", lambda config: built.append(config) or [(100,)])
    for overrides in ({}, {"uplink.scheme": "mmse"}, {"model.name": "linear"}):
        check_config(ota.load_config("demo", overrides), "sweep link", known_tasks=known)
    assert [config.model.name for config in built] == ["cnn-small", "linear"]


def test_differences_are_essential_or_operational_unless_ignored():
    old = {"name": "a", "seed": 1, "faults": {"retries": 1}, "uplink": {"options": {"table": "here.npy"}}}
    new = {"name": "b", "seed": 2, "faults": {"retries": 2}, "uplink": {"options": {"table": "moved.npy"}}}
    used = {"content of uplink.options.table": "1", "module mine": "1"}
    found = identity.compare(old, new, used, used | {"module mine": "2"}, ignoring=["faults", "see"])
    assert found.essential == ["seed was 1, and is now 2", "module mine: changed"]
    assert found.operational == ["name was 'a', and is now 'b'"]


@pytest.mark.parametrize(
    ("config", "allowed"),
    [
        ({"faults": {"retries": 5}}, True),
        ({"uplink": {"scheme": "python:object"}}, True),
        ({"uplink": {"scheme": "mrc", "codecs": [{"name": "sign"}]}}, True),  # the recording has no such key
        ({"uplink": {"scheme": "mmse"}}, False),
        ({"seed": 2}, False),
    ],
)
def test_a_link_adds_only_to_a_recording_of_the_same_experiment(config, allowed):
    stored = {"seed": 1, "uplink": {"scheme": "mrc"}, "faults": {"retries": 1}}
    earlier = {"format_version": 1, "virtual": True, "linear": True, "config": stored}
    index = earlier | {"format_version": 2, "config": stored | config}
    assert may_continue(index, earlier) == allowed
    assert not may_continue(index | {"linear": False}, earlier) and not may_continue(index, {})
