"""The states that algorithms, codecs and other parts keep from round to round, and their form in a checkpoint."""

import json
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.errors import TaskError

SERVER = "server"
"""The owner of the states that are no client's."""
PERSISTENT = "persistent"
"""The end of the part's name for a client's state that is kept even if the client was not heard."""
MAX_DEPTH = 32
_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}
_AS_PAIRS = " as pairs"
"""Ends the type of a complex128 value, which safetensors can hold only as pairs of real numbers."""
State = dict[Any, Any]
"""One part's memory for one owner: tensors, arrays, numbers and text, in dicts and lists that may nest."""
States = dict[tuple[Hashable, str], State]
"""Several states, each under (owner, part). An owner is a client's index or SERVER."""
_Entry = tuple[Any, str, Tensor]
"""A value in a checkpoint: its key, its type, and its content."""


class Memory:
    """A store of states by owner and part. One with a parent is a branch: it works on copies until `keep` is called."""

    def __init__(self, parent: "Memory | None" = None) -> None:
        self.states: States = {}
        self._parent = parent

    def state(self, owner: Hashable, part: str) -> State:
        """The state of one owner and part. In a branch, the first call copies it from the parent."""
        if (owner, part) not in self.states:
            memory = self._parent
            while memory and (owner, part) not in memory.states:
                memory = memory._parent
            kept = memory.states[owner, part] if memory else {}
            self.states[owner, part] = copied(kept)
        return self.states[owner, part]

    def whole(self) -> States:
        """All states of the parent, with this branch's changes applied."""
        return (self._parent.whole() if self._parent else {}) | self.states

    def keep(self, owners: Container[Hashable]) -> None:
        """Commit this branch's states of these owners to its parent."""
        assert self._parent is not None
        self._parent.states |= {key: state for key, state in self.states.items() if key[0] in owners}

    def restore(self, states: Mapping[tuple[Hashable, str], State], owners: Container[Hashable]) -> None:
        """Replace all states with those of these owners in `states`, as from a checkpoint."""
        self.states = {key: state for key, state in states.items() if key[0] in owners}


def pack(states: Mapping[tuple[Hashable, str], State]) -> dict[str, Tensor]:
    """Convert states to tensors for a checkpoint. Each name holds the value's order, owner, part, key and type."""
    tensors = {}
    for (owner, part), state in states.items():
        if not isinstance(state, dict):
            raise TaskError(f"{owner}: its `state` should be a dict, not a {type(state).__name__}")
        for place, (name, kind, tensor) in enumerate(_entries(copied(state))):
            if tensor.dtype == torch.complex128:
                kind, tensor = kind + _AS_PAIRS, torch.view_as_real(tensor.resolve_conj())
            tensors[json.dumps([place, owner, part, name, kind])] = tensor
    return tensors


def unpack(tensors: Mapping[str, Tensor]) -> States:
    """Rebuild the states from the tensors of `pack`."""
    entries: dict[tuple[Hashable, str], list[_Entry]] = {}
    for label in sorted(tensors, key=lambda label: json.loads(label)[0]):
        _, owner, part, name, kind = json.loads(label)
        tensor = torch.view_as_complex(tensors[label]) if kind.endswith(_AS_PAIRS) else tensors[label]
        entries.setdefault((owner, part), []).append((name, kind.removesuffix(_AS_PAIRS), tensor))
    states = {}
    for key, listed in entries.items():
        rest = iter(listed)
        states[key] = dict(_restored(entry, rest) for entry in rest)
    return states


def maximum(first: States, second: States) -> States:
    """Merge two sets of states. Where both have a value, the entrywise maximum is taken."""
    merged = {key: first.get(key, {}) | second.get(key, {}) for key in first | second}
    for key in first.keys() & second.keys():
        for name in first[key].keys() & second[key].keys():
            one, other = first[key][name], second[key][name]
            if isinstance(one, Tensor):
                merged[key][name] = torch.maximum(one, torch.as_tensor(other))
            else:
                merged[key][name] = np.maximum(one, other)
    return merged


def copied(value: Any, name: str = "state", depth: int = 0) -> Any:
    """A copy of a state that shares nothing with it. Refuses what no checkpoint can hold."""
    if depth > MAX_DEPTH:
        raise TaskError(f"state: it is nested over the limit of {MAX_DEPTH} levels, or holds itself")
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str | int | np.integer)]:
            raise TaskError(f"state: its keys are text or whole numbers, not {odd[0]!r}")
        return {key: copied(each, f"{name}[{key!r}]", depth + 1) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(each, f"{name}[{place}]", depth + 1) for place, each in enumerate(value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    if (
        isinstance(value, np.ndarray | np.generic | int | float | complex)
        and np.asarray(value).dtype.kind in "biufc"
    ):
        return value.copy() if isinstance(value, np.ndarray) else value
    if isinstance(value, str | None):
        return value
    raise TaskError(
        f"{name} is a {type(value).__name__}, which no checkpoint can hold: "
        "keep tensors, arrays, numbers and text, in dicts and lists"
    )


def _entries(container: Any) -> Iterator[_Entry]:
    """A container's items, depth first. An inner container's own entry holds the number of its items."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        name = key.item() if isinstance(key, np.generic) else key
        if type(value) in _CONTAINERS.values():
            yield name, type(value).__name__, torch.tensor(len(value))
            yield from _entries(value)
        elif isinstance(value, Tensor):
            yield name, str(value.device), value
        elif isinstance(value, str | None):
            yield name, "json", torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)
        else:
            yield name, _kind(value), torch.from_numpy(np.array(value, order="C"))


def _restored(entry: _Entry, rest: Iterator[_Entry]) -> tuple[Any, Any]:
    """An entry's key and value. A container takes its items from `rest`."""
    name, kind, tensor = entry
    if kind in _CONTAINERS:
        items = [_restored(next(rest), rest) for _ in range(int(tensor))]
        return name, _CONTAINERS[kind](items if kind == "dict" else [value for _, value in items])
    if kind == "json":
        return name, json.loads(bytes(tensor.tolist()))
    if kind in ("array", "scalar"):
        return name, tensor.numpy() if kind == "array" else tensor.numpy()[()]
    return name, tensor.item() if kind == "number" else tensor.to(kind)


def _kind(value: Any) -> str:
    return (
        "array" if isinstance(value, np.ndarray) else "scalar" if isinstance(value, np.generic) else "number"
    )
