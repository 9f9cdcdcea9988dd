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
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, track

from otafl_hw import identity, old_formats
from otafl_hw.config.conditions import unused_settings
from otafl_hw.reports.charts import too_crowded
from otafl_hw.reports.compare import Results, load_results, write_comparison
from otafl_hw.reports.results import Entry, ResultSet, setting_of
from otafl_hw.reports.settings import Tables
from otafl_hw.runs import notices
from otafl_hw.runs.stopping import sigterm_as_interrupt
from otafl_hw.storage import folders as files
from otafl_hw.studies import cluster, searching
from otafl_hw.studies.continuing import Experiment, adopt
from otafl_hw.studies.jobs import StudyJob, is_done, mark_stopped, perform
from otafl_hw.studies.plan import Plan, in_case, load_plan
from otafl_hw.validation import check_config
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
        plan, searched = searching.search(
            plan, lambda trials, name: _sweep(trials, folder / name, workers, scheduler, progress, [])
        )
    return _sweep(plan, folder, workers, scheduler, progress, searched)


def _sweep(
    plan: Plan,
    folder: Path,
    workers: int | None,
    scheduler: str | None,
    progress: bool,
    searched: list[dict[str, Any]],
) -> Results:
    unused, began = _unused(plan), old_formats.first_version(folder / files.STUDY)
    cases = [replace(case, config=old_formats.config_to_continue(case.config, began)) for case in plan.cases]
    plan = replace(plan, cases=cases)
    console = Console(stderr=True, quiet=not progress, highlight=False)
    with sigterm_as_interrupt(), ExitStack() as stack:
        checked = _checked_cases(plan)
        experiments = list(track(checked, "Checking", len(cases), console=console, transient=True))
        client = stack.enter_context(cluster.connect(scheduler)) if scheduler else None
        stack.enter_context(files.sole_writer(folder))
        changes = adopt(folder, experiments, plan.seeds)
        jobs, record = _jobs(plan, experiments)
        record |= {
            "cautions": [*plan.cautions, *unused, *changes],
            "changes": changes,
            old_formats.BEGAN: began,
        }
        files.write_json(folder / files.STUDY, record | {"searched": searched})
        crowded = _crowded_figures(plan, folder)
        for text in unused + changes + crowded:
            console.out(text)
        count = cluster.local_workers(workers, jobs)
        try:
            _complete(jobs, folder, count, client, console)
        except KeyboardInterrupt:
            console.out(f"The same command continues the study in {folder}.")
            raise
        console.out(f"Writing the report of {len(jobs)} runs")
        results = load_results(folder)
        write_comparison(results, folder, lambda text: None if text in crowded else console.out(text))
    return results


def _crowded_figures(plan: Plan, folder: Path) -> list[str]:
    """A notice for each of the study's figures that will have too many lines or panels. It needs no results."""
    planned = ResultSet(
        [folder], [Entry(case.labels, 0, folder, "", "pending") for case in plan.cases], plan.name
    )
    return [why for chart in plan.study.figures if (why := too_crowded(chart, planned))]


def _complete(
    jobs: list[StudyJob], folder: Path, workers: int, client: Client | None, console: Console
) -> None:
    pending = [job for job in jobs if not is_done(folder / files.STUDY_RUNS / job.id)]
    failures: dict[str, str] = {}
    files.write_json(folder / files.FAILURES, failures)
    where = "the scheduler's workers" if client else f"up to {workers} local worker(s)"
    console.out(f"{len(pending)} of {len(jobs)} runs to do, on {where}, in {folder}")
    columns = ("Runs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    try:
        with (
            Progress(*columns, console=console, disable=console.quiet) as bar,
            closing(_carry_out(pending, folder / files.STUDY_RUNS, workers, client, console.out)) as ended,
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
            mark_stopped(folder / files.STUDY_RUNS / job.id, failures.get(job.id))


def _carry_out(
    jobs: list[StudyJob], runs: Path, workers: int, client: Client | None, say: cluster.Say
) -> cluster.Finished:
    """Run the jobs, and yield each as it ends. Those on radios come last, one at a time and in this process."""
    if simulated := [job for job in jobs if job.config.backend != "usrp"]:
        if client:
            yield from cluster.run_remotely(simulated, runs, client, say)
        else:
            yield from cluster.run_locally(simulated, runs, workers)
    for job in jobs:
        if job.config.backend == "usrp":
            yield job, perform(job, runs / job.id).error


def _checked_cases(plan: Plan) -> Iterator[Experiment]:
    """Check every case before the first run, so that no mistake waits until its turn."""
    trials = None if plan.study.measure == "training" else plan.study.trials
    of_references, known_tasks = cache(identity.of_references), dict[str, Any]()
    for case in plan.cases:
        config = case.config.model_copy(update={"seed": plan.seeds[0]})
        try:
            checked = check_config(config, f"sweep {plan.study.measure}", known_tasks=known_tasks)
        except InputError as error:
            raise InputError(in_case(f"{plan.name}: {error}", case.labels)) from error
        yield Experiment(case, checked.fingerprint | of_references(identity.references(config)), trials)


def _unused(plan: Plan) -> list[str]:
    trains = plan.study.measure == "training"
    counts = Counter(item for case in plan.cases for item in unused_settings(case.config, trains).items())
    lines = []
    for count in sorted(set(counts.values()), reverse=True):
        where = f", in {count} of {len(plan.cases)} cases" if count < len(plan.cases) else ""
        unused = dict(item for item, times in counts.items() if times == count)
        lines += [text + where for text in notices.of_unused(unused)]
    return lines


def _jobs(plan: Plan, experiments: list[Experiment]) -> tuple[list[StudyJob], dict[str, Any]]:
    """The distinct jobs, and the record for study.json. Jobs go seed by seed, so that a stopped study is balanced."""
    jobs, entries = {}, []
    for seed in plan.seeds:
        for each in experiments:
            id, config = f"{each.id}-seed{seed}", each.case.config.model_copy(update={"seed": seed})
            jobs[id] = StudyJob(id, config, each.trials, plan.study.threads)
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
