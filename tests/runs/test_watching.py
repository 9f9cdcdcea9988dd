"""TensorBoard, and a notebook's display."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import otafl_hw as ota
from otafl_hw.config.load import dump_config
from otafl_hw.runs.checkpoint import Checkpoint
from otafl_hw.storage.reading import write_yaml
from otafl_hw.studies import cluster, sweeping
from otafl_hw.studies.jobs import perform
from tests.runs.parts import tiny

ROOT = Path(__file__).parents[2]


def written(folder, name="test_loss"):
    """Every step in the files, with none purged."""
    paths = sorted(Path(folder, "tensorboard").iterdir())
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    return [(e.step, value.simple_value) for e in events for value in e.summary.value if value.tag == name]


def wanted(run, name="test_loss"):
    return [(each["round"], pytest.approx(each[name])) for each in run.metrics if each[name] is not None]


def test_each_round_is_written_as_it_comes():
    counts, config = [], tiny(tensorboard=True, training__evaluate_every=2)
    run = ota.run(
        config, "a", report=False, on_round=lambda _: counts.append(len(written("a", "train_loss")))
    )
    assert counts == [1, 2, 3, 4] and [step for step, _ in written("a")] == [2, 4]
    for name in ("test_loss", "test_accuracy", "uplink_nmse_db", "airtime_s"):
        assert written("a", name) == wanted(run, name)


def test_a_killed_run_loses_no_step_and_doubles_none():
    config = tiny(tensorboard=True, training__scheduler="tests.runs.parts:Signalled")
    Path("mine.yaml").write_text(dump_config(config))
    environment = os.environ | {"TEST_SIGNAL": "SIGKILL", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "otafl_hw", "run", "mine.yaml", "--out", "a"]
    assert subprocess.run(command, env=environment, capture_output=True, check=False).returncode == -9
    assert [step for step, _ in written("a")] == [1, 2]
    (path,) = Path("a/tensorboard").iterdir()
    path.rename(path.with_name("events.out.tfevents.0.otafl"))  # files are read in the order of their seconds
    watching = EventAccumulator("a/tensorboard").Reload()
    run = ota.run(config, "a", resume=True, report=False)
    assert written("a") == wanted(run) and len(run.metrics) == 4
    assert [each.step for each in watching.Reload().Scalars("test_loss")] == [1, 2, 3, 4]


@pytest.mark.parametrize("saved", [False, True])
def test_a_stop_on_either_side_of_the_checkpoint(saved, monkeypatch):
    def stopping(checkpoint, folder, save=Checkpoint.save):
        if checkpoint.round < 3 or saved:
            save(checkpoint, folder)
        if checkpoint.round == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", stopping)
        ota.run(tiny(tensorboard=True), "a", report=False)
    run = ota.run(tiny(tensorboard=True), "a", resume=True, report=False)
    assert written("a") == wanted(run) and len(run.metrics) == 4


def test_watching_is_no_part_of_a_runs_identity():
    ota.run(tiny(training__rounds=2), "a", report=False)
    assert not Path("a/tensorboard").exists()
    run = ota.run(tiny(tensorboard=True), "a", resume=True, report=False)
    assert written("a") == wanted(run) and run.metrics == ota.run(tiny(), report=False).metrics
    ota.run(tiny(seed=1), "b", report=False)
    assert ota.load_results("a", "b").axes == ["source"]


def sweep(monkeypatch, **study):
    def run_locally(jobs, runs, workers):
        return ((job, perform(job, runs / job.id).error) for job in jobs)

    monkeypatch.setattr(cluster, "run_locally", run_locally)
    monkeypatch.setattr(sweeping, "write_comparison", lambda *_: None)
    Path("mine.yaml").write_text(dump_config(tiny(training__rounds=2)))
    Path("study.yaml").write_text(write_yaml({"base": "mine.yaml"} | study))
    return ota.sweep("study.yaml", "out")


def test_a_study_goes_on_with_it(monkeypatch):
    (first,) = sweep(monkeypatch, seeds=1).entries
    old, new = sweep(monkeypatch, seeds=2, set={"tensorboard": True}).entries
    assert old.folder == first.folder and old.labels == new.labels
    assert written(new.folder) == wanted(ota.load_run(new.folder))


def test_without_the_extra_nothing_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ota.InputError, match=r"otafl-hw\[tensorboard\]"):
        ota.run(tiny(tensorboard=True), "out")
    with pytest.raises(ota.InputError, match=r"otafl-hw\[tensorboard\]"):
        sweep(monkeypatch, set={"tensorboard": True})
    assert not Path("out").exists()


def test_a_notebook_shows_the_summary_and_the_figures_and_writes_nothing():
    run = ota.run(tiny(name="<script>$x$", training__rounds=2), "a", report=False)
    before = set(Path().rglob("*"))
    for shown in (run._repr_html_(), ota.load_results("a")._repr_html_()):
        assert "Test accuracy (%)" in shown and f"{100 * run.metrics[-1]['test_accuracy']:.3g}"[:2] in shown
        assert shown.count("data:image/svg+xml") >= 2 and "mathjax_ignore" in shown
        assert "&lt;script&gt;$x$" in shown and "<script" not in shown and "<style" not in shown
    assert set(Path().rglob("*")) == before
