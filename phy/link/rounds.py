"""The over-the-air link that a training loop uses: broadcast a model, aggregate the updates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from phy.beams import Beams
from phy.errors import InputError, LinkError
from phy.link.arguments import as_values, as_weights
from phy.link.metrics import Aggregate, Broadcast, summarise
from phy.link.packing import pack
from phy.link.segmentation import Delivery, Handling, deliver, with_retries
from phy.schemes.aligned import Aligned
from phy.schemes.base import Scheme
from phy.schemes.multicast import multicast, plan_jointly
from phy.schemes.transfer import LinkContext, Power, RoundCosts, Transfer
from phy.seams.air import client_name
from phy.seams.phy import Phy
from phy.settings import BeamSettings, Direction, DownlinkSettings, Faults, UplinkSettings
from phy.streams import stream
from phy.units import from_db

SAMPLED_VALUES = 500

Observer = Callable[[Tensor, Broadcast | None, Delivery, Aggregate], None]
"""Called after each aggregation with the updates, the copies if they were sent with them, and the results."""


@dataclass(frozen=True)
class LinkSettings:
    seed: int
    uplink: UplinkSettings
    downlink: DownlinkSettings
    beams: BeamSettings
    faults: Faults
    device: str = "cpu"


@dataclass
class _Round:
    index: int
    weights: np.ndarray
    ledger: RoundCosts
    absent: dict[str, str] = field(default_factory=dict)
    broadcast: Broadcast | None = None
    plan: Beams | None = None
    aggregated: bool = False


class Link:
    def __init__(
        self,
        phy: Phy,
        scheme: Scheme,
        settings: LinkSettings,
        facts: dict[str, Any],
        observer: Observer | None = None,
    ) -> None:
        self.phy, self.scheme, self.settings, self._observer = phy, scheme, settings, observer
        self._facts = facts
        self._round: _Round | None = None
        self._index = 0
        self._sample: dict[str, list[float]] = {}
        self._held: dict[str, Tensor] = {}  # what downlink differences build on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.phy.close()

    def describe(self) -> dict[str, Any]:
        return self._facts | self.phy.describe()

    def diagnostics(self) -> dict[str, Any]:
        """On a sample-level backend: spectra, channels, radios, and some values sent and received."""
        signals = self.phy.diagnostics()
        return signals and signals | self._sample

    def state_dict(self) -> dict[str, Tensor]:
        return {"round": torch.tensor(self._index), **self._held}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._round, self._index = None, int(state["round"])
        self._held = {
            name: value.to(self.settings.device) for name, value in state.items() if name != "round"
        }

    def start_round(self, index: int, weights: Any = None) -> None:
        """Key the round's randomness. weights: [clients], in any unit; 0 for those who sit it out."""
        clients = self.phy.size.clients
        self._round = _Round(index, as_weights(weights, clients), RoundCosts(np.zeros(clients)))
        self._index = index
        self.phy.start_round(index)

    def reached(self) -> np.ndarray:
        """[clients] bool: who holds a usable copy of the model, and is expected to train."""
        if self._round is None or self._round.broadcast is None:
            return np.ones(self.phy.size.clients, bool)
        return self._round.broadcast.reached

    def broadcast(self, model: Any) -> Tensor:
        """[d] -> [clients, d], as each client received it. Rows of clients not `reached` are zero."""
        values = as_values(model, "model", None, self.settings.device).clone()
        now = self._current(lambda now: now.aggregated or now.broadcast is not None)
        count = self.phy.size.clients
        if self.settings.downlink.scheme == "ideal":
            now.broadcast = Broadcast(values, values.expand(count, -1), np.ones(count, bool))
        else:
            now.broadcast = self._multicast(now, values)
        device = model.device if isinstance(model, Tensor) else values.device
        return now.broadcast.copies.to(device, copy=True)  # the caller may train in place

    def aggregate(self, updates: Any, weights: Any = None) -> Aggregate:
        """updates: [clients, d], each a trained model less that client's copy. Returns their weighted mean."""
        count = self.phy.size.clients
        values = as_values(updates, "updates", count, self.settings.device)
        given = None if weights is None else as_weights(weights, count)
        now = self._current(lambda now: now.aggregated)
        intended = now.weights if given is None else given
        model, payload = None, values
        if now.broadcast and self._sends_models():
            if now.broadcast.copies.shape != values.shape:
                raise InputError(
                    f"updates: {values.shape[1]} entries, but the model had {len(now.broadcast.model)}"
                )
            model, payload = now.broadcast.model, now.broadcast.copies + values
        now.aggregated = True
        willing = (intended > 0) & self.reached()
        if now.broadcast is None and willing.any():
            willing &= self._plan(now, np.flatnonzero(willing), payload.square().mean(0).sqrt())
        if not willing.any():
            raise LinkError("none of the clients with a weight holds a copy of the model")
        if isinstance(self.scheme, Aligned):
            self.scheme.design, self.scheme.plan = self.settings.beams.design, now.plan

        def attempt(clients: np.ndarray) -> Delivery:
            encoded = self.scheme.encode(payload if len(clients) == count else payload[clients])
            route, handling = self._route(now, "uplink", encoded.shape[1]), self._handling(now, "uplink")
            shares = intended[clients] / intended[clients].sum()
            return deliver(route, handling, clients, shares, encoded, lambda piece: [self.scheme.send(piece)])

        delivery, senders, attempts = self._persevere(now, np.flatnonzero(willing), attempt)
        estimate = self.scheme.decode(delivery.values[0])
        if estimate.shape != values.shape[1:]:
            raise InputError(
                f"the scheme decoded {list(estimate.shape)} values from updates of {values.shape[1]}"
            )
        estimate = estimate if model is None else estimate - model
        status = [
            self._status(now, client, intended[client], bool(willing[client])) for client in range(count)
        ]
        result = summarise(
            estimate.to(updates.device) if isinstance(updates, Tensor) else estimate,
            values, intended, senders, status, delivery, now.broadcast, now.ledger, attempts,
            self.settings.beams, model is not None,
        )  # fmt: skip
        step = max(1, len(estimate) // SAMPLED_VALUES)
        self._sample = {"sent": result.target[::step].tolist(), "received": result.estimate[::step].tolist()}
        if self._observer:
            self._observer(values, None if model is None else now.broadcast, delivery, result)
        return result

    def _current(self, spent: Callable[[_Round], bool]) -> _Round:
        """The round in progress. Calls without `start_round` advance it themselves."""
        if self._round is None or spent(self._round):
            self.start_round(self._index + 1)
        assert self._round is not None
        return self._round

    def _sends_models(self) -> bool:
        slides = isinstance(self.scheme, Aligned) and self.settings.beams.design != "unbiased"
        return (self.settings.uplink.payload or ("models" if slides else "differences")) == "models"

    def _multicast(self, now: _Round, model: Tensor) -> Broadcast:
        count, every = self.phy.size.clients, self.settings.downlink.full_model_every
        listening = (now.weights > 0) | (every > 1)
        listening &= self._plan(now, np.flatnonzero(now.weights), model)
        held = self._held
        differences = bool(held) and (now.index - 1) % every != 0 and held["model"].shape == model.shape
        if differences and not held["reached"].cpu().numpy()[listening].all():
            now.ledger.note("the downlink sent the whole model, since a client lacks the last one")
            differences = False
        payload = model - held["model"] if differences else model

        def attempt(clients: np.ndarray) -> Delivery:
            weights = np.where(now.weights > 0, now.weights, now.weights.mean())[clients]
            return deliver(
                self._route(now, "downlink", len(model)), self._handling(now, "downlink"), clients, weights,
                payload[None], lambda piece: multicast(piece, self.settings.beams.design, now.plan),
            )  # fmt: skip

        delivery, clients, _ = self._persevere(now, np.flatnonzero(listening), attempt)
        copies, reached, mse = model.new_zeros(count, len(model)), np.zeros(count, bool), np.zeros(count)
        copies[clients] = delivery.values + held["copies"][clients] if differences else delivery.values
        reached[clients], mse[clients] = True, delivery.mse
        if differences:  # the errors pile up
            mse[clients] += held["mse"].cpu().numpy()[clients]
        if every > 1:
            self._held = {
                "model": model,
                "copies": copies,
                "mse": torch.from_numpy(mse),
                "reached": torch.from_numpy(reached),
            }
        return Broadcast(model, copies, reached, mse)

    def _plan(self, now: _Round, clients: np.ndarray, typical: Tensor) -> np.ndarray:
        """Fix the joint design, if there is one, for payloads like `typical`. Returns whom it lets send."""
        if self.settings.beams.design != "joint" or not isinstance(self.scheme, Aligned):
            return np.ones(self.phy.size.clients, bool)
        symbols = pack(typical if typical.any() else torch.ones_like(typical))[None]

        def attempt(clients: np.ndarray) -> Beams:
            weights = np.full(len(clients), 1 / len(clients))
            up = Transfer(
                self._route(now, "uplink", len(typical)), clients, weights, symbols.expand(len(clients), -1)
            )
            down = Transfer(self._route(now, "downlink", len(typical)), clients, weights, symbols)
            return plan_jointly(up, down, self.settings.beams.drift_weight)

        now.plan = self._persevere(now, clients, attempt)[0]
        return now.plan.powers.any(0)

    def _persevere(self, now: _Round, clients: np.ndarray, attempt: Callable[[np.ndarray], Any]) -> Any:
        return with_retries(self.phy, self.settings.faults, now.ledger, clients, now.absent, attempt)

    def _route(self, now: _Round, direction: Direction, reals: int) -> LinkContext:
        up, down = self.settings.uplink, self.settings.downlink
        if direction == "uplink":
            pilot_mw = None if up.pilot_power_dbm is None else from_db(up.pilot_power_dbm)
            power, csi = Power(from_db(up.power_dbm), up.pilot_boost_db, up.alpha, pilot_mw), up.csi
        else:
            power = Power(from_db(down.power_dbm), down.pilot_boost_db)
            csi = down.csi or ("perfect" if up.csi == "perfect" else "mmse")
        band, rng = (
            self.phy.band(direction, -(-reals // 2)),
            stream(self.settings.seed, "scheme", direction, now.index),
        )
        return LinkContext(self.phy, direction, band, power, csi, now.ledger, rng, frozenset(now.absent))

    def _handling(self, now: _Round, direction: Direction) -> Handling:
        settings, uplink = self.settings, direction == "uplink"
        return Handling(
            linear=self.scheme.linear or not uplink,
            sounds=self.scheme.sounds or not uplink,
            scramble=settings.uplink.scramble,
            error_floor_db=settings.faults.error_floor_db,
            keys=lambda purpose: stream(settings.seed, "scrambler", direction, now.index, purpose),
        )

    def _status(self, now: _Round, client: int, weight: float, willing: bool) -> str:
        if client_name(client) in now.absent:
            return f"absent: {now.absent[client_name(client)]}"
        if now.plan is not None and now.weights[client] and not now.plan.powers[:, client].any():
            return "silenced by the joint design"
        if not weight:
            return "not scheduled"
        return "sent" if willing else "had no copy of the model"
