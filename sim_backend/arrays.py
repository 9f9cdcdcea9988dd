"""Reads the arrays in a user's .npz or .mat file, arranges them by their named axes, and finds their true level."""

import io
import lzma
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from phy.errors import InputError
from phy.settings import Ofdm, UplinkSettings
from phy.streams import stream
from phy.units import from_db, thermal_noise_mw
from sim_backend.child import Child, Crash

MAX_BYTES = 2**31
"""The most bytes of arrays that are read from one file. A value in a .mat counts as 16 bytes."""
MATLAB = Path(__file__).with_name("matlab.py")
MATLAB_LIMIT_S = 30, 2e-7
"""The time limit for reading a .mat file: fixed seconds, and seconds for each of its bytes."""
SHOWN = 20
"""The most variables that an error message lists."""
FILL = 1e19
"""Values from this size up are taken for the fill values of masked arrays or NetCDF. No gain or delay is so large."""
OTHER_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    b"\x93NUMPY": 'a NumPy .npy, whose array has no name. Save it with np.savez("site.npz", H=np.load(FILE))',
    b"CDF": 'NetCDF. Convert it with np.savez("site.npz", **xarray.open_dataset(FILE))',
    b"\x89HDF": "plain HDF5, as from h5py, NetCDF-4 or Octave's `save -hdf5`. In Octave, use `save -v7`; in "
    "Python, load its arrays and write them with np.savez",
    (b"# Created by", b"# name:", b"Octave-1-"): "in Octave's own format. Save it with `save -v7`",
}
"""Advice on the formats that cannot be read, by their first bytes."""
DAMAGE = (
    *(OSError, ValueError, EOFError, RuntimeError, MemoryError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)
"""The errors that the readers raise on a damaged file."""
Shape = tuple[int, ...]


@contextmanager
def blaming(key: str, path: Path) -> Iterator[None]:
    """Turn any error from reading the file into one `InputError` that names the config key and the file."""
    try:
        yield
    except DAMAGE as error:
        raise InputError(f"{key}: {path}: {getattr(error, 'strerror', None) or error}") from error


class ArrayFile:
    """A user's .npz or .mat file. Only the arrays that are asked for are read, after a check of their size."""

    def __init__(self, path: Path) -> None:
        self._path, self._bytes = path.absolute(), 0
        if not path.is_file():
            raise ValueError("it is a folder" if path.is_dir() else "no such file")
        self.is_matlab = _is_matlab(path)
        self._reader = Child.of(MATLAB)  # held, so that one process serves all reads of this file
        facts = path.stat()
        self.shapes = _shapes(self._path, self.is_matlab, facts.st_size, facts.st_ctime_ns, facts.st_ino)
        """Each variable's shape, by name. A variable that is no array of numbers has its kind instead."""

    @property
    def listing(self) -> str:
        """The file's variables and their shapes, as text for an error message."""
        found = [
            f"`{name[:64]}` {f'({shape})' if isinstance(shape, str) else list(shape)}"
            for name, shape in list(self.shapes.items())[:SHOWN]
        ]
        return ", ".join(found + ["..."] * (len(self.shapes) > SHOWN)) or "nothing"

    def shape(self, name: str, axes: int = 0) -> Shape:
        """A variable's shape. MATLAB drops trailing axes of size 1, so a .mat's is padded to `axes` axes."""
        shape = self.shapes.get(name)
        if shape is None:
            raise ValueError(f"it has no variable `{name}`; it holds {self.listing}")
        if isinstance(shape, str):
            hint = ". Save its fields as variables, with `save -struct`" * (shape == "struct")
            raise ValueError(f"`{name}` is not a full array of numbers; the file holds {self.listing}{hint}")
        if self.is_matlab and axes == 1 and math.prod(shape) == max(shape):  # a row or a column
            return (max(shape),)
        return shape + (1,) * (axes - len(shape)) * self.is_matlab

    def sizes(self, name: str, axes: Sequence[str]) -> Shape:
        """A variable's size along each of the named axes. Raises if it has another number of axes, or is empty."""
        shape = self.shape(name, len(axes))
        if len(shape) != len(axes) or 0 in shape:
            raise ValueError(f"`{name}` has the shape {list(shape)}, not [{', '.join(axes)}]")
        return shape

    def read(self, name: str, axes: int = 0) -> np.ndarray:
        """A variable's values, in the shape that `shape` gives. NaN marks what is missing."""
        shape = self.shape(name, axes)
        if self.is_matlab:
            self._count(name, 16 * math.prod(shape))
            values = _from_matlab("read", self._path, name)
        else:
            with zipfile.ZipFile(self._path) as archive, archive.open(f"{name}.npy") as member:
                self._count(name, max(archive.getinfo(member.name).file_size, math.prod(shape)))
                values = np.lib.format.read_array(member)
        if (abs(values) >= np.float64(FILL)).any():
            raise ValueError(f"`{name}` holds infinite or fill values. Mark what is missing with NaN")
        return values.reshape(shape)

    def _count(self, name: str, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            shape = list(self.shapes[name])
            raise ValueError(f"with `{name}` {shape}, it unpacks to more than {MAX_BYTES >> 30} GiB")


def arranged(
    values: np.ndarray, axes: Sequence[str], order: Sequence[str], rows: np.ndarray | None = None
) -> np.ndarray:
    """Transpose `values` from `axes` to `order`, adding the axes that it lacks with size 1.

    rows: the index along the axis `positions` that each client takes.
    """
    names = ["clients" if name == "positions" else name for name in axes]
    if rows is not None:
        values = values.take(rows, names.index("clients"))
    names += [name for name in order if name not in names]
    values = values.reshape(values.shape + (1,) * (len(names) - values.ndim))
    return values.transpose(sorted(range(len(names)), key=lambda axis: order.index(names[axis])))


def drawn_positions(
    name: str, values: np.ndarray, axes: Sequence[str], clients: int, seed: int
) -> np.ndarray | None:
    """Draw each client's index along the axis `positions`. None if there is no such axis.

    Adding clients leaves the earlier ones in place. Only positions that were measured on all links are drawn.
    Without that axis, no link may be unmeasured.
    """
    missing = _unmeasured(values, axes)
    first = zip(axes, missing.shape, np.unravel_index(missing.argmax(), missing.shape), strict=True)
    where = ", ".join(f"{axis} {index}" for axis, size, index in first if size > 1)
    cause = f"`{name}` is NaN, so not measured, {f'first at {where}' if where else 'throughout'}"
    if "positions" not in axes:
        if missing.any():
            raise ValueError(
                f"{cause}. Give 0 for a blocked link, or draw the clients from an axis `positions`"
            )
        return None
    others = tuple(axis for axis, each in enumerate(axes) if each != "positions")
    measured = ~missing.any(others).ravel()
    if (count := measured.sum()) < clients:
        problem = f"it has {count} positions, too few for the {clients} of network.clients"
        raise ValueError(
            problem if measured.all() else f"{problem}. At {len(measured) - count} more, {cause}"
        )
    order = stream(seed, "pool").permutation(len(measured))
    return order[measured[order]][:clients]


def band_noise_mw(ofdm: Ofdm, uplink: UplinkSettings) -> float | None:
    """An AP antenna's thermal noise over the used band. None if the model's size sets that band."""
    if ofdm.tones == "model":
        return None
    return thermal_noise_mw(ofdm.tones * ofdm.subcarrier_spacing_hz, uplink.noise_figure_db)


def power_scale(level_db: float | str | None, noise_mw: float | None) -> float:
    """The factor from a file's powers to true gains. Under `noise`, they are the SNR of 1 mW spread over the band."""
    if not isinstance(level_db, str):
        return from_db(level_db or 0)
    if noise_mw is None:
        raise ValueError("`level_db: noise` needs a number in ofdm.tones. Or give that noise's power in dBm")
    return noise_mw


def _unmeasured(values: np.ndarray, axes: Sequence[str]) -> np.ndarray:
    """A mask, with the axes of `values`, of the links that are NaN at all their frequencies.

    Along `paths`, NaN is only a path that does not exist. There a position is unmeasured if it has none at all.
    """
    if "paths" in axes:
        together = [axis for axis, name in enumerate(axes) if name != "positions"]
    else:
        together = [axis for axis, name in enumerate(axes) if name == "frequencies"]
    return np.asarray(np.isnan(values).all(tuple(together), keepdims=True))


def _is_matlab(path: Path) -> bool:
    """Whether a file is a .mat and not an .npz, by its first bytes. Raises if it is neither."""
    with path.open("rb") as file:
        start = file.read(128)
    if start.startswith(b"PK"):
        return False
    for signature, advice in OTHER_FORMATS.items():
        if start.startswith(signature):
            raise ValueError(f"it is {advice}")
    if start[126:] not in (b"IM", b"MI"):
        found = f"it begins with {start[:24]!r}" if start else "it is empty"
        raise ValueError(f"{found}, so it is neither NumPy's .npz nor MATLAB's .mat from v5 to v7.3")
    return True


@lru_cache(16)
def _shapes(path: Path, is_matlab: bool, *version: int) -> dict[str, Shape | str]:
    """Each variable's shape or kind. version: facts that change with the file, so that the cache is never stale."""
    if is_matlab:
        return _from_matlab("shapes", path)
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): _header(archive, name) for name in archive.namelist()}


def _header(archive: zipfile.ZipFile, name: str) -> Shape | str:
    """The shape of an .npz member, from its header alone; or its kind, if it is no array of numbers."""
    npy = np.lib.format
    if not name.endswith(".npy"):
        return "file"
    with archive.open(name) as member:
        start = io.BytesIO(member.read(2**14))
    reader = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = reader(start)
    return shape if dtype.kind in "fiuc" else "pickled objects" if dtype.hasobject else str(dtype)[:30]


def _from_matlab(function: str, path: Path, *arguments: str) -> Any:
    limit_s = MATLAB_LIMIT_S[0] + MATLAB_LIMIT_S[1] * path.stat().st_size
    try:
        return Child.of(MATLAB).call(function, str(path), *arguments, limit_s=limit_s)
    except (ValueError, Crash) as error:
        raise ValueError(
            f"the reader of MATLAB files failed ({error}). It may be damaged or cut short"
        ) from error
