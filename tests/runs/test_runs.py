import itertools
import json
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.build.tasks import payload_size
from otafl_hw.cli import app as cli
from otafl_hw.config.load import dump_config
from otafl_hw.round.link import Link
from otafl_hw.storage import folders as files
from phy.units import EXACT_DB
from tests.runs.parts import blobs, network, tiny, train

ROOT = Path(__file__).parents[2]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


def otafl(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["otafl", *arguments])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    return stop.value.code


def test_the_demo_learns_real_digits_and_says_where_its_report_is(monkeypatch, capsys):
    assert otafl(monkeypatch, "run", "--set", "training.rounds=15") == 0
    (folder,) = Path("runs").iterdir()
    run, printed = ota.load_run(folder), capsys.readouterr()
    assert run.status == "finished" and run.metrics[-1]["test_accuracy"] >= 0.85
    assert str(run.report) in printed.out and "mlxtend" in printed.err
    page = run.report.read_text()
    assert all(
        part in page for part in ("Accuracy", "Aggregation error", "Network", "Link budget", "mlxtend")
    )


def test_a_seed_fixes_the_metrics_and_the_stored_config_runs_again():
    first = train(tiny())
    again, other = train(first.folder / "config.yaml"), train(tiny(seed=1))
    assert first.metrics == again.metrics != other.metrics
    assert len({first.folder, again.folder, other.folder}) == 3
    assert [record["round"] for record in first.metrics] == [1, 2, 3, 4] and len(first.wall_s) == 4


def test_schemes_share_the_model_and_the_batches():
    ideal, noisy = (train(tiny(uplink__scheme=scheme)) for scheme in ("ideal", "paper-mrc"))
    assert ideal.metrics[0]["train_loss"] == noisy.metrics[0]["train_loss"]
    assert ideal.metrics[1]["train_loss"] != noisy.metrics[1]["train_loss"]
    assert ideal.summary()["uplink_nmse_db"] == EXACT_DB and "uplink NMSE exact" in ideal.outcome()


def test_power_is_the_largest_clients_mean_over_all_rounds():
    run = train(tiny(training__scheduler="random", training__participants=2))
    powers = np.array(run.column("client_power_mw"))
    assert (np.count_nonzero(powers, axis=1) == 2).all()
    assert run.summary()["power_dbm"] == pytest.approx(10 * np.log10(powers.sum(0).max() / 4))


def test_objects_are_left_alone_and_the_record_admits_to_them():
    model, data = network(), blobs()
    weights, generator = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    run = train(tiny(), "a", model=model, data=data)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.training and torch.equal(generator, torch.get_rng_state())
    model.load_state_dict(run.state_dict())
    loss = torch.nn.functional.cross_entropy(model.eval()(data[1][0]), data[1][1])
    assert loss.item() == pytest.approx(run.metrics[-1]["test_loss"])
    with pytest.raises(ota.InputError, match="given a Python object"):
        train("a/config.yaml")
    with pytest.raises(ota.InputError, match="train_samples was 90"):
        train(tiny(), "a", model=model, data=blobs(60), resume=True)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"data__name": "mnist", "data__dir": "nowhere"}, "nowhere is no folder"),
        ({"model__name": "no_such_module:Net"}, "model.name"),
        ({"model__name": "cnn-small"}, "needs inputs"),
        ({"model__options": {"depth": 2}}, "depth"),
        ({"data__name": "mnist-5k"}, "does not fit"),
        ({"training__scheduler": "tests.runs.parts:blobs"}, "Scheduler"),
        ({"uplink__scheme": "no_such_module:Scheme"}, "uplink.scheme"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"backend": "replay", "replay__dir": "."}, "cannot train"),
    ],
)
def test_bad_input_leaves_no_folder(overrides, cause):
    for out in ("a/b", None):
        with pytest.raises(ota.InputError, match=cause):
            train(tiny(**overrides), out)
    assert not any(Path().iterdir())


def test_a_folder_is_never_overwritten_and_has_one_writer():
    train(tiny(), "a")
    Path("b").mkdir()
    Path("b/config.yaml").write_text("mine")
    before = snapshot("a"), snapshot("b")
    for config, out, resume, cause in [
        (tiny(), "a", False, "not empty"),
        (tiny(), "b", False, "not empty"),
        (tiny(), "b", True, "holds no run"),
        (tiny(), "b/config.yaml", False, "is a file"),
        (tiny(seed=1), "a", True, "seed was 0"),
        (tiny(training__rounds=3), "a", True, "may only grow"),
    ]:
        with pytest.raises(ota.InputError, match=cause):
            train(config, out, resume=resume)
    with files.sole_writer(Path("a")), pytest.raises(ota.InputError, match="another process"):
        train(tiny(training__rounds=5), "a", resume=True)
    assert train(tiny(), "a", resume=True).status == "finished"
    assert (snapshot("a"), snapshot("b")) == before


def test_more_rounds_continue_a_run_whose_link_has_state():
    settings = {"downlink__scheme": "multicast", "downlink__full_model_every": 3, "downlink__power_dbm": 30}
    train(tiny(training__rounds=2, **settings), "a")
    assert train(tiny(**settings), "a", resume=True).metrics == train(tiny(**settings)).metrics


