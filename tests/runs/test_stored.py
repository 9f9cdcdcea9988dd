"""What each format version stored must keep opening. Never regenerate these folders."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import otafl_hw as ota
from otafl_hw.storage.reading import read_yaml, write_yaml
from phy.units import EXACT_DB
from tests.edge.benches import check_residuals

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    "stored", sorted(path.parent for path in STORED.glob("*/manifest.json")), ids=lambda path: path.name
)
def test_a_stored_run_loads_replays_and_resumes(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    [first] = ota.load_run(folder).metrics
    replayed = ota.measure_link(
        ota.load_config(folder / "config.yaml", {"backend": "replay", "replay.dir": folder})
    )
    assert replayed["difference_from_recorded_db"] < -55  # today's receiver, on an earlier one's captures
    recorded = first.get("payload_nmse_db", first["uplink_nmse_db"])
    assert recorded - 0.2 < replayed["uplink_nmse_db"] < recorded + 0.05
    longer = ota.load_config(folder / "config.yaml", {"training.rounds": 2})
    assert ota.run(longer, folder, resume=True, report=False).metrics[0] == first


def test_an_old_figure_that_held_batchnorm_statistics_is_not_given_as_the_parameters(tmp_path):
    run = ota.load_run(shutil.copytree(STORED / "format-1", tmp_path / "run"))
    [first] = run.metrics
    assert first["uplink_nmse_db"] is first["senders_nmse_db"] is None and first["missing_weight"] == 0
    assert "uplink NMSE unknown, NMSE with statistics -31.9 dB" in run.outcome()
    assert "may be far larger" in ota.report([run.folder]).read_text()


@pytest.fixture
def old_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STORED / "study-1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield {
        entry.labels["link"]: entry.folder for entry in ota.load_results(STORED / "study-1/training").entries
    }
    sys.modules.pop("stored_parts", None)


def test_an_old_error_free_link_is_exact_whatever_its_rounding(old_runs, tmp_path):
    metrics = shutil.copytree(old_runs["exact"], tmp_path / "run") / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"uplink_nmse_db": -134', '"uplink_nmse_db": -113'))
    assert ota.load_run(tmp_path / "run").column("uplink_nmse_db") == [EXACT_DB] * 2


def test_a_stop_inside_any_write_of_the_upgrade_loses_nothing(old_runs, tmp_path, monkeypatch):
    class Stop(BaseException):
        pass

    def fsync(descriptor):
        if next(calls) == count:
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 7))
            raise Stop

    monkeypatch.setattr(os, "fsync", fsync)
    old, results = ota.load_run(old_runs["lossy"]).metrics, []
    config = ota.load_config(old_runs["lossy"] / "config.yaml", {"training.rounds": 3})
    for count in range(8):
        calls, folder = itertools.count(), shutil.copytree(old_runs["lossy"], tmp_path / str(count))
        with pytest.raises(Stop):
            ota.run(config, folder, resume=True, report=False)
        assert ota.load_run(folder).metrics[:2] == old
        run = ota.run(config, folder, resume=True, report=False)
        results.append([json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()])
        assert run.manifest["format_version"] == 2 and results[-1] == results[0] == run.metrics
        assert sum("no fingerprint" in each["change"] for each in run.manifest["changes"]) == 1
    assert results[0][:2] == old and old[0]["senders_nmse_db"] == pytest.approx(-9.024785)


def test_a_later_format_is_refused(tmp_path):
    manifest = shutil.copytree(STORED / "format-1", tmp_path / "run") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 3'))
    with pytest.raises(ota.InputError, match="has format 3"):
        ota.load_run(tmp_path / "run")


def test_a_version_1_run_goes_on_with_the_radios_that_it_began_with(tmp_path):
    """The run is resumed with a config that leaves the radios to the defaults, which have changed since."""
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "run")
    typed = read_yaml(folder / "config.yaml")
    del typed["impairments"], typed["ofdm"]["burst_symbols"], typed["ofdm"]["tracking_period"]
    (tmp_path / "mine.yaml").write_text(write_yaml(typed))
    for rounds in (2, 3):
        config = ota.load_config(tmp_path / "mine.yaml", {"training.rounds": rounds})
        run = ota.run(config, folder, resume=True, report=False)
        assert run.manifest["link"]["oscillator"]["phase_walk_deg_sqrt_s"] == 3
        assert run.manifest["config"]["impairments"]["leakage_dbfs"] is None
        assert 0.05 < run.metrics[-1]["sounding_delay_s"] < 0.07  # its gap, and two beacons


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    """A project's folder, with a recorded run, an edge run and a study."""
    monkeypatch.chdir(shutil.copytree(STORED / "version-2", tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("stored_parts_2", None)


@pytest.mark.parametrize("name", ["run", "edge"])
def test_a_version_2_run_goes_on_from_its_model_and_its_clients_residuals(version_2, name):
    old = ota.load_run(name)
    weights = old.state_dict()
    longer = ota.load_config(f"{name}/config.yaml", {"training.rounds": 2})
    run = ota.run(longer, name, resume=True, report=False)
    assert run.metrics[:1] == old.metrics and run.column("participants") == [[0, 1]] * 2
    check_residuals(run.metrics)
    assert run.state_dict().keys() == weights.keys() and len(weights) == (4 if name == "run" else 2)
    assert "Resumed after round 1" in ota.report([name]).read_text()


def test_a_version_2_recording_replays(version_2):
    [first] = ota.load_run("run").metrics
    [replayed] = ota.replay(ota.load_config("run/config.yaml", {"replay.dir": "run"}))
    assert replayed.result.metrics["uplink_nmse_db"] < first["uplink_nmse_db"] + 3
    assert (replayed.estimate - replayed.recorded_estimate).norm() < 0.2 * replayed.estimate.norm()


def test_a_version_2_study_opens_and_keeps_its_runs(version_2):
    before = {path: path.read_bytes() for path in Path("study/runs").glob("*/*")}
    old = ota.load_results("study").entries
    assert [(each.labels["uplink.scheme"], each.status) for each in old] == [
        ("ideal", "finished"),
        ("mmse", "finished"),
    ]
    assert ota.sweep("study.yaml", "study").entries == old
    assert {path: path.read_bytes() for path in Path("study/runs").glob("*/*")} == before
    longer = ota.load_config(old[1].folder / "config.yaml", {"training.rounds": 3})
    assert len(ota.run(longer, old[1].folder, resume=True, report=False).metrics) == 3
