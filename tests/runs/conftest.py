import pytest


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Work in an empty folder, since a run without `out` writes to ./runs."""
    monkeypatch.chdir(tmp_path)
