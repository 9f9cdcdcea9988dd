"""What each format version stored must keep opening. Never regenerate these folders."""

import shutil
from pathlib import Path

import pytest

import otafl_hw as ota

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
    assert replayed["difference_from_recorded_db"] < -60
    recorded = first.get("payload_nmse_db", first["uplink_nmse_db"])
    assert replayed["uplink_nmse_db"] == pytest.approx(recorded, abs=0.05)
    longer = ota.load_config(folder / "config.yaml", {"training.rounds": 2})
    assert ota.run(longer, folder, resume=True, report=False).metrics[0] == first
