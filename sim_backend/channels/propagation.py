"""One network's channel, round by round, whichever model draws it."""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from phy.errors import InputError
from phy.seams.air import ap_name, client_name
from phy.settings import Direction
from phy.streams import stream
from phy.units import to_db
from sim_backend.channels.files import ChannelFile
from sim_backend.channels.paths import ChannelModel, GivenChannel, Paths
from sim_backend.channels.site import Site
from sim_backend.channels.taps import Taps
from sim_backend.layout import NetworkLayout
from sim_backend.limits import prefix_problem
from sim_backend.scene import ON_THE_LAYOUT, Scene

DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
MAX_DELAY_SAMPLES = 8192
NEGLIGIBLE_ENERGY = 1e-3
"""The share of a client's energy that may fall outside the cyclic prefix, at each end."""
FADING_MARGIN_DB = 15
"""How far a drawn gain may be over 0 dB. A Rayleigh link is so far over its mean once in 10^13 draws."""
CHUNK_VALUES = 2**21
"""About the most values in a temporary array while a frequency response is computed."""


class Propagation:
    """Draws each round's paths from a channel model, checks them, and gives their frequency response."""

    def __init__(
        self,
        scene: Scene,
        model: ChannelModel | None = None,
        timing_span: float = 0,
        own_noise: Collection[str] = (),
    ) -> None:
        """timing_span: the samples of the cyclic prefix that the radios' timing errors take.

        own_noise: the radios whose noise is given, as a twin's is, and so is not thermal.
        """
        self.scene, self._timing_span = scene, timing_span
        self._name, self._model = _named(scene, model)
        self._gains = {d: _mean_gain(self._name, self._model, scene, self._source(d)) for d in DIRECTIONS}
        self.mean_gain = self._gains["uplink"]
        """The uplink's linear power gain to one antenna, at time 0: [clients, aps]."""
        if model is not None or scene.channel.model not in ON_THE_LAYOUT:
            self._check_draws()
            self._check_passive(own_noise, drawn=model is not None)
        self.start_round(0)

    def gain(self, direction: Direction) -> np.ndarray:
        """One direction's mean gains, [clients, aps]. A model's two directions may differ."""
        return self._gains[direction]

    def noise_mw(self, direction: Direction) -> float:
        """The noise power per subcarrier, at one antenna."""
        return self.scene.noise_mw(direction, float(self.mean_gain.sum(0).mean()))

    def describe(self) -> dict[str, Any]:
        facts = {"model": self._name, "best_gain_db": [to_db(gain) for gain in self.mean_gain.max(1)]}
        return facts | {f"{direction}_noise_dbm": to_db(self.noise_mw(direction)) for direction in DIRECTIONS}

    def start_round(self, index: int) -> None:
        """Move on to the channel of round `index`. Rounds count from 1."""
        channel = self.scene.channel
        self._index = 0 if channel.static else index
        self._now = self.scene.at(max(index - 1, 0) * (channel.round_interval_s or 0))
        self._drawn: dict[Direction, Paths] = {}
        self._steered = self.scene.steering.count
        if isinstance(self._model, Site) and self._now.time_s:  # traced now, so that no radio waits for it
            self._check_prefix(self._spread(), f"In round {index}, the clients have moved. ")

    def paths(self, direction: Direction) -> Paths:
        """This round's paths in one direction, drawn when first asked for, and again after a `steer`."""
        direction = self._source(direction)
        if self._steered != self.scene.steering.count:
            self._drawn, self._steered = {}, self.scene.steering.count
        if direction not in self._drawn:
            goes_on = self.scene.channel.round_interval_s
            rng = stream(self.scene.seed, "paths", direction, 0 if goes_on else self._index)
            self._drawn[direction] = self._checked(self._model.draw(self._now, direction, self._index, rng))
        return self._drawn[direction]

    def response(self, direction: Direction, times_s: np.ndarray, frequencies_hz: np.ndarray) -> np.ndarray:
        """The response h(t, f): [times, frequencies, aps * antennas, clients], with one time if nothing moves.

        Times count from the round's start, and frequencies from the carrier.
        """
        paths, times_s = self.paths(direction), np.atleast_1d(times_s)
        times = len(times_s) if paths.max_doppler_hz else 1
        clients, aps, antennas, count = paths.gains.shape
        response = np.empty((times, len(frequencies_hz), aps, antennas, clients), np.complex64)
        step = max(1, CHUNK_VALUES // (aps * antennas * count * max(times, len(frequencies_hz))))
        for first in range(0, clients, step):
            some = slice(first, first + step)
            ramps = np.exp(-2j * np.pi * paths.delays_of(some)[..., None] * frequencies_hz)
            gains = np.moveaxis(paths.gains_at(times_s, some), 0, -2)
            response[..., some] = (gains @ ramps.astype(np.complex64)).transpose(3, 4, 1, 2, 0)
        return response.reshape(times, len(frequencies_hz), aps * antennas, clients)

    def _source(self, direction: Direction) -> Direction:
        """The direction whose paths this one uses: under `channel.reciprocal`, always the uplink's."""
        return "uplink" if self.scene.channel.reciprocal else direction

    def _check_passive(self, own_noise: Collection[str], drawn: bool) -> None:
        """Refuse gains over 0 dB wherever a receiver has thermal noise. drawn: also check this round's paths."""
        scene = self.scene
        source = f"channel.file: {scene.channel.file}" if scene.channel.file else f"channel {self._name}"
        listeners: dict[Direction, set[str]] = {"uplink": set(map(ap_name, range(scene.network.aps)))}
        if scene.downlink.scheme != "ideal":
            listeners["downlink"] = set(map(client_name, range(scene.network.clients)))
        for direction in (each for each, names in listeners.items() if not names.issubset(own_noise)):
            scene.check_passive(self._gains[direction], source)
            if drawn:
                power = (abs(self.paths(direction).gains.astype(complex)) ** 2).sum(-1).mean(-1)
                scene.check_passive(power, f"{source}: `draw`", FADING_MARGIN_DB)

    def _checked(self, paths: Paths) -> Paths:
        """Return a model's paths, after checking their shapes and ranges."""
        network, source = self.scene.network, f"channel {self._name}"
        if not isinstance(paths, Paths) or not isinstance(paths.gains, np.ndarray):
            raise InputError(f"{source}: `draw` must return Paths of numpy arrays")
        shape, links = paths.gains.shape, (network.clients, network.aps, network.antennas)
        if shape[:-1] != links or not shape[-1]:
            raise InputError(
                f"{source}: `gains` has the shape {list(shape)}, not [clients, aps, antennas, paths] "
                f"with {list(links)} first"
            )
        for name in ("gains", "delays_s", "doppler_hz"):
            values = np.asarray(getattr(paths, name))
            pairs = zip(values.shape[::-1], shape[::-1], strict=False)
            if values.ndim > 4 or any(size not in (1, full) for size, full in pairs):
                raise InputError(
                    f"{source}: `{name}` {list(values.shape)} does not fit `gains` {list(shape)}"
                )
            if not np.isfinite(values).all():
                raise InputError(f"{source}: `{name}` holds NaN or infinite values")
        if np.abs(paths.delays_s).max() * self.scene.ofdm.sample_rate_hz > MAX_DELAY_SAMPLES:
            raise InputError(f"{source}: a delay is over {MAX_DELAY_SAMPLES} samples. Delays are in seconds")
        if paths.max_doppler_hz > self.scene.ofdm.subcarrier_spacing_hz / 10:
            raise InputError(f"{source}: a Doppler shift is over a tenth of ofdm.subcarrier_spacing_hz")
        return paths

    def _check_draws(self) -> None:
        """Check that the cyclic prefix covers the delays of every draw that is known in advance, or else of one."""
        spread = 0.0
        for index in range(self._model.draws if isinstance(self._model, GivenChannel) else 1):
            self.start_round(index)
            spread = max(spread, self._spread())
        self._check_prefix(spread)

    def _spread(self) -> float:
        """The span of this round's delays, in samples."""
        return max(delay_span_s(self.paths(each)) for each in DIRECTIONS) * self.scene.ofdm.sample_rate_hz

    def _check_prefix(self, spread: float, cause: str = "") -> None:
        if spread + self._timing_span > self.scene.ofdm.cyclic_prefix + 1e-6:
            raise InputError(cause + prefix_problem(spread, self._timing_span, self.scene.ofdm))


def describe_network(scene: Scene, model: ChannelModel | None = None) -> dict[str, Any]:
    """Each client's best mean gain under the channel in use, and the positions if the gains follow from them."""
    if model is None and scene.channel.model in ON_THE_LAYOUT:
        gain, facts = scene.layout.gain, scene.layout.describe()
    else:
        name, used = _named(scene, model)
        gain = _mean_gain(name, used, scene, "uplink")
        if isinstance(used, GivenChannel):
            facts = dict(used.facts())
        else:
            facts = scene.layout.describe() if model is None or _follows_layout(model, scene, gain) else {}
    notes = list(facts.pop("notes", []))
    blocked = [client_name(client) for client, row in enumerate(gain) if not row.any()]
    blocked += [ap_name(ap) for ap, column in enumerate(gain.T) if not column.any()]
    if blocked:
        notes.append(f"Blocked, with no path to any other radio: {', '.join(blocked)}.")
    return facts | {"best_gain_db": list(map(to_db, gain.max(1)))} | ({"notes": notes} if notes else {})


def _follows_layout(model: ChannelModel, scene: Scene, gain: np.ndarray) -> bool:
    """Whether a user's model takes its gains from the layout, found by trying it on another layout."""
    layout, elsewhere = scene.layout, replace(scene)
    if layout.client_xy is None or layout.ap_xy is None:
        return False
    vars(elsewhere)["layout"] = NetworkLayout(
        layout.correlation / 2, layout.client_xy / 2 + 1, layout.ap_xy / 2
    )
    return not np.array_equal(copy.copy(model).mean_gain(elsewhere, "uplink"), gain)


def _named(scene: Scene, model: ChannelModel | None) -> tuple[str, ChannelModel]:
    """The name of the channel model in use, and the model: the user's object, or else the one that the config names."""
    if model is None:
        return scene.channel.model, _built_in(scene)
    if isinstance(model, type) or not all(hasattr(model, method) for method in ("mean_gain", "draw")):
        raise InputError(f"channel: {model!r} is not an object with the methods `mean_gain` and `draw`")
    return type(model).__name__, model


def _mean_gain(name: str, model: ChannelModel, scene: Scene, direction: Direction) -> np.ndarray:
    gain, network = np.asarray(model.mean_gain(scene, direction)), scene.network
    if gain.shape != (network.clients, network.aps):
        raise InputError(
            f"channel {name}: `mean_gain` has the shape {list(gain.shape)}, "
            f"not [clients, aps] = {[network.clients, network.aps]}"
        )
    if gain.dtype.kind not in "fiu" or not np.isfinite(gain).all() or gain.min() < 0 or not gain.any():
        raise InputError(f"channel {name}: mean gains must be finite, linear (not dB) and not all 0")
    return gain.astype(float)


def delay_span_s(paths: Paths) -> float:
    """The time from the earliest to the latest arrival of any client, leaving out negligible paths."""
    clients = len(paths.gains)
    delays_s = np.broadcast_to(paths.delays_of(), paths.gains.shape).reshape(clients, -1)
    energy = abs(paths.gains.astype(complex)).reshape(clients, -1) ** 2
    heard = energy.any(1)
    if not heard.any():
        return 0
    shares = [NEGLIGIBLE_ENERGY, 1 - NEGLIGIBLE_ENERGY]
    first, last = np.quantile(delays_s[heard], shares, axis=1, weights=energy[heard], method="inverted_cdf")
    return float(last.max() - first.min())


def _built_in(scene: Scene) -> ChannelModel:
    channel = scene.channel
    if channel.model == "rayleigh":
        return Taps(scene, [0], [0])
    if channel.model == "taps":
        return Taps(scene, channel.tap_delays_samples, channel.tap_powers_db)
    if channel.model == "file" and channel.file:
        return ChannelFile(channel.file, scene)
    if channel.model == "scene":
        return Site(scene)
    if channel.model in ("tdl", "umi", "indoor"):
        from sim_backend.channels import tr38901  # Sionna takes seconds to import

        return tr38901.Tdl(scene) if channel.model == "tdl" else tr38901.SystemLevel(scene)
    raise InputError(f"channel.model: {channel.model!r} needs channel.file, or an object that implements it")


def steering_of(scene: Scene, model: Any) -> Callable[..., None] | None:
    """A function that calls the model's `steer`, and has the scene's simulator follow. None if it has no `steer`."""

    def steer(**settings: Any) -> None:
        model.steer(**settings)
        scene.steering.count += 1

    return steer if hasattr(model, "steer") else None
