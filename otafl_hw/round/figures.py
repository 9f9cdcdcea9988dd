"""Merges the metrics of a round's over-the-air sums into one set, also for a round with no sum."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from otafl_hw.round.cohort import NOT_SCHEDULED, SENT

Figures = dict[str, Any]
"""The metrics of one sum, such as its NMSE and the clients' weights, under their names in a round's record."""
_AVERAGED = ("intended_weights", "client_weights", "effective_clients", "missing_weight")


def merged(sums: Sequence[Figures], clients: int) -> Figures:
    """One set of figures for all these sums: the worst errors, the mean weights, and all who sent."""
    if len(sums) <= 1:
        return sums[0] if sums else _no_sum(clients)
    columns = {name: [each[name] for each in sums if name in each] for each in sums for name in each}
    figures = {name: _merged(name, column) for name, column in columns.items()}
    return figures | {"sums_nmse_db": columns["uplink_nmse_db"]}


def _merged(name: str, column: list[Any]) -> Any:
    if name == "participants":
        return sorted(set().union(*column))
    if name == "client_status":
        return [_status(statuses) for statuses in zip(*column, strict=True)]
    if None in column:
        return None
    return np.mean(column, axis=0).tolist() if name in _AVERAGED else max(column)


def _status(statuses: Sequence[str]) -> str:
    """A client's status in a round: `sent` if it was in any sum, and else why it was missing from one."""
    missed = (status for status in statuses if status != NOT_SCHEDULED)
    return SENT if SENT in statuses else next(missed, NOT_SCHEDULED)


def _no_sum(clients: int) -> Figures:
    errors = (f"{kind}_nmse_db" for kind in ("uplink", "senders", "predicted", "estimated", "update"))
    return dict.fromkeys((*errors, "objective_h", "uplink_noise")) | {
        "missing_weight": 0.0,
        "participants": [],
        "intended_weights": [0.0] * clients,
        "client_weights": [0.0] * clients,
        "effective_clients": 0.0,
        "client_status": [NOT_SCHEDULED] * clients,
        "signals_added": 0,
    }
