"""Converts a user's data to `Samples`. Every sample is read once, to find the classes and any malformed sample."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.data.names import NameCheck, Names, names_in
from fl.data.rows import Concatenation, Table, are_several, as_batch, as_rows, collated, holds_sets
from fl.data.samples import PADDING, Batch, Samples, are_classes, content_of, tensors_in
from fl.errors import TaskError, cause

Collate = Callable[[list[Any]], Any]
MAX_HELD_BYTES = 2**24
"""The most bytes of targets that are kept in memory for a lazily loaded data set. Beyond it, none are kept."""


def as_sets(train: Any, test: Any, collate: Collate | None = None) -> tuple[Samples, Samples]:
    """Convert a user's training and test sets to `Samples`. Text labels are numbered in sorted order, over both."""
    several, check = are_several(train, test), NameCheck()
    try:
        training = _Reader(train, "training", collate, check, several)
    except TaskError:
        if several:  # a faulty test set can make one training set look like several
            _Reader(test, "test", collate, NameCheck())
        raise
    testing = _Reader(test, "test", collate, check)
    _check_text(training.labels, testing.labels)
    classes = sorted({*training.labels, *testing.labels})
    return training.samples(classes), testing.samples(classes)


def as_samples(
    source: Any,
    role: str,
    collate: Collate | None = None,
    classes: Sequence[str] | None = None,
    names: Names | None = None,
) -> Samples:
    """Convert one data set to `Samples`. role: `training` or `test`, for messages.

    classes, names: those of a test set on another host. By default, this set's own text labels are sorted.
    """
    check = NameCheck()
    check.add("the test set", names or Names())
    reader = _Reader(source, role, collate, check)
    if classes is None:
        return reader.samples(sorted(set(reader.labels)))
    _check_text(reader.labels, classes)
    if unknown := set(reader.labels) - set(classes):
        raise TaskError(f"data: the {role} set has the label {min(unknown)!r}, which the test set lacks")
    return reader.samples(classes)


def refuse_misplaced_sets(train: Any, test: Any, fewest: int) -> None:
    """Refuse a list of data sets that would be mistaken for a list of samples. fewest: the least training samples."""
    if are_several(train, test):
        return
    dealt = isinstance(train, list | tuple | Mapping) and len(train) < fewest and holds_sets(train)
    if (dealt or are_several(test, train)) and holds_sets(test):
        raise TaskError(
            f"data: a run takes one test set, and this looks like {len(test)} of them. Join them into one. "
            f"If they are single samples, the training set needs {fewest} or more of the same shape"
        )
    if dealt:
        raise TaskError(
            f"data: the training set has {len(train)} items, too few for the clients. If each is a client's "
            "set, pass them in a list, with samples that have as many axes as the test set's"
        )


def _check_text(training: Sequence[str], test: Sequence[str]) -> None:
    if bool(training) != bool(test):
        text, other = ("training", "test") if training else ("test", "training")
        raise TaskError(f"data: the {text} set's labels are text, and the {other} set's are not")


@contextmanager
def _named(what: Callable[[], str]) -> Iterator[None]:
    """Turn an exception from a user's data into a TaskError. what: names the set or the sample, on failure."""
    try:
        yield
    except Exception as error:  # a user's data set may raise anything
        raise TaskError(f"data: {what()}: {cause(error)}") from error


