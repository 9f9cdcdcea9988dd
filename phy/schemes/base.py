"""What an uplink scheme is."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from phy.schemes.transfer import Transfer
from phy.seams.phy import Transmission


@dataclass(frozen=True)
class Outcome:
    estimate: Tensor
    """[n]: the weighted sum of the clients' symbols, as received."""
    gains: np.ndarray | None = None
    """[clients]: each one's mean weight in it, as far as the receiver knows. Default: as intended."""
    mse: float | None = None
    """The error that the receiver predicts, per complex symbol, bias included."""
    noise: float | None = None
    """The part of it that is receiver noise."""

    def __add__(self, other: "Outcome") -> "Outcome":
        """Two groups of clients that took turns."""
        both = (self, other)
        gains = [outcome.gains for outcome in both if outcome.gains is not None]
        return Outcome(
            self.estimate + other.estimate,
            np.concatenate(gains) if len(gains) == 2 else None,
            None if self.mse is None or other.mse is None else self.mse + other.mse,
            None if self.noise is None or other.noise is None else self.noise + other.noise,
        )


class Scheme:
    """Override `combine` for a new receiver, `send` for a new transmitter too, and `encode` and `decode`
    where the air does not carry the updates themselves."""

    linear = True
    """The estimate is a weighted sum of what was sent, so the link may scramble, rescale and check it."""
    sounds = False
    """It uses transmit CSI, so the link gives it no more than one sounding covers."""
    steers = False
    """It takes its beams from `beams.design`, and can follow a joint design."""
    oracle = False
    """It stands for the air, and reads the true `transfer.symbols`. The clients must be in this process."""
    unbiased = True
    """It aims to give each client its weight. `network.association: interference` judges it so."""
    needs_mmse_csi = False
    """It takes its estimates' errors to be independent of them, which `uplink.csi: additive` is not."""

    def encode(self, updates: Tensor) -> Tensor:
        """[clients, d] -> [clients, any], real. Neighbours share a complex symbol."""
        return updates

    def send(self, transfer: Transfer) -> Outcome:
        return self.combine(transfer, transfer.transmit(transfer.scale))

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        raise NotImplementedError(f"{type(self).__name__} must define `combine` or `send`")

    def decode(self, values: Tensor) -> Tensor:
        """The received counterpart of one encoded row -> [d]."""
        return values
