"""The model, the link and the parts' states after a round, as safetensors: loading it runs no code."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from otafl_hw.storage.folders import CHECKPOINT, replace
from phy.errors import InputError


@dataclass(frozen=True)
class Checkpoint:
    round: int
    model: dict[str, Tensor]
    link: dict[str, Tensor]
    server: dict[str, Tensor]

    def save(self, folder: Path) -> None:
        tensors = {"round": torch.tensor(self.round)}
        for part, state in (("model", self.model), ("link", self.link), ("server", self.server)):
            for name, value in state.items():
                # A copy, since safetensors refuses tied weights and channels-last strides.
                tensors[f"{part}/{name}"] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        replace(folder / CHECKPOINT, safetensors.torch.save(tensors))

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        try:
            tensors = safetensors.torch.load((folder / CHECKPOINT).read_bytes())
            number = int(tensors["round"])
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"{folder / CHECKPOINT} is damaged or unreadable: {error}") from error
        parts = (
            {name.removeprefix(part): value for name, value in tensors.items() if name.startswith(part)}
            for part in ("model/", "link/", "server/")
        )
        return cls(number, *parts)
