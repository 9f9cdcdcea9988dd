"""A ray-traced site: where its radios stand, and the paths between them."""

from typing import Any

import numpy as np

from phy.errors import InputError
from phy.seams.air import ap_name, client_name
from phy.settings import Direction
from phy.streams import stream
from sim_backend.channels.paths import GivenChannel, Paths, band_gain
from sim_backend.channels.traces import Traces
from sim_backend.layout import CLIENT_HEIGHT_M
from sim_backend.scene import Scene

OPEN_M = 0.3
"""The most that anything may rise above the lowest surface at a place that counts as open ground."""
COVERED = 0.9
"""The least share of a scene's footprint that its ground covers."""
TRIES = 200
"""The random places that are tried for each radio, to find open ground."""
MAP_CELLS = 160
"""The cells along the longer side of the site's map."""
MAP_MARGIN_M = 30


class Site(GivenChannel):
    """The channel model that ray-traces a scene.

    One trace serves both directions. Moving clients keep their height above the ground.
    """

    def __init__(self, scene: Scene) -> None:
        network, self._traces = scene.network, Traces(scene.channel)
        self._names = [*map(client_name, range(network.clients)), *map(ap_name, range(network.aps))]
        self._notes = self._check_upright(scene) if scene.channel.file else []
        self._clients = self._place(scene, "client", network.client_positions_m, network.clients, 0)
        self._aps = self._place(scene, "ap", network.ap_positions_m, network.aps, network.height_m)
        self._ground_m, self._indoors = self._survey(np.concatenate([self._clients, self._aps]))
        self._first = self._trace(scene, self._clients)
        self._latest = 0.0, self._first
        if not self._first.gains.any():
            raise InputError(
                f"{self._traces.source}: the trace found no path between any two radios. See that they stand "
                "outside walls and above the ground, or raise channel.max_depth"
            )

    def mean_gain(self, scene: Scene, direction: Direction) -> np.ndarray:
        return band_gain([self._first], scene.ofdm)

    def draw(self, scene: Scene, direction: Direction, index: int, rng: np.random.Generator) -> Paths:
        if not (scene.time_s and scene.channel.speed_m_s):
            return self._first
        if self._latest[0] != scene.time_s:
            self._latest = scene.time_s, self._moved(scene)
        return self._latest[1]

    def facts(self) -> dict[str, Any]:
        facts = {"client_positions_m": self._clients.tolist(), "ap_positions_m": self._aps.tolist()}
        inside = [name for name, indoors in zip(self._names, self._indoors, strict=True) if indoors]
        note = f"Inside a building or under a roof, and traced through its walls: {', '.join(inside)}."
        return facts | {"site_map": self._map(), "notes": self._notes + ([note] if inside else [])}

    def _check_upright(self, scene: Scene) -> list[str]:
        """Refuse a scene that seems to have y up. If every radio's height is given, return a warning instead."""
        box, cover = self._traces.ask("bounds"), self._traces.ask("cover")
        if (box["high"] - box["low"]).argmin() != 1 or not cover["y"] >= COVERED > cover["z"]:
            return []
        problem = (
            f"The scene seems to have y up: its surfaces cover {cover['y']:.0%} of it as seen along y, and "
            f"{cover['z']:.0%} along z. Here z is up, so its ground is a wall. Export it with Z up"
        )
        given = scene.network.client_positions_m, scene.network.ap_positions_m
        if all(positions and all(len(each) == 3 for each in positions) for positions in given):
            return [f"{problem}."]
        raise InputError(f"{self._traces.source}: {problem}, or give every radio's position as [x, y, z]")

    def _moved(self, scene: Scene) -> Paths:
        """Trace the paths at `scene.time_s`. A client that has walked into a building is blocked until it leaves."""
        count, clients = len(self._clients), self._clients.copy()
        clients[:, :2] += scene.time_s * scene.velocities_m_s
        ground_m, _ = self._survey(clients)
        clients[:, 2] += np.nan_to_num(ground_m - self._ground_m[:count])
        free = ~self._survey(clients)[1] | self._indoors[:count]
        paths = self._trace(scene, clients)
        return Paths(paths.gains * free[:, None, None, None], paths.delays_s, paths.doppler_hz)

    def _trace(self, scene: Scene, clients: np.ndarray) -> Paths:
        # Adding 0.0 turns -0.0 into 0.0, so that clients at rest have one cache key whatever their headings.
        channel, velocities = scene.channel, np.pad(scene.velocities_m_s + 0.0, ((0, 0), (0, 1)))
        solver = {"max_depth": channel.max_depth, "samples_per_src": channel.rays}
        solver["diffraction"] = channel.diffraction
        radios = scene.network.antennas, self._aps.tolist(), clients.tolist(), velocities.tolist()
        return Paths(**self._traces.ask("trace", scene.ofdm.carrier_hz, solver, *radios))

    def _heights(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The heights of the lowest and the highest surface at points [..., 2 or 3]. NaN where there is none."""
        found = self._traces.ask("heights", points[..., :2].reshape(-1, 2).tolist())
        return found["ground"].reshape(points.shape[:-1]), found["top"].reshape(points.shape[:-1])

    def _survey(self, radios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ground's height at each radio, and whether a roof is over it."""
        ground_m, top_m = self._heights(radios)
        return ground_m, (top_m > radios[:, 2]) & (top_m > ground_m + OPEN_M)

    def _place(
        self, scene: Scene, kind: str, given: list[tuple[float, ...]] | None, count: int, raised_m: float
    ) -> np.ndarray:
        """The radios' positions [count, 3]. A missing height counts from the ground, or from z = 0 without one."""
        xy = np.array([each[:2] for each in given], float) if given else self._open_ground(scene, kind, count)
        ground_m = self._heights(xy)[0]
        z = np.nan_to_num(ground_m) + CLIENT_HEIGHT_M + raised_m
        for index, position in enumerate(given or ()):
            if len(position) == 3:
                z[index] = position[2]
            elif np.isnan(ground_m[index]):
                name = (client_name if kind == "client" else ap_name)(index)
                self._notes.append(f"The scene has no ground under {name}, so its height counts from z = 0.")
        return np.column_stack([xy, z])

    def _open_ground(self, scene: Scene, kind: str, count: int) -> np.ndarray:
        """Draw positions [count, 2] outside the buildings, in a square of `side_m` at the scene's centre."""
        box = self._traces.ask("bounds")
        centre, sides = (box["low"] + box["high"])[:2] / 2, (box["high"] - box["low"])[:2]
        draws = stream(scene.seed, f"{kind} positions").uniform(-0.5, 0.5, (count, TRIES, 2))
        tried = centre + draws * sides.clip(max=scene.network.side_m)
        ground_m, top_m = self._heights(tried)
        is_open = top_m <= ground_m + OPEN_M
        if not is_open.any(1).all():
            raise InputError(
                f"{self._traces.source}: too little open ground for random positions, in the square of "
                f"network.side_m around ({centre[0]:.4g}, {centre[1]:.4g}). Raise it, or give "
                f"network.{kind}_positions_m"
            )
        return tried[np.arange(count), is_open.argmax(1)]

    def _map(self) -> dict[str, Any]:
        """A map of the radios' surroundings, as rows of text from north to south, in which `#` is a building."""
        radios = np.concatenate([self._clients, self._aps])[:, :2]
        low, high = radios.min(0) - MAP_MARGIN_M, radios.max(0) + MAP_MARGIN_M
        cell_m = (high - low).max() / MAP_CELLS
        x, y = (np.arange(start + cell_m / 2, end, cell_m) for start, end in zip(low, high, strict=True))
        ground_m, top_m = self._heights(np.stack(np.meshgrid(x, y[::-1]), -1))
        rows = ["".join(row) for row in np.where(top_m > ground_m + OPEN_M, "#", ".")]
        return {"corner_m": low.tolist(), "cell_m": float(cell_m), "rows": rows}
