"""The downlink's side of a round: whole models or their differences, and how good the copies are."""

import numpy as np
import torch
from torch import Tensor

from phy.link.delivery import Listen, Listeners, deliver_copies
from phy.link.metrics import energy, is_seen
from phy.link.round import Round
from phy.schemes.downlink import Downlink
from phy.seams.air import client_name
from phy.units import ratio_db


class Broadcaster:
    def __init__(self, downlink: Downlink, listen: Listen = Listeners) -> None:
        self.downlink, self._listen = downlink, listen
        self.held: dict[str, Tensor] = {}
        """The last model and its copies, where differences build on them."""

    def send(self, now: Round, values: Tensor, is_model: bool) -> tuple[Tensor, np.ndarray | None]:
        """The copies [clients, d] and their predicted errors. Updates who has been reached.

        is_model: the round's first broadcast, which may go as a difference from the last round's.
        """
        if self.downlink.exact:
            return values.expand(len(now.weights), -1), None
        every, held = now.settings.downlink.full_model_every if is_model else 1, self.held
        listening = ((now.weights > 0) | (every > 1)) & now.planned & now.reached
        differences = bool(held) and (now.index - 1) % every != 0 and held["model"].shape == values.shape
        if differences and not held["reached"].cpu().numpy()[listening].all():
            now.costs.note("the downlink sent the whole model, since a client lacks the last one")
            differences = False
        payload, base = (values - held["model"], held["copies"]) if differences else (values, None)
        copies, mse = deliver_copies(
            now, self.downlink, payload, np.flatnonzero(listening), self._listen, base
        )
        if differences:  # the errors pile up
            mse += np.where(now.reached, held["mse"].cpu().numpy(), 0)
        if every > 1:
            figures = {"mse": torch.tensor(mse), "reached": torch.tensor(now.reached)}
            self.held = {"model": values, "copies": copies.clone(), **figures}
        if is_seen(copies):
            _judge(now, values, copies)
        return copies, mse


def _judge(now: Round, values: Tensor, copies: Tensor) -> None:
    errors = {int(client): float(energy(copies[client] - values)) for client in np.flatnonzero(now.reached)}
    worst = max(errors, key=errors.__getitem__)
    nmse_db = ratio_db(errors[worst], float(energy(values)))
    now.costs.measure("downlink_nmse_db", nmse_db)
    if nmse_db > 0:
        now.costs.note(f"the copy of the model at {client_name(worst)} is more noise than model")
