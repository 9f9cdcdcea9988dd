"""The commands that check, run and report experiments. Heavy imports wait until the config is known to be good."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from otafl_hw.config import load
from otafl_hw.config.conditions import unused_settings
from otafl_hw.config.load import load_config, parse_settings
from otafl_hw.runs import notices
from otafl_hw.storage.folders import REPORT, stored_config
from otafl_hw.storage.reading import suggestion
from otafl_hw.storage.records import ENDED
from otafl_hw.studies.settings import shipped_studies
from phy.errors import InputError

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A preset's name, or a YAML file.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as training.rounds=10. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def run(
    source: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="A preset or a file. Default: demo.")
    ] = None,
    settings: Settings = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. Default: a new one under ./runs.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
) -> None:
    """Train a model over the air."""
    overrides = parse_settings(settings)
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to continue")
    if resume and out and source is None:
        config = load_config(stored_config(out), overrides)
    else:
        config = load_config(source or "demo", overrides)

    from otafl_hw import experiment

    result = experiment.run(config, out, resume=resume, progress=True)
    _print_notes(
        result.manifest["link"].get("notes", []) + notices.of_budgets(result.manifest, result.metrics)
    )
    typer.echo(result.outcome())
    typer.echo(f"Report: {result.report}")
    if result.status != "finished":
        raise typer.Exit(1)


def sweep(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A shipped study's name, or a YAML file.")],
    settings: Settings = None,
    out: Annotated[Path | None, typer.Option(help="The study's folder. Default: ./runs/STUDY.")] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Processes on this machine, up to one a core. Default: that; 1 on a GPU."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A running Dask scheduler, in place of --workers.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run the study's smaller form.")] = False,
) -> None:
    """Run a study over many settings and seeds. The same command continues a stopped one."""
    from otafl_hw.studies.plan import load_plan

    overrides = parse_settings(settings)
    load_plan(study, quick, overrides)  # refuses a bad study before the heavy imports

    from otafl_hw.studies import sweeping

    results = sweeping.sweep(
        study, out, workers=workers, scheduler=scheduler, quick=quick, overrides=overrides, progress=True
    )
    statuses = Counter(entry.status for entry in results.entries)
    typer.echo(", ".join(f"{count} {status}" for status, count in statuses.items()))
    typer.echo(f"Report: {results.folders[0] / REPORT}")
    if statuses.keys() - ENDED:
        raise typer.Exit(1)


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs or studies.")],
    out: Annotated[
        Path | None,
        typer.Option(help="Where a comparison goes. Default: a new folder under ./runs."),
    ] = None,
) -> None:
    """Write the report of a run or a study again, or compare several."""
    from otafl_hw.reports.compare import report

    typer.echo(f"Report: {report(folders, out)}")


def link(
    source: Source,
    settings: Settings = None,
    trials: Annotated[int, typer.Option(min=1, help="Rounds to measure.")] = 20,
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(help="A new folder for the page, and for a recording.")] = None,
) -> None:
    """Measure the link, with no training."""
    config = load_config(source, parse_settings(settings))

    from otafl_hw.experiment import measure_into

    figures = measure_into(config, trials, out, page=not as_json and config.sample_level)
    if as_json:
        typer.echo(json.dumps(figures, allow_nan=False))
    else:
        from otafl_hw.reports.link import print_figures

        print_figures(figures)
    _name_unused(figures["unused"])
    _print_notes(figures["link"].get("notes", []))


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        typer.echo(f"Note: {note}", err=True)


def _name_unused(unused: dict[str, str]) -> None:
    for text in notices.of_unused(unused):
        typer.echo(text, err=True)


def check(
    source: Source,
    settings: Settings = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(help="On radios: the folder for the page.")] = None,
    twin: Annotated[
        Path | None, typer.Option(help="On radios: save the lab as a simulator's config.")
    ] = None,
) -> None:
    """Validate a config and the files that it names. On radios, run the pre-flight test."""
    config = load_config(source, parse_settings(settings))
    _name_unused(unused_settings(config, trains=config.backend != "replay"))
    if config.backend == "usrp":
        from otafl_hw.preflight import check_lab

        result = check_lab(config, out, twin=twin)
        if as_json:
            typer.echo(json.dumps(result.as_json(), allow_nan=False))
        else:
            result.print()
        raise typer.Exit(0 if result.ok else 1)
    if out or twin:
        raise InputError(f"--out and --twin measure a lab, and need `backend: usrp`, not {config.backend}")

    from otafl_hw.validation import check_config

    purpose = "check recording" if config.backend == "replay" else "check simulation"
    _print_notes(check_config(config, purpose).notes)
    typer.echo(json.dumps({"ok": True}) if as_json else f"{source} is valid")


def conform(source: Source, settings: Settings = None) -> None:
    """Run the conformance suite on a config's backend and schemes."""
    config = load_config(source, parse_settings(settings))

    from otafl_hw.conformance import check_conformance

    findings = check_conformance(config)
    for finding in findings:
        typer.echo(f"{'ok' if finding.passed else 'FAILED':<7}{finding.name}: {finding.detail}")
    raise typer.Exit(0 if all(finding.passed for finding in findings) else 1)


def presets(name: Annotated[str | None, typer.Argument(help="The one to print.")] = None) -> None:
    """List the presets and studies, or print one to start from."""
    shipped = load.presets()
    if name is None:
        for each, path in shipped.items():
            typer.echo(f"{each:<19}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")
        typer.echo(f"\nStudies, for `otafl sweep`: {', '.join(shipped_studies())}")
    elif name in shipped_studies():
        typer.echo(shipped_studies()[name].read_text("utf-8"), nl=False)
    elif name in shipped:
        typer.echo(shipped[name].read_text("utf-8"), nl=False)
    else:
        raise InputError(f"no preset is named {name!r}; {suggestion(name, shipped | shipped_studies())}")
