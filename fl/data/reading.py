"""A user's data as samples. Each is read once, to find the classes and what no batch could hold."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.data.rows import Chain, Table, are_several, as_batch, as_rows, collated
from fl.data.samples import PADDING, Batch, Samples, are_classes, tensors_in
from fl.errors import TaskError, cause

Collate = Callable[[list[Any]], Any]
MAX_HELD_BYTES = 2**24
"""Of the targets of a data set that loads its samples one by one. Beyond it, none are kept."""


def as_sets(train: Any, test: Any, collate: Collate | None = None) -> tuple[Samples, Samples]:
    """Text labels are numbered in sorted order, over both sets."""
    readers = _Reader(train, "training", collate, are_several(train, test)), _Reader(test, "test", collate)
    if bool(readers[0].labels) != bool(readers[1].labels):
        raise TaskError("data: one set's labels are text, and the other's are not")
    classes = sorted({*readers[0].labels, *readers[1].labels})
    return readers[0].samples(classes), readers[1].samples(classes)


def as_samples(
    source: Any, role: str, collate: Collate | None = None, classes: Sequence[str] | None = None
) -> Samples:
    """classes: the text labels in the order of their numbers; by default this set's own, sorted."""
    reader = _Reader(source, role, collate)
    if classes is not None and (unknown := set(reader.labels) - set(classes)):
        raise TaskError(f"data: the {role} set has the label {min(unknown)!r}, which the test set lacks")
    return reader.samples(sorted(set(reader.labels)) if classes is None else classes)


@contextmanager
def _named(what: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's data set may raise anything
        raise TaskError(f"data: {what()}: {cause(error)}") from error


class _Reader:
    def __init__(self, source: Any, role: str, collate: Collate | None, several: bool = False) -> None:
        self._role, self._collate = role, collate
        parts = []
        for client, part in enumerate(source if several else [source]):
            with _named(lambda: self._set(client if several else None)):  # noqa: B023 (it is called at once)
                parts.append(as_rows(part, collate is not None))
        self._rows = Chain(parts) if several else parts[0]
        self._tables = not collate and all(isinstance(each, Table) and each.in_memory for each in parts)
        self.labels: list[str] = []
        self._held: list[Tensor] | None = []
        self._held_bytes, self._dtype = 0, torch.int64
        self._form: Any = None
        self._columns = True
        """Whether all targets so far were integers [batch, 1], which stand for [batch]."""
        self._extremes: dict[str, tuple[float, int]] = {}
        start = 0
        for part in parts:
            for place in [slice(None)] if self._tables else range(len(part)):
                with _named(lambda: self.name(start)):  # noqa: B023
                    batch = as_batch(part.take(place) if self._tables else self._joined([part[place]]))
                self._note(start, batch)
                start += len(part) if self._tables else 1

    def name(self, index: int) -> str:
        client, place = self._rows.locate(index) if isinstance(self._rows, Chain) else (None, index)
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
        notable = [int(targets.argmax())] if self.labels else []
        notable += [self._extremes[key][1] for key in ("highest", "lowest", "nan") if key in self._extremes]
        starts = self._rows.starts if isinstance(self._rows, Chain) else None
        shares = np.split(np.arange(starts[-1]), starts[1:-1]) if starts else None
        return Samples(
            read, len(self._rows), targets, self.name, tuple(notable or [0]), tuple(classes), shares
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
        """batch: the samples from `start` on."""
        targets, inputs = batch.targets, tensors_in(batch.inputs)
        text = isinstance(targets, list | tuple) and isinstance(targets[0], str)
        form = [list(each.shape[1:]) for each in inputs + tensors_in(targets)] + ["text"] * text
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
        for key, values in (("highest", targets), ("lowest", -targets * (targets != PADDING))):
            value, place = values.amax(1).max(0)
            if key not in self._extremes or value > self._extremes[key][0]:
                self._extremes[key] = value.item(), start + int(place)


def _first_not_finite(values: Tensor) -> int | None:
    if are_classes(values) or values.sum().isfinite() or (finite := values.isfinite()).all():
        return None
    return int((~finite).reshape(len(values), -1).any(1).int().argmax())
