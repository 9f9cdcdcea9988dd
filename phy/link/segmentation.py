"""Getting a payload across whole: scrambling, pieces, check values, and attempts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError, LinkError
from phy.link.packing import Scrambler, by_subcarrier, pack, put_back, unpack
from phy.schemes.base import Outcome
from phy.schemes.transfer import LinkContext, Missed, RoundCosts, Spoiled, Transfer
from phy.seams.air import ap_name, client_name
from phy.seams.phy import Phy
from phy.settings import Faults
from phy.units import from_db, ratio_db

CHECK_MARGIN = 4
"""The check values' error may be this many times the predicted one."""

Result = TypeVar("Result")


@dataclass(frozen=True)
class Handling:
    linear: bool
    sounds: bool
    scramble: bool
    error_floor_db: float
    keys: Callable[[str], np.random.Generator]
    """The randomness that both ends share, by purpose."""


@dataclass(frozen=True)
class Delivery:
    values: Tensor
    """[receivers, d]"""
    gains: np.ndarray
    """[clients]; meaningful on the uplink."""
    mse: np.ndarray
    """[receivers]: predicted, per complex symbol; NaN where the scheme predicts nothing."""
    noise: np.ndarray
    """[receivers]: its part that is receiver noise."""
    transfers: list[Transfer]
    unit: float
    """The values were divided by this before the precoders scaled them."""


def deliver(
    route: LinkContext,
    handling: Handling,
    clients: np.ndarray,
    weights: np.ndarray,
    values: Tensor,
    send: Callable[[Transfer], list[Outcome]],
) -> Delivery:
    """values: [clients, d] on the uplink, [1, d] on the downlink. `send` gives one outcome a receiver."""
    unit = (
        (float(torch.linalg.vector_norm(values, np.inf)) or 1.0) if handling.linear else 1.0
    )  # keeps float32 in range
    if route.power.alpha:
        route = replace(route, power=replace(route.power, alpha=route.power.alpha * unit))
    symbols = pack((values / unit).float())
    size, receivers = symbols.shape[1], 1 if route.direction == "uplink" else len(clients)
    scrambler = None
    if handling.scramble and handling.linear:
        scrambler = Scrambler.draw(handling.keys("payload"), size, symbols.device)
        symbols = scrambler.apply(symbols)
    received = symbols.new_zeros(receivers, size)
    gains, errors, transfers = np.zeros(len(clients)), np.zeros((2, receivers)), []
    for part in _pieces(route, handling, size):
        share = (part.stop - part.start) / size
        if not symbols[:, part].any():  # the side channel's norms say so, and nothing is sent
            gains += share * weights
            continue
        piece = _Piece(Transfer(route, clients, weights, symbols[:, part]), handling, part.start)
        outcomes = send(piece.transfer)
        received[:, part] = piece.open(outcomes)
        gains += share * (weights if outcomes[0].gains is None else outcomes[0].gains)
        errors += share * np.array([(outcome.mse, outcome.noise) for outcome in outcomes], dtype=float).T
        transfers.append(piece.transfer)
    estimates = unit * unpack(scrambler.undo(received) if scrambler else received, values.shape[1])
    if not estimates.isfinite().all():
        raise LinkError(f"the {route.direction} overflowed: its error is beyond the range of float32")
    return Delivery(estimates, gains, unit**2 * errors[0], unit**2 * errors[1], transfers, unit)


