"""Checks on what callers hand to a link."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError

_TAKEN = ("uplink", "downlink", "senders", "update", "predicted", "estimated")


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
