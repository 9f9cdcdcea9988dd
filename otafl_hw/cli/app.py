"""The `otafl` command: its subcommands, and the exit status for each kind of error."""

import platform
import sys
from importlib import metadata
from importlib.util import find_spec
from typing import Annotated

import typer

from otafl_hw.cli.experiments import check, conform, link, presets, report, run, sweep
from otafl_hw.cli.hosts import client, deploy, keys, node
from otafl_hw.runs.stopping import sigterm_as_interrupt
from phy.errors import InputError, LinkError

NODE_COMMANDS = ("node", "keys")
"""The commands that work under Python 3.10, where only a radio node's packages can be installed."""


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"otafl {metadata.version('otafl-hw')}")
        raise typer.Exit


def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Over-the-air federated learning, in simulation and on USRPs."""
    command = context.invoked_subcommand
    if sys.version_info < (3, 11) and command not in NODE_COMMANDS:
        raise InputError(
            f"`otafl {command}` needs Python 3.11 or newer, and this is {platform.python_version()}, "
            "which serves only `otafl node` and `otafl keys`"
        )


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
    except ModuleNotFoundError as error:
        if find_spec("torch"):  # the whole package is installed, so the cause is another
            raise
        typer.echo(f"otafl: {error}: this is a radio node's install; `pip install .` adds the rest", err=True)
        sys.exit(2)
