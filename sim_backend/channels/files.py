"""Impulse responses in .npz files, in the layout of Sionna RT's `paths.cir()`."""

import lzma
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from phy.errors import InputError
from phy.settings import Direction
from sim_backend.channels.paths import Paths
from sim_backend.scene import Scene
from sim_backend.settings import Network

MAX_BYTES = 2**31
SUFFIXES: dict[Direction, str] = {"uplink": "", "downlink": "_downlink"}
NAMES = [name + suffix for suffix in SUFFIXES.values() for name in ("a", "tau", "doppler")]
NAMES += ["carrier_hz"]
NORMALISED = (
    "In channel.file every link's first path has a delay of 0. If Sionna RT made it, each link has lost its "
    "delay and phase, and these figures are not the site's: export it with cir(normalize_delays=False)."
)
DAMAGE = (
    *(OSError, ValueError, EOFError, RuntimeError, MemoryError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)


class ResponseFile:
    """Round r takes draw r, and starts again after the last."""

    def __init__(self, path: Path, scene: Scene) -> None:
        network, carrier_hz = scene.network, scene.ofdm.carrier_hz
        try:
            arrays = _read(path)
            if not np.allclose(traced_hz := arrays.get("carrier_hz", carrier_hz), carrier_hz, rtol=1e-6):
                raise ValueError(
                    f"it holds for a carrier of {np.max(traced_hz):.7g} Hz, but ofdm.carrier_hz is "
                    f"{carrier_hz:.7g}. Set that, or trace again with this `scene.frequency`"
                )
            uplink = _draws(arrays, "uplink", network)
            separate = any(name.endswith("_downlink") for name in arrays)
            downlink = _draws(arrays, "downlink", network) if separate else uplink
        except DAMAGE as error:
            raise InputError(f"channel.file: {path}: {error}") from error
        self._draws = {"uplink": uplink, "downlink": downlink}
        self.draws = max(len(uplink), len(downlink))
        self.notes = [NORMALISED] if _normalised(uplink[0]) or _normalised(downlink[0]) else []

    def mean_gain(self, scene: Scene, direction: Direction) -> np.ndarray:
        """Over the used band, since paths that the band cannot resolve add as amplitudes."""
        ofdm, draws = scene.ofdm, self._draws[direction]
        band_hz = np.linspace(-0.5, 0.5, 33) * int(ofdm.tones) * ofdm.subcarrier_spacing_hz
        gain = np.zeros(draws[0].gains.shape[:2])
        for paths in draws:
            for frequency_hz in band_hz:
                response = (paths.gains * np.exp(-2j * np.pi * frequency_hz * paths.delays_s)).sum(-1)
                gain += (abs(response) ** 2).mean(-1)
        return gain / len(draws) / len(band_hz)

    def draw(self, scene: Scene, direction: Direction, index: int, rng: np.random.Generator) -> Paths:
        draws = self._draws[direction]
        return draws[index % len(draws)] if len(draws) > 1 else draws[0].later(scene.time_s)


def save(path: Path | str, uplink: Paths | Sequence[Paths], downlink: Paths | Sequence[Paths] = ()) -> None:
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


save_channel = save


def _read(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_BYTES >> 30} GiB")
        if unknown := sorted(set(archive.files) - set(NAMES)):
            raise ValueError(f"it holds {', '.join(unknown)}; the known arrays are {', '.join(NAMES)}")
        arrays = {name: np.asarray(archive[name]) for name in archive.files}
    for name, values in arrays.items():
        if values.dtype.kind not in ("c" if name.startswith("a") else "fiu"):
            wanted = 'complex, as from `cir(out_type="numpy")`' if name.startswith("a") else "real"
            raise ValueError(f"`{name}` is {values.dtype}; it must be {wanted}")
        if not np.isfinite(values).all():
            raise ValueError(f"`{name}` holds NaN or infinite values")
    return arrays


def _normalised(paths: Paths) -> bool:
    """Whether links that have delays of their own all start at 0."""
    delays_s = np.broadcast_to(paths.delays_s, paths.gains.shape)
    first_s = np.where(paths.gains != 0, delays_s, np.inf).min((2, 3))
    return bool((delays_s != delays_s[:1, :1]).any() and np.isin(first_s, (0, np.inf)).all())


def _draws(arrays: dict[str, np.ndarray], direction: Direction, network: Network) -> list[Paths]:
    a_name, tau_name, doppler_name = (name + SUFFIXES[direction] for name in ("a", "tau", "doppler"))
    if a_name not in arrays or tau_name not in arrays:
        raise ValueError(f"it needs both `{a_name}` and `{tau_name}`")
    a = arrays[a_name]
    if a.ndim in (6, 7) and not a.any():
        raise ValueError(
            f"`{a_name}` holds no paths: the trace found none between any two radios. See that they stand "
            "outside walls and above the ground, or raise the solver's `max_depth`"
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
    up, down = (
        (network.aps, network.antennas, network.clients, 1),
        (network.clients, 1, network.aps, network.antennas),
    )
    if ends not in (up, down):
        raise ValueError(
            f"`{a_name}` links {ends[0]} receivers of {ends[1]} antennas with {ends[2]} transmitters of "
            f"{ends[3]}, but `network` has {network.aps} APs of {network.antennas} and "
            f"{network.clients} clients of 1"
        )
    aps_receive = direction == "uplink" if up == down else ends == up

    def by_client(name: str, values: np.ndarray) -> np.ndarray:
        if values.shape == (*a.shape[:-5], ends[0], ends[2], a.shape[-1]):
            values = values[..., :, None, :, None, :]
        elif values.shape != a.shape:
            raise ValueError(f"`{name}` {list(values.shape)} does not fit `{a_name}` {[*a.shape, 1]}")
        values = values.reshape(-1, *values.shape[-5:])
        return (values.transpose(0, 3, 4, 1, 2, 5) if aps_receive else values)[:, :, 0]

    gains, delays_s = by_client(a_name, a).astype(np.complex64), by_client(tau_name, arrays[tau_name])
    delays_s = np.where(delays_s == -1, 0.0, delays_s.astype(float))  # Sionna RT's mark of an unused path
    if doppler_name not in arrays:
        return [Paths(*draw) for draw in zip(gains, delays_s, strict=True)]
    doppler_hz = by_client(doppler_name, arrays[doppler_name])
    return [Paths(*draw) for draw in zip(gains, delays_s, doppler_hz, strict=True)]
