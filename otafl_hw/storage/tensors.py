"""Tensors as safetensors bytes, from any device."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def as_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """Of copies, since safetensors refuses tied weights and channels-last strides."""
    return safetensors.torch.save(
        {
            name: each.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
            for name, each in tensors.items()
        }
    )
