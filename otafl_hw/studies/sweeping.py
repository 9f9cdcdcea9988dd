"""`ota.sweep`: check a study, carry out what is left of it, and write its report."""

import hashlib
from collections.abc import Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from distributed import Client
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from otafl_hw.config.schema import Config
from otafl_hw.hardware import keys
from otafl_hw.links import make_scheme, open_link
from otafl_hw.reports.compare import write_comparison
from otafl_hw.reports.results import Results, load_results, setting_of
from otafl_hw.storage import folders as files
from otafl_hw.studies import cluster
from otafl_hw.studies.inputs import fingerprinter
from otafl_hw.studies.jobs import Job, is_done, perform
from otafl_hw.studies.plan import Plan, describe_labels, load_plan
from otafl_hw.tasks import build_task, payload_size
from phy.errors import InputError


def sweep(
    study: str | Path,
    out: str | Path | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    quick: bool = False,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Results:
    """Run a shipped study or a study file. Runs that have ended in `out` are not run again.

    out: by default ./runs/<study>. workers: processes on this machine, by default one a core.
    scheduler: the address of a running Dask scheduler, in their place. overrides: config keys for all runs.
    """
    if workers is not None and (scheduler or workers < 1):
        raise InputError("give either a positive number of workers or a scheduler's address")
    plan = load_plan(study, quick, overrides)
    folder = Path(out or files.RUNS / files.file_name(plan.name)).expanduser().absolute()
    if not files.is_unused(folder) and not (folder / files.STUDY).exists():
        raise InputError(f"{folder} is not empty and holds no study; choose another folder")
    _try_cases(plan)
    jobs, record = _jobs(plan)
    with cluster.connect(scheduler) if scheduler else nullcontext() as client, files.sole_writer(folder):
        _check_nothing_is_dropped(folder, jobs)
        files.write_json(folder / files.STUDY, record)
        pending = [job for job in jobs.values() if not is_done(folder / "runs" / job.id)]
        failures: dict[str, str] = {}
        files.write_json(folder / files.FAILURES, failures)
        console = Console(stderr=True, quiet=not progress)
        columns = ("Runs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        count = cluster.local_workers(workers, plan.study.threads)
        where = f"the workers of {scheduler}" if scheduler else f"up to {count} local worker(s)"
        console.out(f"{len(pending)} of {len(jobs)} runs to do, on {where}, in {folder}", highlight=False)
        if client and not client.nthreads():
            console.out("The scheduler has no workers yet; waiting for some", highlight=False)
        with (
            Progress(*columns, console=console, disable=not progress) as bar,
            closing(_carry_out(pending, folder / "runs", count, client)) as ended,
        ):
            task = bar.add_task("", total=len(jobs), completed=len(jobs) - len(pending))
            for job, error in ended:
                if error:
                    failures[job.id] = error
                    files.write_json(folder / files.FAILURES, failures)
                    console.out(f"{job.config.name}, seed {job.config.seed}: {error}", highlight=False)
                bar.advance(task)
        results = load_results(folder)
        write_comparison(results, folder)
    return results


def _carry_out(jobs: list[Job], runs: Path, workers: int, client: Client | None) -> cluster.Finished:
    """Runs on radios come last, one at a time and in this process, with the machine to themselves."""
    if simulated := [job for job in jobs if job.config.backend != "usrp"]:
        if client:
            yield from cluster.run_remotely(simulated, runs, client)
        else:
            yield from cluster.run_locally(simulated, runs, workers)
    for job in jobs:
        if job.config.backend == "usrp":
            yield job, perform(job, runs / job.id).error


def _try_cases(plan: Plan) -> None:
    """Load each case's data, model and scheme, so that no mistake waits until its turn."""
    tried = set()
    for case in plan.cases:
        config = case.config.model_copy(update={"seed": plan.seeds[0]})
        task = repr((config.data, config.model, config.training, config.network.clients, config.device))
        try:
            if task not in tried:
                build_task(config) if plan.study.measure == "training" else payload_size(config)
                tried.add(task)
            if config.backend in ("sionna", "sionna-waveform"):
                with open_link(config.model_copy(update={"record": False})):
                    pass
            else:
                _try_without_radios(config)
        except InputError as error:
            where = f" (with {describe_labels(case.labels)})" if case.labels else ""
            raise InputError(f"{plan.name}: {error}{where}") from error


def _try_without_radios(config: Config) -> None:
    if config.backend == "replay":
        if config.replay.combiner:
            make_scheme("replay", config.replay.combiner, dict(config.replay.options))
        return
    make_scheme("uplink", config.uplink.scheme, config.uplink.options)
    if not config.usrp.virtual:
        if config.usrp.key:
            keys.key_pair(config.usrp.key)
        for radio in config.radios.values():
            if radio.key:
                keys.public_key(radio.key)


def _jobs(plan: Plan) -> tuple[dict[str, Job], dict[str, Any]]:
    """The distinct jobs, seed by seed so that a stopped study is balanced, and the study's record."""
    study, fingerprint = plan.study, fingerprinter(plan.study.measure == "training")
    trials = study.trials if study.measure == "link" else None
    prints = [fingerprint(case.config) for case in plan.cases]
    jobs, entries = {}, []
    for seed in plan.seeds:
        for case, config_print in zip(plan.cases, prints, strict=True):
            id = f"{hashlib.sha256(f'{config_print} {trials}'.encode()).hexdigest()[:12]}-seed{seed}"
            jobs[id] = Job(id, case.config.model_copy(update={"seed": seed}), trials, study.threads)
            on = setting_of(case.config.model_dump(include={"backend", "usrp"}))
            entries.append({"id": id, "labels": case.labels, "seed": seed, "on": on})
    return jobs, {
        "format_version": files.FORMAT_VERSION,
        "name": plan.name,
        "description": study.description,
        "cautions": plan.cautions,
        "figures": [chart.model_dump() for chart in study.figures],
        "runs": entries,
    }


def _check_nothing_is_dropped(folder: Path, jobs: dict[str, Job]) -> None:
    if not (folder / files.STUDY).exists():
        return
    for entry in files.read_json(folder / files.STUDY, "runs")["runs"]:
        if entry["id"] not in jobs and is_done(folder / "runs" / entry["id"]):
            raise InputError(
                f"{folder} holds results that this study would not give, such as runs/{entry['id']} "
                f"({describe_labels(entry['labels'])}): a setting, a file or a module has changed. "
                "A study may only grow; choose another folder with --out"
            )
