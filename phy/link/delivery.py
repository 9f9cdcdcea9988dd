"""Getting a payload across, piece by piece, with later pieces on air while earlier ones are received."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor

from phy.errors import LinkError
from phy.link.burst_length import ACCEPTING, CoherenceExceeded
from phy.link.reassembly import Reassembly, accept_sums
from phy.link.repairs import KeptBurst, Repairs, keep_bursts, load_burst
from phy.link.retries import StaysSpoiled
from phy.link.round import AirRound, Key
from phy.link.segmentation import Piece, Segmentation
from phy.link.senders import SERVER, AtServer, Transmitters
from phy.schemes.base import Outcome, Scheme, with_fronthaul
from phy.schemes.context import Missed, Spoiled
from phy.schemes.downlink import Downlink
from phy.schemes.groups import Groups
from phy.schemes.transfer import Transfer
from phy.seams.phy import Phy
from phy.settings import Direction

Finish = Callable[[], None]
"""Waits for a piece's bursts, and receives them."""
BurstFault = Spoiled | Missed | CoherenceExceeded
OnAccepted = Callable[[int, list[KeptBurst]], None]
"""A callback for each accepted piece of a sum, with its bursts. It is called again if the sum starts over."""


class Listeners(Protocol):
    """The clients' receivers of one broadcast."""

    def launch(self, piece: Piece, transfer: Transfer) -> Finish:
        """Order a piece's burst."""


Receivers = TypeVar("Receivers")
Listening = TypeVar("Listening", bound=Listeners)


@dataclass(frozen=True)
class Pieces(Generic[Receivers]):
    """A payload that is being delivered: its queue of pieces, the way to send one, and its receivers."""

    waiting: deque[int]
    """The pieces that have not arrived."""
    launch: Callable[[int, np.ndarray], Finish]
    """Orders a piece's bursts, for these clients."""
    receivers: Receivers
    repairs: Repairs


def deliver_sums(
    air: AirRound,
    scheme: Scheme,
    key: Key,
    transmitters: Transmitters,
    weights: np.ndarray,
    on_accepted: OnAccepted | None = None,
    groups: Groups | None = None,
) -> list[Reassembly]:
    """Add up, over the air, the payloads of the clients that have a weight.

    Returns what the server received: one sum, or one for each of `groups`.
    """

    def cut(clients: np.ndarray) -> Pieces[list[Reassembly]]:
        segmentation, context = air.segment(key, transmitters, clients, scheme)
        load, present = transmitters.prepare(segmentation), groups and _groups_among(groups, clients)
        targets = present.weights if present else weights[None, clients] / weights[clients].sum()
        received = [Reassembly(segmentation, 1, air.settings.faults.error_floor_db) for _ in targets]
        repairs, kept = Repairs(air.costs), dict[int, list[KeptBurst]]()

        def launch(index: int, _: np.ndarray) -> Finish:
            piece = Piece(segmentation, index, repairs.lacking.get(index))
            transfer = Transfer(context, clients, targets.max(0), *load_burst(load, piece), groups=present)
            views = [transfer.for_group(group) for group in range(len(present))] if present else [transfer]
            receive = _begin_sums(scheme, transfer, views) if transfer.report.energy.any() else None

            def finish() -> None:
                if receive:
                    outcomes = receive()
                    kept[index] = keep_bursts(kept.get(index, []), piece, transfer)
                    accept_sums(piece, list(zip(received, views, outcomes, strict=True)))
                    if index == 0:  # later pieces see the same fading
                        transfer.update_mean_gains()
                else:
                    for each, target_weights in zip(received, targets, strict=True):
                        each.accept_silence(piece, target_weights)
                bursts = kept.pop(index, [])
                if on_accepted:
                    on_accepted(index, bursts)

            return finish

        return Pieces(deque(range(len(segmentation.pieces))), launch, received, repairs)

    before = air.retries.repeats
    received = _deliver(air, "uplink", np.flatnonzero(weights), cut)
    air.attempts += air.retries.repeats - before
    return received


def _groups_among(groups: Groups, clients: np.ndarray) -> Groups:
    """The groups with only these clients, and weights that add up to 1 in each."""
    present = groups.among(clients)
    if (empty := np.flatnonzero(~present.weights.any(1))).size:
        raise LinkError(f"no client of group {empty[0]} is left to send")
    return present.normalised()


def _begin_sums(scheme: Scheme, transfer: Transfer, views: list[Transfer]) -> Callable[[], list[Outcome]]:
    """Have a scheme order a piece's bursts. Returns a function that waits for the outcome of each sum's view."""
    bursts = scheme.launch(transfer) if scheme.streams else None
    sent = [with_fronthaul(scheme, view, partial(scheme.send, view)) for view in views if bursts is None]

    def outcomes() -> list[Outcome]:
        results = sent or [
            with_fronthaul(scheme, view, partial(scheme.finish, view, bursts or [])) for view in views
        ]
        transfer.wait_for(*transfer.history)  # also those that the scheme did not look at
        return results

    return outcomes


