"""The errors of the learning code: a task that cannot work, and a model that diverged."""

from textwrap import shorten


class TaskError(ValueError):
    """Raised for data, a model or a part that cannot work. The message names the config key at fault."""


class Diverged(ArithmeticError):
    """Raised when training has made the model's values too large, or not finite."""


def cause(error: Exception) -> str:
    """Describe an exception from a user's code in one short line, for a message."""
    if isinstance(error, TaskError):
        return str(error)
    return shorten(f"{type(error).__name__}: {error}", 400)
