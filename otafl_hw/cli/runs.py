"""`otafl run` and `otafl report`. Heavy imports wait until the config is known to be good."""

from pathlib import Path
from typing import Annotated

import typer

from otafl_hw.cli.options import Settings
from otafl_hw.config.load import load_config, parse_settings
from phy.errors import InputError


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
    from otafl_hw.storage.folders import stored_config  # a radio host's light install lacks filelock

    overrides = parse_settings(settings or [])
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to continue")
    if resume and out and source is None:
        config = load_config(stored_config(out), overrides)
    else:
        config = load_config(source or "demo", overrides)

    from otafl_hw import experiment

    result = experiment.run(config, out, resume=resume, progress=True)
    for note in result.manifest["link"].get("notes", []):
        typer.echo(f"Note: {note}", err=True)
    typer.echo(result.outcome())
    typer.echo(f"Report: {result.report}")
    if result.status != "finished":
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
