"""Getting a payload across, with pieces on air while others are received. Only a spoiled piece is sent again."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from phy.errors import LinkError
from phy.link.burst_length import ACCEPTING, CoherenceExceeded
from phy.link.reassembly import Reassembly
from phy.link.round import Key, Round
from phy.link.segmentation import Piece, Segmentation
from phy.link.senders import SERVER, Transmitters, at_server
from phy.schemes.base import Scheme
from phy.schemes.context import Missed, Spoiled
from phy.schemes.downlink import Downlink
from phy.schemes.transfer import Transfer
from phy.seams.phy import Transmission
from phy.settings import Direction

Result = TypeVar("Result")
Accepted = Callable[[int, list[Transmission]], None]
"""Hears of each piece of a sum, with the bursts that it is made of. A piece may be heard of again."""
Launch = Callable[[int, np.ndarray], Callable[[], None]]
"""Orders a piece's bursts, for these clients. Its result receives them."""


def deliver_sum(
    now: Round,
    scheme: Scheme,
    key: Key,
    transmitters: Transmitters,
    weights: np.ndarray,
    accepted: Accepted,
) -> Reassembly:
    """Add up the payloads of those with a weight. If one is lost, all start again: weights must be equal throughout."""

    def attempt() -> Reassembly | None:
        clients = now.retries.present(np.flatnonzero(weights))
        order, context = now.order(key, transmitters, clients, scheme)
        load, due = transmitters.prepare(order), weights[clients] / weights[clients].sum()
        if len(now.retries.present(clients)) < len(clients):
            return None
        received = Reassembly(order, 1, now.settings.faults.error_floor_db)

        def launch(index: int, present: np.ndarray) -> Callable[[], None]:
            piece = Piece(order, index)
            transfer = Transfer(context, clients, due, *load(piece))
            transfer.piece = getattr(transfer.source, "piece", None)
            outcome = _begin(scheme, Scheme, transfer) if transfer.report.energy.any() else None

            def finish() -> None:
                if outcome:
                    received.accept_sum(piece, transfer, outcome())
                else:
                    received.accept_silence(piece, due)
                accepted(index, transfer.history)

            return finish

        return received if _stream(now, clients, len(order.pieces), launch, whole=True) is not None else None

    before = now.retries.repeats
    with now.timed("uplink"):
        received = _until_done(now, "uplink", attempt)
    now.attempts += now.retries.repeats - before
    return received


class Listeners:
    """The clients' receivers of one broadcast."""

    def __init__(self, now: Round, downlink: Downlink, order: Segmentation, clients: np.ndarray) -> None:
        self._downlink, self._clients, self._count = downlink, clients, len(now.weights)
        self._received = Reassembly(order, len(clients), now.settings.faults.error_floor_db)

    def launch(self, index: int, piece: Piece, transfer: Transfer) -> Callable[[], None]:
        outcomes, rows = (
            _begin(self._downlink, Downlink, transfer),
            self._clients.searchsorted(transfer.clients),
        )
        return lambda: self._received.accept_copies(piece, transfer, outcomes(), rows)

    def copies(self, clients: np.ndarray, base: Tensor | None) -> tuple[Tensor, np.ndarray]:
        """[all clients, d] and their predicted errors, both zero but for `clients`. base: what each adds."""
        order = self._received.order
        copies, mse = torch.zeros(self._count, order.length, device=order.device), np.zeros(self._count)
        for client, row in zip(clients, self._clients.searchsorted(clients), strict=True):
            copies[client], mse[client] = self._received.values(row), self._received.mse[row]
            if base is not None:
                copies[client] += base[client]
        return copies, mse


Listen = Callable[[Round, Downlink, Segmentation, np.ndarray], Any]
"""Makes `Listeners`, or their like."""


