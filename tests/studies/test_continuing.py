"""A study keeps the runs that belong to it, and takes no others for its own."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import otafl_hw as ota
from otafl_hw.storage.reading import write_yaml
from otafl_hw.studies import cluster, jobs, sweeping
from phy.units import EXACT_DB
from tests.runs import project

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    yield from project.entered(tmp_path, monkeypatch)
    sys.modules.pop("stored_parts", None)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(sweeping, "write_comparison", lambda *_: None)


def sweep(**study):
    Path("study.yaml").write_text(write_yaml({"base": "mine.yaml"} | study))
    return ota.sweep("study.yaml", "out")


@pytest.mark.parametrize("measure", ["training", "link"])
@pytest.mark.parametrize("change", project.CHANGES)
def test_new_seeds_are_not_pooled_with_those_of_other_code_or_data(change, measure, in_process, no_report):
    sweep(measure=measure, trials=1)
    with pytest.raises(ota.InputError, match=project.change(change)):
        sweep(measure=measure, trials=1, seeds=2)
    assert len(in_process) == 1


def test_a_refusal_names_the_setting_or_the_seed(in_process, no_report):
    sweep(seeds=2)
    with pytest.raises(ota.InputError, match=r"training\.batch_size was 20, and is now 3"):
        sweep(seeds=2, set={"training.batch_size": 3})
    with pytest.raises(ota.InputError, match="seed 1 is gone"):
        sweep(seeds=1)


def test_a_moved_study_with_a_new_axis_keeps_its_runs(in_process, no_report, monkeypatch):
    sweep()
    project.move(monkeypatch)
    results = sweep(vary={"uplink.scheme": ["ideal", "mrc"]})
    assert [job.config.uplink.scheme for job in in_process] == ["mrc", "ideal"]
    assert results.runs.status.tolist() == ["finished"] * 2


def test_a_longer_lead_time_continues_a_study_and_an_axis_of_them_keeps_its_cases(no_report, monkeypatch):
    done, measure_link = [], jobs.measure_link

    def without_radios(config, trials, record_dir):
        done.append(config.usrp.lead_time_s)
        return measure_link(config.model_copy(update={"backend": "sionna"}), trials)

    monkeypatch.setattr(jobs, "measure_link", without_radios)
    lab = {"base": "virtual-lab", "measure": "link", "trials": 1}
    small = {"model.name": "mine:model", "data.name": "mine:data", "data.options.path": "inputs.npy"}
    sweep(**lab, set=small | {"usrp.lead_time_s": 0.05})
    results = sweep(**lab, set=small | {"usrp.lead_time_s": 0.2}, seeds=2)
    assert done == [0.05, 0.2] and any("lead_time_s was 0.05, and is now 0.2" in x for x in results.cautions)
    shutil.rmtree("out")
    sweep(**lab, set=small | {"usrp.lead_time_s": 0.1})
    assert sweep(**lab, set=small, vary={"usrp.lead_time_s": [0.3, 0.1]}).runs.folder.nunique() == 2
    assert done[2:] == [0.1, 0.3]


def test_runs_made_after_an_edit_in_mid_study_are_told_apart(in_process, no_report, monkeypatch):
    run_locally = cluster.run_locally

    def edited(pending, runs, workers):
        yield from run_locally(pending[:1], runs, workers)
        project.change("import")
        yield from run_locally(pending[1:], runs, workers)

    monkeypatch.setattr(cluster, "run_locally", edited)
    results = sweep(seeds=2)
    assert results.runs["code used"].nunique() == 2 and "module layers" in results.cautions[-1]


def test_unused_settings_are_named_with_their_cases(in_process, no_report):
    results = sweep(set={"data.concentration": 2}, vary={"data.partition": ["iid", "dirichlet"]})
    (caution,) = results.cautions
    assert caution.startswith("Left unused: data.concentration (") and caution.endswith("in 1 of 2 cases")


@pytest.mark.parametrize("name", ["training", "link"])
def test_a_version_1_study_opens_and_continues(name, in_process):
    shutil.copytree(ROOT / "tests/stored/study-1", ".", dirs_exist_ok=True)
    stored = {path: path.read_bytes() for path in Path(name, "runs").rglob("*.*")}
    before, module = ota.load_results(name).runs, Path("stored_parts.py").read_text()
    Path("stored_parts.py").write_text(module.replace("/ 8", "/ 9"))
    with pytest.raises(ota.InputError, match="a module that the config names: changed"):
        ota.sweep(f"{name}.yaml", name)
    Path("stored_parts.py").write_text(module)
    project.restart()
    sys.modules.pop("stored_parts")
    assert ota.sweep(f"{name}.yaml", name).runs.equals(before) and not in_process
    assert "format version 1" in Path(name, "report.html").read_text()

    Path(f"{name}.yaml").write_text(Path(f"{name}.yaml").read_text() + "seeds: 2\n")
    after = ota.sweep(f"{name}.yaml", name)
    assert {job.config.seed for job in in_process} == {1} and after.axes == ota.load_results(name).axes
    assert set(after.axes) <= {"link"} and set(after.runs.status) == {"finished"}
    assert all(path.read_bytes() == content for path, content in stored.items())


def test_version_1_figures_have_their_right_names():
    exact, lossy = (
        entry.summary for entry in ota.load_results(ROOT / "tests/stored/study-1/training").entries
    )
    assert (exact["uplink_nmse_db"], exact["missing_weight"]) == (EXACT_DB, 0)
    assert lossy["uplink_nmse_db"] is None and lossy["missing_weight"] == pytest.approx(1 / 3)
    assert lossy["senders_nmse_db"] == pytest.approx(-5.030571)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_all_its_processes_stops_a_study_cleanly(stop, tmp_path):
    Path("study.yaml").write_text("base: mine.yaml\nset: {training.rounds: 1000000}\nseeds: 2")
    (tmp_path / "scratch").mkdir()
    script = (
        "import signal, otafl_hw.cli.app as cli;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); cli.main()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, "sweep", "study.yaml", "--out", "out", "--workers", "1"],
        env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "scratch")},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        while process.poll() is None and not any(Path().glob("out/runs/*/checkpoint.safetensors")):
            time.sleep(0.05)
        os.killpg(process.pid, stop)
        printed = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in printed and "same command continues" in printed
    assert ota.load_results("out").runs.status.tolist() == ["interrupted", "pending"]
    assert [path for path in (tmp_path / "scratch").iterdir() if not path.name.startswith("torch")] == []
