import pickle
from pathlib import Path

import pytest

from otafl_hw.config.conditions import unused_settings
from otafl_hw.config.load import dump_config, load_config, presets
from otafl_hw.config.schema import Config

STORED = Path(__file__).parents[1] / "stored" / "format-1" / "config.yaml"


@pytest.mark.parametrize(
    ("preset", "overrides", "remedy"),
    [
        ("demo", {"training.participants": 5}, "training.scheduler"),
        ("demo", {"data.concentration": 0.5}, "data.partition: dirichlet"),
        ("demo", {"beams.design": "random"}, "uplink.scheme: aligned"),
        ("demo", {"channel.delay_spread_s": 1e-6}, "channel.model: tdl"),
        ("demo", {"uplink.alpha": 1, "uplink.power_dbm": 0}, "uplink.alpha"),
        ("demo", {"impairments.iq_gain_db": 1}, "backend"),
        ("demo", {"radios.ue0.tx_gain_db": 1}, "backend: usrp"),
        ("virtual-lab", {"uplink.power_dbm": 0}, "channel.snr_db"),
        ("virtual-lab", {"radios.ue4.tx_gain_db": 0}, "network.clients"),
        ("lab-b210", {"channel.snr_db": 3}, "usrp.virtual"),
    ],
)
def test_a_setting_without_effect_is_named_with_its_remedy(preset, overrides, remedy):
    ((key, reason),) = unused_settings(load_config(preset, overrides)).items()
    assert key == list(overrides)[-1] and remedy in reason


@pytest.mark.parametrize("name", presets())
def test_what_a_preset_sets_is_not_named(name):
    assert unused_settings(load_config(name)) == {}
    assert unused_settings(load_config(name, {"uplink.scheme": "ideal", "downlink.scheme": "ideal"})) == {}


@pytest.mark.parametrize("virtual", [False, True])
def test_a_copied_lab_file_is_quiet_on_radios_and_in_rehearsal(virtual, tmp_path):
    (tmp_path / "lab.yaml").write_text(presets()["lab-x310"].read_text())
    assert unused_settings(load_config(tmp_path / "lab.yaml", {"usrp.virtual": virtual})) == {}


def test_the_users_files_count_through_extends_reloading_and_pickling(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: virtual-lab\nusrp: {lead_time_s: 0.05}")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nbackend: sionna\nnetwork: {pilots: null}")
    config = pickle.loads(pickle.dumps(load_config(tmp_path / "b.yaml")))
    assert list(unused_settings(load_config(config, {"clock": "shared"}))) == ["clock", "usrp.lead_time_s"]


def test_of_a_stored_config_only_what_left_its_default_is_named(tmp_path):
    config = load_config("demo", {"data.concentration": 0.1})
    (tmp_path / "config.yaml").write_text(dump_config(config))
    for again in (load_config(tmp_path / "config.yaml"), Config.model_validate(config.model_dump())):
        assert again == config and list(unused_settings(again)) == ["data.concentration"]
    assert unused_settings(load_config(STORED)) == {}
    assert list(unused_settings(load_config(STORED, {"channel.tdl_profile": "A"}))) == ["channel.tdl_profile"]


def test_a_run_that_was_stored_with_an_unread_folder_still_loads(tmp_path):
    (tmp_path / "config.yaml").write_text(STORED.read_text().replace("dir: null", "dir: /digits", 1))
    config = load_config(load_config(tmp_path / "config.yaml"))
    assert config.data.dir == Path("/digits") and list(unused_settings(config)) == ["data.dir"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"channel.model": "mine:Channel", "channel.delay_spread_s": 0, "ofdm.carrier_hz": 2e9},
        {"uplink.scheme": "mine:Scheme", "beams.design": "random", "network.pilots": 3},
        {"downlink.scheme": "mine:Downlink", "beams.design": "random", "downlink.power_dbm": 3},
        {"training.scheduler": "mine:Scheduler", "training.participants": 3},
    ],
)
def test_what_a_users_part_may_read_is_not_named(overrides):
    assert unused_settings(load_config("demo", overrides)) == {}


def test_training_keys_are_unused_only_in_a_link_measurement():
    config = load_config("demo", {"training.rounds": 3, "data.partition": "dirichlet"})
    assert unused_settings(config) == {} and list(unused_settings(config, trains=False)) == [
        "training.rounds"
    ]
