import json
import shutil

import numpy as np
import pytest
import sigmf
import torch

import otafl_hw as ota
from tests.link.support import Half, bench, updates
from tests.waveform.test_faults import stop, tamper


def record(folder, *layers, rounds=2, prepare=None):
    config = bench(*layers)
    with ota.open_link(config, record_dir=folder) as link:
        if prepare:
            prepare(link)
        results = []
        for index in range(rounds):
            link.broadcast(updates(1, 8000, seed=9)[0])
            results.append(
                link.aggregate(
                    updates(config.network.clients, 8000, index), 1 + np.arange(config.network.clients)
                )
            )
    return results


def replaying(folder, settings=()):
    return ota.load_config("virtual-lab", {"backend": "replay", "replay.dir": folder} | dict(settings))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    record(folder, {"uplink.scheme": "mrc"})
    return folder


@pytest.fixture
def recording(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize(
    "settings",
    [
        {"clock": "free", "downlink.scheme": "multicast", "ofdm.burst_symbols": 40},
        {"uplink.scheme": "mmse", "uplink.options": {"group_size": 2}},
        {"uplink.scheme": "truncated-inversion", "uplink.scramble": False},
        {"beams.design": "joint", "downlink.scheme": "multicast"},
    ],
    ids=str,
)
def test_a_replay_gives_the_recorded_estimates(settings, tmp_path):
    results = record(tmp_path, settings)
    for result, again in zip(results, ota.replay(replaying(tmp_path)), strict=True):
        assert torch.equal(again.recorded_estimate, result.estimate)
        torch.testing.assert_close(again.estimate, result.estimate, atol=1e-5, rtol=0)


def test_a_round_that_lost_a_client_replays_too(tmp_path):
    [result] = record(tmp_path, rounds=1, prepare=lambda link: tamper(link, 99, emit=stop("ue1", 0)))
    assert result.metrics["participants"] == [0, 2, 3]
    assert ota.measure_link(replaying(tmp_path))["difference_from_recorded_db"] < -100


def test_another_combiner_gets_what_it_would_have_got_live(original, tmp_path):
    live = record(tmp_path, {"uplink.scheme": "mmse"})
    for result, again in zip(live, ota.replay(replaying(original, {"replay.combiner": "mmse"})), strict=True):
        torch.testing.assert_close(again.estimate, result.estimate)
        assert again.result.metrics["uplink_nmse_db"] < -12


def test_the_sigmf_package_validates_every_file(original):
    paths = sorted(original.rglob("*.sigmf-meta"))
    assert len(paths) == 2 * 6
    for path in paths:
        meta = sigmf.fromfile(path)
        meta.validate()
        assert meta.get_global_field("core:sample_rate") == 1e6


def cut(path):
    path.write_bytes(path.read_bytes()[:-24])


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def swap_rounds(folder):
    for path in (folder / "round-000002").glob("ap0-captured.*"):
        shutil.copy(path, folder / "round-000001")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: cut(f / "round-000001/ap1-captured.sigmf-data"), "ap1-captured.*damaged"),
        (lambda f: cut(f / "round-000001/ap1-captured.sigmf-meta"), "ap1-captured.*damaged"),
        (lambda f: (f / "round-000002/ap0-captured.sigmf-data").unlink(), "ap0-captured.*missing"),
        (lambda f: cut(f / "round-000001/uplink.safetensors"), "damaged"),
        (lambda f: cut(f / "round-000001/uplink.json"), "damaged"),
        (swap_rounds, "not the capture"),
        (lambda f: edit(f / "recording.json", lambda c: c.update(format_version=99)), "format 99"),
        (lambda f: edit(f / "recording.json", lambda c: c["config"].update(seed=5)), "different recordings"),
        (lambda f: (f / "recording.json").unlink(), "holds no recording"),
    ],
)
def test_damage_is_named(recording, damage, message):
    damage(recording)
    with pytest.raises(ota.InputError, match=message):
        ota.measure_link(replaying(recording))


def test_a_config_that_disagrees_with_the_recording_is_told_so(original):
    with pytest.raises(ota.InputError, match=r"ofdm\.cyclic_prefix is 20, but .* recorded with 16"):
        ota.measure_link(replaying(original, {"ofdm.cyclic_prefix": 20}))


def test_replay_cannot_train(original, tmp_path):
    with pytest.raises(ota.InputError, match="cannot train"):
        ota.run(replaying(original), out=tmp_path / "run")


def test_recording_again_loses_nothing(recording):
    with pytest.raises(ota.InputError, match="not a recording of this config"):
        record(recording, {"uplink.scheme": "mmse"})
    record(recording, {"uplink.scheme": "mrc"}, rounds=1)
    assert len(list(recording.glob("superseded-round-000001-*"))) == 1
    assert ota.measure_link(replaying(recording))["trials"] == 2


def test_each_sum_of_a_round_is_replayed_with_what_the_codecs_sent(tmp_path):
    with ota.open_link(bench(), record_dir=tmp_path, codecs=[Half()]) as link:
        sent = [updates(4, size) for size in (500, 300)]
        results = [link.aggregate(rows, last=False, beside={"other": rows[:, :9]}) for rows in sent]
    for rows, result, again in zip(sent, results, ota.replay(replaying(tmp_path)), strict=True):
        assert again.round == 1 and torch.equal(again.updates, rows / 2)
        torch.testing.assert_close(again.estimate, result.estimate)
