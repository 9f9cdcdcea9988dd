"""Linear receivers that work from the channel estimates alone."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phy.schemes.base import Outcome
from phy.schemes.mrc_design import solve_scaled
from phy.schemes.transfer import Spoiled, Transfer
from phy.seams.phy import Chunk, Combiner, Transmission


class Reception:
    """A chunk of an uplink burst, with the precoder folded into its channel."""

    def __init__(self, transfer: Transfer, sent: Transmission, chunk: Chunk) -> None:
        precoder = sent.burst.precoder
        assert precoder is not None
        self.chunk = chunk
        self.channel = chunk.channel * sent.burst.precoder_at(chunk.subband)
        """[blocks, antennas, clients]"""
        self.energy = transfer.tensor(transfer.energy)
        """[clients]"""
        aps, antennas = chunk.error.shape[1:3]
        load = self.energy * precoder.abs().square().mean(0)
        self.noise = torch.diag_embed(chunk.noise_mw.view(aps, antennas)).to(chunk.error)
        self.disturbance = torch.tensordot(load, chunk.error, 1) + self.noise
        """Z, of noise and of what the estimates miss: [aps, antennas, antennas]"""
        self.used = (chunk.where < sent.burst.size).sum(1) / sent.burst.size
        """[blocks]: each one's share of the payload."""

    def at_aps(self, matrices: Tensor, vectors: Tensor) -> Tensor:
        """One matrix an AP, applied to [blocks, antennas, any]."""
        return torch.einsum("lac,blcn->blan", matrices, vectors.unflatten(1, (len(matrices), -1))).flatten(
            1, 2
        )


def combiner_beams(combiner: Combiner, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The map from estimates [blocks, antennas, clients] to v [blocks, antennas]."""
    weights = torch.from_numpy(combiner.weights).to(like).T[:, None]
    filters = None if combiner.filters is None else torch.from_numpy(combiner.filters).to(like)

    def beams(estimate: Tensor) -> Tensor:
        summed = (estimate.unflatten(1, (len(weights), -1)) * weights).sum(-1)
        return (summed if filters is None else torch.einsum("lac,blc->bla", filters, summed)).flatten(1)

    return beams


def apply_combiner(transfer: Transfer, sent: Transmission, combiner: Combiner) -> Tensor:
    """z = v^H y: [n]."""
    beams = combiner_beams(combiner, transfer.symbols)
    return transfer.gather(
        sent, lambda chunk: (beams(chunk.channel).conj()[..., None] * chunk.received).sum(1)
    )


def weigh_over_band(
    transfer: Transfer,
    sent: Transmission,
    beams: Callable[[Reception], Tensor],
    plain: np.ndarray | None = None,
) -> Outcome:
    """Form z_n = v_n^H y for each client, and add them up with weights u that hold for the whole burst.

    beams gives V: [blocks, antennas, clients]. With G the mean of V^H H over the burst, G^T u = q makes every
    client's mean gain its weight; `plain` asks for u = plain / diag(G) instead.
    """
    symbols = transfer.symbols
    gram = (symbols @ symbols.mH).to(torch.complex128) / symbols.shape[1]
    mean_gain, covariance = torch.zeros_like(gram), torch.zeros_like(gram)
    estimator, precoder = transfer.estimator(), sent.burst.precoder
    assert precoder is not None
    sent_gram = (gram * (precoder.T @ precoder.conj()) / len(precoder)).cpu().numpy()
    shared = transfer.tensor(0.0 if estimator is None else estimator.shared_error(sent_gram))

    def receiver(chunk: Chunk) -> Tensor:
        seen = Reception(transfer, sent, chunk)
        vectors = beams(seen)
        gains = (vectors.mH @ seen.channel).to(gram)
        used = seen.used[:, None, None]
        noise = (vectors * used).flatten(0, 1).mH @ seen.at_aps(seen.disturbance + shared, vectors).flatten(
            0, 1
        )
        mean_gain.add_((used * gains).sum(0))
        covariance.add_(torch.einsum("bnm,bkm->nk", used * gains @ gram, gains.conj()) + noise)
        return vectors.mH @ chunk.received

    outputs = transfer.gather(sent, receiver)
    gain, wanted = mean_gain.cpu().numpy().T, transfer.weights
    transfer.blame(~(abs(gain.diagonal()) > 0), "no usable channel")
    try:
        weights = solve_scaled(gain, wanted) if plain is None else plain / gain.diagonal()
    except np.linalg.LinAlgError:
        raise Spoiled(
            f"{len(wanted)} clients cannot be given their weights on {transfer.antennas} antennas in this "
            "channel: use `aligned`, or `mmse`, whose groups take turns"
        ) from None
    gains, overlap = gain @ weights, gram.cpu().numpy() @ wanted
    mse = weights @ covariance.cpu().numpy() @ weights.conj() - 2 * gains @ overlap + wanted @ overlap
    return Outcome(transfer.tensor(weights) @ outputs, gains.real, max(float(mse.real), 0))
