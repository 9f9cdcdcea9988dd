"""The clients of one round: who is invited, and who is still in, given what has become of their transmitters."""

from dataclasses import dataclass

import numpy as np

from otafl_hw.round.radios import ClientRadios
from phy.beams import Beams
from phy.errors import InputError
from phy.link.round import AirRound
from phy.seams.air import client_name

SENT, NOT_SCHEDULED = "sent", "not scheduled"


@dataclass(frozen=True)
class Standing:
    """A snapshot of a `Cohort`: the clients' weights, whom the downlink reached, and the joint beam design.

    A loop may interleave several broadcasts and their sums in one round, and each goes on from its own snapshot.
    """

    weights: np.ndarray
    reached: np.ndarray
    plan: Beams | None
    round: int
    steers: int
    """How often the channel had been steered in that round. A later steer outdates the plan."""


class Cohort:
    """The clients who take part in a round. All arrays are [clients], where those of `air` are [transmitters]."""

    def __init__(self, air: AirRound, radios: ClientRadios, weights: np.ndarray) -> None:
        self.air, self.radios = air, radios
        self._kept = np.ones(radios.clients, bool)
        self.invite(weights)

    def invite(self, weights: np.ndarray) -> None:
        """Set the clients' `weights`, in any unit, with 0 for those who sit the round out."""
        self.weights = weights
        self.air.weights = self.radios.total(weights)

    def standing(self) -> Standing:
        """Take a snapshot of who is invited and reached, and of the joint design."""
        return Standing(self.weights, self.reached, self.air.plan, self.air.index, self.air.counts["steer"])

    def resume(self, standing: Standing) -> None:
        """Go back to a snapshot from `standing`. A radio that was lost since then stays out."""
        if standing.round != self.air.index:
            raise InputError(
                "these copies or updates are from an earlier round. A handle serves for one round: to send an "
                "update later, have an algorithm keep it in `client.persistent`"
            )
        self.invite(standing.weights)
        self._kept = standing.reached.copy()
        self.air.plan = standing.plan if standing.steers == self.air.counts["steer"] else None
        self.air.reached = np.ones_like(self.air.reached)

    def keep_only(self, clients: np.ndarray) -> None:
        """Leave all but these clients out of the rest of the round. clients: bool."""
        self._kept &= clients

    @property
    def reached(self) -> np.ndarray:
        """Which clients hold a copy of all that was broadcast, and have not been left out: bool."""
        return self._kept & self.air.reached[self.radios.of_client]

    @property
    def planned(self) -> np.ndarray:
        """Which clients the joint design lets send; all if there is none. Bool."""
        return self.air.planned[self.radios.of_client]

    @property
    def able(self) -> np.ndarray:
        """Which clients could send now: those that are reached and planned, on a radio that is present. Bool."""
        return self.reached & self.planned & self.air.present[self.radios.of_client]

    def call_on(self, clients: np.ndarray) -> np.ndarray:
        """Have `faults.min_clients` count these clients (bool) in what goes on air next. Returns their transmitters."""
        counts = self.radios.total(clients).astype(int)
        self.air.retries.clients_on = dict(enumerate(counts.clip(1).tolist()))
        return np.flatnonzero(counts)

    def statuses(self, weights: np.ndarray, heard: np.ndarray) -> list[str]:
        """Each client's status in a sum with these weights: `sent`, or why it is not in it."""
        reached, planned = self.reached, self.planned

        def status(client: int) -> str:
            if why := self.air.retries.absent.get(client_name(self.radios.of_client[client])):
                return f"absent: {why}"
            if heard[client]:
                return SENT
            if self.weights[client] and not planned[client]:
                return "silenced by the joint design"
            if not weights[client]:
                return NOT_SCHEDULED
            return "silenced by the scheme" if reached[client] else "had no copy of the model"

        return [status(client) for client in range(self.radios.clients)]