def deliver_copies(
    air: AirRound,
    downlink: Downlink,
    values: Tensor,
    clients: np.ndarray,
    listen: Callable[[Segmentation, np.ndarray], Listening],
) -> Listening:
    """Broadcast values [n], and note who has been reached. listen: makes the receivers of some clients."""
    key, server = air.key("downlink"), AtServer(values)
    weights = np.where(air.weights > 0, air.weights, air.weights.mean()) / air.weights.sum()

    def cut(present: np.ndarray) -> Pieces[Listening]:
        segmentation, context = air.segment(key, server, SERVER, downlink)
        load, listeners = server.prepare(segmentation), listen(segmentation, present)
        repairs = Repairs(air.costs)

        def launch(index: int, present: np.ndarray) -> Finish:
            piece = Piece(segmentation, index, repairs.lacking.get(index))
            transfer = Transfer(context, present, weights[present], *load_burst(load, piece))
            return listeners.launch(piece, transfer) if transfer.report.energy.any() else lambda: None

        return Pieces(deque(range(len(segmentation.pieces))), launch, listeners, repairs)

    listeners = _deliver(air, "downlink", clients, cut)
    air.reached = np.isin(np.arange(len(weights)), air.retries.present(clients))
    return listeners


def begin_copies(downlink: Downlink, transfer: Transfer) -> Callable[[], list[Outcome]]:
    """Have a downlink order a piece's burst. Returns a function that waits for each listener's outcome."""
    sent = downlink.launch(transfer) if downlink.streams else None
    copies = [] if sent else downlink.send(transfer)

    def outcomes() -> list[Outcome]:
        results = downlink.finish(transfer, sent) if sent else copies
        transfer.wait_for(*transfer.history)  # also those that the downlink did not look at
        return results

    return outcomes


def _deliver(
    air: AirRound, direction: Direction, clients: np.ndarray, cut: Callable[[np.ndarray], Pieces[Receivers]]
) -> Receivers:
    """Carry a payload and time it. If the link fails or loses a client, say what would help."""
    absent = len(air.retries.absent)
    try:
        with air.timed(direction):
            receivers = _carry(air, direction, clients, cut)
    except LinkError as error:
        if advice := _advice(air, direction) or ACCEPTING * isinstance(error, StaysSpoiled):
            raise LinkError(f"{error}\n{advice}") from None
        raise
    if len(air.retries.absent) > absent and (advice := _advice(air, direction)):
        air.costs.note(advice)
    return receivers


def _advice(air: AirRound, direction: Direction) -> str:
    """The faults that the radios showed when they opened, or else what helps in a changing channel."""
    return "\n".join(air.phy.describe().get("notes", [])) or air.burst_length.advice(direction) or ""


def _carry(
    air: AirRound, direction: Direction, clients: np.ndarray, cut: Callable[[np.ndarray], Pieces[Receivers]]
) -> Receivers:
    """Send all pieces of a payload. A piece that fails goes again alone, until it arrives or the policy gives up.

    The payload is cut anew if the channel needs shorter bursts. So is a sum that loses a client, since all its pieces
    must have the same weights.
    """
    retries, pieces, cut_for = air.retries, None, 0
    failures = 0  # the failed attempts of the first waiting piece
    failed = 0  # how many pieces failed together with its first attempt
    while pieces is None or pieces.waiting:
        present = retries.present(clients)
        if pieces is None or (direction == "uplink" and len(present) < cut_for):
            pieces = None  # frees the old symbols before the new ones are made
            pieces, cut_for, failures, failed = cut(present), len(present), 0, 0
        elif not (faults := _stream(air.phy, pieces, present, alone=failed > 0)):
            retries.repeats += max(failed - 1, 0)
            failures, failed = 0, 0
        else:
            first, is_last = faults[0], failures >= retries.policy.retries
            if isinstance(first, CoherenceExceeded) or (
                isinstance(first, Spoiled) and is_last and air.burst_length.halve(direction)
            ):
                pieces = None
            else:
                failures, failed = retries.judge(first, failures), failed or len(faults)
            retries.prepare_repeat(clients)
    return pieces.receivers


def _stream(phy: Phy, pieces: Pieces[Any], clients: np.ndarray, alone: bool) -> list[BurstFault]:
    """Send the waiting pieces, or the first of them `alone`, until one fails. Those on air are then still received.

    Failed pieces go back to the head of the queue. Returns their faults, with the one to act on first. What
    interference hit is no failure: it goes again at once, while the stream runs on.
    """
    flying: deque[tuple[int, Finish]] = deque()
    faults: dict[int, BurstFault] = {}
    left = 1 if alone else len(pieces.waiting)
    while flying or (left and not faults):
        try:
            if left and not faults and (not flying or phy.has_room()):
                index, left = pieces.waiting.popleft(), left - 1
                flying.append((index, pieces.launch(index, clients)))
            else:
                index, finish = flying.popleft()
                finish()
                del finish
        except (Spoiled, Missed, CoherenceExceeded) as fault:
            if pieces.repairs.sends_again(index, fault):
                pieces.waiting.appendleft(index)
                left += 1
            else:
                faults[index] = fault.with_traceback(None)
    pieces.waiting.extendleft(sorted(faults, reverse=True))
    return [
        faults[n] for n in sorted(faults, key=lambda n: (not isinstance(faults[n], CoherenceExceeded), n))
    ]
