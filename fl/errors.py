"""The two ways in which learning can fail."""


class TaskError(ValueError):
    """Data, a model or a scheduler that cannot work. The message names it."""


class Diverged(ArithmeticError):
    """The model has left the range in which its numbers mean anything."""


def cause(error: Exception) -> str:
    """An error from a user's code, for a message."""
    return str(error) if isinstance(error, TaskError) else f"{type(error).__name__}: {error}"
