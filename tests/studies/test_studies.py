import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import dask
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster

import otafl_hw as ota
from otafl_hw.storage.reading import write_yaml
from otafl_hw.studies import cluster, sweeping
from otafl_hw.studies.jobs import perform
from otafl_hw.studies.plan import load_plan
from otafl_hw.studies.settings import shipped_studies
from tests.fl.test_data import write_digits
from tests.runs.parts import TINY

GRID = {
    "measure": "link",
    "trials": 2,
    "set": {"network.clients": 4, "network.aps": 4, "model.name": "linear"},
    "vary": {"uplink.scheme": ["paper-mrc", "mrc", "mmse"], "uplink.power_dbm": [-10, 0, 10, 20]},
    "seeds": 5,
    "figures": [{"x": "uplink.power_dbm", "y": "uplink_nmse_db"}],
}
TRAINING = {"set": TINY, "seeds": 2, "figures": [{}]}
MODULE = """
import os, pathlib
import otafl_hw as ota

class Faulty(ota.Scheduler):
    def __init__(self, fault):
        self.fault = fault

    def invite(self, round):
        if round.number == 3 and self.fault == "raises":
            raise KeyError("my own mistake")
        if round.number == 3 and self.fault == "dies once" and not pathlib.Path("died").exists():
            pathlib.Path("died").touch()
            os._exit(1)
        return [0, 1]
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_parts.py").write_text(MODULE)
    yield
    sys.modules.pop("my_parts", None)


def study(content, name="study.yaml", **changes):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(write_yaml(content | changes))
    return name


def faulty(fault):
    return {"training.scheduler": "my_parts:Faulty", "training.scheduler_options.fault": fault}


def numbers(results):
    return results.runs.drop(columns=["wall_s", "folder"])


def watch(monkeypatch, count, action):
    """Call `action` when `count` jobs have ended."""
    outcomes = cluster._results

    def watched(*arguments):
        for index, outcome in enumerate(outcomes(*arguments), 1):
            if index == count:
                action()
            yield outcome

    monkeypatch.setattr(cluster, "_results", watched)


def start_workers(stack, folder):
    """A scheduler, and two workers of their own, in a folder that holds none of the study's files."""
    folder.mkdir()
    scheduler = stack.enter_context(
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    )
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address, "--no-nanny"]
    command += ["--nthreads=1", "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    command += [f"--local-directory={folder}"]
    workers = [stack.enter_context(subprocess.Popen(command, cwd=folder)) for _ in range(2)]
    for worker in workers:
        stack.callback(worker.kill)
    return scheduler.scheduler_address, workers


def test_any_workers_give_the_same_numbers(monkeypatch, tmp_path):
    hash_seed, listening = os.environ.get("PYTHONHASHSEED"), []

    def look_at_ports():
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            if process.status() != psutil.STATUS_ZOMBIE:
                listening.extend(
                    each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"
                )

    one = ota.sweep(study(GRID), "one", workers=1)
    assert len(one.runs) == 60 and set(one.runs.status) == {"finished"}
    assert one.runs.uplink_nmse_db.nunique() == 60
    with monkeypatch.context() as patch:
        watch(patch, 30, look_at_ports)
        pd.testing.assert_frame_equal(
            numbers(ota.sweep(study(GRID), "two", workers=2)), numbers(one), check_exact=True
        )
    assert set(listening) == {"127.0.0.1"} and os.environ.get("PYTHONHASHSEED") == hash_seed

    with ExitStack() as stack:
        address, workers = start_workers(stack, tmp_path / "far")
        with monkeypatch.context() as patch:
            watch(patch, 30, workers[0].kill)
            far = ota.sweep(study(GRID), "three", scheduler=address)
        pd.testing.assert_frame_equal(numbers(far), numbers(one), check_exact=True)

        # The worker that is left must train from what it is sent: the files are gone before it starts.
        digits, worker_files = write_digits(tmp_path / "digits"), cluster.WorkerFiles

        def pack_and_hide(*arguments):
            packed = worker_files(*arguments)
            digits.rename("hidden")
            return packed

        monkeypatch.setattr(cluster, "WorkerFiles", pack_and_hide)
        settings = (
            TINY | faulty("none") | {"data.name": "mnist", "data.dir": "digits", "model.name": "linear"}
        )
        (entry,) = ota.sweep(study(TRAINING, set=settings, seeds=1), "four", scheduler=address).entries
    Path("hidden").rename(digits)
    here = ota.run(entry.folder / "config.yaml", report=False)
    assert entry.status == "finished" and ota.load_run(entry.folder).metrics == here.metrics


def test_faults_in_some_runs_stop_no_others():
    cases = {fault: faulty(fault) for fault in ("dies once", "none", "raises")}
    cases["diverges"] = {"training.learning_rate": 1e9}
    results = ota.sweep(study(TRAINING, vary={"case": cases}, seeds=1), "out", workers=1)
    assert results.runs.status.tolist() == ["finished", "finished", "failed", "diverged"]
    revived, unbroken = (ota.load_run(folder).metrics for folder in results.runs.folder[:2])
    assert Path("died").exists() and revived == unbroken
    assert "my own mistake" in Path("out/report.html").read_text()


def test_a_stopped_study_redoes_nothing_and_may_only_grow(in_process, monkeypatch):
    path, run_locally = study(TRAINING, vary={"uplink.scheme": ["ideal", "mrc"]}), cluster.run_locally

    def interrupted(jobs, runs, workers):
        yield from run_locally(jobs[:3], runs, workers)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cluster, "run_locally", interrupted)
        ota.sweep(path)
    assert ota.load_results("runs/study").runs.status.tolist() == ["finished"] * 3 + ["pending"]
    assert "1 of 4 runs did not finish" in ota.report(["runs/study"]).read_text()
    results = ota.sweep(study(TRAINING, vary={"uplink.scheme": ["ideal", "mrc"]}, seeds=3))
    assert len(in_process) == len({job.id for job in in_process}) == 6
    first_rounds = results.rounds[results.rounds["round"] == 1]
    assert first_rounds.groupby("seed").train_loss.nunique().tolist() == [1, 1, 1]
    with pytest.raises(ota.InputError, match="may only grow"):
        ota.sweep(path, overrides={"training.batch_size": 3})


