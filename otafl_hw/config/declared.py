"""What a scheme declares about itself, asked by its name."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Declared:
    """Gives a built-in class's attributes, such as `sounds`. Those of a user's part are None: not known yet.

    The class, and torch with it, is imported only when an attribute is read.
    """

    name: str
    registry: Mapping[str, str]

    @property
    def built_in(self) -> bool:
        return self.name in self.registry

    def __getattr__(self, attribute: str) -> bool | None:
        return getattr(pkgutil.resolve_name(self.registry[self.name]), attribute) if self.built_in else None
