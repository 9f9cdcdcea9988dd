"""The two ways in which learning can fail."""


class TaskError(ValueError):
    """Data, a model or a scheduler that cannot work. The message names it."""


class Diverged(ArithmeticError):
    """The model has left the range in which its numbers mean anything."""
