"""The errors that users catch."""

from phy.errors import InputError, LinkError

__all__ = ["InputError", "LinkError"]
