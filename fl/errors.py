"""The two ways in which learning can fail."""

from textwrap import shorten


class TaskError(ValueError):
    """Data, a model or a scheduler that cannot work. The message names it."""


class Diverged(ArithmeticError):
    """The model has left the range in which its numbers mean anything."""


def cause(error: Exception) -> str:
    """An error from a user's code, for a message."""
    if isinstance(error, TaskError):
        return str(error)
    return shorten(f"{type(error).__name__}: {error}", 400)