def test_a_stop_inside_any_write_resumes_exactly(monkeypatch):
    class Stop(BaseException):
        pass

    def stop_at(count):
        calls = itertools.count()

        def fsync(descriptor):
            if next(calls) == count:
                os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 7))
                raise Stop

        return fsync

    config = tiny(training__rounds=2)
    expected = train(config).metrics
    for count in itertools.count():
        monkeypatch.setattr(os, "fsync", stop_at(count))
        try:
            train(config, f"a{count}")
            break
        except Stop:
            assert train(config, f"a{count}", resume=True).metrics == expected
    assert count >= 3 + 3 * 2


@pytest.mark.parametrize(
    ("name", "code", "status"),
    [("SIGKILL", -9, "running"), ("SIGINT", 130, "interrupted"), ("SIGTERM", 130, "interrupted")],
)
def test_a_signalled_process_resumes_exactly(monkeypatch, name, code, status):
    config = tiny(training__scheduler="tests.runs.parts:Signalled")
    Path("mine.yaml").write_text(dump_config(config))
    process = subprocess.run(
        [sys.executable, "-m", "otafl_hw", "run", "mine.yaml", "--out", "a"],
        env=os.environ | {"TEST_SIGNAL": name, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == code and "Traceback" not in process.stderr
    assert (ota.load_run("a").status, len(ota.load_run("a").metrics)) == (status, 2)
    assert otafl(monkeypatch, "run", "--out", "a", "--resume") == 0
    assert ota.load_run("a").metrics == train(config).metrics


def test_a_diverged_run_keeps_its_metrics(monkeypatch, capsys):
    Path("mine.yaml").write_text(dump_config(tiny(training__learning_rate=1e3, training__rounds=50)))
    assert otafl(monkeypatch, "run", "mine.yaml", "--out", "a") == 1
    run = ota.load_run("a")
    assert run.status == "diverged" and 0 < len(run.metrics) < 50
    assert "Diverged" in capsys.readouterr().out and "Diverged" in run.report.read_text()
    json.loads(Path("a/metrics.jsonl").read_text().splitlines()[-1], parse_constant=pytest.fail)


def test_a_failed_link_leaves_a_run_to_resume(monkeypatch):
    start_round = Link.start_round

    def failing(link, index, weights=None):
        if index == 3:
            raise ota.LinkError("ue1 is silent")
        return start_round(link, index, weights)

    with monkeypatch.context() as patch, pytest.raises(ota.LinkError, match=r"(?s)ue1.*--resume"):
        patch.setattr(Link, "start_round", failing)
        train(tiny(), "a")
    assert ota.load_run("a").outcome() == "Failed after 2 rounds: ue1 is silent"
    assert train(tiny(), "a", resume=True).metrics == train(tiny()).metrics


@pytest.mark.parametrize("name", [files.CHECKPOINT, files.MANIFEST, files.METRICS])
@pytest.mark.parametrize("content", [None, b"junk\n"])
def test_a_damaged_run_is_named_and_left_as_it_is(name, content):
    train(tiny(), "a")
    Path("a", name).unlink() if content is None else Path("a", name).write_bytes(content)
    before = snapshot("a")
    with pytest.raises(ota.InputError, match=name):
        train(tiny(training__rounds=5), "a", resume=True)
    assert snapshot("a") == before


def test_payload_size_reads_no_data():
    assert payload_size(ota.load_config("paper-cell-free", {"data.dir": "nowhere"})) == 454_922
    assert payload_size(tiny()) == 35 + 14 + 24


def test_the_example_trains_its_own_model(capsys):
    with torch.random.fork_rng([]):
        run = runpy.run_path(str(ROOT / "examples/own_model.py"), run_name="__main__")["run"]
    assert run.metrics[-1]["test_accuracy"] > 0.8 and "Finished" in capsys.readouterr().out
    assert run.column("participants")[:2] == [[1, 3, 5], [0, 2, 4]]


def test_sigterm_interrupts_a_run_in_python_and_the_handler_goes_again():
    class Terminated(ota.Scheduler):
        def invite(self, round):
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train(tiny(), "a", scheduler=Terminated())
    assert ota.load_run("a").status == "interrupted" and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, tiny(training__rounds=1)).result().status == "finished"


def test_memory_grows_with_the_cohort_and_not_with_all_clients():
    """A row for each client would take 400 GB."""
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2500), torch.nn.Linear(2500, 4000), torch.nn.Linear(4000, 2)
    )
    inputs, labels = torch.randn(20_000, 2), torch.arange(20_000) % 2
    training = {
        "rounds": 1,
        "local_steps": 1,
        "participants": 2,
        "scheduler": "random",
        "learning_rate": 1e-4,
    }
    settings = {"network": {"clients": 10_000, "aps": 1}, "uplink.scheme": "ideal", "training": training}
    data = (inputs, labels), (inputs[:4], labels[:4])
    [record] = ota.run(ota.load_config("demo", settings), "a", model=model, data=data, report=False).metrics
    assert len(record["participants"]) == 2 and record["uplink_nmse_db"] <= -120