def test_an_edited_module_does_not_pass_for_the_old_one(in_process):
    path = study(TRAINING, set=TINY | faulty("none"), seeds=1)
    ota.sweep(path)
    Path("my_parts.py").write_text(MODULE.replace("[0, 1]", "[2, 3]"))
    with pytest.raises(ota.InputError, match="module my_parts: changed"):
        ota.sweep(path)


def test_runs_on_radios_take_turns_in_the_calling_process(in_process, monkeypatch):
    turns = []

    def on_radios(job, folder):
        turns.append((job.config.backend, len(in_process)))
        return perform(type(job)(job.id, in_process[0].config, job.trials, 1), folder)

    monkeypatch.setattr(sweeping, "perform", on_radios)
    cases = {"lab": {"base": "virtual-lab"}, "simulated": None}
    results = ota.sweep(study(GRID, set={}, vary={"where": cases}, seeds=2, trials=1, figures=[]))
    assert turns == [("usrp", 2)] * 2
    assert results.runs.on.tolist() == ["virtual radios", "simulation"] * 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 3}, "did you mean `seeds`"),
        ({"seeds": [1, 1]}, "given twice"),
        ({"seeds": 100_000}, "over the limit"),
        ({"base": "demmo"}, "no such file"),
        ({"vary": {"seed": [0, 1]}}, "given by `seeds`"),
        ({"vary": {"uplink.power_dbm": [0, 0.0]}}, "given twice"),
        ({"vary": {"uplink.power_dbm": []}}, "at least 1"),
        ({"vary": {"uplink.power_dbm": [0, "high"]}}, r"power_dbm.*\(with uplink.power_dbm=high"),
        ({"vary": {"uplink.power_dbm": [0], "a": {"b": {"uplink": {"power_dbm": 3}}}}}, "also set by"),
        ({"vary": {"uplink.power_dbm": [0], "uplink.scheme": ["mrc", "absent:Scheme"]}}, "absent"),
        ({"set": {"uplink.alpha": 1}}, "no effect"),
        ({"set": {"uplink.shceme": "mrc"}}, "did you mean `scheme`"),
        ({"figures": [{"x": "round"}]}, "figures.0.x"),
        ({"measure": "training", "set": {"data": {"name": "mnist", "dir": "nowhere"}}}, "nowhere"),
    ],
)
def test_a_bad_study_is_refused_before_anything_starts(changes, cause):
    with pytest.raises(ota.InputError, match=cause):
        ota.sweep(study(GRID | changes))
    assert not Path("runs").exists()


