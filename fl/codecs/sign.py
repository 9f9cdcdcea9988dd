"""The `sign` codec: one bit for each entry, and a majority vote."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from fl.codecs.base import Client, Codec, Server

TIE = 1e-6
"""A mean of votes this near zero is a tie that float32 has rounded."""


@dataclass(frozen=True)
class Sign(Codec):
    """Majority vote on signs: each entry moves by `step` towards the clients' majority, and stays on a tie."""

    step: Annotated[float, Field(gt=0, le=1e6)] = 0.005

    def encode(self, update: Tensor, client: Client) -> Tensor:
        return update.sign()

    def decode(self, mean: Tensor, server: Server) -> Tensor:
        return self.step * mean.sign() * (mean.abs() > TIE)
