"""Rounds on the air, each with any number of broadcasts and sums."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from phy.errors import InputError, LinkError
from phy.link.arguments import as_values, as_weights
from phy.link.broadcasts import Broadcaster
from phy.link.burst_length import BurstLengthControl
from phy.link.delivery import deliver_sum
from phy.link.metrics import Broadcast, Sum, Truth, summarise
from phy.link.reassembly import Reassembly
from phy.link.round import Key, LinkSettings, Round
from phy.link.senders import SERVER, Group, Groups, Transmitters, at_server
from phy.schemes.base import Scheme
from phy.schemes.downlink import Downlink
from phy.schemes.mmse import Mmse
from phy.seams.air import client_name
from phy.seams.phy import Phy, Transmission

DROWNED_DB = 10
"""Above this predicted NMSE, the round's notes name the weakest client."""


@dataclass(frozen=True)
class Payload:
    """What the clients hold ready for one sum."""

    key: Key
    transmitters: Transmitters
    truth: Truth
    plain: bool
    """It is no update, and goes as it is."""
    broadcast: Broadcast | None


class Observer(Protocol):
    """Hears of the sums of updates, to record them."""

    def accepted(self, index: int, bursts: list[Transmission]) -> None: ...

    def summed(self, payload: Payload, received: Reassembly, summed: Sum) -> None: ...

    def end_round(self) -> None: ...


class AirLink:
    def __init__(
        self,
        phy: Phy,
        scheme: Scheme,
        downlink: Downlink,
        settings: LinkSettings,
        observer: Observer | None = None,
    ) -> None:
        self.phy, self.scheme, self.downlink, self.settings = phy, scheme, downlink, settings
        self.hidden = False
        """Whether the server side is kept from the clients' symbols."""
        self.groups, self._at_clients = [np.arange(phy.size.clients)], [scheme]
        self._observer, self._broadcaster = observer, Broadcaster(downlink)
        self._now: Round | None = None
        self._index, self._open = 0, False
        self._model: Broadcast | None = None
        self._loaded, self._pacing = False, BurstLengthControl(phy)

    @property
    def now(self) -> Round:
        """The round in progress. Calls without `start_round` begin the next one themselves."""
        if not self._open:
            self.start_round(self._index + 1)
        assert self._now is not None
        return self._now

    def separate(self) -> None:
        """Make each client a group of its own, with its own copy of each part, as on its own host."""
        self.groups = np.split(np.arange(self.phy.size.clients), self.phy.size.clients)
        self._at_clients = [copy.deepcopy(self.scheme) for _ in self.groups]

    def start_round(self, index: int, weights: Any = None) -> None:
        """Key the round's randomness. weights: [clients], in any unit; 0 for those who sit it out.

        The latest round's index keeps its fading, with fresh noise. If that round has not ended, it goes on.
        """
        given, last = as_weights(weights, self.phy.size.clients), self._now
        if last and last.index == index and self._open:
            last.weights = last.weights if weights is None else given
            return
        self.end_round()
        self._now = Round(self.phy, self.settings, index, given, self._pacing)
        self._index, self._open, self._loaded = index, True, False
        self._pacing.relax()
        if last and last.index == index:
            self._now.before = last.before + last.counts
            self.phy.recover()
        else:
            self.phy.start_round(index)

    def end_round(self) -> None:
        self._open, self._model = False, None
        if self._observer:
            self._observer.end_round()

    def reached(self) -> np.ndarray:
        """[clients] bool: who holds a usable copy of the model, and is expected to train."""
        return self._now.reached.copy() if self._now else np.ones(self.phy.size.clients, bool)

    def able(self) -> np.ndarray:
        """[clients] bool: who could send now."""
        return self.now.able

    def sound(self, index: int, like: Tensor) -> tuple[np.ndarray, float, float | None]:
        """Round `index`'s uplink [subbands, clients, antennas], from pilots that are billed, and a subcarrier's
        noise and power limit in mW. A fixed alpha has no limit.

        like: [d], a payload whose length and level the pilots are to suit.
        """
        self.start_round(index)
        return self.now.sound(len(like), float(like.square().sum()))

    def broadcast(self, model: Any) -> Tensor:
        """[d] -> [clients, d], as each client received it. Rows of clients not `reached` are zero."""
        values = as_values(model, "model", None, self.settings.device).clone()
        now = self.now
        first = self._model is None and not self._loaded
        self._plan(np.flatnonzero(now.weights), at_server(values), SERVER)
        copies, mse = self._broadcaster.send(now, values, first)
        kept = first and self._sends_models()
        if first:
            self._model = Broadcast(values, copies, mse) if kept else Broadcast(Tensor(), None, mse)
        device = model.device if isinstance(model, Tensor) else values.device
        return copies.to(device, copy=kept or mse is None)  # the caller may train in place

    def load(self, rows: Tensor, senders: np.ndarray, trained: np.ndarray, plain: str = "") -> Payload:
        """Hand the clients their rows [clients, d]. senders and trained: [clients] bool, who is to send, and whose
        rows are known. plain: the name of values that are no update, which the scheme does not encode."""
        now, model = self.now, None if plain or self._loaded else self._model
        self._loaded |= not plain
        copies = carried = None
        if model and model.copies is not None:
            if model.copies.shape != rows.shape:
                raise InputError(
                    f"updates: {rows.shape[1]} entries, but the model had {len(model.model)}; "
                    "set uplink.payload: differences"
                )
            copies, carried = model.copies, model.model
        transmitters = self._hold(rows, copies, senders, bool(plain))
        return Payload(
            now.key("uplink", plain), transmitters, Truth(rows, trained, carried), bool(plain), model
        )

    def sum(self, payload: Payload, weights: np.ndarray) -> tuple[Sum, dict[str, float | None]]:
        """The weighted mean of a payload, and its errors against the truth. weights: of all who were scheduled."""
        now, observer = self.now, None if payload.plain else self._observer
        if (willing := np.flatnonzero(weights * now.reached)).size:
            self._plan(willing, payload.transmitters, willing)
        if not (sending := weights * now.reached * now.planned).any():
            raise LinkError("none of the clients with a weight holds a copy of the model")
        scheme = self.scheme
        if payload.plain and not (scheme.linear or scheme.oracle):
            now.costs.note("values that are no update went by `mmse`, since the scheme is not linear")
            scheme = Mmse()
        accepted = observer.accepted if observer else lambda index, bursts: None
        received = deliver_sum(now, scheme, payload.key, payload.transmitters, sending, accepted)
        summed = conclude(None if payload.plain else scheme, payload, received, weights, self.settings)
        errors = payload.truth.figures(summed)
        if received.strength is not None and (errors["predicted_nmse_db"] or 0) > DROWNED_DB:
            weakest = client_name(received.order.senders[received.strength.argmin()])
            now.costs.note(f"the error is far above the signal; the weakest client is {weakest}")
        if observer:
            observer.summed(payload, received, summed)
        return summed, errors

    def bill(self) -> dict[str, Any]:
        """The figures that belong to the round so far, and to no single sum."""
        mse = self._model.mse if self._model else None
        noise = None if mse is None or not np.isfinite(mse).all() else mse.tolist()
        figures = {"downlink_nmse_db": None, "downlink_noise": noise, "attempts": self.now.attempts}
        return figures | self.now.costs.metrics()

    def state_dict(self) -> dict[str, Tensor]:
        return {"round": torch.tensor(self._index), **self._pacing.state_dict(), **self._broadcaster.held}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._now, self._index, self._open = None, int(state["round"]), False
        held = self._pacing.take_state(state)
        self._broadcaster.held = {
            name: value.to(self.settings.device) for name, value in held.items() if name != "round"
        }

    def _hold(self, rows: Tensor, copies: Tensor | None, senders: np.ndarray, plain: bool) -> Transmitters:
        """What the clients put on air: their rows, on top of any copies."""
        values, groups = rows if copies is None else copies + rows, []
        for members, scheme in zip(self.groups, self._at_clients, strict=True):
            own = values[members[0] : members[-1] + 1]
            groups.append(Group(members, own if plain else encoded(scheme, own, senders[members])))
        if len({group.length for group in groups}) > 1:
            raise InputError("the scheme's `encode` gave the clients rows of different lengths")
        return Groups(groups, self.hidden and not self.scheme.oracle)

    def _sends_models(self) -> bool:
        slides = self.scheme.steers and self.settings.beams.design != "unbiased"
        return (self.settings.uplink.payload or ("models" if slides else "differences")) == "models"

    def _plan(self, clients: np.ndarray, transmitters: Transmitters, senders: np.ndarray) -> None:
        """The round's first payload fixes its joint design, by the mean energy that `senders` report."""
        if self.settings.beams.design == "joint" and self.scheme.steers and self.now.plan is None:
            self.now.plan_jointly(clients, transmitters.length, transmitters.energy(senders) / len(senders))


