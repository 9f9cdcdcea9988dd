"""A channel in one variable of a file, whose axes the user names."""

import math
from typing import Any

import numpy as np

from sim_backend.arrays import ArrayFile, arranged, drawn_positions
from sim_backend.channels.paths import Paths
from sim_backend.channels.responses import fit_paths
from sim_backend.scene import Scene

CAUTION_DB = -40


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
    rows = drawn_positions(axes, shape, network.clients, scene.seed)
    facts: dict[str, Any] = {} if rows is None else {"pool_positions": rows.tolist()}
    last = "frequencies" if "frequencies" in axes else "paths"

    def by_client(values: np.ndarray) -> np.ndarray:
        values = arranged(values, axes, ("clients", "draws", "aps", "antennas", last), rows)
        return values.reshape(*values.shape[:2], *links[1:], -1)

    gains, delays_s = by_client(values), np.zeros(1)
    if not gains.any():
        raise ValueError(f"`{name}` is 0 for all clients")
    if channel.frequencies_hz:
        frequencies_hz = _along(file, channel.frequencies_hz, sizes[last], last)
        gains, delays_s, misfit_db = fit_paths(gains, frequencies_hz, scene.ofdm)
        facts["response_misfit_db"] = misfit_db
        if misfit_db > CAUTION_DB:
            facts["notes"] = [
                f"The paths that were fitted to channel.file leave out up to {misfit_db:.1f} dB of a client's "
                "response, as noise or as echoes beyond the cyclic prefix."
            ]
    elif isinstance(channel.delays_s, str) and file.shape(channel.delays_s, len(axes)) == shape:
        delays_s = by_client(_real(file, channel.delays_s, len(axes)))
    elif channel.delays_s:
        delays_s = _along(file, channel.delays_s, sizes[last], last)
    gains = np.ascontiguousarray(gains.swapaxes(0, 1), np.complex64)
    if delays_s.ndim == 1:
        return [Paths(draw, delays_s) for draw in gains], facts
    return [
        Paths(*draw) for draw in zip(gains, np.where(gains, delays_s.swapaxes(0, 1), 0), strict=True)
    ], facts


def _along(file: ArrayFile, given: str | tuple[float, float], count: int, axis: str) -> np.ndarray:
    """given: a variable, or the first and the last of evenly spaced values."""
    if not isinstance(given, str):
        return np.linspace(*given, count)
    shape = file.shape(given)
    if math.prod(shape) != count or max(shape, default=1) != count:
        raise ValueError(f"`{given}` has the shape {list(shape)}, but the axis `{axis}` has {count} entries")
    return _real(file, given).ravel()


def _real(file: ArrayFile, name: str, axes: int = 0) -> np.ndarray:
    if (values := file.read(name, axes)).dtype.kind == "c":
        raise ValueError(f"`{name}` is {values.dtype}; it must be real")
    if abs(values).max() > 1e13:
        raise ValueError(f"`{name}` reaches {abs(values).max():.3g}; it must be in Hz or in seconds")
    return values.astype(float)
