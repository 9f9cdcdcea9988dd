"""The conditions under which a config key has an effect, tested against the results of real runs."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.config.conditions import CONDITIONS, unmet_condition
from otafl_hw.config.keys import by_key, defaults
from otafl_hw.config.load import load_case
from otafl_hw.hardware.settings import Radio
from phy.schemes import SCHEMES

STORED = Path(__file__).parents[1] / "stored" / "format-1"
KEYS = [key for key in defaults() if key != "name"] + [f"radios.ue0.{key}" for key in Radio.model_fields]
OTHER = by_key(
    {
        "seed": 5,
        "clock": "gpsdo",
        "tensorboard": True,
        "data": {
            **{"dir": "elsewhere", "partition": "dirichlet", "shards_per_client": 3, "concentration": 9},
            **{"train_samples": 50, "test_samples": 9, "augment": True},
        },
        "training": {
            **{"rounds": 3, "local_steps": 2, "batch_size": 3, "learning_rate": 0.01, "participants": 1},
            **{"evaluate_every": 2, "precision": "bfloat16", "local_epochs": 2, "clip_norm": 0.01},
            **{"optimizer": "adam", "optimizer_options": {"weight_decay": 0.1}, "keep_optimizer_state": True},
            **{"lr_schedule_options": {"gamma": 0.5}, "server_optimizer_options": {"lr": 2}},
            **{
                "algorithm": "scaffold",
                "until": {"test_accuracy": 0.01},
                "loss_options": {"label_smoothing": 0.1},
            },
        },
        "model": {"norm": "batch"},
        "network": {
            **{"aps": 3, "antennas": 3, "pilots": 2, "side_m": 900, "wrap": False, "ap_layout": "grid"},
            **{"ring_m": [20, 40], "client_positions_m": [[1, 2], [30, 4], [5, 60]], "height_m": 30},
            **{"ap_positions_m": [[9, 9], [70, 70]], "gain_at_1m_db": -30, "path_loss_exponent": 3},
            "control_bits_per_symbol": 2,
            **{"shadowing_db": 2, "client_gain_db": [-70, -60], "angular_spread_deg": 5, "file": "other.npz"},
            **{"association": "all", "threshold_db": -1, "variable": "correlation", "level_db": -3},
            "client_radios": 2,
            "axes": ["clients", "aps", "antennas", "antennas"],
        },
        "channel": {
            **{"tap_delays_samples": [0, 1.5, 3], "tap_powers_db": [0, 0, 0], "tdl_profile": "B"},
            **{"delay_spread_s": 3e-7, "speed_m_s": 1, "static": True, "reciprocal": True, "snr_db": 20},
            **{"coherence_tones": 2, "coherence_symbols": 2, "shortcuts": False, "round_interval_s": 0.1},
            **{"variable": "H", "axes": ["clients"], "level_db": -3, "frequencies_hz": "f", "delays_s": "t"},
            **{"scene": "munich", "max_depth": 1, "rays": 1000, "diffraction": True},
        },
        "ofdm": {
            **{"tones": 40, "downlink_tones": 20, "fft_size": 80, "dc_tones": 3, "cyclic_prefix": 20},
            **{"subcarrier_spacing_hz": 2e4, "carrier_hz": 2e9, "backoff_db": 10, "tracking_period": 1},
            "burst_symbols": 4,
        },
        "uplink": {
            **{"csi": "perfect", "power_dbm": 4, "alpha": 0.5, "pilot_boost_db": 6, "pilot_power_dbm": -9},
            **{"noise_figure_db": 3, "scramble": False, "payload": "models"},
        },
        "downlink": {
            "csi": "perfect",
            "power_dbm": 4,
            "pilot_boost_db": 6,
            "noise_figure_db": 3,
            "full_model_every": 2,
        },
        "beams": {"design": "random", "drift_weight": 3, "smoothness": 2},
        "faults": {
            "on_missing": "proceed",
            "retries": 0,
            "min_clients": 3,
            "error_floor_db": -200,
            "on_spoiled": "accept",
        },
        "hosts": {
            "turnaround_s": 0.004,
            "planning_s": 0.02,
            "message_s": 0.002,
            "network_bits_s": 1e8,
            "processing_samples_s": 1e5,
        },
        "impairments": {
            "leakage_dbfs": -40,
            **{"enabled": False, "timing_offset_samples": 1, "latency_samples": 1, "clock_offset_s": 1e-7},
            **{"frequency_offset_ppm": 1e-3, "phase_walk_deg_sqrt_s": 9, "frequency_walk_hz_sqrt_s": 0.1},
            **{
                "jitter_deg": 2,
                "drift_deg_s": 9,
                "chain_phase_deg": 9,
                "chain_gain_db": 1,
                "iq_gain_db": 0.1,
            },
            **{"iq_phase_deg": 1, "amplifier_saturation_dbfs": 0, "amplifier_smoothness": 1, "gap_s": 0.01},
            **{"converter_bits": 10, "clipping": False, "full_scale_dbm": 25, "rx_full_scale_dbm": -20},
            "noise_dbm": {"ap0": -90},
            **{"pipeline_samples": {"ue0": 40}, "amplifier_turn_deg": 3},
            "interference": {"share": 0.001, "burst_s": 1e-4, "level_db": 3},
        },
        "usrp": {
            **{
                "driver": "gnuradio",
                "key": "a.key",
                "lead_time_s": 0.1,
                "timeout_s": 1,
                "setup_timeout_s": 9,
            },
            **{"rejoin_s": 1, "virtual": True, "virtual_model": "x310", "virtual_air": "air"},
            **{"virtual_faults": {"ap0": ["no-pps"]}, "virtual_environment": "environment"},
        },
        "radios": {
            "ue0": {"address": "tcp://127.0.0.1:1", "key": "b.key", "driver": "uhd", "tx_gain_db": 1}
            | {"rx_gain_db": 1, "full_scale_dbm": 1, "rx_full_scale_dbm": 1}
            | {"channels": [1], "virtual_model": "x310"}
        },
        "edge": {"enabled": True, "audit": True, "deadline_s": 9},
        "replay": {"dir": "recorded", "combiner": "mmse", "options": {"group_size": 1}},
    }
)
"""Another value for each key."""
CHOOSE_A_PART = {
    *("data.collate", "data.partition_options", "training.lr_schedule", "training.server_optimizer"),
    *("training.algorithm_options", "training.loss", "training.metrics", "training.on_round"),
    *("training.loop", "training.loop_options"),
    *("backend", "device", "record", "data.name", "data.options", "model.name", "model.options"),
    *(
        "training.scheduler",
        "training.scheduler_options",
        "network.clients",
        "channel.model",
        "channel.options",
    ),
    *(
        "channel.file",
        "uplink.scheme",
        "uplink.options",
        "uplink.codecs",
        "downlink.scheme",
        "downlink.options",
    ),
}
SMALL = {
    **{
        "data.name": f"{__name__}:points",
        "model.name": "linear",
        "training.rounds": 2,
        "training.local_steps": 1,
    },
    **{"network.clients": 3, "network.aps": 2, "network.antennas": 2, "network.side_m": 100},
}
SAMPLES = {"backend": "sionna-waveform"}
MULTICAST = {"downlink.scheme": "multicast"}
PLACED = {"network.client_positions_m": [[0, 0], [9, 9], [0, 9]], "network.ap_positions_m": [[3, 3], [6, 6]]}
SCENES = {
    **{name: {"uplink.scheme": name} for name in SCHEMES},
    "both links": MULTICAST | {"uplink.scheme": "aligned", "data.partition": "shards"},
    "downlink alone": MULTICAST | {"uplink.scheme": "ideal"},
    "downlink at an snr": SAMPLES | MULTICAST | {"uplink.scheme": "ideal", "channel.snr_db": 30},
    "fixed levels": {"uplink.alpha": 9, "uplink.pilot_power_dbm": 0, "network.association": "all"},
    "one antenna": {"network.aps": 1, "network.antennas": 1, "data.partition": "dirichlet"},
    "placed": PLACED | {"network.wrap": False, "training.scheduler": "random", "training.participants": 2},
    "bench": {"network.client_gain_db": [-65, -55], "channel.model": "taps", "channel.snr_db": 30},
    "correlation file": {"network.file": "network.npz"},
    "channel file": {"channel.model": "file", "channel.file": "paths.npz"},
    "tdl": {"channel.model": "tdl", "uplink.scheme": "digital"},
    "moving": {"channel.model": "taps", "channel.speed_m_s": 0.01, "uplink.scheme": "aligned"},
    "umi": {"channel.model": "umi"},
    "samples": SAMPLES,
    "free clocks": SAMPLES | {"clock": "free", "channel.snr_db": 30, "network.angular_spread_deg": None},
    "perfect radios": SAMPLES | {"impairments.enabled": False},
    "no samples sent": SAMPLES | {"uplink.scheme": "ideal"},
    "shared pilots": {"network.pilots": 1, "uplink.scheme": "paper-mrc"},
    "link": MULTICAST,
    "replay": {"backend": "replay", "replay.dir": STORED},
}


def points():
    inputs = torch.randn(90, 150)
    pair = inputs, inputs[:, :3].argmax(1)
    return pair, pair


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, gain in (("network", 1e-9), ("other", 1e-8)):
        np.savez(name, correlation=gain * np.tile(np.eye(2), (3, 2, 1, 1)))
    gains = np.random.default_rng(0).normal(size=(3, 2, 2, 3, 2)) @ [1e-4, 1e-4j]
    ota.save_channel("paths.npz", ota.Paths(gains, np.arange(3) * 1e-6))


def trains(scene):
    return scene not in ("link", "replay")


def config_of(scene):
    recorded = scene == "replay"
    return ota.load_config(
        STORED / "config.yaml" if recorded else ota.Config(), ({} if recorded else SMALL) | SCENES[scene]
    )


def changed(config, changes):
    """The config with only these keys changed. An override alone might drop an inherited one."""
    now = by_key(config.model_dump(exclude_unset=True))
    return load_case(config, now | changes, alone=False)


def result(config, scene):
    if not trains(scene):
        return {key: value for key, value in ota.measure_link(config, 2).items() if key != "link"}
    folder = Path(tempfile.mkdtemp(dir="."))
    assert ota.run(config, folder, report=False).status == "finished"
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_every_key_is_tried_and_every_condition_names_a_key():
    assert set(KEYS) == OTHER.keys() | CHOOSE_A_PART
    for condition in CONDITIONS:
        for pattern in condition.keys.split():
            alone = type(condition)(pattern.removeprefix("-"), "", bool)
            assert any(map(alone.covers, ["name", "usrp.nodes.one.limits", *KEYS])), pattern


@pytest.mark.parametrize("scene", SCENES)
def test_keys_that_are_called_unused_change_no_result(scene):
    config, changes = config_of(scene), {}
    for key, value in OTHER.items():
        if scene == "replay" and key.startswith(("ofdm.", "network.file")):
            continue  # refused where the recording has other values
        if (condition := unmet_condition(config, key, trains(scene))) and not condition.otherwise:
            with suppress(ota.InputError):
                changed(config, changes | {key: value})
                changes[key] = value
    assert len(changes) > 15
    assert result(changed(config, changes), scene) == result(config, scene), list(changes)


@pytest.mark.parametrize(
    ("scene", "key"),
    [
        ("bench", "uplink.power_dbm"),
        ("free clocks", "network.gain_at_1m_db"),
        ("fixed levels", "uplink.power_dbm"),
    ],
)
def test_a_level_that_is_overruled_leaves_the_error_flat(scene, key):
    config = config_of(scene)
    assert unmet_condition(config, key).otherwise
    before, after = (result(each, scene)[0] for each in (config, changed(config, {key: OTHER[key]})))
    assert after["uplink_nmse_db"] == pytest.approx(before["uplink_nmse_db"], abs=0.01)


USED = {
    "paper-mrc": "network.pilots network.threshold_db channel.coherence_tones uplink.scramble",
    "mrc": "network.side_m network.angular_spread_deg uplink.power_dbm uplink.noise_figure_db channel.shortcuts",
    "aligned": "beams.design uplink.pilot_boost_db network.gain_at_1m_db network.ap_layout network.ring_m",
    "both links": "data.shards_per_client beams.smoothness beams.drift_weight downlink.csi ofdm.downlink_tones",
    "downlink alone": "uplink.csi uplink.scramble beams.design channel.reciprocal downlink.full_model_every",
    "downlink at an snr": "uplink.power_dbm downlink.power_dbm",
    "shared pilots": "network.association",
    "one antenna": "data.concentration training.learning_rate training.local_epochs training.clip_norm",
    "placed": "training.participants",
    "bench": "channel.tap_powers_db network.client_gain_db ofdm.dc_tones ofdm.tracking_period",
    "correlation file": "network.file network.level_db",
    "channel file": "channel.level_db",
    "tdl": "channel.delay_spread_s channel.tdl_profile",
    "moving": "ofdm.carrier_hz impairments.gap_s",
    "free clocks": "downlink.power_dbm channel.reciprocal impairments.jitter_deg clock",
    "replay": "replay.combiner",
}


@pytest.mark.parametrize("scene", USED)
def test_keys_that_are_called_used_change_the_result(scene):
    config = config_of(scene)
    before = result(config, scene)
    for key in USED[scene].split():
        assert unmet_condition(config, key, trains(scene)) is None, key
        assert result(changed(config, {key: OTHER[key]}), scene) != before, key
