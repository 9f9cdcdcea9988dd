"""Calls Sionna RT, in a child process, since Dr.Jit aborts under an old LLVM and Mitsuba's state is global.

Each function takes the scene's file and its digest first, and returns arrays by name.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import drjit as dr
import mitsuba
import numpy as np

mi: Any = mitsuba  # its stubs do not describe a variant
mi.set_variant("llvm_ad_mono_polarized")  # on the CPU, so that a seed gives one channel anywhere

from sionna import rt  # noqa: E402

CANDIDATES = 2**23
"""The limit on rays x depth x APs in one call. The deterministic solver takes about 70 bytes for each."""
Points = list[list[float]]


def bounds(file: str, digest: str) -> dict[str, np.ndarray]:
    """The lowest and the highest corner of the scene's bounding box."""
    box = _scene(file, digest).mi_scene.bbox()
    return {"low": np.array(box.min, float), "high": np.array(box.max, float)}


def cover(file: str, digest: str) -> dict[str, np.ndarray]:
    """The share of the scene's bounding box that its surfaces hide, as seen along `y` and along `z`."""
    geometry, found = _scene(file, digest).mi_scene, {}
    low, high = np.array(geometry.bbox().min), np.array(geometry.bbox().max)
    for name, axis in (("y", 1), ("z", 2)):
        starts = np.random.default_rng(0).uniform(low, high, (1000, 3)).astype(np.float32)
        starts[:, axis] = low[axis] - 1
        rays = mi.Ray3f(mi.Point3f(starts.T.copy()), mi.Vector3f(np.eye(3)[axis].tolist()))
        found[name] = geometry.ray_test(rays).numpy().mean()
    return found


def heights(file: str, digest: str, points: Points) -> dict[str, np.ndarray]:
    """The heights of the lowest and the highest surface at each [x, y]. NaN where there is none."""
    geometry, found = _scene(file, digest).mi_scene, {}
    box, (x, y) = geometry.bbox(), np.array(points, np.float32).T.copy()
    for name, start, way in (("ground", box.min.z - 1, 1), ("top", box.max.z + 1, -1)):
        hit = geometry.ray_intersect(mi.Ray3f(mi.Point3f(x, y, start), mi.Vector3f(0, 0, way)))
        found[name] = np.where(hit.is_valid().numpy(), hit.p.z.numpy(), np.nan).astype(float)
    return found


def trace(
    file: str,
    digest: str,
    carrier_hz: float,
    solver: dict[str, Any],
    antennas: int,
    aps: Points,
    clients: Points,
    velocities: Points,
) -> dict[str, np.ndarray]:
    """Trace all links, and return the fields of `Paths`. Each client is traced alone, so no other affects its paths."""
    scene, solve = _scene(file, digest), rt.PathSolver(deterministic=True)
    _tune(scene, carrier_hz)
    scene.tx_array, scene.rx_array = (
        rt.PlanarArray(num_rows=1, num_cols=count, pattern="iso", polarization="V") for count in (1, antennas)
    )
    step = max(1, CANDIDATES // (solver["samples_per_src"] * max(solver["max_depth"], 1)))
    pieces: list[tuple[int, slice, Any]] = []
    for client, (position, velocity) in enumerate(zip(clients, velocities, strict=True)):
        for first in range(0, len(aps), step):
            scene.remove([*scene.transmitters, *scene.receivers])
            scene.add(rt.Transmitter("otafl-client", position, velocity=velocity))
            scene.add([rt.Receiver(f"otafl-ap{n}", ap) for n, ap in enumerate(aps[first : first + step])])
            paths = solve(scene, **solver)
            if paths.tau.shape[-1]:
                a, tau = paths.cir(normalize_delays=False, out_type="numpy")
                used = tau >= 0
                values = a[:, :, 0, 0, :, 0] * used, tau * used, paths.doppler.numpy() * used
                pieces.append((client, slice(first, first + step), values))
    dr.flush_malloc_cache()
    count = max((values[0].shape[-1] for _, _, values in pieces), default=1)
    gains = np.zeros((len(clients), len(aps), antennas, count), np.complex64)
    delays_s, doppler_hz = np.zeros((2, len(clients), len(aps), 1, count))
    for client, some, values in pieces:
        for whole, piece in zip((gains, delays_s, doppler_hz), values, strict=True):
            whole[client, some, :, : piece.shape[-1]] = piece
    return {"gains": gains, "delays_s": delays_s, "doppler_hz": doppler_hz}


@lru_cache(1)
def _scene(file: str, digest: str) -> Any:
    """Load a scene. Its meshes are looked for in its own folder first, which is where its digest reads them."""
    resolver = mi.FileResolver(mi.file_resolver())
    resolver.prepend(str(Path(file).parent))
    mi.set_file_resolver(resolver)
    scene = rt.load_scene_from_string(ElementTree.tostring(ElementTree.parse(file).getroot(), "unicode"))
    if not scene.objects:
        raise ValueError("it holds no shapes")
    return scene


def _tune(scene: Any, carrier_hz: float) -> None:
    unfit = []
    for kind in sorted({getattr(each, "itu_type", "") for each in scene.radio_materials.values()} - {""}):
        ranges = rt.radio_materials.itu.ITU_MATERIALS_PROPERTIES[kind]
        if not any(low <= carrier_hz / 1e9 <= high for low, high in ranges):
            unfit.append(f"{kind} ({', '.join(f'{low:g} to {high:g}' for low, high in ranges)} GHz)")
    if unfit:
        raise ValueError(
            f"ofdm.carrier_hz is {carrier_hz / 1e9:g} GHz, where these of its materials are not defined: "
            f"{', '.join(unfit)}. Choose a carrier that they all cover"
        )
    scene.frequency = carrier_hz
