import os

import pytest

# Flower reads this as it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

from flwr.supercore.task_identity import TaskIdentity


@pytest.fixture(autouse=True)
def as_in_a_server_app(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
