"""The fronthaul: the links that carry each AP's own output to the server, where the outputs are added."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from phy.energy import mean_square
from phy.errors import InputError


@dataclass
class Fronthaul:
    """A scheme's `fronthaul` step for one piece, and the error that it has added."""

    step: Callable[[Tensor], Tensor]
    mse: float | None = None
    """The error added so far, per complex symbol. None until a receiver has used the step."""

    def carry(self, outputs: Tensor) -> Tensor:
        """Pass the APs' outputs [aps, n] through the step, and add them up: [n]."""
        carried = self.step(outputs.clone())
        if not isinstance(carried, Tensor) or carried.shape != outputs.shape:
            raise InputError(f"the scheme's `fronthaul` must return a tensor of shape {list(outputs.shape)}")
        carried = carried.to(outputs)
        # Each AP knows its own error, and can report its energy.
        self.mse = (self.mse or 0) + len(outputs) * mean_square(carried - outputs)
        return carried.sum(0)
