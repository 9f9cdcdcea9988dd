"""The commands that set a radio host up, and that run on one."""

from pathlib import Path
from typing import Annotated

import typer

from otafl_hw.cli.experiments import Settings, Source
from otafl_hw.config.load import parse_settings


def deploy(
    source: Source,
    out: Annotated[Path, typer.Option(help="A new folder, for the hosts' and the controller's folders.")],
    settings: Settings = None,
    checkout: Annotated[
        str, typer.Option(help="Where otafl-hw is on the hosts, for the systemd units.")
    ] = "~/otafl-hw",
) -> None:
    """Make a folder for each host of a lab, with its files, its key and its systemd units."""
    from otafl_hw.deployment import folders

    for name, processes in folders.deploy(source, parse_settings(settings), out, checkout).items():
        typer.echo(f"{out / name}: {', '.join(processes)}")
    typer.echo(
        f"Move each of these into {checkout} on its host. In each node file, type the allowed band and the device.\n"
        f"The controller's experiment, with new keys, is {out / folders.CONTROLLER / folders.EXPERIMENT}."
    )


def node(file: Annotated[Path, typer.Argument(help="The node file: device, address and limits.")]) -> None:
    """Serve one radio to a controller, within the limits in FILE."""
    from otafl_hw.hardware.node.server import serve
    from otafl_hw.hardware.node_file import read_node_file
    from otafl_hw.virtual_lab.libraries import libraries_for

    settings = read_node_file(file)
    serve(settings, libraries_for(settings))


def client(file: Annotated[Path, typer.Argument(help="The client file: address, data and parts.")]) -> None:
    """Train on this host's data, and send the updates through its node."""
    from otafl_hw.edge.client.settings import read_client_file

    settings = read_client_file(file)

    from otafl_hw.edge.client.server import serve

    serve(settings)


def keys(
    names: Annotated[list[str], typer.Argument(help="Such as: controller ap0 ue0 ue1")],
    out: Annotated[Path, typer.Option(help="The folder for the key files.")] = Path("keys"),
) -> None:
    """Make a key pair for each name: NAME.key to hand out, and NAME.key_secret to keep."""
    from otafl_hw.hardware.keys import make_keys

    for public, secret in make_keys(names, out):
        typer.echo(f"{public}  {secret}")
    typer.echo("Each host gets its own secret key. Nodes and controller get each other's public keys.")
