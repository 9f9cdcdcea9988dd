"""`ota.sweep`: check a study, carry out what is left of it, and write its report."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from distributed import Client
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from fl.data.datasets import SOURCES
from otafl_hw.config.schema import Config
from otafl_hw.config.unused import unused_settings
from otafl_hw.hardware import keys
from otafl_hw.links import open_link
from otafl_hw.parts import link_parts, make_part
from otafl_hw.rehearsal import rehearse_codecs
from otafl_hw.reports.compare import Results, load_results, write_comparison
from otafl_hw.reports.results import setting_of
from otafl_hw.reports.settings import Tables
from otafl_hw.runs import identity, notices, version1
from otafl_hw.runs.stopping import sigterm_as_interrupt
from otafl_hw.runs.tensorboard import check_tensorboard
from otafl_hw.storage import folders as files
from otafl_hw.studies import cluster, searching
from otafl_hw.studies.continuing import Experiment, adopt
from otafl_hw.studies.jobs import Job, is_done, mark_stopped, perform
from otafl_hw.studies.plan import Plan, describe_labels, load_plan
from otafl_hw.task_data import client_sizes, load_data
from otafl_hw.tasks import build_task, loaded_weights, make_scheduler, payload_size
from phy.errors import InputError
from phy.schemes.base import Scheme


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

    out: by default ./runs/<study>. workers: processes on this machine, by default one a core, or one for a GPU.
    scheduler: the address of a running Dask scheduler, in their place. overrides: config keys for all runs.
    """
    if workers is not None and (scheduler or workers < 1):
        raise InputError("give either a positive number of workers or a scheduler's address")
    plan = load_plan(study, quick, overrides)
    folder = Path(out or files.RUNS / files.file_name(plan.name)).expanduser().absolute()
    inner = folder / searching.FOLDER
    if not files.is_unused(folder) and not any((each / files.STUDY).exists() for each in (folder, inner)):
        raise InputError(f"{folder} is not empty and holds no study; choose another folder")
    searched: list[dict[str, Any]] = []
    if plan.study.search:
        trials = _sweep(searching.trials_of(plan), inner, workers, scheduler, progress, [])
        plan, searched = searching.chosen(plan, trials)
    return _sweep(plan, folder, workers, scheduler, progress, searched)


def _sweep(
    plan: Plan,
    folder: Path,
    workers: int | None,
    scheduler: str | None,
    progress: bool,
    searched: list[dict[str, Any]],
) -> Results:
    unused, began = _unused(plan), files.FORMAT_VERSION
    if (folder / files.STUDY).exists():
        began = version1.began_with(files.read_json(folder / files.STUDY, "format_version"))
    if began == 1:
        plan = replace(
            plan, cases=[replace(case, config=version1.pinned(case.config)) for case in plan.cases]
        )
    console = Console(stderr=True, quiet=not progress, highlight=False)
    with sigterm_as_interrupt(), ExitStack() as stack:
        experiments = list(_tried_cases(plan))
        client = stack.enter_context(cluster.connect(scheduler)) if scheduler else None
        stack.enter_context(files.sole_writer(folder))
        changes = adopt(folder, experiments, plan.seeds)
        jobs, record = _jobs(plan, experiments)
        record |= {"cautions": [*plan.cautions, *unused, *changes], "changes": changes, version1.BEGAN: began}
        files.write_json(folder / files.STUDY, record | {"searched": searched})
        for text in unused + changes:
            console.out(text)
        count = cluster.local_workers(workers, jobs)
        try:
            _complete(jobs, folder, count, client, console)
        except KeyboardInterrupt:
            console.out(f"The same command continues the study in {folder}.")
            raise
        results = load_results(folder)
        write_comparison(results, folder)
    return results


