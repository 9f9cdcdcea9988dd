"""The base class of uplink schemes, and the `Outcome` that their receivers return."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Any

import numpy as np
from torch import Tensor

from phy.errors import InputError
from phy.schemes.fronthaul import Fronthaul
from phy.schemes.transfer import Transfer
from phy.seams.phy import Transmission


@dataclass(frozen=True)
class Outcome:
    """A receiver's estimate of one piece, with its gains and predicted error. Add those of several turns with `+`."""

    estimate: Tensor
    """The weighted sum of the clients' symbols, as received: [n]."""
    gains: np.ndarray | None = None
    """Each client's mean weight in the estimate, if the receiver knows it: [clients]."""
    mse: float | None = None
    """The error that the receiver predicts, per complex symbol, bias included."""
    noise: float | None = None
    """The part of `mse` that is receiver noise."""
    in_turns: bool = field(default=False, repr=False)
    """Whether this is a sum of outcomes, whose gains are in the order in which the clients were sent."""
    independent_mse: float | None = field(default=None, repr=False)
    """The error for symbols that are independent among the clients, as check values are, if `mse` is far from it."""

    def __add__(self, other: "Outcome") -> "Outcome":
        """Add the outcomes of two groups of clients that took turns, the earlier one first."""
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
    """Set a subclass's `attribute` to `value` if it defines the method `if_it_has`, itself or through a mixin.

    A value that the subclass gives the attribute explicitly is kept.
    """
    if any(if_it_has in vars(each) for each in _added_by(part)) and attribute not in vars(part):
        setattr(part, attribute, value)


def _added_by(part: type) -> list[type]:
    """A class and its plain mixins: the bases that do not derive from `Stateful`."""
    return [part, *(each for each in part.__mro__ if not issubclass(each, Stateful))]


class Stateful:
    """The base of uplink schemes and downlinks, which gives them a checkpointed `state`."""

    @cached_property
    def state(self) -> dict[Any, Any]:
        """Tensors and numbers that last from round to round. They are checkpointed, and attributes are not."""
        return {}


class Scheme(Stateful):
    """The base of all uplink schemes, which choose the clients' precoders and combine the antennas' signals.

    Override `combine` for a new receiver, `launch` or `send` for a new transmitter too, and `encode` and `decode`
    where the air does not carry the updates themselves.
    """

    linear = True
    """Whether the estimate is a weighted sum of what was sent, so that the link may scramble, rescale and check it."""
    averages = False
    """Whether a scheme that is not `linear` still estimates the weighted mean of what was sent, as `digital` does.

    Only under such a scheme, or a linear one, may clients share a radio. False by default if you write `send`.
    """
    sounds = False
    """Whether the scheme uses transmit CSI. The link then keeps each piece within what one sounding covers."""
    steers = False
    """Whether the scheme takes its beams from `beams.design`, and can follow a joint design."""
    oracle = False
    """Whether the scheme stands in for the air, and reads the true `transfer.symbols`. Edge runs then need an audit."""
    exact = False
    """Whether the scheme is an oracle that gives the exact mean, and uses no radio."""
    unbiased = True
    """Whether the scheme aims to give each client its weight. Conformance and `network.association` rely on this."""
    needs_mmse_csi = False
    """Whether the scheme needs estimates that are independent of their errors, unlike `uplink.csi: additive`."""
    encodes = False
    """Whether the scheme has an `encode` to run at the clients. True by default if you write one."""
    separates = False
    """Whether the receiver can take several groups' sums from one burst. It runs once a group, with its weights."""
    streams = True
    """Whether later pieces may be launched before a piece is finished. False by default if you write `send`."""

    def __init_subclass__(cls) -> None:
        declare(cls, "encodes", True, if_it_has="encode")
        declare(cls, "streams", False, if_it_has="send")
        declare(cls, "averages", False, if_it_has="send")

    def encode(self, updates: Tensor) -> Tensor:
        """Turn the updates [clients, d] into the real values to send, [clients, any]. Neighbours share a symbol.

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
        """Receive a piece's bursts, and add their outcomes.

        Their clients must be in the order of `transfer.clients`.
        """
        if not bursts:
            return Outcome(transfer.tensor(np.zeros(transfer.size)), np.zeros(len(transfer.clients)))
        transfer.wait_for(*bursts)
        return reduce(add, (self.combine(transfer.of(sent), sent) for sent in bursts))

    def combine(self, transfer: Transfer, sent: Transmission) -> Outcome:
        """The receiver: from what the antennas got of one burst, to the weighted sum."""
        raise InputError(f"the scheme {type(self).__name__} has no `combine`, so it cannot receive a burst")

    def fronthaul(self, transfer: Transfer, outputs: Tensor) -> Tensor:
        """Model the APs' links to the server: from each AP's output [aps, n] to what arrives. A quantiser goes here."""
        return outputs

    def decode(self, values: Tensor) -> Tensor:
        """Turn the received sum of the encoded rows into the estimate of the mean update, [d]."""
        return values


def with_fronthaul(scheme: Scheme, transfer: Transfer, receive: Callable[[], Outcome]) -> Outcome:
    """Run a receiver with the scheme's own `fronthaul` step, if it has one, whose error joins the predicted one."""
    if type(scheme).fronthaul is Scheme.fronthaul:
        return receive()
    transfer.fronthaul = fronthaul = Fronthaul(partial(scheme.fronthaul, transfer))
    outcome = receive()
    if (added := fronthaul.mse) is None:
        raise InputError(
            f"{type(scheme).__name__} has a `fronthaul` step, which its receiver never ran: subclass Mrc, PaperMrc, "
            "LocalMmse, Mmse or Aligned, or use `transfer.ap_outputs` and `transfer.sum_aps` in your `combine`"
        )
    return replace(
        outcome,
        mse=None if outcome.mse is None else outcome.mse + added,
        independent_mse=outcome.independent_mse and outcome.independent_mse + added,
    )
