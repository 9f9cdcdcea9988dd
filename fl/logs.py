"""Numbers that parts add to a round's metrics: those that they log, and the costs that they charge."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from fl.errors import TaskError
from fl.settings import LOGGED, RESERVED


class Log:
    """Collects a round's metrics. What is logged under one name is averaged, and what is charged is summed."""

    def __init__(self, clients: int | None = None) -> None:
        """clients: their number, if a vector with a value for each may be logged."""
        self._clients = clients
        self._values: dict[str, list[Any]] = defaultdict(list)
        self.charges: dict[str, float] = {}

    def __call__(self, /, **values: Any) -> None:
        for name, given in values.items():
            value, earlier = _plain(given), self._values.get(name)
            is_vector = isinstance(value, list | tuple) and len(value) == self._clients
            if not all(isinstance(each, Real) for each in (value if is_vector else [value])):
                vector = f", or one for each of the {self._clients} clients" if self._clients else ""
                raise TaskError(f"log: {name} should be one number{vector}, not {given!r:.60}")
            if earlier and np.ndim(earlier[0]) != np.ndim(value):
                raise TaskError(f"log: {name} was given both as one number and as a vector")
            self._values[name].append(list(value) if is_vector else value)

    def charge(self, /, **costs: Any) -> None:
        """Add each number to the cost of that name."""
        for name, given in costs.items():
            if not (isinstance(cost := _plain(given), int | float) and 0 <= cost < math.inf):
                raise TaskError(f"charge: {name} should be one finite number, 0 or more, not {given!r:.60}")
            self.charges[name] = self.charges.get(name, 0) + cost

    def take_charges(self) -> dict[str, float]:
        """The costs that were charged since the last call."""
        taken, self.charges = self.charges, {}
        return taken

    def means(self) -> dict[str, Any]:
        """The mean of the values logged under each name."""
        return {
            name: each[0] if len(each) == 1 else np.mean(each, axis=0).tolist()
            for name, each in self._values.items()
        }


class Charging:
    """Gives `charge` to a part's view that has a `log`."""

    log: Log

    def charge(self, /, **costs: float | Tensor) -> None:
        """Add each number to a cost of your own, which is summed over the round and totalled over the run."""
        self.log.charge(**costs)


def over_clients(logs: Mapping[int, Mapping[str, float]], sizes: np.ndarray) -> dict[str, float]:
    """Average each logged metric over the clients that logged it, weighted by their numbers of samples."""
    found = {}
    for name in {name: None for log in logs.values() for name in log}:
        clients = [client for client, log in logs.items() if name in log]
        found[name] = float(np.average([logs[client][name] for client in clients], weights=sizes[clients]))
    return found


def bytes_of(logs: Mapping[int, Mapping[str, float]]) -> int:
    """The side channel's bytes for the clients' logs, at four a value."""
    return 4 * sum(map(len, logs.values()))


def with_added(record: dict[str, Any], added: Mapping[str, Any], kind: str = LOGGED) -> dict[str, Any]:
    """A round's record with more metrics, whose names are listed under `kind`: LOGGED or CHARGED.

    Refuses a name that the record or a report already uses.
    """
    if taken := sorted(added.keys() & (record.keys() | RESERVED)):
        call = "log" if kind == LOGGED else "charge"
        raise TaskError(f"{call}: {taken[0]} is one of the round's other metrics; choose another name")
    return record | dict(added) | {kind: [*record.get(kind, ()), *added]} if added else record


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
