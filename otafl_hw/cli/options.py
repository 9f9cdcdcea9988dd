"""Command-line arguments that several commands share."""

from typing import Annotated

import typer

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A preset's name, or a YAML file.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as training.rounds=10. Repeatable."),
]
