"""One run of a study, as a worker carries it out."""

import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from otafl_hw.config.load import dump_config
from otafl_hw.config.schema import Config
from otafl_hw.measure import measure_link
from otafl_hw.runs.training import run, thread_count
from otafl_hw.storage import folders as files
from phy.errors import InputError, LinkError

_ONE_AT_A_TIME = threading.Lock()
"""Thread counts and dropout's generator belong to the process, so its runs must not overlap."""


@dataclass(frozen=True)
class Job:
    id: str
    config: Config
    trials: int | None
    """None for training."""
    threads: int


@dataclass(frozen=True)
class Outcome:
    error: str | None
    files: dict[str, bytes]
    """The run's folder, from a worker that does not share the study's disk."""


def is_done(folder: Path) -> bool:
    if (folder / files.MANIFEST).exists():
        return files.read_manifest(folder)["status"] in ("finished", "diverged")
    return (folder / files.MEASUREMENT).exists()


def perform(job: Job, folder: Path) -> Outcome:
    """Carry out the job in `folder`, from where an earlier attempt stopped."""
    try:
        with _ONE_AT_A_TIME, thread_count(job.threads):
            if job.trials is None:
                run(job.config, folder, resume=True, report=False)
            else:
                _measure(job.config, job.trials, folder)
    except (InputError, LinkError) as error:
        return Outcome(str(error), {})
    except Exception as error:  # a fault in one run, as in a user's scheme, must not end the study
        return Outcome(f"{type(error).__name__}: {error}", {})
    return Outcome(None, {})


def perform_apart(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="otafl-") as scratch:
        error = perform(job, Path(scratch)).error
        paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
        return Outcome(error, {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths})


def _measure(config: Config, trials: int, folder: Path) -> None:
    recordings = folder / "recordings" if config.record else None
    start = time.perf_counter()
    result = measure_link(config, trials, record_dir=recordings) | {"wall_s": time.perf_counter() - start}
    result.pop("diagnostics", None)
    with files.sole_writer(folder):
        files.replace(folder / files.CONFIG, dump_config(config))
        files.write_json(folder / files.MEASUREMENT, result)
