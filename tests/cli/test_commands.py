import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import pytest
from typer.testing import CliRunner

from otafl_hw.cli import app as cli
from otafl_hw.codecs import Codec
from otafl_hw.config.load import dump_config
from tests.runs.parts import tiny


def otafl(folder, *arguments, python=()):
    command = [sys.executable, *python, "-m", "otafl_hw", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "presets"),
        (["--version"], 0, f"otafl {metadata.version('otafl-hw')}\n"),
        (["presets"], 0, "paper-cell-free"),
        (["presets", "demo"], 0, "cnn-small"),
        (["presets", "dem"], 2, "did you mean `demo`"),
        (["run", "--set", "training.round=3"], 2, "did you mean `rounds`"),
        (["link", "nothing.yaml"], 2, "nothing.yaml: no such file"),
        (["check", "demo", "--set", "network.aps=0"], 2, "network.aps"),
    ],
)
def test_quick_answers_load_nothing_heavy_and_leave_nothing_behind(tmp_path, arguments, status, text):
    done = otafl(tmp_path, *arguments, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert text in done.stdout + done.stderr and "Traceback" not in done.stderr
    assert not imported & {"torch", "scipy", "matplotlib", "sionna", "pandas"}
    assert not list(tmp_path.iterdir())


def test_link_prints_one_object_and_replays_its_own_recording(tmp_path):
    bench = ["link", "virtual-lab", "--json", "--set"]
    live = otafl(
        tmp_path, *bench, "backend=sionna-waveform", "--set", "record=true", "--trials", "2", "--out", "a"
    )
    again = otafl(tmp_path, *bench, "backend=replay", "--set", "replay.dir=a")
    live, again = json.loads(live.stdout), json.loads(again.stdout)
    assert live["uplink_nmse_db"] < -25 and live["downlink_nmse_db"] < -20
    assert len(live["client_gains"]) == len(live["client_gain_errors"]) == 4
    assert again["uplink_nmse_db"] == pytest.approx(live["uplink_nmse_db"], abs=1e-3)
    assert "Received spectrum" in (tmp_path / "a" / "link.html").read_text()


def test_check_opens_the_files_that_a_config_names(tmp_path):
    done = otafl(tmp_path, "check", "paper-cell-free", "--set", "data.dir=nowhere")
    assert done.returncode == 2 and "nowhere" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", [["check"], ["link", "--trials", "1"]])
def test_unused_settings_are_named(command, monkeypatch, capsys):
    settings = ["network.clients=2", "network.aps=1", "channel.delay_spread_s=1e-6"]
    monkeypatch.setattr(sys, "argv", ["otafl", *command, "demo", *(f"--set={each}" for each in settings)])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert "Left unused: channel.delay_spread_s (needs" in capsys.readouterr().err


class Faulty(Codec):
    def encode(self, values, client):
        return values.nothing


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        (
            f"uplink.codecs=[{__name__}:Faulty]",
            "uplink.codecs: in a trial on made-up updates: AttributeError",
        ),
        (
            "uplink.scheme=python:object",
            "uplink.scheme: this config is of a run that was given a Python object",
        ),
    ],
)
def test_link_refuses_a_part_that_cannot_work_by_its_key(setting, text, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["otafl", "link", "demo", "--set=network.clients=2", f"--set={setting}"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert text in capsys.readouterr().err


def test_sigterm_closes_a_virtual_lab_and_leaves_no_temporary_folder(tmp_path):
    with (
        tempfile.TemporaryDirectory() as scratch,  # short, for the nodes' sockets
        subprocess.Popen(
            [sys.executable, "-m", "otafl_hw", "link", "virtual-lab", "--trials", "100000"],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": scratch},
            stderr=subprocess.PIPE,
        ) as process,
    ):
        while process.poll() is None and not any(p.stat().st_size for p in Path(scratch).glob("*/*.jsonl")):
            time.sleep(0.05)
        process.terminate()
        assert b"Traceback" not in process.communicate()[1] and process.returncode == 130
        assert not list(Path(scratch).glob("otafl-*"))


@pytest.mark.parametrize("command", [["link", "--trials", "1"], ["check"], ["run"]], ids=lambda each: each[0])
def test_a_caution_about_the_channel_reaches_the_terminal(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("otafl_hw.links.describe_network", lambda *_: {"notes": ["its delays were erased"]})
    monkeypatch.setattr("otafl_hw.experiment._write_report", lambda run: None)
    (tmp_path / "tiny.yaml").write_text(dump_config(tiny(training__rounds=1)))
    done = CliRunner().invoke(cli.app, [*command, "tiny.yaml"], catch_exceptions=False)
    assert done.exit_code == 0 and "Note: its delays were erased" in done.output
