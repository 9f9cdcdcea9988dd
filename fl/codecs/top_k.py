"""The `top-k` codec: only an update's largest entries, with error feedback."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fl.codecs.base import Client, Codec


@dataclass(frozen=True)
class TopK(Codec):
    """Top-k sparsification with error feedback, for the `digital` uplink, which bills only what is not zero.

    A client adds its residual, sends the largest share `keep` of the entries, and stores what it did not send. With
    `signs`, those entries all get their mean magnitude, and so take one bit each.
    """

    keep: Annotated[float, Field(gt=0, le=1)] = 0.02
    signs: bool = False

    def encode(self, update: Tensor, client: Client) -> Tensor:
        total = update + client.state.get("residual", 0)
        magnitudes, largest = total.abs().topk(math.ceil(self.keep * len(total)), sorted=False)
        values = magnitudes.mean() * total[largest].sign() if self.signs else total[largest]
        kept = torch.zeros_like(total).index_put((largest,), values)
        client.state["residual"] = total - kept
        return kept