def test_paths_are_relative_to_the_study_and_quick_replaces_axes(tmp_path):
    study({"extends": "demo", "training": {"rounds": 7}}, "papers/base.yaml")
    quick = {"vary": {"uplink.scheme": ["mrc"]}, "seeds": [3], "set": {"network": {"aps": 2}}}
    path = study(
        GRID,
        "papers/study.yaml",
        base="base.yaml",
        set={"data.name": "mnist", "data.dir": "digits"},
        quick=quick,
    )
    plan = load_plan(path, quick=True, overrides={"network.clients": 3})
    config = plan.cases[0].config
    assert (len(plan.cases), plan.seeds, config.data.dir) == (4, [3], tmp_path / "papers/digits")
    assert (config.training.rounds, config.network.aps, config.network.clients) == (7, 2, 3)


@pytest.mark.parametrize(
    "name", [*(f"cell-free-fig{number}" for number in range(2, 9)), "beamforming-accuracy"]
)
def test_the_shipped_studies_are_valid_in_both_sizes(name):
    assert name in shipped_studies()
    full, quick = load_plan(name), load_plan(name, quick=True)
    assert quick.cases[0].config.training.rounds < full.cases[0].config.training.rounds
    assert quick.cautions and not full.cautions


def test_crossover_holds_both_links_against_each_other_along_three_axes():
    full, quick = load_plan("crossover"), load_plan("crossover", quick=True)
    ranges = {axis: (values[0], values[-1]) for axis, values in full.study.vary.items() if axis != "link"}
    assert list(ranges.values()) == [(10, 1000), (-30, 10), (1, 100)] and len(full.seeds) >= 5
    assert len(quick.cases) < len(full.cases) and all(case.config.framed for case in full.cases)
    for case in full.cases:
        schemes = {each.config({}).uplink.scheme for each in case.alternatives}
        assert schemes == ({"digital"} if case.labels["link"] == "digital" else {"mrc", "aligned"})


def test_a_run_that_kills_every_worker_takes_no_other_with_it():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        LocalCluster(
            n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        outcomes = dict(cluster._results(client, [1, 0], lambda code: code and os._exit(code)))
    assert "2 workers died" in outcomes[1].error and outcomes[0] == 0


def test_a_malformed_scheduler_address_leaves_no_folder():
    with pytest.raises(ota.InputError, match="no Dask scheduler at"):
        ota.sweep(study(GRID), scheduler="tpc://127.0.0.1:1")
    assert not Path("runs").exists()


def test_cases_that_differ_only_in_their_data_files_are_different_runs(tmp_path):
    for name in ("a", "b"):
        write_digits(tmp_path / name)
    changed = max((tmp_path / "b").iterdir(), key=lambda path: path.stat().st_size)
    changed.write_bytes(changed.read_bytes()[:-1] + b"\x01")
    plan = load_plan(
        study({"set": {"data.name": "mnist", "network.clients": 2}, "vary": {"data.dir": ["a", "b"]}}),
        False,
        None,
    )
    assert len({each.id for each in sweeping._checked_cases(plan)}) == 2


def test_a_case_on_radios_is_validated_before_anything_starts():
    with pytest.raises(ota.InputError, match="nonsense"):
        ota.sweep(study({"base": "virtual-lab", "measure": "link", "set": {"uplink.options.nonsense": 1}}))
    assert not Path("runs").exists()


def test_a_scheduler_that_has_gone_is_no_fault_of_a_link():
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as local:
        client = Client(local, set_as_default=False)
        client.close()
    with pytest.raises(ConnectionError, match="same command continues"):
        next(cluster._results(client, [1], abs))


def test_a_scheduler_without_workers_sees_all_the_work_and_the_wait_is_told():
    with (
        LocalCluster(
            n_workers=0, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        said, seen = [], []

        def grow():
            while len(local.scheduler.tasks) < 6 and len(seen) < 3000:
                seen.append(time.sleep(0.01))
            seen.append(len(local.scheduler.tasks))
            local.scale(1)

        threading.Thread(target=grow).start()
        assert dict(cluster._results(client, list(range(6)), abs, said.append)) == {n: n for n in range(6)}
    assert seen[-1] == 6 and said == ["The scheduler has no workers; waiting for some, with 6 runs to do"]
