"""What an uplink scheme is."""

from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np
from torch import Tensor

from phy.errors import InputError
from phy.schemes.transfer import Transfer
from phy.seams.phy import Transmission


@dataclass(frozen=True)
class Outcome:
    """What a receiver made of one piece. Add those of clients that took turns with `+`."""

    estimate: Tensor
    """[n]: the weighted sum of the clients' symbols, as received."""
    gains: np.ndarray | None = None
    """[clients]: each one's mean weight in it, if the receiver knows it."""
    mse: float | None = None
    """The error that the receiver predicts, per complex symbol, bias included."""
    noise: float | None = None
    """The part of it that is receiver noise."""
    in_turns: bool = field(default=False, repr=False)
    """It is a sum of outcomes, so its gains are in the order in which the clients were sent."""

    def __add__(self, other: "Outcome") -> "Outcome":
        """Two groups of clients that took turns, the earlier one first."""
        both = (self, other)
        gains = [outcome.gains for outcome in both if outcome.gains is not None]
        return Outcome(
            self.estimate + other.estimate,
            np.concatenate(gains) if len(gains) == 2 else None,
            None if self.mse is None or other.mse is None else self.mse + other.mse,
            None if self.noise is None or other.noise is None else self.noise + other.noise,
            in_turns=True,
        )


def declare(part: type, attribute: str, value: bool, if_it_has: str) -> None:
    """Set a class attribute that follows from a method that this very class defines, unless it sets it itself."""
    if any(if_it_has in vars(each) for each in _added_by(part)) and attribute not in vars(part):
        setattr(part, attribute, value)


def _added_by(part: type) -> list[type]:
    """A class, and its mixins that are no parts themselves."""
    return [part, *(each for each in part.__mro__ if not issubclass(each, Stateful))]


class Stateful:
    """A part of the link with a `state`."""

    @cached_property
    def state(self) -> dict[Any, Any]:
        """Tensors and numbers that last from round to round. They are checkpointed, and attributes are not."""
        return {}


class Scheme(Stateful):
    """Override `combine` for a new receiver, `launch` or `send` for a new transmitter too, and `encode` and `decode`
    where the air does not carry the updates themselves."""

    linear = True
    """The estimate is a weighted sum of what was sent, so the link may scramble, rescale and check it."""
    sounds = False
    """It uses transmit CSI, so the link gives it no more than one sounding covers."""
    steers = False
    """It takes its beams from `beams.design`, and can follow a joint design."""
    oracle = False
    """It stands for the air, and reads the true `transfer.symbols`. The clients must be in this process."""
    exact = False
    """An oracle that gives the mean itself, and uses no radio."""
    unbiased = True
    """It aims to give each client its weight. Conformance and `network.association` judge it so."""
    needs_mmse_csi = False
    """It takes its estimates' errors to be independent of them, which `uplink.csi: additive` is not."""
    encodes = False
    """Its `encode` must run at the clients. It is true by default if you write one."""
    streams = True
    """Later pieces may be launched before a piece is finished. It is false by default if you write `send`."""

    def __init_subclass__(cls) -> None:
        declare(cls, "encodes", True, if_it_has="encode")
        declare(cls, "streams", False, if_it_has="send")

    def encode(self, updates: Tensor) -> Tensor:
        """[clients, d] -> [clients, any], real. Neighbours share a complex symbol.

        It runs at the clients, once a sum, on a copy. Row n is client n's, and zero if that client is not to send.
        """
        return updates

    def send(self, transfer: Transfer) -> Outcome:
        """Transmit and receive one piece. It runs again on a retry."""
        return self.finish(transfer, self.launch(transfer))

    def launch(self, transfer: Transfer) -> list[Transmission]:
        """Order a piece's bursts. Unless `send` is overridden, later pieces are launched before this one's `finish`."""
        return [transfer.transmit(transfer.scale)]

    def finish(self, transfer: Transfer, bursts: list[Transmission]) -> Outcome:
        """The bursts' clients follow one another, in the order of `transfer.clients`."""
        if not bursts:
            return Outcome(transfer.tensor(np.zeros(transfer.size)), np.zeros(len(transfer.clients)))
        transfer.wait_for(*bursts)
        return reduce(add, (self.combine(transfer.of(sent), sent) for sent in bursts))

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        """The receiver: from what the antennas got of one burst, to the weighted sum."""
        raise InputError(f"the scheme {type(self).__name__} has no `combine`, so it cannot receive a burst")

    def decode(self, values: Tensor) -> Tensor:
        """The received counterpart of one encoded row -> [d]."""
        return values
