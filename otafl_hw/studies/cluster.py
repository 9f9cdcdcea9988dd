"""Carries out a study's runs, on worker processes of this machine or on a running Dask scheduler."""

import logging
import os
import shutil
import signal
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from queue import Empty, SimpleQueue

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster
from distributed.comm import get_address_host_port

from otafl_hw.config.load import dump_config
from otafl_hw.runs.stopping import CAN_BLOCK_SIGNALS, uninterrupted
from otafl_hw.storage import folders as files
from otafl_hw.studies.jobs import JobResult, StudyJob, perform
from otafl_hw.studies.worker_files import WorkerFiles, perform_on_copies
from phy.errors import InputError

CONNECT_TIMEOUT_S = 10
SUBMITTED_AHEAD = 500
LOCAL_SETTINGS: dict[str, object] = {
    # Dask's default hands every freed tensor back to the system, and mapping it again takes a fifth of a run's time.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
SCHEDULER_GONE = "the Dask scheduler has gone; the same command continues the study"
Finished = Generator[tuple[StudyJob, str | None], None, None]
"""Yields each job as it ends, with its error message if it failed."""
Say = Callable[[str], object]


def local_workers(asked: int | None, jobs: list[StudyJob]) -> int:
    """The number of worker processes: as many as asked for, but no more than the cores can take.

    By default a GPU gets one, since each worker would take its own share of the card's memory.
    """
    most = max(1, CPU_COUNT // jobs[0].threads)
    usual = most if all(job.config.device == "cpu" for job in jobs) else 1
    return min(asked or usual, most)


def run_locally(jobs: list[StudyJob], runs: Path, workers: int) -> Finished:
    """Run the jobs on local workers. These write to `runs` themselves, so a stopped run resumes at its last round."""
    stack = ExitStack()
    if CAN_BLOCK_SIGNALS:
        resource_tracker.ensure_running()  # or its start, before the first worker's, would unblock them
    try:
        with uninterrupted():  # Dask cannot close a cluster that has half started
            client = _start_cluster(stack, min(workers, len(jobs)))
        for job, result in _results(client, jobs, partial(_perform_in, runs)):
            yield job, result.error
    finally:
        with uninterrupted():
            stack.close()


def _start_cluster(stack: ExitStack, workers: int) -> Client:
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="otafl-"))
    stack.callback(_restore_environment, dict(os.environ))  # Dask sets its workers' variables in ours
    stack.enter_context(dask.config.set(LOCAL_SETTINGS | {"temporary-directory": scratch}))
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=0,
        silence_logs=logging.CRITICAL,
        preload="from otafl_hw.startup import tune_process\ntune_process()",
        host="127.0.0.1",
        security=True,  # a throw-away certificate: without it, any user of this machine could send code
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    return stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))


def connect(address: str) -> Client:
    """Connect to a running Dask scheduler. Raises InputError if there is none at the address."""
    try:
        get_address_host_port(address)  # a Client with a malformed address fails, and then cannot close
        return Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"--scheduler: no Dask scheduler at {address}: {error}") from error


def run_remotely(jobs: list[StudyJob], runs: Path, client: Client, say: Say) -> Finished:
    """Run the jobs on a scheduler's workers. They get copies of the study's files, and send each run's folder back."""
    name = f"otafl-{uuid.uuid4().hex}"
    client.register_plugin(WorkerFiles(name, (job.config for job in jobs), jobs[0].trials is None))
    try:
        for job, result in _results(client, jobs, partial(perform_on_copies, plugin=name), say):
            if result.files:
                _store(job, result.files, runs / job.id)
            yield job, result.error
    finally:
        if client.status == "running":
            client.unregister_worker_plugin(name)


def _perform_in(runs: Path, job: StudyJob) -> JobResult:
    """Run a job on a local worker. Ctrl-C stays blocked here, since the study closes its workers in order."""
    if CAN_BLOCK_SIGNALS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    return perform(job, runs / job.id)


def _results(
    client: Client, jobs: list[StudyJob], task: Callable[[StudyJob], JobResult], say: Say = str
) -> Iterator[tuple[StudyJob, JobResult]]:
    """Submit the jobs, and yield each with its result as it ends.

    Many are submitted ahead, so that a cluster that adapts sees the work. Dask gives a dead worker's runs to another,
    up to three times, and blames them all. So those that it gives up on are tried again, one to a worker.
    """
    suspects = []
    for job, result in _submitted(client, jobs, task, SUBMITTED_AHEAD, say):
        if isinstance(result, KilledWorker):
            suspects.append(job)
        else:
            yield job, result
    for job, result in _submitted(client, suspects, task, 0, say):
        if isinstance(result, KilledWorker):
            result = JobResult(f"{result.allowed_failures + 1} workers died in this run; out of memory?", {})
        yield job, result


def _submitted(
    client: Client, jobs: list[StudyJob], task: Callable[[StudyJob], JobResult], ahead: int, say: Say
) -> Iterator[tuple[StudyJob, JobResult | KilledWorker]]:
    """Keep one job submitted for each worker, and `ahead` more. Yields each job with its outcome as it ends."""
    waiting, workers = deque(enumerate(jobs)), None
    running: dict[Future, StudyJob] = {}
    ended: SimpleQueue[Future] = SimpleQueue()
    try:
        while waiting or running:
            if client.status != "running":
                raise ConnectionError(SCHEDULER_GONE)
            try:
                before, workers = workers, len(client.nthreads())
                if not workers and before != 0:
                    say(
                        f"The scheduler has no workers; waiting for some, with {len(waiting) + len(running)} runs to do"
                    )
                while waiting and len(running) < max(1, workers) + ahead:
                    place, job = waiting.popleft()
                    future = client.submit(task, job, pure=False, priority=-place)
                    running[future] = job
                    future.add_done_callback(ended.put)
                future = ended.get(timeout=1)
            except Empty:
                continue
            except (OSError, RuntimeError) as error:
                raise ConnectionError(SCHEDULER_GONE) from error
            yield running.pop(future), _outcome(future)
    finally:
        for future in running:
            future.release()


def _outcome(future: Future) -> JobResult | KilledWorker:
    if future.cancelled():
        raise ConnectionError(SCHEDULER_GONE)
    try:
        return future.result()
    except KilledWorker as error:
        return error
    except Exception as error:  # as from a worker on which otafl-hw is not installed
        return JobResult(f"{type(error).__name__}: {error}", {})
    finally:
        future.release()


def _store(job: StudyJob, contents: dict[str, bytes], folder: Path) -> None:
    """Write a remote run's folder atomically, with a config that names this machine's files and not the worker's."""
    staged = files.staging_path(folder)
    shutil.rmtree(staged, ignore_errors=True)
    for name, content in contents.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        files.replace(staged / name, content)
    if files.CONFIG in contents:
        files.replace(staged / files.CONFIG, dump_config(job.config))
    for name in contents.keys() & {files.MANIFEST, files.MEASUREMENT}:
        config = job.config.model_dump(mode="json")
        files.write_json(staged / name, files.read_json(staged / name) | {"config": config})
    shutil.rmtree(folder, ignore_errors=True)
    staged.rename(folder)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
