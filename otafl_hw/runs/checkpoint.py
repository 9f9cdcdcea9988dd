"""A run's checkpoint, and the file of its model's frozen parameters. Both are safetensors, so loading runs no code."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from otafl_hw.storage.folders import BASE, CHECKPOINT, MANIFEST, staging_path
from otafl_hw.storage.tensors import checksum, read_tensors, under, write_tensors
from phy.errors import InputError


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to resume after a round: the states of the model, the link and the server."""

    round: int
    model: dict[str, Tensor]
    link: dict[str, Tensor]
    server: dict[str, Tensor]

    def save(self, folder: Path) -> None:
        tensors = {"round": torch.tensor(self.round)}
        for part, state in (("model", self.model), ("link", self.link), ("server", self.server)):
            tensors |= {f"{part}/{name}": value for name, value in state.items()}
        write_tensors(folder / CHECKPOINT, tensors)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        tensors = read_tensors(folder / CHECKPOINT)
        if "round" not in tensors:
            raise InputError(f"{folder / CHECKPOINT} is damaged, or was not written by otafl")
        parts = (under(part, tensors) for part in ("model/", "link/", "server/"))
        return cls(int(tensors["round"]), *parts)


def save_base(folder: Path, base: dict[str, Tensor]) -> None:
    """Write the model's frozen parameters once, straight to the file, since they may fill much of the memory."""
    if not base or (folder / BASE).exists():
        return
    tensors, seen, partial = {}, set(), staging_path(folder / BASE)
    for name, value in base.items():
        value = value.detach().cpu().contiguous()
        place = value.untyped_storage().data_ptr()
        tensors[name] = value.clone() if place in seen else value
        seen.add(place)
    safetensors.torch.save_file(tensors, partial, checksum(tensors))
    shutil.copymode(folder / MANIFEST, partial)  # safetensors makes it private
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(folder / BASE)


def load_base(folder: Path) -> dict[str, Tensor]:
    """The model's frozen parameters, mapped from their file. Empty if the model has none."""
    return read_tensors(folder / BASE, mapped=True) if (folder / BASE).exists() else {}
