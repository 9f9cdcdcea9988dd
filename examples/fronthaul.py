"""A fronthaul of limited capacity: each AP quantises its own part of the sum before the server adds the parts.

The bits are charged as `fronthaul_bits`, and the link adds the quantisers' error to the one that it predicts. The
same step serves `Mrc`, `Mmse` and `Aligned`: change the base class.

Try: otafl sweep fronthaul.yaml
"""

import torch

import otafl_hw as ota


class Quantised(ota.schemes.LocalMmse):
    """Local MMSE combining, with `bits` for each real value that an AP sends, and a float32 for its range.

    The quantiser is uniform. Its dither is known to the server, which subtracts it. So each error has the variance
    step^2 / 12 whatever the signal, and the APs' errors are independent although their signals are alike.
    """

    def __init__(self, bits: int = 4) -> None:
        self.bits = bits

    def fronthaul(self, transfer: ota.Transfer, outputs: torch.Tensor) -> torch.Tensor:
        values = torch.view_as_real(outputs)  # [aps, n, 2]
        peak = values.abs().amax((1, 2), keepdim=True)
        step = 2 * peak / (2**self.bits - 1)
        dither = torch.from_numpy(transfer.rng.random(values.shape)).to(values)

        codes = ((values + peak) / step + dither).floor().nan_to_num()  # an AP that serves nobody has 0 / 0
        transfer.charge(fronthaul_bits=self.bits * codes.numel() + 32 * len(codes))

        return torch.view_as_complex((codes + 0.5 - dither) * step - peak)
