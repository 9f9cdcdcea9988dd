"""The correlation matrices in `network.file`."""

import numpy as np

from sim_backend.arrays import ArrayFile, arranged, blaming, drawn_positions, power_scale
from sim_backend.settings import Network

VARIABLE, AXES = "correlation", ("clients", "aps", "antennas", "antennas")
"""Unless the user names others."""


def counts_in(network: Network) -> dict[str, int]:
    """Those of clients, APs and antennas that the file sets. No values are read."""
    assert network.file
    name, axes = network.variable or VARIABLE, network.axes or AXES
    with blaming("network.file", network.file):
        file = ArrayFile(network.file)
        if not network.variable and name not in file.shapes:
            raise ValueError(
                f"it has no `{name}`, but {file.listing}. Name one in network.variable, with network.axes "
                "and network.level_db"
            )
        shape = file.sizes(name, axes)
        if len({size for axis, size in zip(axes, shape, strict=True) if axis == "antennas"}) > 1:
            raise ValueError(f"`{name}` has the shape {list(shape)}, not [{', '.join(axes)}]")
    sizes = {"aps": 1, "antennas": 1} | dict(zip(axes, shape, strict=True))
    return {axis: sizes[axis] for axis in ("clients", "aps", "antennas") if axis in sizes}


def read_correlation(network: Network, seed: int, noise_mw: float | None) -> np.ndarray:
    """[clients, aps, antennas, antennas], as true gains. Of several draws, the seed takes one."""
    assert network.file
    name, axes = network.variable or VARIABLE, network.axes or AXES
    with blaming("network.file", network.file):
        file = ArrayFile(network.file)
        shape, values = file.sizes(name, axes), file.read(name, len(axes))
        rows = drawn_positions(name, values, axes, network.clients, seed)
        draws = arranged(values, axes, ("draws", *AXES), rows)
        correlation = draws[seed % len(draws)].astype(complex, order="C")
        tolerance = 1e-5 * abs(correlation).max((-2, -1))
        skew = abs(correlation - correlation.conj().swapaxes(-1, -2)).max((-2, -1))
        wrong = (skew > tolerance) | (np.linalg.eigvalsh(correlation)[..., 0] < -tolerance)
        if wrong.any():
            client, ap = np.argwhere(wrong)[0]
            raise ValueError(
                f"in `{name}` {list(shape)}, the matrix of client {client} at AP {ap} is not Hermitian positive "
                f"semidefinite. Its axes were taken as [{', '.join(axes)}]. Gains are linear, not in dB"
            )
        return correlation * power_scale(network.level_db, noise_mw)