def encoded(scheme: Scheme, rows: Tensor, sending: np.ndarray) -> Tensor:
    """What a group's clients put on air. Only a scheme with an `encode` of its own costs a copy."""
    if not scheme.encodes:
        return rows
    own = rows * torch.from_numpy(sending).to(rows)[:, None]
    return as_values(scheme.encode(own), "the result of the scheme's `encode`", len(rows), str(rows.device))


def conclude(
    scheme: Scheme | None, payload: Payload, received: Reassembly, weights: np.ndarray, settings: LinkSettings
) -> Sum:
    """From the received values to the sum. scheme: whose `decode` they go through, if any."""
    values, model = received.values(0), payload.broadcast
    estimate = scheme.decode(values.clone()) if scheme else values
    if not isinstance(estimate, Tensor) or estimate.shape != payload.truth.rows.shape[1:]:
        raise InputError(
            f"the scheme's `decode` must return a tensor of {payload.truth.rows.shape[1]} values"
        )
    if not estimate.isfinite().all():
        raise InputError("the scheme's `decode` returned NaN or infinite values")
    changed = not torch.equal(estimate, values)
    estimate = estimate.to(values) - (model.model if model and model.copies is not None else 0)
    summed = summarise(received, estimate, weights / weights.sum(), model, settings.beams)
    if changed:  # the receiver's errors are in other units than the estimate
        return replace(summed, predicted_error=None, figures=summed.figures | {"estimated_nmse_db": None})
    return summed
