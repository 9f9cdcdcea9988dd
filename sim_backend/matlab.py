"""MATLAB's files. This runs in a `Child`, since a damaged file can crash scipy's reader and HDF5."""

from typing import Any

import h5py
import numpy as np
import scipy.io

NUMBERS = {"double", "single", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def shapes(path: str) -> dict[str, tuple[int, ...] | str]:
    """Each variable's size as MATLAB shows it, or its class if it is no array of numbers."""
    if _is_hdf5(path):
        with h5py.File(path, "r", locking=False) as file:
            return {name: _shape(file, name) for name in file if not name.startswith("#")}
    return {name: shape if kind in NUMBERS else kind for name, shape, kind in scipy.io.whosmat(path, False)}


def read(path: str, name: str) -> np.ndarray:
    if not _is_hdf5(path):
        values = scipy.io.loadmat(path, appendmat=False, variable_names=[name])[name]
        if not isinstance(values, np.ndarray):  # scipy gives its complaint in the variable's place
            raise ValueError(values)
        return values
    with h5py.File(path, "r", locking=False) as file:
        values = file[name][()].T  # v7.3 stores the axes in reverse
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _is_hdf5(path: str) -> bool:
    with open(path, "rb") as file:  # noqa: PTH123
        start = file.read(128)
    if start[126:] not in (b"IM", b"MI"):
        raise ValueError(f"it begins with {start[:12]!r}, not as MATLAB's formats from v5 to v7.3 do")
    return scipy.io.matlab.matfile_version(path, appendmat=False)[0] == 2


def _shape(file: Any, name: str) -> tuple[int, ...] | str:
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        return "link"
    item = file[name]
    kind = np.bytes_(item.attrs.get("MATLAB_class", "unknown")).decode()
    if kind not in NUMBERS:
        return kind
    if not isinstance(item, h5py.Dataset):
        return "sparse"
    if item.external or item.is_virtual:
        return "link"
    return "empty" if item.attrs.get("MATLAB_empty") or item.dtype.itemsize > 16 else item.shape[::-1]
