"""A digital sum over the air: the clients send QAM symbols, and the receiver rounds their sum to the grid.

The idea is that of SumComp (Razavikia, Barros da Silva and Fischione, arXiv:2310.20504). Here a value becomes one of
side^2 levels, whose two digits in base `side` are a symbol's real and imaginary parts. That map is additive, so the
sum of the symbols gives the sum of the levels. Unless noise moves it to another point, it arrives without error.

Try: otafl sweep digital_sum.yaml
"""

import numpy as np
import torch

import otafl_hw as ota


class DigitalSum(ota.schemes.Aligned):  # whose clients pre-equalise, so that their grids coincide
    """Sends values from -`clip` to `clip` as QAM with side^2 points, and logs the sum's `symbol_error_rate`."""

    linear = False  # so the link neither scrambles nor rescales
    oracle = True  # it reads the true symbols, but only to count its errors

    def __init__(self, side: int = 4, clip: float = 3.0) -> None:
        super().__init__(noise_limit=None)  # a client with less weight would leave the grid
        self.side, self.clip = side, clip
        self.step, self.centre = 2 * clip / (side**2 - 1), (side - 1) / 2

    def encode(self, updates: torch.Tensor) -> torch.Tensor:
        levels = ((updates.clamp(-self.clip, self.clip) + self.clip) / self.step).round()
        digits = torch.stack([levels % self.side, levels // self.side], dim=2)
        return digits.flatten(1) - self.centre  # neighbours share a symbol

    def send(self, transfer: ota.Transfer) -> ota.Outcome:
        count = len(transfer.clients)
        if not np.allclose(transfer.weights, 1 / count):
            raise ota.InputError("DigitalSum needs equal weights, or the sum lies on no grid")

        def digit_sums(mean: torch.Tensor) -> torch.Tensor:
            return (
                (count * (torch.view_as_real(mean) + self.centre)).round().clamp(0, count * (self.side - 1))
            )

        outcome = super().send(transfer)
        decided, true = digit_sums(outcome.estimate), digit_sums(transfer.symbols.mean(0))
        transfer.log(symbol_error_rate=(decided != true).any(1).float().mean())
        return ota.Outcome(torch.view_as_complex(decided / count - self.centre), outcome.gains)

    def decode(self, values: torch.Tensor) -> torch.Tensor:
        low, high = values.view(-1, 2).T
        return self.step * (low + self.side * high)