def deliver_copies(
    now: Round, downlink: Downlink, values: Tensor, clients: np.ndarray, listen: Listen, base: Tensor | None
) -> tuple[Tensor, np.ndarray]:
    """As `Listeners.copies`. Updates who has been reached."""
    key, sender = now.key("downlink"), at_server(values)
    weights = np.where(now.weights > 0, now.weights, now.weights.mean()) / now.weights.sum()

    def attempt() -> tuple[Tensor, np.ndarray]:
        order, context = now.order(key, sender, SERVER, downlink)
        load, listeners = sender.prepare(order), listen(now, downlink, order, clients)

        def launch(index: int, present: np.ndarray) -> Callable[[], None]:
            piece = Piece(order, index)
            transfer = Transfer(context, present, weights[present], *load(piece))
            return listeners.launch(index, piece, transfer) if transfer.report.energy.any() else lambda: None

        with now.timed("downlink"):
            left = _stream(now, now.retries.present(clients), len(order.pieces), launch, whole=False)
        assert left is not None
        now.reached = np.isin(np.arange(len(weights)), left)
        return listeners.copies(left, base)

    return _until_done(now, "downlink", attempt)


def _until_done(now: Round, direction: Direction, attempt: Callable[[], Result | None]) -> Result:
    """Start a payload again whenever a client is lost, or the channel needs shorter bursts."""
    absent = len(now.retries.absent)
    while True:
        try:
            if (result := attempt()) is not None:
                if len(now.retries.absent) > absent and (advice := now.pacing.advice(direction)):
                    now.costs.note(advice)
                return result
            continue
        except CoherenceExceeded:
            pass
        except LinkError as error:
            spoiled = isinstance(error.__cause__, Spoiled)
            if not (spoiled and now.pacing.halve(direction)):
                if advice := now.pacing.advice(direction) or ACCEPTING * spoiled:
                    raise LinkError(f"{error}\n{advice}") from None
                raise
        now.phy.recover()
        now.retries.repeats += 1


def _begin(part: Any, base: type[Scheme | Downlink], transfer: Transfer) -> Callable[[], Any]:
    """A part with a `send` of its own orders and receives in one call, so nothing goes on air meanwhile."""
    if type(part).send is base.send:
        finish = partial(part.finish, transfer, part.launch(transfer))
    else:
        finish = partial(lambda outcome: outcome, part.send(transfer))

    def outcome() -> Any:
        result = finish()
        transfer.wait_for(*transfer.history)  # also those that the part did not look at
        return result

    return outcome


def _stream(now: Round, clients: np.ndarray, count: int, launch: Launch, whole: bool) -> np.ndarray | None:
    """Carry `count` pieces. Returns the clients that are left; or None at once if one is lost and they must be `whole`.

    After a failure, the pieces in flight are received, and the failed one goes alone until it succeeds.
    """
    waiting = deque(range(count))

    def alone(index: int, present: np.ndarray) -> np.ndarray | None:
        if whole and len(present) < len(clients):
            return None
        launch(index, present)()
        return present

    while waiting:
        flying: deque[tuple[int, Callable[[], None]]] = deque()
        failed: list[tuple[int, Exception]] = []
        while flying or (waiting and not failed):
            try:
                if waiting and not failed and (not flying or now.phy.has_room()):
                    index = waiting.popleft()
                    flying.append((index, launch(index, clients)))
                else:
                    index, finish = flying.popleft()
                    finish()
                    del finish
            except (Spoiled, Missed, CoherenceExceeded) as failure:
                failed.append((index, failure.with_traceback(None)))
        if any(isinstance(failure, CoherenceExceeded) for _, failure in failed):
            raise CoherenceExceeded
        if failed:
            (index, first), *others = sorted(failed, key=lambda each: each[0])
            left = now.retries.with_retries(clients, partial(alone, index), first)
            if left is None:
                return None
            clients = left
            waiting.extendleft(index for index, _ in reversed(others))
            now.retries.repeats += len(others)
    return clients
