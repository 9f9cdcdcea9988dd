import pytest

from otafl_hw.studies import cluster
from otafl_hw.studies.jobs import perform


@pytest.fixture
def in_process(monkeypatch):
    """Carries out the jobs without workers, and lists them."""
    done = []

    def run_locally(jobs, runs, workers):
        for job in jobs:
            done.append(job)
            yield job, perform(job, runs / job.id).error

    monkeypatch.setattr(cluster, "run_locally", run_locally)
    return done
