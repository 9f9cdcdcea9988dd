"""Reading and writing tensors as safetensors, from any device and with a checksum.

The format has no checksum of its own, so a file's metadata holds a CRC-32 of all names, types, shapes and values. A
file with no metadata is taken as it is.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from otafl_hw.fingerprint import raw
from otafl_hw.storage.folders import replace
from phy.errors import InputError

Tensors = dict[str, Tensor]


def as_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """Serialise tensors as safetensors, with no checksum."""
    return safetensors.torch.save(_copies(tensors))


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file atomically, with its checksum."""
    copies = _copies(tensors)
    replace(path, safetensors.torch.save(copies, checksum(copies)))


def read_tensors(path: Path, mapped: bool = False) -> Tensors:
    """Read a safetensors file, and verify its checksum.

    mapped: map the values from the file, without a copy. Such a file must never be replaced.
    """
    try:
        with safe_open(path, "pt") as file:
            stored, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error}") from error
    if stored and stored != checksum(tensors):
        raise InputError(f"{path} is damaged: its content does not match its checksum")
    return tensors if mapped else _copies(tensors)


def checksum(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The safetensors metadata that holds the CRC-32 of these tensors."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(raw(tensor).data, crc)
    return {"crc32": f"{crc:08x}"}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names begin with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def _copies(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous CPU copies of the tensors, since safetensors refuses tied weights and channels-last strides."""
    return {
        name: each.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
        for name, each in tensors.items()
    }
