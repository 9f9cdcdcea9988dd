"""`otafl sweep`. Heavy imports wait until the study is known to be good."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from otafl_hw.cli.options import Settings
from otafl_hw.config.load import parse_settings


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
    from otafl_hw.storage.folders import REPORT  # a radio host's light install lacks filelock
    from otafl_hw.studies.plan import load_plan

    overrides = parse_settings(settings)
    load_plan(study, quick, overrides)

    from otafl_hw.studies import sweeping

    results = sweeping.sweep(
        study, out, workers=workers, scheduler=scheduler, quick=quick, overrides=overrides, progress=True
    )
    statuses = Counter(entry.status for entry in results.entries)
    typer.echo(", ".join(f"{count} {status}" for status, count in statuses.items()))
    typer.echo(f"Report: {results.folders[0] / REPORT}")
    if statuses.keys() - {"finished", "diverged"}:
        raise typer.Exit(1)
