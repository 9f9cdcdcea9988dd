"""The base class of downlink schemes, and the two built-in ones."""

import numpy as np
import torch
from torch import Tensor

from phy.beams import downlink_beam
from phy.errors import InputError
from phy.schemes.base import Outcome, Stateful, declare
from phy.schemes.context import NO_CHANNEL
from phy.schemes.reciprocal import Reciprocity
from phy.schemes.transfer import Transfer
from phy.seams.phy import Chunk, Transmission


class Downlink(Stateful):
    """The base of all downlink schemes, which carry the model to the clients.

    Override `beam` for a new precoder, `equalise` for a new receiver at the clients, or `send` for all of it.
    """

    linear = True
    """Whether each copy is what was sent plus an error, so that the link may scramble, rescale and check it."""
    sounds = False
    """Whether the downlink uses transmit CSI. The link then keeps each piece within what one sounding covers."""
    steers = False
    """Whether the downlink takes its beams from `beams.design`, and can follow a joint design."""
    exact = False
    """Whether the clients get the values themselves, with nothing on air."""
    streams = True
    """Whether ordering and receiving are separate calls, as edge clients need. False by default if you write `send`."""
    equalises = False
    """Whether the clients run this downlink's own receiver. True by default if you write `equalise` or `finish`."""

    def __init_subclass__(cls) -> None:
        declare(cls, "streams", False, if_it_has="send")
        for method in ("finish", "equalise"):
            declare(cls, "equalises", True, if_it_has=method)

    def beam(self, transfer: Transfer) -> np.ndarray | Tensor | float:
        """The transmit beam, [antennas] or [subbands, antennas], at any scale. The APs' antennas follow one another."""
        raise InputError(f"the downlink {type(self).__name__} must define `beam` or `send`")

    def send(self, transfer: Transfer) -> list[Outcome]:
        """Transmit and receive one piece. Returns one outcome for each of `transfer.clients`."""
        return self.finish(transfer, self.launch(transfer))

    def launch(self, transfer: Transfer) -> Transmission:
        """Order a piece's burst through `beam`, brought to the APs' power limit."""
        beam = transfer.tensor(self.beam(transfer))
        learnt = transfer.context.design == "reciprocal" and type(self).beam is Multicast.beam
        return transfer.transmit(beam * transfer.headroom(beam), held=learnt)

    def finish(self, transfer: Transfer, sent: Transmission) -> list[Outcome]:
        """Receive what `launch` ordered, at the clients."""
        return self.equalise(transfer, sent)

    def equalise(self, transfer: Transfer, sent: Transmission) -> list[Outcome]:
        """The clients' receiver: MMSE per sub-band from the beamformed pilot, then unit gain over the band."""
        energy = float(transfer.energy[0])
        moments = torch.zeros(3, len(transfer.clients), dtype=torch.float64, device=transfer.context.device)

        def receiver(chunk: Chunk) -> Tensor:
            gain = chunk.channel[..., 0]
            disturbance = chunk.noise_mw + energy * chunk.error.real.flatten()
            taps = gain.conj() / (gain.abs().square() + disturbance / energy)
            through = (taps * gain).real.double()
            terms = torch.stack([through, through.square(), taps.abs().square() * disturbance])
            moments.add_(chunk.share.double() @ terms)
            return taps[..., None] * chunk.received

        outputs = transfer.gather(sent, receiver)
        mean, square, noise = moments.cpu().numpy()
        transfer.blame(~(mean > 0), NO_CHANNEL)
        mse = (energy * (square - mean**2).clip(0) + noise) / mean**2
        return [
            Outcome(out.div_(gain), mse=error) for out, gain, error in zip(outputs, mean, mse, strict=True)
        ]


class IdealDownlink(Downlink):
    """A downlink that gives exact copies, at no cost."""

    exact = True


class Multicast(Downlink):
    """A downlink with one beam in each sub-band for all clients, designed from a sounding or learnt over the air."""

    sounds = steers = True

    def beam(self, transfer: Transfer) -> np.ndarray:
        context = transfer.context
        if context.plan is not None:
            return context.plan.downlink
        if context.design == "reciprocal":
            return Reciprocity(transfer).beam()
        channel, designed = transfer.sound()[0], context.designed
        if not np.array_equal(channel, designed.get("channel", ())):  # a sounding may serve several pieces
            budget, aps = float(transfer.budgets[0]), context.phy.size.aps
            beam = downlink_beam(context.design, channel, transfer.weights, budget, aps, context.rng)
            designed.update(channel=channel, beam=beam)
        return designed["beam"]
