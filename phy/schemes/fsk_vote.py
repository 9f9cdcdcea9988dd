"""The `fsk-vote` uplink: a majority vote by energy detection, which needs no phase at either end."""

import zlib

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError
from phy.schemes.base import Outcome, Scheme
from phy.schemes.transfer import Transfer
from phy.seams.phy import Chunk, Transmission


class FskVote(Scheme):
    """A majority vote on each entry's sign, by frequency-shift keying and energy detection.

    Each entry has two resource elements. A client puts its energy, at a random phase, on the one for its sign. It
    abstains on entries up to `abstain` times its update's root mean square. Each entry moves by `step` towards the
    element with more energy. Mean received powers follow the weights, or the nearest client would outvote all.
    """

    linear = False

    def __init__(self, step: float = 0.005, abstain: float = 0.0) -> None:
        if not 0 < step <= 1e6 or not 0 <= abstain < 1:
            raise InputError(
                "uplink.options: step should be over 0 and up to 1e6, and abstain from 0 to under 1"
            )
        self.step, self.abstain = step, abstain

    def encode(self, updates: Tensor) -> Tensor:
        return torch.stack([self._votes(update) for update in updates])

    def launch(self, transfer: Transfer) -> list[Transmission]:
        amplitudes = np.sqrt(transfer.weights / _strength(transfer))
        transfer.memo["scale"] = scale = transfer.headroom(amplitudes)
        return [transfer.transmit(scale * amplitudes)]

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        def energy(chunk: Chunk) -> Tensor:
            return (chunk.received.abs().square() - chunk.noise_mw[:, None]).mean(1)

        return Outcome(transfer.gather(sent, energy) / transfer.memo.get("scale", 1) ** 2)

    def decode(self, values: Tensor) -> Tensor:
        return self.step * (values[0::4] - values[2::4]).sign()

    def _votes(self, update: Tensor) -> Tensor:
        """An update's votes as real values, [d] -> [4 d]. The phases are seeded by the update, so any host agrees."""
        rng = np.random.default_rng(zlib.crc32(update.numpy(force=True).tobytes()))
        angles = torch.from_numpy(2 * np.pi * rng.random(len(update), np.float32)).to(update)
        least = self.abstain * update.double().square().mean().sqrt()
        sides = torch.stack([update > least, update < -least], 1)
        return (sides[:, :, None] * torch.stack([angles.cos(), angles.sin()], 1)[:, None]).flatten()


def _strength(transfer: Transfer) -> np.ndarray:
    """Each client's mean power gain, [clients], from the channel's statistics or from one sounding a round."""
    known = transfer.context.learnt.setdefault("strength", {})
    if not known.keys() >= set(transfer.clients):
        if transfer.estimator() is None:
            transfer.sound()
        assert transfer.strength is not None
        known.update(zip(transfer.clients, transfer.strength, strict=True))
    return np.array([known[client] for client in transfer.clients], float)
