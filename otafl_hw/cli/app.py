"""The `otafl` command. Heavy imports wait until the arguments are known to be good."""

import json
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from otafl_hw.cli.hosts import client, deploy, keys, node
from otafl_hw.cli.options import Settings, Source
from otafl_hw.cli.runs import report, run
from otafl_hw.cli.studies import sweep
from otafl_hw.config import load
from otafl_hw.config.unused import unused_settings
from otafl_hw.runs import notices
from otafl_hw.runs.stopping import sigterm_as_interrupt
from otafl_hw.storage.reading import suggestion
from otafl_hw.studies.shipped import shipped_studies
from phy.errors import InputError, LinkError

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def link(
    source: Source,
    settings: Settings = None,
    trials: Annotated[int, typer.Option(min=1, help="Rounds to measure.")] = 20,
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(help="A new folder for the page, and for a recording.")] = None,
) -> None:
    """Measure the link, with no training."""
    config = load.load_config(source, load.parse_settings(settings))

    from otafl_hw.experiment import measure_into

    figures = measure_into(config, trials, out, page=not as_json and config.sample_level)
    if as_json:
        typer.echo(json.dumps(figures, allow_nan=False))
    else:
        from otafl_hw.reports.link import print_figures

        print_figures(figures)
    _name_unused(figures["unused"])
    for note in figures["link"].get("notes", []):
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
    config = load.load_config(source, load.parse_settings(settings))
    _name_unused(unused_settings(config, trains=config.backend != "replay"))
    if config.backend == "usrp":
        from otafl_hw.preflight import check_lab

        result = check_lab(config, out, twin=twin)
        typer.echo(json.dumps(result.as_json(), allow_nan=False)) if as_json else result.print()
        raise typer.Exit(0 if result.ok else 1)
    if out or twin:
        raise InputError(f"--out and --twin measure a lab, and need `backend: usrp`, not {config.backend}")

    from otafl_hw.validation import check_config

    purpose = "check recording" if config.backend == "replay" else "check simulation"
    for note in check_config(config, purpose).notes:
        typer.echo(f"Note: {note}", err=True)
    typer.echo(json.dumps({"ok": True}) if as_json else f"{source} is valid")


def conform(source: Source, settings: Settings = None) -> None:
    """Run the conformance suite on a config's backend and schemes."""
    config = load.load_config(source, load.parse_settings(settings))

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
    try:
        with sigterm_as_interrupt():
            app()
    except (InputError, LinkError, OSError) as error:
        typer.echo(f"otafl: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