def _complete(jobs: list[Job], folder: Path, workers: int, client: Client | None, console: Console) -> None:
    pending = [job for job in jobs if not is_done(folder / "runs" / job.id)]
    failures: dict[str, str] = {}
    files.write_json(folder / files.FAILURES, failures)
    where = "the scheduler's workers" if client else f"up to {workers} local worker(s)"
    console.out(f"{len(pending)} of {len(jobs)} runs to do, on {where}, in {folder}")
    if client and not client.nthreads():
        console.out("The scheduler has no workers yet; waiting for some")
    columns = ("Runs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    try:
        with (
            Progress(*columns, console=console, disable=console.quiet) as bar,
            closing(_carry_out(pending, folder / "runs", workers, client)) as ended,
        ):
            task = bar.add_task("", total=len(jobs), completed=len(jobs) - len(pending))
            for job, error in ended:
                if error:
                    failures[job.id] = error
                    files.write_json(folder / files.FAILURES, failures)
                    console.out(f"{job.config.name}, seed {job.config.seed}: {error}")
                bar.advance(task)
    finally:
        for job in pending:
            mark_stopped(folder / "runs" / job.id, failures.get(job.id))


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


def _tried_cases(plan: Plan) -> Iterator[Experiment]:
    """Load each case's data, model and scheme, so that no mistake waits until its turn."""
    trains, of_references = plan.study.measure == "training", cache(identity.of_references)
    tasks: dict[str, identity.Fingerprint] = {}
    for case in plan.cases:
        config = case.config.model_copy(update={"seed": plan.seeds[0]})
        task = repr((config.data, config.model, config.training, config.network.clients, config.device))
        try:
            if trains:
                check_tensorboard(config)
            if task not in tasks:
                tasks[task] = _try_task(config, trains)
            if trains:
                rehearse_codecs(config)
            if edited := identity.edited_modules(identity.references(config)):
                raise InputError(
                    f"module {edited[0]}: changed after Python imported it, so the workers would run other "
                    "code than this process checks: restart Python, or call importlib.reload"
                )
            if config.backend in ("sionna", "sionna-waveform"):
                with open_link(config.model_copy(update={"record": False})):
                    pass
            else:
                _try_without_radios(config)
        except InputError as error:
            where = f" (with {describe_labels(case.labels)})" if case.labels else ""
            raise InputError(f"{plan.name}: {error}{where}") from error
        used = tasks[task] | of_references(identity.references(config))
        yield Experiment(case, used, None if trains else plan.study.trials)


def _try_task(config: Config, trains: bool) -> identity.Fingerprint:
    """Returns its fingerprint. A link measurement reads a built-in data set only to deal it unequally."""
    if trains:
        data, used = load_data(config)
        build_task(config, data=data)
        return used | loaded_weights(config)
    payload_size(config), client_sizes(config), make_scheduler(config)
    deals = config.data.partition != "iid" and config.backend != "replay"
    return load_data(config)[1] if deals or config.data.name not in SOURCES else {}


def _try_without_radios(config: Config) -> None:
    if config.backend == "replay":
        if config.replay.combiner:
            make_part(Scheme, "replay.combiner", config.replay.combiner, config.replay.options)
        return
    link_parts(config)
    if not config.usrp.virtual:
        if config.usrp.key:
            keys.key_pair(config.usrp.key)
        for radio in config.radios.values():
            if radio.key:
                keys.public_key(radio.key)


def _unused(plan: Plan) -> list[str]:
    trains = plan.study.measure == "training"
    counts = Counter(item for case in plan.cases for item in unused_settings(case.config, trains).items())
    lines = []
    for count in sorted(set(counts.values()), reverse=True):
        where = f", in {count} of {len(plan.cases)} cases" if count < len(plan.cases) else ""
        unused = dict(item for item, times in counts.items() if times == count)
        lines += [text + where for text in notices.of_unused(unused)]
    return lines


def _jobs(plan: Plan, experiments: list[Experiment]) -> tuple[list[Job], dict[str, Any]]:
    """The distinct jobs, seed by seed so that a stopped study is balanced, and the study's record."""
    jobs, entries = {}, []
    for seed in plan.seeds:
        for each in experiments:
            id, config = f"{each.id}-seed{seed}", each.case.config.model_copy(update={"seed": seed})
            jobs[id] = Job(id, config, each.trials, plan.study.threads)
            on = setting_of(config.model_dump(include={"backend", "usrp"}))
            entries.append({"id": id, "labels": each.case.labels, "seed": seed, "on": on})
    return list(jobs.values()), {
        "format_version": files.FORMAT_VERSION,
        "name": plan.name,
        "description": plan.study.description,
        "figures": [chart.model_dump() for chart in plan.study.figures],
        "tables": plan.study.model_dump(include=set(Tables.model_fields)),
        "trials": experiments[0].trials,
        "fingerprints": {each.id: each.fingerprint for each in experiments},
        "runs": entries,
    }
