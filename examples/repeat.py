"""A scheme that overrides `send`, since what it transmits next depends on what it has received.

Try: otafl link demo --set uplink.scheme=repeat:Repeat --set uplink.power_dbm=-20
"""

import numpy as np

import otafl_hw as ota


class Repeat(ota.schemes.Aligned):
    """Sends a piece again, and averages, until the receiver's noise is under `target_db` or `most` have gone."""

    def __init__(self, target_db: float = -20, most: int = 4) -> None:
        self.target_db, self.most = target_db, most

    def send(self, transfer: ota.Transfer) -> ota.Outcome:
        allowed = 10 ** (self.target_db / 10) * transfer.weights**2 @ transfer.energy
        heard = []
        while True:
            heard.append(super().send(transfer))
            noise = sum(each.noise for each in heard) / len(heard) ** 2
            if noise <= allowed or len(heard) >= self.most:
                break
        transfer.log(repeats=len(heard))
        estimate = sum(each.estimate for each in heard) / len(heard)
        gains = np.mean([each.gains for each in heard], axis=0)
        lasting = np.mean(
            [each.mse - each.noise for each in heard]
        )  # the channel's part does not average out
        return ota.Outcome(estimate, gains, lasting + noise, noise)
