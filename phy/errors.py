"""The two ways in which a link can fail its user."""


class InputError(ValueError):
    """A config, file or argument that cannot work. The message names it. Exit status 2."""


class LinkError(RuntimeError):
    """A link that could not deliver. The message names the radios at fault. Exit status 1."""
