"""The channel in `channel.file`: in the layout of Sionna RT's `paths.cir()`, or in one that the user names."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from phy.settings import Direction
from sim_backend.arrays import ArrayFile, arranged, band_noise_mw, blaming, drawn_positions, power_scale
from sim_backend.channels.paths import GivenChannel, Paths, band_gain, on_paths
from sim_backend.channels.responses import fit_paths
from sim_backend.scene import Scene
from sim_backend.settings import Network

SUFFIXES: dict[Direction, str] = {"uplink": "", "downlink": "_downlink"}
"""What each direction adds to the names of its arrays, in Sionna RT's layout."""
NAMES = [name + suffix for suffix in SUFFIXES.values() for name in ("a", "tau", "doppler")]
NAMES += ["carrier_hz"]
NORMALISED = (
    "In channel.file every link's first path has a delay of 0. If Sionna RT made it, each link has lost its "
    "delay and phase, and these figures are not the site's: export it with cir(normalize_delays=False)."
)
"""The warning for a file that was exported with Sionna RT's `normalize_delays`."""


class ChannelFile(GivenChannel):
    """The channel model that reads its paths from a file. Round r takes draw r, and the draws repeat."""

    def __init__(self, path: Path, scene: Scene) -> None:
        with blaming("channel.file", path):
            if scene.channel.variable:
                uplink, self._facts = read_named(ArrayFile(path), scene)
                downlink = uplink
            else:
                uplink, downlink = _read_cir(ArrayFile(path), scene)
                self._facts = {"notes": [NORMALISED] * (_normalised(uplink[0]) or _normalised(downlink[0]))}
            scale = power_scale(scene.channel.level_db, band_noise_mw(scene.ofdm, scene.uplink)) ** 0.5
        self._draws = {
            direction: draws if scale == 1 else [replace(paths, gains=paths.gains * scale) for paths in draws]
            for direction, draws in (("uplink", uplink), ("downlink", downlink))
        }
        self.draws = max(len(uplink), len(downlink))

    def facts(self) -> dict[str, Any]:
        return self._facts

    def mean_gain(self, scene: Scene, direction: Direction) -> np.ndarray:
        return band_gain(self._draws[direction], scene.ofdm)

    def draw(self, scene: Scene, direction: Direction, index: int, rng: np.random.Generator) -> Paths:
        draws = self._draws[direction]
        return draws[index % len(draws)] if len(draws) > 1 else draws[0].later(scene.time_s)


def save_channel(
    path: Path | str, uplink: Paths | Sequence[Paths], downlink: Paths | Sequence[Paths] = ()
) -> None:
    """Write one draw or several, all of one shape, for `channel.model: file`."""
    arrays = {}
    for (direction, suffix), given in zip(SUFFIXES.items(), (uplink, downlink), strict=True):
        draws = [given] if isinstance(given, Paths) else given
        if not draws:
            continue
        for name, field in (("a", "gains"), ("tau", "delays_s"), ("doppler", "doppler_hz")):
            values = np.stack([np.broadcast_to(getattr(paths, field), paths.gains.shape) for paths in draws])
            values = values[:, :, None]
            arrays[name + suffix] = values.transpose(0, 3, 4, 1, 2, 5) if direction == "uplink" else values
        arrays["a" + suffix] = arrays["a" + suffix].astype(np.complex64)[..., None]
    with Path(path).open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def _read_cir(file: ArrayFile, scene: Scene) -> tuple[list[Paths], list[Paths]]:
    """Read a file in Sionna RT's layout. Returns the draws of the uplink and of the downlink."""
    numeric = {name for name, shape in file.shapes.items() if not isinstance(shape, str)}
    if numeric - set(NAMES) or file.shapes.keys().isdisjoint(NAMES):
        raise ValueError(
            f"it holds {file.listing}; the known arrays are {', '.join(NAMES)}. For another, set "
            "channel.variable, channel.axes and channel.level_db"
        )
    arrays = {name: file.read(name) for name in NAMES if name in file.shapes}
    carrier_hz = scene.ofdm.carrier_hz
    for name, values in arrays.items():
        if values.dtype.kind not in ("c" if name.startswith("a") else "fiu"):
            wanted = 'complex, as from `cir(out_type="numpy")`' if name.startswith("a") else "real"
            raise ValueError(f"`{name}` is {values.dtype}; it must be {wanted}")
    if not np.allclose(traced_hz := arrays.get("carrier_hz", carrier_hz), carrier_hz, rtol=1e-6):
        raise ValueError(
            f"it holds for a carrier of {np.max(traced_hz):.7g} Hz, but ofdm.carrier_hz is "
            f"{carrier_hz:.7g}. Set that, or trace again with this `scene.frequency`"
        )
    uplink = _draws(arrays, "uplink", scene.network, file.is_matlab)
    separate = any(name.endswith("_downlink") for name in arrays)
    return uplink, _draws(arrays, "downlink", scene.network, file.is_matlab) if separate else uplink


