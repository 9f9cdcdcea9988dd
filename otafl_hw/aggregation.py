"""The link that users get: rounds on the air, with the codecs around each sum."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fl import state
from fl.codecs.clients import Encoders, Terms
from fl.codecs.server import Coding, Decoded
from fl.logs import Log, bytes_of, over_clients, with_logged
from otafl_hw.parts import Parts, as_input_errors
from phy.errors import InputError
from phy.link.air_link import AirLink, Observer, Payload
from phy.link.arguments import as_mask, as_named, as_values, as_weights
from phy.link.metrics import Aggregate, Sum, Truth
from phy.link.round import LinkSettings
from phy.seams.phy import Phy
from phy.streams import stream
from phy.waveform.framed import FramedPhy

SAMPLED_VALUES = 500
_STATE = "state/"
_FIRST_CODEC = ("codec 0", "")


class Link(AirLink):
    """An open link, from `open_link`: it carries models down, and sums updates over the air."""

    def __init__(
        self,
        phy: Phy,
        parts: Parts,
        settings: LinkSettings,
        facts: dict[str, Any] | None = None,
        observer: Observer | None = None,
        traffic: Callable[[], int] | None = None,
        secret_seed: int | None = None,
    ) -> None:
        """traffic: on radios, the bytes that have gone to and from the clients' hosts so far.

        secret_seed: as for `open_link`.
        """
        if parts.codecs and not settings.uplink.payload:  # what a codec gives need not fit a model
            settings = replace(settings, uplink=settings.uplink.model_copy(update={"payload": "differences"}))
        super().__init__(phy, parts.scheme, parts.downlink, settings, observer)
        self.parts, self.codecs = parts, parts.codecs
        self.shapes: Sequence[tuple[int, ...]] | None = None
        """Of the model's tensors, for the codecs. By default an update is one vector."""
        self._secret_seed = secret_seed
        self._coding = Coding(self.codecs, [Encoders(self.groups[0], self.codecs, secret_seed)])
        self._facts, self._traffic, self._traffic_before = facts or {}, traffic, 0
        self._sample: dict[str, list[float]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def exact(self) -> bool:
        """Whether a sum is the mean itself."""
        return self.scheme.exact and not self.scheme.encodes

    @property
    def conceals(self) -> bool:
        return any(codec.conceals for codec in self.codecs)

    @property
    def sends_models(self) -> bool:
        """Whether the copies of the round's first broadcast go back up, with the updates on top."""
        return self._sends_models()

    def forfeit_round(self) -> None:
        """Tell the codecs of a round that left no record, and in which any client may have sent."""
        self._coding.expect(np.ones(self.phy.size.clients, bool))

    def load(self, rows: Tensor, senders: np.ndarray, trained: np.ndarray, plain: str = "") -> Payload:
        if plain and self.conceals:
            raise InputError(
                f"uplink.codecs: the further sum {plain!r} would go round the codec that conceals the updates"
            )
        return super().load(rows, senders, trained, plain)

    def close(self) -> None:
        """Release the radios. The end of a `with` block does so too."""
        self.phy.close()

    def describe(self) -> dict[str, Any]:
        return self._facts | self.phy.describe()

    def diagnostics(self) -> dict[str, Any]:
        """On a sample-level backend: spectra, channels, radios, and some values sent and received."""
        signals = self.phy.diagnostics()
        return signals and signals | self._sample

    def end_round(self) -> None:
        super().end_round()
        self._traffic_before = self._traffic() if self._traffic else 0

    def bill(self) -> dict[str, Any]:
        carried = self._traffic() - self._traffic_before if self._traffic else None
        return super().bill() | {"client_network_bytes": carried}

    def separate(self) -> None:
        super().separate()
        encoders = [Encoders(each, deepcopy(self.codecs), self._secret_seed) for each in self.groups]
        self._coding = Coding(self.codecs, encoders)

    def collect(self, name: str, rows: Any, weights: Any = None) -> tuple[Tensor, np.ndarray]:
        """The weighted mean of rows [clients, n] that are no update, and the indices of those who are in it.

        It skips the codecs, and has senders of its own. The round goes on, and its error is logged.
        """
        values, sizes = self._rows(rows, name), as_weights(weights, self.phy.size.clients)
        summed, errors = self.sum(self.load(values, sizes > 0, sizes > 0, name), sizes)
        if (level := errors["senders_nmse_db"]) is not None:
            self.now.costs.logged.append({f"{name}_nmse_db": level})
        return summed.estimate, np.flatnonzero(summed.transmitted)

    def aggregate(
        self,
        updates: Any,
        weights: Any = None,
        *,
        last: bool = True,
        beside: Mapping[str, Any] | None = None,
        trained: np.ndarray | None = None,
    ) -> Aggregate:
        """The weighted mean of updates [clients, d], each a trained model less that client's copy.

        last: end the round. beside: further [clients, n] by name, which skip the codecs. Each is a sum of its own,
        over the same clients. trained: [clients] bool, whose rows are real; by default those that were `reached`.
        """
        count, rows = self.phy.size.clients, self._rows(updates, "updates")
        others = {name: self._rows(each, name) for name, each in as_named(beside or {}, count).items()}
        given = None if weights is None else as_weights(weights, count)
        now = self.now
        sizes, known = (
            now.weights if given is None else given,
            now.reached.copy() if trained is None else as_mask(trained, "trained", count),
        )
        slot, serial = now.count("aggregation")
        streams = partial(stream, self.settings.seed)
        terms = Terms(now.index, slot, sizes, self.shapes or [rows.shape[1:]], streams, serial)
        try:
            with as_input_errors():
                plain = {
                    name: partial(self.sum, self.load(values, (sizes > 0) & known, known, name), sizes)
                    for name, values in others.items()
                }
                decoded, sums = self._together(self._coding.begin(self, terms, rows, sizes, known), plain)
                self._check_interval()
                result = self._result(decoded, sums, Truth(rows, known), sizes, updates)
                self._coding.settle(decoded)
            return result
        finally:
            if last:
                self.end_round()

    def state_dict(self) -> dict[str, Tensor]:
        with as_input_errors():
            packed = state.pack(self._states())
        return super().state_dict() | {_STATE + name: value for name, value in packed.items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Go on from a `state_dict`. The privacy that this link has spent stays spent."""
        ours = {
            name.removeprefix(_STATE): value for name, value in tensors.items() if name.startswith(_STATE)
        }
        super().load_state_dict(
            {name: value for name, value in tensors.items() if not name.startswith(_STATE)}
        )
        self._restore(state.maximum(self.spent(), state.unpack(ours)))

    def spent(self) -> state.States:
        """The privacy spent so far: the server's states of the codec that conceals, which is always the first."""
        if not self.conceals:
            return {}
        return {_FIRST_CODEC: getattr(self.codecs[0], "state", {})} | self._coding.first_at_server()

    def add_spent(self, spent: state.States) -> None:
        """Also count what another link has `spent` on the same clients."""
        self._restore(state.maximum(self._states(), spent))

    def reset_codecs(self) -> None:
        """Drop the codecs' states, which do not fit updates of other shapes. Spent privacy is kept."""
        self._coding.restore(self.spent())

    def _states(self) -> state.States:
        return self._coding.states() | {(name, ""): part.state for name, part in self._stateful().items()}

    def _restore(self, states: state.States) -> None:
        self._coding.restore(states)
        for name, part in self._stateful().items():
            part.state.clear()
            part.state.update(states.get((name, ""), {}))

    def _check_interval(self) -> None:
        """A round must end before the next begins. Past round 1, where a retry may be the cause, it is only noted.

        A link without clocks takes its airtime, and on frames the wait for its last result.
        """
        if not (interval_s := self.settings.round_interval_s):
            return
        costs = self.now.costs.metrics()
        wait_s = self.phy.timing.round_trip_s if isinstance(self.phy, FramedPhy) else 0
        if (took_s := costs["link_time_s"] or costs["airtime_s"] + wait_s) <= interval_s:
            return
        if self.now.index == 1:
            raise InputError(
                f"channel.round_interval_s: the link takes {took_s:.3g} s for a round, so the next cannot begin "
                f"after {interval_s:g} s; raise it, with room for retries"
            )
        self.now.costs.note("the link took longer than channel.round_interval_s")

    def _rows(self, given: Any, name: str) -> Tensor:
        return as_values(given, name, self.phy.size.clients, self.settings.device)

    def _stateful(self) -> dict[str, Any]:
        """The parts that have a `state` of their own. A codec's are those of its clients and its server."""
        return {role: part for role, part in self.parts.by_role().items() if hasattr(part, "state")}

    def _together(
        self, stages: Callable[[], Decoded], plain: Mapping[str, Callable[[], tuple[Sum, Any]]]
    ) -> tuple[Decoded, dict[str, tuple[Sum, Any]]]:
        """All sums over the same clients: one that holds a client who has since been lost is done again."""

        def stale(summed: Sum) -> bool:
            return bool(summed.due[~self.able()].any())

        sums: dict[str, tuple[Sum, Any]] = {}
        decoded = None
        while True:
            if name := next((name for name in plain if name not in sums or stale(sums[name][0])), None):
                sums[name] = plain[name]()
            elif decoded is None or stale(decoded.sums[0][0]):
                decoded = stages()
            else:
                return decoded, sums

    def _result(
        self, decoded: Decoded, sums: dict[str, tuple[Sum, Any]], truth: Truth, sizes: np.ndarray, like: Any
    ) -> Aggregate:
        (first, errors), estimate, heard = decoded.sums[0], decoded.estimate, decoded.heard
        errors = {key: _worst([each[key] for _, each in decoded.sums]) for key in errors}
        estimated_db = _worst([summed.figures["estimated_nmse_db"] for summed, _ in decoded.sums])
        update_db = truth.nmse_db(estimate, first.intended) if self.codecs else errors["uplink_nmse_db"]
        status = [
            self.now.status(client, weight, heard[client]) for client, weight in enumerate(first.intended)
        ]
        metrics: dict[str, Any] = {
            **errors,
            "update_nmse_db": update_db,
            **first.figures,
            "estimated_nmse_db": estimated_db,
            "client_status": status,
            **self.bill(),
        }
        for name, (_, each) in sums.items():
            if f"{name}_nmse_db" in metrics:
                raise InputError(
                    f"a further sum cannot be named {name!r}: {name}_nmse_db is the link's own metric"
                )
            metrics[f"{name}_nmse_db"] = each["senders_nmse_db"]
        reported, on_air = self._coding.logged(), Log()
        metrics["side_channel_bytes"] += bytes_of(reported)
        for values in self.now.costs.logged:
            on_air(**values)
        target, step = truth.mean(first.intended * heard), max(1, len(estimate) // SAMPLED_VALUES)
        if truth.seen:
            self._sample = {"sent": target[::step].tolist(), "received": estimate[::step].tolist()}
        device = like.device if isinstance(like, Tensor) else torch.device(self.settings.device)
        return Aggregate(
            estimate.to(device),
            target.to(device),
            first.gains,
            status,
            None if self.codecs else first.predicted_error,
            with_logged(metrics, decoded.log.means(), over_clients(reported, sizes), on_air.means()),
            {name: summed.estimate.to(device) for name, (summed, _) in sums.items()},
        )


def _worst(levels_db: list[Any]) -> float | None:
    """Of a codec's stages. It is unknown if any is."""
    return None if None in levels_db else max(levels_db)
