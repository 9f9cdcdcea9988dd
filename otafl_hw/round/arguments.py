"""The arguments that callers hand to a link: their checks and conversions, and the gradients back to them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl import schedulers
from phy.errors import InputError
from phy.schemes.groups import Groups

_TAKEN = ("uplink", "downlink", "senders", "update", "predicted", "estimated", "sums")


def as_values(given: Any, name: str, rows: int | None, device: str) -> Tensor:
    """Convert a caller's argument to finite float32 values: [rows, d], or [d] without `rows`."""
    try:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
            given = torch.stack(list(given))
        values = given.detach() if isinstance(given, Tensor) else torch.from_numpy(np.array(given, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: should be an array of real numbers ({error})") from error
    leading = () if rows is None else (rows,)
    if values.ndim == 0 or values.shape[:-1] != leading or not values.shape[-1]:
        wanted = "[d]" if rows is None else f"[{rows}, d], a row for each of network.clients"
        raise InputError(f"{name}: has shape {list(values.shape)}, but should be {wanted}")
    if values.is_complex():
        raise InputError(f"{name}: should be real, not complex")
    values = values.to(device, torch.float32)
    finite = values.amax(-1).isfinite() & values.amin(-1).isfinite()
    if not finite.all():
        whose = "" if rows is None else f" from clients {torch.nonzero(~finite).flatten().tolist()}"
        raise InputError(f"{name}: NaN or infinite values{whose}")
    return values


def as_named(given: Any, rows: int) -> Mapping[str, Any]:
    """Check the argument `beside`, a dict of auxiliary vectors. Each name must be free for a metric `NAME_nmse_db`."""
    if not isinstance(given, Mapping) or not all(name and name not in _TAKEN for name in given):
        raise InputError(f"beside: should be a dict of [{rows}, n] by names other than {', '.join(_TAKEN)}")
    return given


def as_mask(given: Any, name: str, clients: int) -> np.ndarray:
    """Convert a caller's argument to one bool for each client."""
    mask = np.array(given.tolist() if isinstance(given, Tensor) else given)
    if mask.shape != (clients,) or mask.dtype != bool:
        raise InputError(f"{name}: should be {clients} bools, one for each client")
    return mask


def as_weights(given: Any, clients: int) -> np.ndarray:
    """Convert a caller's weights to an array [clients], without normalising them. None gives equal weights."""
    if given is None:
        return np.ones(clients)
    try:
        weights = np.array(given.tolist() if isinstance(given, Tensor) else given, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"weights: should be numbers ({error})") from error
    if weights.shape != (clients,):
        raise InputError(f"weights: has shape {list(weights.shape)}, but there are {clients} clients")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise InputError("weights: should be finite, none negative, and not all zero")
    return weights


def as_groups(groups: Any, aps: Any, weights: np.ndarray, ap_count: int) -> Groups | None:
    """Convert a caller's lists of each group's clients and APs. weights: [clients]. None if there are no groups."""
    if groups is None:
        if aps is not None:
            raise InputError("aps: it says who may receive each of `groups`, which is missing")
        return None
    members = _as_masks(groups, "groups", len(weights))
    heard_at = np.ones((len(members), ap_count), bool) if aps is None else _as_masks(aps, "aps", ap_count)
    if len(heard_at) != len(members):
        raise InputError(f"aps: has {len(heard_at)} lists, for {len(members)} groups")
    for name, rows in (("client with a weight", members * weights), ("AP", heard_at)):
        if (empty := np.flatnonzero(~rows.any(1))).size:
            raise InputError(f"groups: group {empty[0]} has no {name}")
    return Groups(members * weights, heard_at)


def _as_masks(given: Any, name: str, count: int) -> np.ndarray:
    if not isinstance(given, Sequence | np.ndarray | Tensor) or not len(given):
        raise InputError(f"{name}: should be a list of lists of indices, such as [[0, 1], [2, 3]]")
    return np.array(
        [schedulers.as_mask(each, np.ones(count, bool), f"{name}: each should be") for each in given]
    )


def with_gradient(value: Tensor, rows: Any, weights: np.ndarray) -> Tensor:
    """The same value, through which gradients pass as through `weights @ rows`, if the caller's rows need them."""
    if isinstance(rows, list | tuple) and isinstance(rows[0], Tensor):
        rows = torch.stack(list(rows))
    if not (isinstance(rows, Tensor) and rows.requires_grad):
        return value
    return value + (torch.from_numpy(weights).to(rows) @ (rows - rows.detach())).to(value)
