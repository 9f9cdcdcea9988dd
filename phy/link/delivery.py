"""Getting a payload across, a piece at a time. A spoiled piece is sent again, and the others stand."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from phy.link.reassembly import Reassembly
from phy.link.round import Key, Round
from phy.link.segmentation import Piece
from phy.link.senders import Group, Senders
from phy.schemes.base import Scheme
from phy.schemes.downlink import Downlink
from phy.schemes.transfer import Transfer
from phy.seams.phy import Transmission

Accepted = Callable[[int, list[Transmission]], None]
"""Hears of each piece of a sum, with the bursts that it is made of. Piece 0 begins the sum, or begins it again."""


def deliver_sum(
    now: Round,
    scheme: Scheme,
    key: Key,
    groups: list[Group],
    weights: np.ndarray,
    hidden: bool,
    accepted: Accepted,
) -> Reassembly:
    """Add up the payloads of those with a weight. If one is lost, all start again: weights must be equal throughout."""

    def among(clients: np.ndarray) -> Reassembly | None:
        order, context = now.order(key, groups, clients, scheme)
        senders, due = Senders(groups, order, hidden), weights[clients] / weights[clients].sum()
        received = Reassembly(order, 1, now.settings.faults.error_floor_db)

        def attempt(index: int, present: np.ndarray) -> bool:
            if len(present) < len(clients):
                return False
            piece = Piece(order, index)
            transfer = Transfer(context, clients, due, *senders.load(piece))
            if transfer.report.energy.any():
                received.accept_sum(piece, transfer, scheme.send(transfer))
            else:
                received.accept_silence(piece, due)
            accepted(index, transfer.history)
            return True

        arrived = (
            now.attendance.with_retries(clients, partial(attempt, i)) for i in range(len(order.pieces))
        )
        return received if all(arrived) else None

    before = now.attendance.repeats
    while (received := among(now.attendance.present(np.flatnonzero(weights)))) is None:
        pass
    now.attempts += now.attendance.repeats - before
    return received


def deliver_copies(
    now: Round, downlink: Downlink, values: Tensor, listeners: np.ndarray
) -> tuple[np.ndarray, Tensor, np.ndarray]:
    """Returns who got all of `values`, the copies [clients, d] and their predicted errors, both zero for the rest."""
    server = np.zeros(1, int)
    groups = [Group(server, values[None])]
    order, context = now.order(now.key("downlink"), groups, server, downlink)
    sender, received = (
        Senders(groups, order),
        Reassembly(order, len(listeners), now.settings.faults.error_floor_db),
    )
    weights = np.where(now.weights > 0, now.weights, now.weights.mean()) / now.weights.sum()

    def attempt(index: int, clients: np.ndarray) -> np.ndarray:
        piece = Piece(order, index)
        transfer = Transfer(context, clients, weights[clients], *sender.load(piece))
        if transfer.report.energy.any():
            received.accept_copies(
                piece, transfer, downlink.send(transfer), np.searchsorted(listeners, clients)
            )
        return clients

    clients = listeners
    for index in range(len(order.pieces)):
        clients = now.attendance.with_retries(clients, partial(attempt, index))
    copies, mse = values.new_zeros(len(weights), len(values)), np.zeros(len(weights))
    for client, row in zip(clients, np.searchsorted(listeners, clients), strict=True):
        copies[client], mse[client] = received.values(row), received.mse[row]
    return np.isin(np.arange(len(weights)), clients), copies, mse
