"""One-bit majority vote. Try: otafl run demo --set uplink.scheme=majority_vote:MajorityVote"""

import torch

import otafl_hw as ota


class MajorityVote(ota.Scheme):
    linear = False  # so the link neither scrambles nor rescales

    def __init__(self, step: float = 0.005) -> None:
        self.step = step

    def encode(self, updates: torch.Tensor) -> torch.Tensor:
        return updates.sign()

    def combine(self, transfer: ota.Transfer, sent: ota.Transmission) -> ota.Outcome:
        def vote(chunk: ota.Chunk) -> torch.Tensor:
            symbols = torch.linalg.pinv(chunk.channel) @ chunk.received  # each client's, by zero forcing
            ballots = torch.complex(symbols.real.sign(), symbols.imag.sign())
            return transfer.tensor(transfer.weights) @ ballots

        return ota.Outcome(transfer.gather(sent, vote))

    def decode(self, values: torch.Tensor) -> torch.Tensor:
        return self.step * values.round(decimals=5).sign()  # a tie moves nothing
