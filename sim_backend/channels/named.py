"""A channel in one variable of a file, whose axes the user names."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sim_backend.arrays import ArrayFile, arranged, drawn_positions
from sim_backend.channels.listed import on_paths
from sim_backend.channels.paths import Paths
from sim_backend.channels.responses import fit_paths
from sim_backend.scene import Scene


def read_named(file: ArrayFile, scene: Scene) -> tuple[list[Paths], dict[str, Any]]:
    """The draws, at the file's own level, and facts for the manifest."""
    channel, network = scene.channel, scene.network
    name, axes = channel.variable, channel.axes
    assert name and axes
    shape, links = file.sizes(name, axes), (network.clients, network.aps, network.antennas)
    sizes: dict[str, int] = dict(zip(axes, shape, strict=True))
    found = sizes.get("clients", network.clients), sizes.get("aps", 1), sizes.get("antennas", 1)
    if found != links and ("aps" in axes or found != (network.clients, 1, math.prod(links[1:]))):
        raise ValueError(
            f"`{name}` has {', '.join(f'{size} {axis}' for axis, size in sizes.items())}, but `network` has "
            f"{network.clients} clients and {network.aps} APs of {network.antennas} antennas"
        )
    values = file.read(name, len(axes))
    if values.dtype.kind != "c":
        raise ValueError(f"`{name}` {list(shape)} is {values.dtype}; it must be complex, with its phases")
    rows = drawn_positions(name, values, axes, network.clients, scene.seed)
    facts: dict[str, Any] = {} if rows is None else {"pool_positions": rows.tolist()}
    last = "frequencies" if "frequencies" in axes else "paths"

    def by_client(values: np.ndarray) -> np.ndarray:
        values = arranged(values, axes, ("clients", "draws", "aps", "antennas", last), rows)
        return values.reshape(*values.shape[:2], *links[1:], -1)

    gains = by_client(values)
    delays_s: np.ndarray = np.zeros(1)
    if not (abs(gains) > 0).any():
        raise ValueError(f"`{name}` is 0 for all clients")
    if channel.frequencies_hz:
        fit = fit_paths(gains, _along(file, channel.frequencies_hz, sizes[last], last), scene.ofdm)
        gains, delays_s = fit.gains, fit.delays_s
        facts |= {"response_misfit_db": fit.misfit_db, "notes": fit.notes}
    elif given := channel.delays_s:
        gains = np.nan_to_num(gains)
        if isinstance(given, str) and _squeezed(file.shape(given)) != _squeezed([sizes[last]]):
            delays_s = by_client(_delays_of_links(file, given, sizes))
            delays_s = on_paths(given, np.where(gains, delays_s, 0), gains)
        else:
            delays_s = _along(file, given, sizes[last], last)
    gains = np.ascontiguousarray(gains.swapaxes(0, 1), np.complex64)
    if delays_s.ndim == 1:
        return [Paths(draw, delays_s) for draw in gains], facts
    return [Paths(*draw) for draw in zip(gains, delays_s.swapaxes(0, 1), strict=True)], facts


def _delays_of_links(file: ArrayFile, name: str, sizes: Mapping[str, int]) -> np.ndarray:
    """In the shape of the gains, whose axes have these sizes. The antennas may share their delays."""
    full, shared = list(sizes.values()), [1 if axis == "antennas" else size for axis, size in sizes.items()]
    for shape in (full, shared):
        if _squeezed(file.shape(name)) == _squeezed(shape):
            return np.broadcast_to(_real(file, name).reshape(shape), full)
    raise ValueError(
        f"`{name}` has the shape {list(file.shape(name))}. Delays need the shape of the gains, {full}, with or "
        f"without `antennas`, or else one entry for each of the {sizes['paths']} paths"
    )


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _along(file: ArrayFile, given: str | tuple[float, float], count: int, axis: str) -> np.ndarray:
    """given: a variable, or the first and the last of evenly spaced values."""
    if not isinstance(given, str):
        return np.linspace(*given, count)
    shape = file.shape(given)
    if _squeezed(shape) != _squeezed([count]):
        raise ValueError(f"`{given}` has the shape {list(shape)}, but the axis `{axis}` has {count} entries")
    if np.isnan(values := _real(file, given).ravel()).any():
        raise ValueError(f"`{given}` holds NaN, but each of the {count} {axis} needs a value")
    return values


def _real(file: ArrayFile, name: str) -> np.ndarray:
    if (values := file.read(name)).dtype.kind == "c":
        raise ValueError(f"`{name}` is {values.dtype}; it must be real")
    values = values.astype(float)
    if (abs(values) > 1e13).any():
        raise ValueError(f"`{name}` reaches {np.nanmax(abs(values)):.3g}; it must be in Hz or in seconds")
    return values
