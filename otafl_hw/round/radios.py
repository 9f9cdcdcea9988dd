"""How clients share transmitters, under `network.client_radios`. `phy` knows only the transmitters.

Client k is on transmitter k mod R. With weights w, transmitter r sends its clients' weighted mean,

    x_r = sum_k s_k u_k,    where s_k = w_k / W_r is client k's share, and W_r = sum_k w_k,

and the link gives x_r the weight W_r. A client that has a transmitter to itself has the share 1.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fl.vectors import Rows
from phy.errors import InputError
from phy.link.metrics import Sum
from phy.schemes.groups import Groups


@dataclass(frozen=True)
class ClientRadios:
    """The numbers of clients and of their transmitters, and the conversions between arrays over each."""

    clients: int
    transmitters: int

    @property
    def are_shared(self) -> bool:
        """Whether any transmitter carries more than one client."""
        return self.transmitters < self.clients

    @cached_property
    def of_client(self) -> np.ndarray:
        """Each client's transmitter: [clients]. Indexing by it turns [transmitters] into [clients]."""
        return np.arange(self.clients) % self.transmitters

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over each transmitter's clients: [clients] -> [transmitters]."""
        return np.bincount(self.of_client, values, self.transmitters)

    def largest(self, values: np.ndarray) -> np.ndarray:
        """The maximum over each transmitter's clients: [clients] -> [transmitters]."""
        return np.array([values[first :: self.transmitters].max() for first in range(self.transmitters)])


@dataclass(frozen=True)
class Mixing:
    """How the clients' vectors of one sum become the transmitters' signals, and their gains the clients'."""

    radios: ClientRadios
    weights: np.ndarray
    """The weights of all scheduled clients, in any unit: [clients]."""
    sending: np.ndarray
    """Which of them are to send: [clients] bool."""

    @cached_property
    def sent_weights(self) -> np.ndarray:
        """W, the weight of each transmitter's signal, and 0 for a silent one: [transmitters]."""
        return self.radios.total(self.weights * self.sending)

    @property
    def scheduled_weights(self) -> np.ndarray:
        """Like `sent_weights`, but a silent transmitter has the weight that its clients were to have."""
        return np.where(self.sent_weights > 0, self.sent_weights, self.radios.total(self.weights))

    @cached_property
    def shares(self) -> np.ndarray:
        """s, each client's share of its transmitter's signal, and 0 for one that does not send: [clients]."""
        totals = self.sent_weights[self.radios.of_client]
        return self.weights * self.sending / np.where(totals > 0, totals, 1)

    def clients_on(self, transmitter: int) -> list[int]:
        """The clients whose vectors are in this transmitter's signal."""
        own = range(transmitter, self.radios.clients, self.radios.transmitters)
        return [client for client in own if self.shares[client]]

    def signal(self, transmitter: int, rows: Rows) -> Tensor:
        """x, what a transmitter sends: [n]. A lone client's row is not copied."""
        clients = self.clients_on(transmitter)
        if len(clients) == 1:
            return rows[clients[0]]
        signal = torch.zeros_like(rows[clients[0]], dtype=torch.float64)
        for client in clients:
            signal.add_(rows[client], alpha=self.shares[client])
        return signal.to(rows.values.dtype)

    def on_air(self, groups: Groups) -> Groups:
        """Restate groups of clients as groups of transmitters."""
        members = groups.weights > 0
        carries = np.array([self.radios.total(each) > 0 for each in members])
        if (carries[:, self.radios.of_client] != members)[:, self.weights > 0].any():
            raise InputError(
                "groups: clients that share a radio are added up in it, so they must share their groups"
            )
        return replace(groups, weights=carries * self.scheduled_weights)

    def by_client(self, summed: Sum, weights: np.ndarray | None = None) -> Sum:
        """Restate a sum over transmitters as one over clients. A client's gain is its share of its transmitter's.

        weights: [clients], those of its group if it is one of several sums.
        """
        transmitter, has_share = self.radios.of_client, self.shares > 0
        weights = self.weights if weights is None else weights
        return replace(
            summed,
            intended=weights / weights.sum(),
            target_weights=summed.target_weights[transmitter] * self.shares,
            transmitted=summed.transmitted[transmitter] & has_share & (weights > 0),
            gains=np.where(has_share, summed.gains[transmitter] * self.shares, 0),
        )
