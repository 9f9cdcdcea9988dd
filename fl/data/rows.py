"""Adapts the forms in which users hold data to rows, one for each sample, and stacks rows into batches."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fl.data.names import TARGET_KEYS, is_frame, target_key
from fl.data.samples import Batch, leaves_of, mapped
from fl.errors import TaskError


class Table:
    """A data set that is held as columns of one length, in a tuple or a dict."""

    def __init__(self, columns: Any) -> None:
        self.columns = columns
        leaves = leaves_of(columns)
        if len(lengths := {len(leaf) for leaf in leaves}) != 1:
            raise TaskError(f"its inputs and targets differ in length: {[len(leaf) for leaf in leaves]}")
        self._length = lengths.pop()
        self.in_memory = all(isinstance(leaf, Tensor) or _is_text(leaf) for leaf in leaves)
        """Whether a batch can be taken from each column at once."""

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return mapped(lambda column: column[index], self.columns)

    def take(self, indices: Tensor | slice) -> Any:
        """Take these rows from all columns at once. The table must be `in_memory`."""
        places = indices.numpy() if isinstance(indices, Tensor) else indices
        return mapped(lambda each: each[places].tolist() if _is_text(each) else each[indices], self.columns)


class Concatenation:
    """Several data sets, indexed as one."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.starts = parts, [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        part, place = self.locate(index)
        return self.parts[part][place]

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the data set that holds a sample, and the sample's index within it."""
        part = bisect_right(self.starts, index) - 1
        return part, index - self.starts[part]


def as_rows(given: Any, collated: bool) -> Any:
    """Adapt a user's data set to a sequence of samples. collated: the user's function will make the batches."""
    if isinstance(given, DataLoader):
        raise TaskError("it is a DataLoader: pass its `dataset`, and its `collate_fn` as `collate`")
    if isinstance(given, IterableDataset) or not (
        hasattr(given, "__len__") and hasattr(given, "__getitem__")
    ):
        raise TaskError(f"a {type(given).__name__} has no length and no sample by number; a list of it has")
    if not len(given):
        raise TaskError("it is empty")
    if type(given) is TensorDataset:
        given = given.tensors
    elif is_frame(given):
        key = target_key(given.columns)
        if collated:
            return given.to_dict("records")
        if not key:
            raise TaskError(f"name its targets' column one of {', '.join(TARGET_KEYS)}, or pass a pair")
        given = (_numbers(given.drop(columns=key)).astype(np.float32), given[key])
    if not _holds_columns(given):
        return given
    if not len(table := Table(_column(given if isinstance(given, Mapping) else tuple(given)))):
        raise TaskError("it is empty")
    return table


def are_several(train: Any, test: Any) -> bool:
    """Whether `train` is a list of clients' data sets, whose values lie one level deeper than the test set's."""
    return isinstance(train, list | tuple) and _depth(train) == _depth(test) + 1


def holds_sets(given: Any) -> bool:
    """Whether every item of a list, tuple or dict could be a data set. A sample that is a sequence could be too."""
    if not isinstance(given, list | tuple | Mapping) or not given:
        return False
    return all(map(_is_data_set, reversed(list(given.values()) if isinstance(given, Mapping) else given)))


def _is_data_set(given: Any) -> bool:
    if is_frame(given):
        return bool(target_key(given.columns)) and len(given.columns) > 1
    with suppress(Exception):  # what has no first sample is no data set
        first = as_rows(given, collated=False)[0]
        return isinstance(first, Mapping) or (isinstance(first, tuple) and not _is_nested_numbers(first))
    return False


def _depth(value: Any) -> int:
    """How many levels of axes and containers lie between a value and its numbers."""
    if is_frame(value):  # with its targets, it is a whole data set
        return 3 if target_key(value.columns) else 2
    if hasattr(value, "ndim"):
        return value.ndim
    if isinstance(value, str | bytes) or not hasattr(value, "__getitem__"):
        return 0
    with suppress(Exception):  # the scan of the samples will name what is wrong
        if isinstance(value, Mapping):
            return 1 + max(map(_depth, value.values()))
        return 1 + _depth(value[0])
    return 1


def _holds_columns(given: Any) -> bool:
    """Whether a data set is held as columns, such as (inputs, targets), and not as a sequence of samples."""
    if isinstance(given, Mapping):
        return isinstance(next(iter(given)), str)
    if not isinstance(given, tuple | list) or len(given) < 2:
        return False
    if len(given) == 2 and hasattr(given[0], "shape"):
        return True
    if isinstance(given, list):  # otherwise a list holds samples
        return len(given) == 2 and all(isinstance(each, list) and len(each) > 2 for each in given)
    return hasattr(given[-1], "shape") or (isinstance(given[-1], list | range) and len(given) <= 3)


