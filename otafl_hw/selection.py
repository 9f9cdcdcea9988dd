"""The `error-target` scheduler. It designs beams, so it cannot live in `fl`, which knows no radio."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fl.schedulers import Clients, Round, Scheduler
from phy.beams import beam_gains, uplink_beam
from phy.errors import InputError
from phy.units import to_db

AT_LIMIT = 0.95
"""A client that needs this share of the highest power counts among those that limit the beam's error."""


@dataclass(frozen=True)
class ErrorTarget(Scheduler):
    """Invites as many clients as an error target allows.

    It drops the worst client and designs the beam again, until the error of `aligned` would be under `target_db`.
    That error is the receiver's noise over the mean's energy, for independent updates of equal energy. If no set
    meets the target, the one that came nearest is invited. Clients that share a radio are dropped together.
    """

    target_db: Annotated[float, Field(ge=-200, le=200)] = -20.0

    def invite(self, round: Round) -> Clients:
        if round.power_mw is None:
            raise InputError("training.scheduler: `error-target` needs uplink.power_dbm, and no uplink.alpha")
        clients, tried = np.flatnonzero(round.gains), []
        if not len(clients):  # none was heard
            return clients
        while len(clients):
            radios, first, place = np.unique(round.radios[clients], return_index=True, return_inverse=True)
            sizes = round.sizes[clients]
            totals = np.bincount(place, sizes)
            # A radio sends the weighted mean of its clients' updates. Each of those has the energy 1.
            energy = np.bincount(place, (sizes / totals[place]) ** 2)
            channel, weights = round.channel[:, clients[first]], totals / totals.sum()
            beam, powers = uplink_beam("unbiased", channel, weights, round.power_mw / energy, round.rng)
            powers = powers * energy
            arrivals = powers * abs(beam_gains(beam, channel)) ** 2
            tried.append((to_db(float(np.mean(round.noise_mw / arrivals.sum(1)))), clients))
            if tried[-1][0] <= self.target_db:
                break
            bounding = powers.mean(0) >= AT_LIMIT * powers.mean(0).max()
            worst = (bounding * weights**2 * energy / round.gains[clients[first]]).argmax()
            clients = clients[round.radios[clients] != radios[worst]]
        error_db, clients = min(tried, key=lambda each: each[0])
        round.log(planned_nmse_db=error_db)
        return clients
