"""The server's side of the downlink: whole vectors or the model's changes, and how good the copies are."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fl.vectors import Rows
from otafl_hw.build.parts import Parts
from otafl_hw.round.aggregation import Broadcast
from otafl_hw.round.cohort import Cohort
from otafl_hw.round.pool import ClientPool, give
from otafl_hw.storage.tensors import Tensors
from phy.link.delivery import deliver_copies
from phy.link.metrics import energy
from phy.link.round import AirRound
from phy.seams.air import client_name
from phy.units import ratio_db


@dataclass
class ModelChanges:
    """The last model that was broadcast, under `downlink.full_model_every`, so that the next can go as a change."""

    last: Broadcast | None = None
    held_by: np.ndarray = field(default_factory=lambda: np.zeros((), bool))
    """Which clients hold a copy of the last model: [clients] bool."""

    def state_dict(self, clients: ClientPool) -> Tensors:
        """The last model and its copies, for a checkpoint.

        Empty for edge clients, who keep their copies in memory alone. A resumed run sends them a whole model.
        """
        if not (self.last and clients.in_process and (rows := clients.rows(self.last.copies))):
            return {}
        figures = {"mse": torch.tensor(self.last.mse), "reached": torch.tensor(self.held_by)}
        return {"model": self.last.values, "copies": rows.among(np.arange(len(self.held_by))), **figures}

    def load_state_dict(self, tensors: Tensors, clients: ClientPool, device: str) -> None:
        self.last = None
        if "copies" in tensors:
            rows, self.held_by = tensors["copies"].to(device), tensors["reached"].numpy(force=True).copy()
            copies = give(clients, np.arange(len(rows)), rows)
            self.last = Broadcast(tensors["model"].to(device), copies, tensors["mse"].numpy(force=True))


def send_down(
    cohort: Cohort,
    clients: ClientPool,
    parts: Parts,
    values: Tensor,
    changes: ModelChanges | None,
    senders: np.ndarray | bool = False,
) -> Broadcast:
    """Broadcast values [n] to the round's clients, and note who was reached. Those on one radio get one copy.

    changes: given if the values are the model. senders: [clients] bool, who must answer them. An exact downlink
    reaches these even if they began the round with no weight.
    """
    air, invited = cohort.air, cohort.weights > 0
    if air.needs_plan(parts.scheme):
        air.plan_jointly(cohort.call_on(invited), len(values), float(energy(values)))
    if parts.downlink.exact:
        air.costs.ideal_symbols += -(-len(values) // 2)
        # A user's loop may yet give a weight to a client that sits out, whose whole model must then go up.
        receivers = np.flatnonzero(invited | senders | air.settings.sends_models(parts.scheme))
        return Broadcast(values, give(clients, receivers, values), None)
    if air.settings.downlink.full_model_every == 1:
        changes = None
    listening = (invited | (changes is not None)) & cohort.planned & cohort.reached
    base = _base(air, changes, values, listening) if changes else None
    listen = partial(clients.listen, parts.downlink, base.copies if base else None)
    payload = values - base.values if base else values
    listeners = deliver_copies(air, parts.downlink, payload, cohort.call_on(listening), listen)
    cohort.keep_only(listening)
    copies, mse = listeners.copies(np.flatnonzero(cohort.reached))
    if base and base.mse is not None:  # the errors pile up
        mse += np.where(cohort.reached, base.mse, 0)
    sent = Broadcast(values, copies, mse)
    if changes:
        changes.last, changes.held_by = sent, cohort.reached
    if rows := clients.rows(copies):
        _measure(cohort, values, rows)
    return sent


def _base(air: AirRound, changes: ModelChanges, values: Tensor, listening: np.ndarray) -> Broadcast | None:
    """The earlier broadcast that this model goes on top of. None if it must go whole."""
    last = changes.last
    must_go_whole = (air.index - 1) % air.settings.downlink.full_model_every == 0
    if last is None or must_go_whole or last.values.shape != values.shape:
        return None
    if not changes.held_by[listening].all():
        air.costs.note("the downlink sent the whole model, since a client lacks the last one")
        return None
    return last


def _measure(cohort: Cohort, values: Tensor, copies: Rows) -> None:
    """Report the worst copy's true error."""
    errors = {client: float(energy(copies[client] - values)) for client in copies.clients.tolist()}
    worst = max(errors, key=errors.__getitem__)
    nmse_db = ratio_db(errors[worst], float(energy(values)))
    cohort.air.costs.measure("downlink_nmse_db", nmse_db)
    if nmse_db > 0:
        radio = client_name(cohort.radios.of_client[worst])
        cohort.air.costs.note(f"the copy of the model at {radio} is more noise than model")
