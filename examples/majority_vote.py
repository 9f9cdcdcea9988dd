"""One-bit majority vote, in which the air adds the votes: one antenna is enough for any number of clients.

Try: otafl run demo --set uplink.scheme=majority_vote:MajorityVote
"""

import torch

import otafl_hw as ota


class MajorityVote(ota.schemes.Aligned):  # whose clients pre-equalise, so that their votes arrive in phase
    linear = False  # so the link neither scrambles nor rescales

    def __init__(self, step: float = 0.005) -> None:
        self.step = step

    def encode(self, updates: torch.Tensor) -> torch.Tensor:
        return updates.sign()

    def decode(self, values: torch.Tensor) -> torch.Tensor:
        return self.step * values.sign()
