"""What parts remember from round to round, and how it goes into a checkpoint."""

import json
from collections.abc import Container, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.errors import TaskError

SERVER = "server"
"""The owner of the states that are no client's."""
State = dict[Any, Any]
"""What one part remembers for one owner: tensors, arrays and numbers, by name or by number."""
States = dict[tuple[Hashable, str], State]
"""Several states, each under (owner, part). An owner is a client's index or SERVER."""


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
            self.states[owner, part] = {name: _copied(name, value) for name, value in kept.items()}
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
        for place, (name, value) in enumerate(state.items()):
            name, value = name.item() if isinstance(name, np.generic) else name, _copied(name, value)
            kind = str(value.device) if isinstance(value, Tensor) else _kind(value)
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
            tensors[json.dumps([place, owner, part, name, kind])] = tensor
    return tensors


def unpack(tensors: Mapping[str, Tensor]) -> States:
    """Rebuild the states from the tensors of `pack`."""
    states: States = {}
    for label in sorted(tensors, key=lambda label: json.loads(label)[0]):
        _, owner, part, name, kind = json.loads(label)
        states.setdefault((owner, part), {})[name] = _restored(tensors[label], kind)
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


def _restored(tensor: Tensor, kind: str) -> Any:
    if kind in ("array", "scalar"):
        return tensor.numpy() if kind == "array" else tensor.numpy()[()]
    return tensor.item() if kind == "number" else tensor.to(kind)


def _kind(value: Any) -> str:
    return (
        "array" if isinstance(value, np.ndarray) else "scalar" if isinstance(value, np.generic) else "number"
    )


def _copied(name: Any, value: Any) -> Any:
    if not isinstance(name, str | int | np.integer):
        raise TaskError(f"state: its keys are text or whole numbers, not {name!r}")
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic | int | float) and np.asarray(value).dtype.kind in "biufc":
        return value.copy() if isinstance(value, np.ndarray) else value
    raise TaskError(
        f"state[{name!r}] is a {type(value).__name__}, which no checkpoint can hold: "
        "keep tensors, arrays and numbers, each under a key of its own"
    )
