import os
import shutil
import subprocess
import sys
from pathlib import Path

import otafl_hw as ota

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_a_wheel_in_any_folder(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in ("otafl_hw", "phy", "fl", "sim_backend", "testbed_configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", installed, source], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(installed)}
    script = (
        "import otafl_hw, otafl_hw.cli.app as cli, otafl_hw.studies.plan as plan;"
        "print(otafl_hw.__file__, *plan.shipped_studies()); cli.main()"
    )
    command = [sys.executable, "-c", script, "run", "--out", "demo", "--set", "training.rounds=12"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert str(installed) in done.stdout and "cell-free-fig2" in done.stdout and "report.html" in done.stdout
    assert ota.load_run(tmp_path / "demo").metrics[-1]["test_accuracy"] >= 0.85
