"""Parts that keep their memory outside `state`, where no checkpoint has it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from otafl_hw import fingerprint


class Watch:
    """Notices which attributes of the parts change as the rounds go by."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._before = self._digests()

    def changed(self) -> list[str]:
        now = self._digests()
        return [name for name in self._before | now if self._before.get(name) != now.get(name)]

    def _digests(self) -> dict[str, str]:
        found = {}
        for role, part in self._parts.items():
            kind = type(part)
            found[f"{role}: the class {kind.__name__}"] = fingerprint.digest(kind)
            for name, digest in fingerprint.attributes(part).items():
                if not isinstance(getattr(kind, name, None), cached_property):
                    found[f"{role}: {kind.__name__}.{name}"] = digest
        return found


def explain(changed: list[str]) -> str:
    return (
        f"{'; '.join(changed)} changed during the run, and is in no checkpoint. "
        "To resume, a part must keep its memory in `state`"
    )
