"""Numbers that parts add to a round's metrics."""

from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from fl.errors import TaskError
from fl.settings import LOGGED, RESERVED


class Log:
    """Collects a round's metrics from `log(name=number)` calls. A name that is logged several times gets the mean."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = defaultdict(list)

    def __call__(self, /, **values: Any) -> None:
        for name, value in values.items():
            single = isinstance(value, Tensor | np.ndarray | np.generic) and not value.ndim
            if not isinstance(number := value.item() if single else value, Real):
                raise TaskError(f"log: {name} should be one number, not {value!r:.60}")
            self._values[name].append(number)

    def means(self) -> dict[str, float]:
        """The mean of the values logged under each name."""
        return {
            name: each[0] if len(each) == 1 else sum(each) / len(each) for name, each in self._values.items()
        }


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


def with_logged(record: dict[str, Any], *logs: Mapping[str, float]) -> dict[str, Any]:
    """A round's record with the logged metrics added. Refuses a name that the record or a report already uses."""
    for log in filter(None, logs):
        if taken := sorted(log.keys() & (record.keys() | RESERVED)):
            raise TaskError(f"log: {taken[0]} is one of the round's other metrics; choose another name")
        record = record | dict(log) | {LOGGED: [*record.get(LOGGED, ()), *log]}
    return record
