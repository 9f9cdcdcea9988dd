"""Slow clients: a deadline that drops their updates, against asynchronous updates that arrive rounds later.

The server sums what is ready every `deadline_s`, so a round's `elapsed_s` is that plus the link's time. Use the
scheduler and the algorithm together.

Try: otafl sweep stragglers.yaml
"""

from dataclasses import dataclass

import numpy as np

import otafl_hw as ota


@dataclass
class Deadline(ota.Scheduler):
    """Keeps the clock. Of K clients, number k trains for (k + 1) / K of `slowest_s`, times a draw from 0.5 to 1.

    Each radio earns `budget_mw` for the time that passes, and a client that has spent more starts no training.
    """

    deadline_s: float = 1.0
    asynchronous: bool = False
    slowest_s: float = 4.0
    budget_mw: float = 1.0
    reads_updates = False

    def invite(self, round):
        count = len(round.sizes)
        credit_mj = self.state.setdefault("credit_mj", np.zeros(count))
        if last := round.previous:
            credit_mj += self.budget_mw * last["elapsed_s"] - np.array(last["client_energy_mj"])
        left_s = self.state.get("left_s", np.zeros(count))
        starting = (left_s <= 0) & (credit_mj >= 0)
        needed_s = self.slowest_s * np.arange(1, count + 1) / count * round.rng.uniform(0.5, 1, count)
        left_s = np.where(starting, needed_s, left_s)
        self.state["ready"] = ready = (left_s > 0) & (left_s <= self.deadline_s)
        round.charge(compute_s=self.deadline_s)
        if not self.asynchronous:  # late work is thrown away, so it need not be simulated
            return np.flatnonzero(ready)
        self.state["left_s"] = left_s - self.deadline_s
        return np.flatnonzero(starting | ready)

    def select(self, round, trained, updates):
        return trained[self.state["ready"][trained]]


class Pending(ota.Algorithm):
    """A client holds its update until it is asked to send, and then divides it by the root of its age in rounds."""

    def train(self, client):
        if not client.persistent:  # `client.state` would be rolled back in a round without an upload
            super().train(client)
            client.persistent.update(update=client.parameters().detach() - client.start, began=client.round)

    def send(self, update, client):
        age = 1 + client.round - client.persistent.pop("began")
        client.log(age=age)
        return {"update": client.persistent.pop("update") / age**0.5}