def _pieces(route: LinkContext, handling: Handling, size: int) -> Iterator[slice]:
    band = route.band
    symbols = band.coherent_symbols if handling.sounds else band.max_symbols
    step = size if symbols is None else symbols * band.tones - band.checks
    if band.checks:  # bursts of equal length, so that none is too short to weigh over the band
        step = -(-size // -(-size // step))
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


class _Piece:
    """One burst's share of the payload.

    Check values are known to both ends, and scrambled in with the data. Their error then shows the whole
    burst's, whatever caused it, with no knowledge of the data.
    """

    def __init__(self, bare: Transfer, handling: Handling, start: int) -> None:
        self._handling, self._size = handling, bare.symbols.shape[1]
        rng, band, symbols = handling.keys(f"piece {start}"), bare.route.band, bare.symbols
        self._checks = self._scrambler = self._order = None
        if band.checks and handling.linear:
            phases = np.exp(2j * np.pi * rng.random((len(symbols), band.checks)))
            self._checks = bare.tensor(np.sqrt(bare.energy)[:, None] * phases)
            symbols = torch.cat([symbols, self._checks], dim=1)
            if handling.scramble:
                self._scrambler = Scrambler.draw(rng, symbols.shape[1], symbols.device)
                symbols = self._scrambler.apply(symbols)
        if not (handling.scramble and handling.linear) and symbols.shape[1] > band.tones:
            self._order = by_subcarrier(symbols.shape[1], band.tones).to(symbols.device)
            symbols = symbols[:, self._order]
        self.transfer = replace(bare, symbols=symbols)

    def open(self, outcomes: list[Outcome]) -> Tensor:
        received = torch.stack([outcome.estimate for outcome in outcomes]).to(self.transfer.symbols)
        if received.shape[1:] != self.transfer.symbols.shape[1:]:
            raise InputError(
                f"the scheme returned an estimate of shape {list(received.shape[1:])} "
                f"for {self.transfer.symbols.shape[1]} symbols"
            )
        if self._order is not None:
            received = put_back(received, self._order)
        if self._scrambler:
            received = self._scrambler.undo(received)
        if self._checks is not None:
            self._verify(received[:, self._size :], self._checks, outcomes)
        return received[:, : self._size]

    def _verify(self, received: Tensor, checks: Tensor, outcomes: list[Outcome]) -> None:
        transfer, uplink = self.transfer, self.transfer.route.direction == "uplink"
        weights = transfer.tensor(transfer.weights if uplink else np.ones(1))
        gains = weights if outcomes[0].gains is None else transfer.tensor(outcomes[0].gains)
        error = (received - gains @ checks).abs().square().mean(1).cpu().numpy()
        signal = max(float((weights @ sent).abs().square().mean()) for sent in (checks, transfer.symbols))
        predicted = np.array([np.inf if outcome.mse is None else outcome.mse for outcome in outcomes])
        wrong = error > CHECK_MARGIN * predicted + from_db(self._handling.error_floor_db) * signal
        if not wrong.any():
            return
        why = (
            f"known values arrived with {ratio_db(error[wrong].max(), signal):.0f} dB of error, far more than "
            "the pilots explain: interference, clipping, or a channel that changed within the burst"
        )
        if uplink:
            raise Spoiled(why)
        transfer.blame(wrong, why)


def with_retries(
    phy: Phy,
    policy: Faults,
    ledger: RoundCosts,
    clients: np.ndarray,
    absent: dict[str, str],
    attempt: Callable[[np.ndarray], Result],
) -> tuple[Result, np.ndarray, int]:
    """Run `attempt` until it succeeds. Returns its result, the clients that it had, and the count of attempts.

    Radios that the policy gives up on are added to `absent`, with the reason.
    """
    failures = attempts = 0
    while True:
        clients = np.array([client for client in clients if client_name(client) not in absent], dtype=int)
        if absent and len(clients) < policy.min_clients:
            raise _too_few(
                f"{len(clients)} clients are left, and faults.min_clients is {policy.min_clients}", absent
            )
        if all(ap_name(ap) in absent for ap in range(phy.size.aps)):
            raise _too_few("no AP is left", absent)
        if attempts:
            phy.recover()
        attempts += 1
        try:
            return attempt(clients), clients, attempts
        except Spoiled as spoiled:
            failures += 1
            if failures > policy.retries:
                raise LinkError(f"{failures} attempts failed: {spoiled}") from None
            ledger.note(f"sent again: {spoiled}")
        except Missed as missed:
            hopeless = all(why == "no usable channel" for why in missed.faults.values())
            waiting = policy.on_missing == "retry" and failures < policy.retries and not hopeless
            if waiting:
                failures += 1
            elif missed.faults.keys() <= absent.keys():
                raise _too_few("the link cannot go on", missed.faults) from None
            else:
                failures = 0
                absent.update(missed.faults)
            for name, why in missed.faults.items():
                ledger.note(f"{'sent again for' if waiting else 'went on without'} {name}: {why}")


def _too_few(summary: str, absent: dict[str, str]) -> LinkError:
    return LinkError("\n  ".join([summary, *(f"{name:<5} {why}" for name, why in absent.items())]))