def _column(given: Any) -> Any:
    """Convert a column to a tensor or an array of text, if possible. One on disk, such as a memory map, stays there."""
    if isinstance(given, Mapping):
        return {name: _column(each) for name, each in given.items()}
    if isinstance(given, tuple) and not isinstance(given[0], Number | str):
        return tuple(map(_column, given))
    if hasattr(given, "toarray") or getattr(given, "is_sparse", None) is True:
        raise TaskError("it is sparse: make it dense, or pass a data set whose items are dense rows")
    if isinstance(given, Tensor):
        return given.detach().cpu()
    if not (type(given) in (np.ndarray, list, tuple, range) or hasattr(given, "to_numpy")):
        return given
    if is_frame(given):
        given = (
            given.iloc[:, 0] if given.shape[1] == 1 and _is_text(given.to_numpy()[:, 0]) else _numbers(given)
        )
    if not isinstance(given, np.ndarray) or given.dtype.hasobject:
        given = list(given) if not hasattr(given, "dtype") or given.dtype.kind == "O" else given
    with suppress(ValueError, TypeError, RuntimeError):
        return torch.from_numpy(np.array(given))
    return np.fromiter(given, object, len(given))


def _is_text(column: Any) -> bool:
    """Whether a column holds text, judged by its first and last items. The scan of the samples checks the rest."""
    objects = isinstance(column, np.ndarray) and column.dtype.hasobject and len(column)
    return bool(objects and isinstance(column[0], str) and isinstance(column[-1], str))


def _numbers(frame: Any) -> np.ndarray:
    if others := [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biufc"]:
        raise TaskError(
            f"its columns {others} hold no numbers: drop or encode them, or pass a collate function"
        )
    values = frame.to_numpy()
    return frame.to_numpy(float, na_value=np.nan) if values.dtype.hasobject else values


def stacked(values: Sequence[Any]) -> Any:
    """Stack samples of one form into a batch. A list of numbers becomes a tensor, and text stays a list."""
    first = values[0]
    if isinstance(first, str):
        return list(values)
    if isinstance(first, Mapping):
        return {name: stacked([each[name] for each in values]) for name in first}
    if isinstance(first, tuple | list) and not _is_nested_numbers(first):
        return tuple(stacked(each) for each in zip(*values, strict=True))
    if not isinstance(first, Tensor | np.ndarray | np.generic | Number | tuple | list):
        raise TaskError(f"it holds a {type(first).__name__}: make it a tensor, or pass a collate function")
    return torch.stack(
        [v.detach().cpu() if isinstance(v, Tensor) else torch.from_numpy(np.array(v)) for v in values]
    )


def _is_nested_numbers(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len({isinstance(each, tuple | list) for each in value}) < 2 and all(
            map(_is_nested_numbers, value)
        )
    return isinstance(value, Number | np.bool_)


def collated(rows: Sequence[Any]) -> Any:
    """The default collate function: stack each field of the samples."""
    if isinstance(rows[0], tuple | list):
        return tuple(stacked(each) for each in zip(*rows, strict=True))
    return stacked(rows)


def as_batch(whole: Any) -> Batch:
    """Make a `Batch` from a collated tuple (input, ..., target), or from a collated dict."""
    inputs: Any
    if isinstance(whole, Mapping):
        key = target_key(whole)
        inputs, targets = {name: each for name, each in whole.items() if name != key}, whole.get(key)
    elif isinstance(whole, tuple | list) and len(whole) > 1:
        key, inputs, targets = "", whole[0] if len(whole) == 2 else tuple(whole[:-1]), whole[-1]
    else:
        raise TaskError(f"it is a {type(whole).__name__}, and neither (input, target) nor a dict")
    if isinstance(targets, tuple | list) and isinstance(targets[0], Number):
        targets = np.array(targets)
    return Batch(mapped(_single, inputs), mapped(_target, targets), key)


def _single(values: Any) -> Any:
    """Convert an array to a tensor or a list of text, and real or complex values to single precision."""
    if isinstance(values, np.ndarray):
        values = values.tolist() if values.dtype.kind in "OU" else torch.from_numpy(values.copy())
    if not isinstance(values, Tensor):
        return values
    if values.is_complex():
        return values.to(torch.complex64)
    return values.float() if values.is_floating_point() else values


def _target(values: Any) -> Any:
    values = _single(values)
    if not isinstance(values, Tensor) or values.is_floating_point() or values.is_complex():
        return values
    return values.long()