class _Reader:
    """Scans a user's data set, or a list of clients' sets, once, and then gives it as `Samples`."""

    def __init__(
        self, source: Any, role: str, collate: Collate | None, check: NameCheck, several: bool = False
    ) -> None:
        self._role, self._collate, self._check = role, collate, check
        parts = []
        for client, part in enumerate(source if several else [source]):
            owner = self._set(client if several else None)
            with _named(lambda: owner):  # noqa: B023 (it is called at once)
                parts.append(as_rows(part, collate is not None))
                found = list(names_in(part, collate is not None))
            for number, names in enumerate(found):
                check.add(owner if len(found) == 1 else f"part {number} of {owner}", names)
        self._rows = Concatenation(parts) if several else parts[0]
        self._tables = not collate and all(isinstance(each, Table) and each.in_memory for each in parts)
        self.labels: list[str] = []
        self._last_label = "", 0
        """The text label that sorts last, with the index of the first sample that has it."""
        self._held: list[Tensor] | None = []
        self._held_bytes, self._dtype = 0, torch.int64
        self._form: Any = None
        self._columns = True
        """Whether all targets so far were integers [batch, 1], which stand for [batch]."""
        self._extremes: dict[str, tuple[float, int]] = {}
        self._content = hashlib.sha256()
        start = 0
        for part in parts:
            for place in [slice(None)] if self._tables else range(len(part)):
                with _named(lambda: self.name(start)):  # noqa: B023
                    batch = as_batch(part.take(place) if self._tables else self._joined([part[place]]))
                    for piece in content_of(batch):
                        self._content.update(piece)
                self._note(start, batch)
                start += len(part) if self._tables else 1

    def name(self, index: int) -> str:
        client, place = self._rows.locate(index) if isinstance(self._rows, Concatenation) else (None, index)
        return f"sample {place} of {self._set(client)}"

    def samples(self, classes: Sequence[str]) -> Samples:
        numbers = {label: number for number, label in enumerate(classes)}

        def finished(targets: Any) -> Any:
            if self.labels:
                return torch.tensor([numbers[label] for label in targets])
            if not isinstance(targets, Tensor):
                return targets
            return (targets[:, 0] if self._columns else targets).to(self._dtype)

        def read(indices: Tensor) -> Batch:
            batch = self._read(indices)
            with _named(lambda: f"the targets in a batch with {self.name(int(indices[0]))}"):
                return replace(batch, targets=finished(batch.targets))

        targets = finished(self.labels or (torch.cat(self._held) if self._held else None))
        notable = [self._last_label[1]] if self.labels else []
        notable += [self._extremes[key][1] for key in ("highest", "lowest", "nan") if key in self._extremes]
        starts = self._rows.starts if isinstance(self._rows, Concatenation) else None
        shares = np.split(np.arange(starts[-1]), starts[1:-1]) if starts else None
        return Samples(
            read,
            len(self._rows),
            targets,
            self.name,
            tuple(notable or [0]),
            tuple(classes),
            shares,
            self._check.names,
            joined=targets is not None and len(targets) != len(self._rows),
            digest=self._content.hexdigest(),
            in_memory=self._tables,
        )

    def _set(self, client: int | None) -> str:
        return f"the {self._role} set" if client is None else f"client {client}'s set"

    def _joined(self, rows: list[Any]) -> Any:
        return (self._collate or collated)(rows)

    def _read(self, indices: Tensor) -> Batch:
        if self._tables and isinstance(self._rows, Table):
            return as_batch(self._rows.take(indices))
        rows: list[Any] = []
        with _named(lambda: self.name(int(indices[len(rows)]))):
            for index in indices.tolist():
                rows.append(self._rows[index])
        with _named(
            lambda: f"no batch can be made of {', '.join(map(self.name, indices[:4].tolist()))}, ..."
        ):
            return as_batch(self._joined(rows))

    def _note(self, start: int, batch: Batch) -> None:
        """Check a batch against the earlier ones, and record its targets. start: the index of its first sample."""
        targets, inputs = batch.targets, tensors_in(batch.inputs)
        text = isinstance(targets, list | tuple) and isinstance(targets[0], str)
        if start and text != bool(self.labels):
            odd, first = (start, 0) if self.labels else (0, start)
            raise TaskError(f"data: {self.name(first)} has a text label, and {self.name(odd)} has none")
        form: list[Any] = [list(each.shape[1:]) for each in inputs + tensors_in(targets)]
        form += sorted(batch.inputs) if isinstance(batch.inputs, Mapping) else []
        self._form = form if self._form is None else self._form
        if form != self._form and not self._collate:
            raise TaskError(
                f"data: {self.name(start)} has the shapes {form}, but {self.name(0)} has {self._form}. "
                "Pad them, or pass a collate function"
            )
        for each in inputs:
            if (place := _first_not_finite(each)) is not None:
                self._extremes.setdefault("nan", (0, start + place * self._tables))
        if text:
            if (
                place := next((n for n, each in enumerate(targets) if not isinstance(each, str)), None)
            ) is not None:
                raise TaskError(f"data: {self.name(start + place)} has {targets[place]!r} among text labels")
            self.labels += map(str, targets)
            if (last := max(targets)) > self._last_label[0]:
                self._last_label = last, start + targets.index(last) * self._tables
        if not isinstance(targets, Tensor) or not targets.ndim or not targets.numel():
            self._held = None
            return
        if (place := _first_not_finite(targets)) is not None:
            raise TaskError(f"data: {self.name(start + place)} has a target that is NaN or infinite")
        self._dtype = torch.promote_types(self._dtype, targets.dtype)
        self._columns &= are_classes(targets) and targets.shape[1:] == (1,)
        self._note_extremes(start, targets.real.reshape(len(targets) if self._tables else 1, -1))
        self._held_bytes += targets.nbytes
        small = self._tables or targets.numel() == 1 or self._held_bytes <= MAX_HELD_BYTES
        if (
            self._held is not None
            and small
            and (not self._held or self._held[0].shape[1:] == targets.shape[1:])
        ):
            self._held.append(targets.to("cpu", copy=not self._tables))
        else:
            self._held = None

    def _note_extremes(self, start: int, targets: Tensor) -> None:
        """Record which samples hold the highest and the lowest target so far. targets: [samples, values]."""
        for key, values in (("highest", targets), ("lowest", -targets * (targets != PADDING))):
            value, place = values.amax(1).max(0)
            if key not in self._extremes or value > self._extremes[key][0]:
                self._extremes[key] = value.item(), start + int(place)


def _first_not_finite(values: Tensor) -> int | None:
    """The index of the first row with a NaN or an infinity, or None."""
    if are_classes(values) or values.sum().isfinite() or (finite := values.isfinite()).all():
        return None
    return int((~finite).reshape(len(values), -1).any(1).int().argmax())
