"""One round of a Flower model on the link: the copies go down, and the mean of their changes comes up."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.clients import STATISTICS
from otafl_hw.build.parts import as_input_errors
from otafl_hw.flower.layout import ArrayLayout, Arrays, Part, level, moved, real
from otafl_hw.round.aggregation import Origin
from otafl_hw.round.arguments import as_values, as_weights
from otafl_hw.round.link import Link
from otafl_hw.round.pool import Handle
from otafl_hw.round.server import Aggregate, Round, Updates
from phy.errors import InputError


class Exchange:
    """Carries a Flower model down and its mean change up, in one round.

    Under a codec that conceals the updates, no choice made here depends on a client's values.
    """

    def __init__(self, link: Link, round: Round, layout: ArrayLayout, model: Arrays) -> None:
        """Begin the exchange by broadcasting the model."""
        self._link, self.round, self._layout, self.model = link, round, layout, model
        self._origin, self._sends_models = Origin(), link.settings.sends_models(link.scheme)
        if link.conceals and layout.statistics:
            raise InputError(
                f"uplink.codecs: BatchNorm's statistics, such as {min(layout.statistics)!r}, would reveal what "
                "the codec conceals: use GroupNorm"
            )
        levels = {name: level(model[name]) for name in layout.to_broadcast(model)}
        self._weights, self._apart = layout.divide(levels)
        if link.conceals and self._sends_models:  # the copies go back up, in the codec's one vector
            self._weights, self._apart = layout.weights, Part({})
        self._variances = layout.variances(model)
        self._scaling = self._apart.scaling(levels)
        self._errors = (
            self._broadcast(self._weights.read(model), is_model=True),
            self._broadcast(self._scaling.encode(self._apart.read(model))),
        )

    def copy(self, client: int) -> Arrays:
        """The model as this client received it."""
        weights, apart = (errors[client] for errors in self._errors)
        errors = self._weights.split(weights) | self._apart.split(self._scaling.decode(apart))
        return {**self.model, **self._moved(errors, self.model, self._variances)}

    def mean(self, trained: Mapping[int, Arrays], sizes: np.ndarray) -> tuple[Arrays, dict[str, Any]]:
        """The model plus the air's mean of each client's change to its copy, and the round's figures.

        sizes: [clients], the weights of all who were scheduled. Those who have not `trained` count as lost.
        Arrays that cannot go on the air, such as integers, may be left out: each reply then keeps its own.
        """
        link, layout, model = self._link, self._layout, self.model
        changes = {client: self._changes(client, arrays) for client, arrays in trained.items()}
        self.round.cohort.keep_only(np.isin(np.arange(len(sizes)), list(trained)))
        if link.conceals:
            result = self._aggregate(layout.weights, _rows(layout.weights, changes, len(sizes)), sizes, {})
            mean = self._moved(layout.weights.split(result.estimate), model, set())
            return {**model, **mean}, result.metrics | {"update_nmse_db": None}
        change, metrics = self._sum(changes, sizes)
        like = next(iter(trained.values()))
        variances = layout.variances(*trained.values())
        floating = [name for name in layout.floating if like[name].dtype.kind in "fc"]
        unchanged = {name: model[name].astype(like[name].dtype) for name in floating}
        mean = self._moved({name: change[name] for name in floating if name in change}, like, variances)
        return unchanged | mean, metrics

    def _changes(self, client: int, trained: Arrays) -> Arrays:
        """One client's change to each floating-point array of its copy, as real values. Unchanged ones are left out."""
        link, layout, found = self._link, self._layout, {}
        for name, copy in self.copy(client).items():
            if np.array_equal(trained[name], copy.astype(trained[name].dtype), copy.dtype.kind in "fc"):
                continue
            is_integer = name in layout.integers or trained[name].dtype.kind not in "fc"
            if name in layout.floating and not is_integer:
                change = np.subtract(real(trained[name]), real(copy), dtype=np.float64)
                found[name] = np.asarray(change, np.float32)
            elif link.conceals:
                raise InputError(
                    f"uplink.codecs: client {client} changed the array {name!r}, which cannot go on the air, and so "
                    "would reveal what the codec conceals. Leave it out of the ArrayRecord"
                )
            elif not is_integer:
                raise InputError(
                    f"client {client} changed the array {name!r}, whose infinite, NaN or huge values in the first "
                    "round's model keep it off the air. Start it from finite values"
                )
        return found

    def _sum(self, changes: Mapping[int, Arrays], sizes: np.ndarray) -> tuple[Arrays, dict[str, Any]]:
        """The mean change of each array that a client changed, in its real values, and the round's figures."""
        layout = self._layout
        levels = {
            name: max(level(each[name]) for each in changes.values() if name in each)
            for name in set().union(*changes.values())
        }
        layout.note_changed(levels)
        weights, apart = layout.divide(levels)
        if self._sends_models:  # the updates must fit the copies that go up with them
            weights = layout.part(weights.shapes.keys() & self._weights.shapes.keys())
            apart = layout.part(levels.keys() - weights.shapes.keys())
        if others := [name for name in apart.shapes if name not in layout.statistics]:
            self.round.air.costs.note(
                f"these arrays differ too much in size from the weights, and had scales and a sum of their own, "
                f"which skips the codecs: {', '.join(others)}"
            )
        vector = self._vector(weights)
        shared = {k: {n: each[n] for n in weights.shapes if n in each} for k, each in changes.items()}
        updates = _rows(vector, shared, len(sizes))
        # As strong as the updates, so that a fixed alpha gives both the same power.
        scaling = apart.scaling(levels, float(updates.norm(dim=1).max()) / updates.shape[1] ** 0.5)
        beside = {STATISTICS: scaling.encode(_rows(apart, changes, len(sizes)))} if apart.shapes else {}
        result = self._aggregate(vector, updates, sizes, beside)
        mean = {name: each for name, each in vector.split(result.estimate).items() if name in weights.shapes}
        if beside:
            mean |= apart.split(scaling.decode(result.beside[STATISTICS]))
        return mean, result.metrics

    def _vector(self, weights: Part) -> Part:
        """The layout of the uplink's vector, grown to hold these weights. The codecs are reset if it changes."""
        link, layout = self._link, self._layout
        vector = layout.part([*layout.updated.shapes, *weights.shapes])
        if self._sends_models or not vector.shapes:
            vector = self._weights
        if link.codecs and layout.updated.shapes and vector != layout.updated:
            link.reset_codecs()
            self.round.air.costs.note("the codecs began afresh, since the clients now change other arrays")
        layout.updated = vector
        return vector

    def _moved(self, changes: Arrays, like: Arrays, variances: set[str]) -> dict[str, np.ndarray]:
        """The model's arrays plus these changes, in the types of `like`. A variance that would turn negative stays."""
        found = {name: moved(self.model[name], each, like[name].dtype) for name, each in changes.items()}
        for name in variances & found.keys():
            np.copyto(found[name], self.model[name], where=(found[name] < 0) & (self.model[name] >= 0))
        return found

    def _broadcast(self, values: Tensor, is_model: bool = False) -> Tensor:
        """Broadcast values [n], and return each copy's error, [clients, n].

        Only the error is added to the model, so the link's float32 takes no digits from a wider type.
        """
        if not len(values):
            return torch.empty(self._link.radios.clients, 0)
        sent = self.round.broadcast(as_values(values, "model", None, self._link.settings.device), is_model)
        self._origin = self.round.origin(sent) if is_model else self._origin
        copies = self.round.reveal(sent.copies)
        assert copies is not None
        return (copies - sent.values).cpu()

    def _aggregate(
        self, part: Part, updates: Tensor, sizes: np.ndarray, beside: Mapping[str, Tensor]
    ) -> Aggregate:
        """The round's one aggregation, of updates [clients, values] to the arrays of `part`."""
        round, device = self.round, self._link.settings.device

        def given(rows: Tensor, name: str) -> Handle:
            return round.give(as_values(rows, name, len(sizes), device))

        held = Updates(
            given(updates, "updates"), list(part.shapes.values()), round.cohort.reached, self._origin
        )
        try:
            with as_input_errors():
                others = {name: given(rows, name) for name, rows in beside.items()}
                result = round.aggregate(held, as_weights(sizes, len(sizes)), beside=others)
        finally:
            self._link.end_round()
        return result.to(torch.device("cpu"))


def _rows(part: Part, changes: Mapping[int, Arrays], clients: int) -> Tensor:
    """The clients' changes as one matrix, [clients, values], with zeros for what a client did not change."""
    rows = torch.zeros(clients, sum(part.sizes))
    for client, arrays in changes.items():
        rows[client] = part.read(arrays)
    return rows
