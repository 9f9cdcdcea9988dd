"""Reads MATLAB's files. It runs in a child process, since a damaged file can crash scipy's reader and HDF5."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
import scipy.io
from scipy.io.matlab._mio5 import MatFile5Reader, mclass_info

NUMBERS = {"double", "single", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def shapes(path: str) -> dict[str, tuple[int, ...] | str]:
    """Each variable's size as MATLAB shows it, or its class if it is no array of numbers."""
    if _is_hdf5(path):
        with h5py.File(path, "r", locking=False) as file:
            return {name: _shape(file, name) for name in file if not name.startswith("#")}
    return dict(_variables_of_v7(path))


def read(path: str, name: str) -> np.ndarray:
    """One variable's values, with the axes in MATLAB's order."""
    if not _is_hdf5(path):
        values = scipy.io.loadmat(path, appendmat=False, variable_names=[name])[name]
        if not isinstance(values, np.ndarray):  # scipy gives its complaint in the variable's place
            raise ValueError(values)
        return values
    with h5py.File(path, "r", locking=False) as file:
        values = file[name][()].T  # v7.3 stores the axes in reverse
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _is_hdf5(path: str) -> bool:
    return scipy.io.matlab.matfile_version(path, appendmat=False)[0] == 2


def _variables_of_v7(path: str) -> Iterator[tuple[str, tuple[int, ...] | str]]:
    """List the variables as scipy's `whosmat` does, but without failing on a string, a date or a table."""
    with open(path, "rb") as file:  # noqa: PTH123
        reader = MatFile5Reader(file)
        reader.initialize_read()
        reader.read_file_header()
        while not reader.end_of_stream():
            header, end = reader.read_var_header()
            kind = "logical" if header.is_logical else mclass_info.get(header.mclass, "unknown")
            if header.name is None:  # an object begins with its name, its type system and its class
                name, _, kind = (text.decode("latin1") for text in reader.read_var_array(header).item()[:3])
                yield name, kind
            elif header.name:  # the nameless variable holds the objects' contents
                yield header.name.decode("latin1"), tuple(header.dims) if kind in NUMBERS else kind
            file.seek(end)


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
