"""The two errors that a user sees: bad input, and a link that failed."""

from collections.abc import Mapping


class InputError(ValueError):
    """A config, file or argument that cannot work. The message names it. Exit status 2."""


class LinkError(RuntimeError):
    """A link that could not deliver. The message names the radios at fault. Exit status 1."""


def with_faults(summary: str, faults: Mapping[str, str]) -> str:
    """A message with a line for each radio at fault."""
    return "\n  ".join([summary, *(f"{name:<5} {why}" for name, why in faults.items())])
