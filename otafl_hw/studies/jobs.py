"""One run of a study, as a worker carries it out."""

import shutil
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from otafl_hw.config.load import dump_config
from otafl_hw.config.schema import Config
from otafl_hw.measure import measure_link
from otafl_hw.runs.training import thread_count, train
from otafl_hw.storage import folders as files
from otafl_hw.storage.records import ENDED
from phy.errors import InputError, LinkError

_ONE_AT_A_TIME = threading.Lock()
"""Keeps a process's runs from overlapping, since they share its thread counts and dropout's generator."""


@dataclass(frozen=True)
class StudyJob:
    """One run or link measurement of a study: a case under one seed."""

    id: str
    config: Config
    trials: int | None
    """The number of trials of a link measurement, or None for a training run."""
    threads: int


@dataclass(frozen=True)
class JobResult:
    """What a worker returns for a job: its error message if it failed, and any files."""

    error: str | None
    files: dict[str, bytes]
    """The contents of the run's folder by path, from a worker that does not share the study's disk."""


def is_done(folder: Path) -> bool:
    """Whether a job's folder holds a result: a finished or diverged run, or a link measurement."""
    if (folder / files.MANIFEST).exists():
        return files.read_manifest(folder)["status"] in ENDED
    return (folder / files.MEASUREMENT).exists()


def mark_stopped(folder: Path, reason: str | None) -> None:
    """Update the status of a run whose worker was killed: `failed` if there is a reason, or else `interrupted`."""
    if (folder / files.MANIFEST).exists():
        with suppress(InputError), files.sole_writer(folder):
            if (manifest := files.read_manifest(folder))["status"] == "running":
                facts = {"status": "failed" if reason else "interrupted", "reason": reason}
                files.write_json(folder / files.MANIFEST, manifest | facts)


def perform(job: StudyJob, folder: Path) -> JobResult:
    """Carry out the job in `folder`, from where an earlier attempt stopped."""
    try:
        with _ONE_AT_A_TIME, thread_count(job.threads):
            if job.trials is None:
                if (folder / files.MANIFEST).exists() and "unkept" in files.read_manifest(folder):
                    shutil.rmtree(folder)  # a part's memory is in no checkpoint, so the run begins again
                run = train(job.config, folder, {}, resume=True)
                if run.status == "failed":
                    return JobResult(run.manifest["reason"], {})
            else:
                _measure(job.config, job.trials, folder)
    except (InputError, LinkError) as error:
        return JobResult(str(error), {})
    except Exception as error:  # a fault in one run, as in a user's scheme, must not end the study
        return JobResult(f"{type(error).__name__}: {error}", {})
    return JobResult(None, {})


def perform_apart(job: StudyJob) -> JobResult:
    """Carry out the job in a temporary folder, and return that folder's files in the result."""
    with tempfile.TemporaryDirectory(prefix="otafl-") as scratch:
        error = perform(job, Path(scratch)).error
        paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
        return JobResult(error, {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths})


def _measure(config: Config, trials: int, folder: Path) -> None:
    recordings = folder / files.RECORDINGS if config.record else None
    start = time.perf_counter()
    result = measure_link(config, trials, record_dir=recordings) | {"wall_s": time.perf_counter() - start}
    result.pop("diagnostics", None)
    with files.sole_writer(folder):
        files.replace(folder / files.CONFIG, dump_config(config))
        stored = {"format_version": files.FORMAT_VERSION, "config": config.model_dump(mode="json")}
        files.write_json(folder / files.MEASUREMENT, stored | result)
