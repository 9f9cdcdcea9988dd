"""Linear receivers that work from the channel estimates alone."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError
from phy.schemes.base import Outcome
from phy.schemes.client_correlation import client_correlation, extremes
from phy.schemes.context import NO_CHANNEL, Spoiled
from phy.schemes.mrc_design import solve_scaled
from phy.schemes.transfer import Transfer
from phy.seams.phy import OWN_PILOTS, Chunk, Combiner, Transmission

EXACT_WEIGHTS_COST = 1.5
"""The factor by which exact weights may raise the estimate's energy, when clients outnumber antennas.

Most of that energy is then error.
"""


class Reception:
    """A chunk of an uplink burst, with the precoder folded into its channel."""

    def __init__(self, transfer: Transfer, sent: Transmission, chunk: Chunk) -> None:
        precoder = sent.burst.precoder
        assert precoder is not None
        if sent.burst.pilots.precoded:
            raise InputError(
                "this receiver needs each client's channel, and the clients of this burst sent one pilot together: "
                "set network.pilots to their number"
            )
        self.chunk = chunk
        self.channel = chunk.channel * sent.burst.precoder_at(chunk.subband)
        """The channel estimate times the precoder: [blocks, antennas, clients]."""
        self.energy = transfer.tensor(transfer.energy)
        """Each client's mean |x|^2: [clients]."""
        aps, antennas = chunk.error.shape[1:3]
        load = self.energy * precoder.abs().square().mean(0)
        self.noise = torch.diag_embed(chunk.noise_mw.view(aps, antennas)).to(chunk.error)
        self.disturbance = torch.tensordot(load, chunk.error, 1) + self.noise
        """Z, the covariance of the noise and of what the channel estimates miss: [aps, antennas, antennas]."""

    def at_aps(self, matrices: Tensor, vectors: Tensor) -> Tensor:
        """Multiply each AP's part of vectors [blocks, antennas, any] by that AP's matrix."""
        return torch.einsum("lac,blcn->blan", matrices, vectors.unflatten(1, (len(matrices), -1))).flatten(
            1, 2
        )


