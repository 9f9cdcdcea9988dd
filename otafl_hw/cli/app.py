"""The `otafl` command: its subcommands, and the exit status for each kind of error."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from otafl_hw.cli.experiments import check, conform, link, presets, report, run, sweep
from otafl_hw.cli.hosts import client, deploy, keys, node
from otafl_hw.runs.stopping import sigterm_as_interrupt
from phy.errors import InputError, LinkError


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"otafl {metadata.version('otafl-hw')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Over-the-air federated learning, in simulation and on USRPs."""


app = typer.Typer(
    callback=_options,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (run, link, sweep, report, presets, check, conform, deploy, node, client, keys):
    app.command()(_command)


def main() -> None:
    """Run the command line. Bad input exits with status 2, and a failed link or file with 1."""
    try:
        with sigterm_as_interrupt():
            app()
    except (InputError, LinkError, OSError) as error:
        typer.echo(f"otafl: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