def _normalised(paths: Paths) -> bool:
    """Whether every link's first path has a delay of 0, as after Sionna RT's `normalize_delays`."""
    delays_s = np.broadcast_to(paths.delays_s, paths.gains.shape)
    first_s = np.where(paths.gains != 0, delays_s, np.inf).min((2, 3))
    return bool((delays_s != delays_s[:1, :1]).any() and np.isin(first_s, (0, np.inf)).all())


def _draws(
    arrays: dict[str, np.ndarray], direction: Direction, network: Network, trimmed: bool
) -> list[Paths]:
    """One direction's paths for each draw. trimmed: the arrays lack their trailing axes of size 1, as MATLAB's do."""
    a_name, tau_name, doppler_name = (name + SUFFIXES[direction] for name in ("a", "tau", "doppler"))
    if a_name not in arrays or tau_name not in arrays:
        raise ValueError(f"it needs both `{a_name}` and `{tau_name}`")
    up, down = (
        (network.aps, network.antennas, network.clients, 1),
        (network.clients, 1, network.aps, network.antennas),
    )

    def padded(values: np.ndarray, axes: int) -> np.ndarray:
        return values.reshape(values.shape + (1,) * (axes - values.ndim) * trimmed)

    a = padded(np.nan_to_num(arrays[a_name], copy=False), 6)
    if a.shape[:4] not in (up, down) and padded(a, 7).shape[1:5] in (up, down):
        a = padded(a, 7)
    if a.ndim in (6, 7) and not a.any():
        raise ValueError(
            f"`{a_name}` holds no paths, only 0 or NaN: the trace found none between any two radios. See that "
            "they stand outside walls and above the ground, or raise the solver's `max_depth`"
        )
    if a.ndim not in (6, 7):
        raise ValueError(
            f"`{a_name}` has the shape {list(a.shape)}, not [receivers, their antennas, transmitters, "
            "their antennas, paths, 1], with or without draws in front"
        )
    if a.shape[-1] != 1:
        raise ValueError(f"`{a_name}` has {a.shape[-1]} time steps: give one, and motion as `{doppler_name}`")
    a = a[..., 0]
    ends = a.shape[-5:-1]
    if ends not in (up, down):
        raise ValueError(
            f"`{a_name}` links {ends[0]} receivers of {ends[1]} antennas with {ends[2]} transmitters of "
            f"{ends[3]}, but `network` has {network.aps} APs of {network.antennas} and "
            f"{network.clients} clients of 1"
        )
    aps_receive = direction == "uplink" if up == down else ends == up

    def by_client(name: str, values: np.ndarray) -> np.ndarray:
        if padded(values, a.ndim - 2).shape == (*a.shape[:-5], ends[0], ends[2], a.shape[-1]):
            values = padded(values, a.ndim - 2)[..., :, None, :, None, :]
        elif (values := padded(values, a.ndim)).shape != a.shape:
            raise ValueError(f"`{name}` {list(values.shape)} does not fit `{a_name}` {[*a.shape, 1]}")
        values = values.reshape(-1, *values.shape[-5:])
        return (values.transpose(0, 3, 4, 1, 2, 5) if aps_receive else values)[:, :, 0]

    gains, delays_s = by_client(a_name, a).astype(np.complex64), by_client(tau_name, arrays[tau_name])
    unused = delays_s == -1  # Sionna RT's mark
    gains, delays_s = np.where(unused, 0, gains), np.where(unused, 0, delays_s.astype(float))
    delays_s = on_paths(tau_name, delays_s, gains)
    if doppler_name not in arrays:
        return [Paths(*draw) for draw in zip(gains, delays_s, strict=True)]
    doppler_hz = on_paths(doppler_name, by_client(doppler_name, arrays[doppler_name]), gains)
    return [Paths(*draw) for draw in zip(gains, delays_s, doppler_hz, strict=True)]


def read_named(file: ArrayFile, scene: Scene) -> tuple[list[Paths], dict[str, Any]]:
    """Read the variable that the user names. Returns its draws, at the file's own level, and facts for the manifest."""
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
    """Read each path's delay, in the shape of the gains, whose axes have these `sizes`. Antennas may share delays."""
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
    """The `count` values along an axis. given: a variable's name, or the first and last of evenly spaced values."""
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