def combiner_beams(combiner: Combiner, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The function from channel estimates [blocks, antennas, clients] to combining vectors v [blocks, antennas]."""
    weights = torch.from_numpy(combiner.weights).to(like).T[:, None]
    filters = None if combiner.filters is None else torch.from_numpy(combiner.filters).to(like)

    def beams(estimate: Tensor) -> Tensor:
        summed = (estimate.unflatten(1, (len(weights), -1)) * weights).sum(-1)
        return (summed if filters is None else torch.einsum("lac,blc->bla", filters, summed)).flatten(1)

    return beams


def apply_combiner(transfer: Transfer, sent: Transmission, combiner: Combiner) -> Tensor:
    """Combine a burst's antenna signals, z = v^H y. Returns [n]."""
    beams = combiner_beams(combiner, transfer.tensor(0.0))
    return transfer.sum_aps(
        transfer.gather(sent, lambda chunk: transfer.ap_outputs(beams(chunk.channel), chunk))
    )


def unseen_share(transfer: Transfer, chunk: Chunk) -> Tensor | float:
    """The share of each client's aimed gain that the burst's own channel estimate misses: [clients].

    An MMSE estimate shrinks a weak channel. The precoders came from other pilots, so that share still arrives. It is
    0 where the channel's statistics are known, since the sounding's estimates then serve the data too.
    """
    if transfer.estimator() is not None:
        return 0.0
    known = chunk.channel.abs().double().square().mean(0)
    missed = chunk.error_variance
    return ((known * missed / (known + missed)).nansum(0) / known.sum(0)).nan_to_num().float()


def common_pilots(transfer: Transfer) -> int | None:
    """The number of pilots that the clients share, or None if each has its own.

    Unless `network.pilots` says otherwise, many clients send one together, and the round's notes say so.
    """
    clients, pilots = len(transfer.clients), transfer.context.network.pilots
    if pilots is None and clients > OWN_PILOTS:
        transfer.context.costs.note(
            f"over {OWN_PILOTS} clients sent one pilot together; network.pilots sets another number"
        )
        return 1
    return pilots if pilots and pilots < clients else None


def is_crowded(transfer: Transfer) -> bool:
    """Whether more clients send together than the antennas can tell apart."""
    return len(transfer.clients) > transfer.antennas


def random_phases(transfer: Transfer) -> np.ndarray:
    """Random phases for the precoders, [subbands, clients], if clients outnumber antennas; and else 1.

    They are for clients that do not know their channels. A client's own term of a combiner turns with its phase. Its
    leak through the others' terms then has zero mean, even in a channel that stands still.
    """
    if not is_crowded(transfer):
        return np.ones(1)
    turns = transfer.context.rng.random((transfer.context.band.subbands, len(transfer.clients)))
    return np.exp(2j * np.pi * turns)


def weigh_over_band(
    transfer: Transfer,
    sent: Transmission,
    beams: Callable[[Reception], Tensor],
    fixed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Outcome:
    """Form z_n = v_n^H y for each client, and add them up with weights u that hold for the whole burst.

    beams gives V: [blocks, antennas, clients]. With G the mean of V^H H over the burst, G^T u = q makes every
    client's mean gain its weight; `fixed` gives u from the diagonal of G instead.
    """
    count, amplitude = len(transfer.clients), np.sqrt(transfer.energy)
    # The mean of V^H H, and the covariances of z for independent symbols and for identical ones.
    sums = torch.zeros(3, count, count, dtype=torch.complex128, device=transfer.context.device)
    estimator, precoder, sigma = (
        transfer.estimator(),
        sent.burst.precoder,
        torch.from_numpy(amplitude).to(sums),
    )
    assert precoder is not None
    shared = None  # clients on one pilot have related errors, which add up as far as their symbols are alike
    if estimator is not None and estimator.sharers:
        on_air = precoder.cpu().numpy() * amplitude
        shared = transfer.tensor(estimator.shared_error(on_air.T @ on_air.conj() / len(on_air)))

    def receiver(chunk: Chunk) -> Tensor:
        seen = Reception(transfer, sent, chunk)
        vectors, counted = beams(seen), chunk.share > 0
        if counted.any():
            some, share = vectors[counted], chunk.share[counted, None, None]
            gains, weighed = (some.mH @ seen.channel[counted]).to(sums), (some * share).flatten(0, 1).mH
            arrivals = gains * sigma * share.double().sqrt()
            apart, alike = arrivals.transpose(0, 1).flatten(1), arrivals.sum(2).T
            sums.add_(torch.stack([(share * gains).sum(0), apart @ apart.mH, alike @ alike.mH]))
            sums[1:] += weighed @ seen.at_aps(seen.disturbance, some).flatten(0, 1)
            if shared is not None:
                sums[2] += weighed @ seen.at_aps(shared, some).flatten(0, 1)
        return vectors.mH @ chunk.received

    outputs = transfer.gather(sent, receiver)
    gain, wanted = sums[0].cpu().numpy().T, transfer.weights
    transfer.blame(~(abs(gain.diagonal()) > 0) & (wanted > 0), NO_CHANNEL)
    covariances, solve = sums[1:].cpu().numpy(), _unbiased_weights if wanted.all() else _weights_of_group
    weights = solve(transfer, gain, covariances[0]) if fixed is None else fixed(gain.diagonal())
    estimate, gains = transfer.tensor(weights) @ outputs, gain @ weights
    if transfer.fronthaul:  # now that u is known, each AP can form its own part of the sum

        def at_aps(chunk: Chunk) -> Tensor:
            vectors = beams(Reception(transfer, sent, chunk))
            return transfer.ap_outputs(vectors @ transfer.tensor(weights.conj()), chunk)

        estimate = transfer.sum_aps(transfer.gather(sent, at_aps))
    received = (weights @ covariances @ weights.conj()).real
    errors = received - extremes(gains, transfer.energy) + extremes(gains - wanted, transfer.energy)
    return Outcome(
        estimate, gains.real, max(float(errors @ client_correlation(estimate, received, count)), 0)
    )


def _unbiased_weights(transfer: Transfer, gain: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The weights u on the clients' outputs z_n that give each client its target weight in this burst.

    Where clients outnumber antennas and that costs too much, they give it in the mean over `random_phases`. gain:
    G^T. covariance: of the z_n, for independent symbols.
    """

    def energy(weights: np.ndarray) -> float:
        return float((weights @ covariance @ weights.conj()).real)

    crowded, in_the_mean = is_crowded(transfer), transfer.weights / gain.diagonal()
    try:
        exact = solve_scaled(gain, transfer.weights)
    except np.linalg.LinAlgError:
        if crowded:
            return in_the_mean
        raise Spoiled(
            f"{len(gain)} clients cannot be given their weights on {transfer.antennas} antennas in this "
            "channel: use `aligned`, or `mmse`, whose groups take turns"
        ) from None
    return in_the_mean if crowded and energy(exact) > EXACT_WEIGHTS_COST * energy(in_the_mean) else exact


def _weights_of_group(transfer: Transfer, gain: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The weights u for one group's sum. They give the other clients a mean gain of 0, unless that adds much error."""
    own, heard = transfer.weights > 0, abs(gain.diagonal()) > 0
    alone, nulling = np.zeros((2, len(own)), complex)
    if not own.any():
        return alone
    alone[own] = _unbiased_weights(transfer.among(own), gain[own][:, own], covariance[own][:, own])
    try:
        nulling[heard] = solve_scaled(gain[heard][:, heard], transfer.weights[heard])
    except np.linalg.LinAlgError:
        return alone
    signal = transfer.weights**2 @ transfer.energy
    errors = [(each @ covariance @ each.conj()).real - signal for each in (nulling, alone)]
    return nulling if errors[0] <= EXACT_WEIGHTS_COST * errors[1] else alone
