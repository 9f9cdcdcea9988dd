"""Checks that data sets agree on the names of their columns and classes, which batches of numbers no longer show."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from fl.errors import TaskError

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class Names:
    """The column names and class names of one or more data sets."""

    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The column names of each data frame, by the frame's place in a sample."""
    class_to_idx: dict[str, int] = field(default_factory=dict)
    """The number of each class, for data sets that number their own, as torchvision's `ImageFolder` does."""


class NameCheck:
    """Refuses a data set that gives a column's place, or a class's number, another meaning than an earlier set."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[tuple[str, ...], str]] = {}
        self._numbers: dict[str, tuple[int, str]] = {}
        """For each class's name, the first number seen, with the set in which it was seen."""
        self._classes: dict[int, tuple[str, str]] = {}
        """For each class's number, the first name seen, with the set in which it was seen."""

    @property
    def names(self) -> Names:
        return Names(
            {place: columns for place, (columns, _) in self._columns.items()},
            {name: number for name, (number, _) in self._numbers.items()},
        )

    def add(self, owner: str, names: Names) -> None:
        """Check one more data set's names against the earlier ones. owner: what messages call the set."""
        for place, columns in names.columns.items():
            known, other = self._columns.setdefault(place, (columns, owner))
            if difference := _column_difference(columns, known):
                raise TaskError(
                    f"data: {owner} and {other} {difference}. The model takes columns by position, so give "
                    "all frames the same ones in the same order, as `frame[first.columns]` does"
                )
            if _are_unnamed(known):
                self._columns[place] = columns, owner
        for name, number in names.class_to_idx.items():
            if name in self._numbers:
                known_name, (known_number, other) = name, self._numbers[name]
            else:
                known_number, (known_name, other) = number, self._classes.get(number, (name, owner))
            if (name, number) != (known_name, known_number):
                raise TaskError(
                    f"data: {name!r} is class {number} in {owner}, but {known_name!r} is class {known_number} in "
                    f"{other}. Number the classes alike, and give all sets the same `class_to_idx` or `classes`"
                )
        for name, number in names.class_to_idx.items():  # only now: one set may give a class several names
            self._numbers.setdefault(name, (number, owner))
            self._classes.setdefault(number, (name, owner))


def is_frame(given: Any) -> bool:
    """Whether this is a pandas data frame, without importing pandas."""
    return hasattr(given, "iloc") and hasattr(given, "columns")


def target_key(names: Any) -> str:
    """Which of TARGET_KEYS is among these column names, or "" if none is. Refuses two."""
    if len(found := [key for key in TARGET_KEYS if key in names]) > 1:
        raise TaskError(f"it has both `{found[0]}` and `{found[1]}`, so its target is ambiguous; rename one")
    return found[0] if found else ""


def names_in(source: Any, collated: bool) -> Iterator[Names]:
    """Yield the names in a user's data set, or in each set that it wraps.

    collated: a collate function will get the columns by name, so that their order does not matter.
    """
    if class_to_idx := _class_to_idx(source):
        yield Names(class_to_idx=class_to_idx)
    elif not collated and (columns := _columns_of(source)):
        yield Names(columns)
    else:  # torch's Subset and ConcatDataset
        held = getattr(source, "__dict__", {})
        several = held["datasets"] if isinstance(held.get("datasets"), list | tuple) else []
        for each in [held["dataset"]] if "dataset" in held else several:
            yield from (names for names in names_in(each, collated) if names.class_to_idx)


def _class_to_idx(source: Any) -> dict[str, int]:
    numbers, classes = getattr(source, "class_to_idx", None), getattr(source, "classes", None)
    if isinstance(numbers, Mapping) and all(isinstance(each, Integral) for each in numbers.values()):
        return {str(name): int(number) for name, number in numbers.items()}
    if isinstance(classes, list | tuple | np.ndarray) and all(isinstance(name, str) for name in classes):
        return {str(name): number for number, name in enumerate(classes)}
    return {}


def _columns_of(source: Any) -> dict[str, tuple[str, ...]]:
    if is_frame(source):
        source = (source.iloc[:0].drop(columns=target_key(source.columns)),)
    frames = _frames_in(tuple(source) if isinstance(source, list) and len(source) == 2 else source)
    return {place: tuple(map(str, frame.columns)) for place, frame in frames if len(frame.columns) > 1}


def _frames_in(given: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    if is_frame(given):
        yield place, given
    elif isinstance(given, Mapping | tuple):
        for key, each in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from _frames_in(each, f"{place}/{key}")


def _are_unnamed(columns: tuple[str, ...]) -> bool:
    """Whether a frame's columns have only the default names 0, 1, 2 and so on."""
    return columns == tuple(map(str, range(len(columns))))


def _column_difference(columns: tuple[str, ...], known: tuple[str, ...]) -> str:
    if unshared := sorted(set(columns) ^ set(known)):
        unnamed = _are_unnamed(columns) or _are_unnamed(known)
        return "" if unnamed else f"do not both have the columns {unshared!s:.200}"
    return "" if columns == known else "have their columns in different orders"
