"""A round of training: the `Round` that a loop is written with, and the built-in loop, `play`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from fl.algorithms import UPDATE
from fl.clients import MODEL, STATISTICS, TrainingOrder, TrainingReport
from fl.learner import Evaluation
from fl.limits import OVER_BUDGET, StoppingRule
from fl.logs import over_clients
from fl.schedulers import Clients, LinkAccess, RoundView, Schedule, as_mask
from fl.server import GlobalModel
from fl.state import State
from otafl_hw.round import server
from otafl_hw.round.aggregation import Broadcast
from otafl_hw.round.arguments import as_groups, as_values, as_weights
from otafl_hw.round.cohort import SENT, Standing
from otafl_hw.round.figures import merged
from otafl_hw.round.server import NAME_THE_MODEL, Aggregate, Updates
from phy.errors import InputError

MAX_MODELS = 100_000


def play(round: "Round") -> None:
    """The built-in loop: the scheduler's clients train from the model, and the mean of their updates moves it."""
    if not len(invited := round.invite()):
        return
    updates = round.train(round.broadcast(round.model, clients=invited))
    if (weights := round.select(updates)).any():
        round.apply(round.aggregate(updates, weights))


@dataclass(frozen=True)
class Copies:
    """The handle of a broadcast model's copies, which stay with the clients. It serves for one round."""

    vectors: dict[str, Broadcast]
    order: TrainingOrder
    standing: Standing
    model_id: int | None


class Round(RoundView):
    """A training loop's view of one round, with its steps: broadcast, train, aggregate and apply."""

    model: Tensor
    """The global model's trainable values, [d]. Whatever a loop leaves here is evaluated and saved."""

    def __init__(
        self, link: server.Round, model: GlobalModel, previous: dict[str, Any] | None = None
    ) -> None:
        self._link, self._global, self._server = link, model, model.begin(link.number, link.log)
        self._everyone, self._state = link.cohort.standing(), model.loop_state()
        self._reports: list[tuple[int, TrainingReport]] = []
        self._has_applied = False
        self.model = self._server.parameters.clone()
        access = LinkAccess(
            partial(link.sound, self._server.parameters), link.air.steer, link.cohort.radios.of_client
        )
        super().__init__(
            link.number, model.sizes.copy(), model.streams("loop", link.number), link.log, access, previous
        )

    @property
    def state(self) -> State:
        """The loop's memory from round to round, which is checkpointed."""
        return self._state

    def invite(self) -> np.ndarray:
        """The indices of the clients that `training.scheduler` invites to train. There may be none."""
        return np.flatnonzero(self._schedule.invited)

    def broadcast(
        self, values: Tensor, clients: Clients | None = None, *, model_id: int | None = None
    ) -> Copies:
        """Send a model [d] to these clients, or to all. The algorithm's vectors and any statistics go with it.

        model_id: numbers the loop's models from 0, so that the codecs, the server's optimiser and the algorithm at the
        server keep a memory for each.
        """
        if model_id is not None and not (isinstance(model_id, Integral) and 0 <= model_id < MAX_MODELS):
            raise InputError(f"broadcast: model_id should be a whole number from 0 to {MAX_MODELS - 1:,}")
        model_id = None if model_id is None else int(model_id)
        self._server.state = self._global.state_of("algorithm", model_id or 0)
        link, everyone = self._link, np.ones(len(self.sizes), bool)
        invited = (
            everyone if clients is None else as_mask(clients, everyone, "broadcast: `clients` should be")
        )
        if not invited.any():
            raise InputError("broadcast: `clients` is empty; skip a step in which nobody takes part")
        link.cohort.resume(replace(self._everyone, weights=self._sizes * invited))
        self._server.parameters = self._checked(values, "broadcast")
        vectors, order = self._global.to_broadcast(self._server, partial(link.collect, weights=self._sizes))
        sent = {name: link.broadcast(each, is_model=name == MODEL) for name, each in vectors.items()}
        return Copies(sent, order, link.cohort.standing(), model_id)

    def train(self, *copies: Copies, models: bool = False) -> Updates:
        """Have the clients train from their copies. Give those of several broadcasts to sum their updates at once.

        models: each is to send its whole trained model, in place of its update.
        """
        if not copies or not all(isinstance(each, Copies) for each in copies):
            raise InputError("train: it takes what `round.broadcast` returned")
        trained = []
        for each in copies:
            self._link.cohort.resume(each.standing)
            trained.append(self._link.train(each.vectors, each.order, self._server.shapes, bool(models)))
            self._reports += trained[-1].reports.items()
        return replace(self._link.join(trained), model_id=copies[0].model_id)

    def select(self, updates: Updates) -> np.ndarray:
        """The weights [clients] under `training.scheduler`: each sender's number of samples, and 0 for the others."""
        reveal = partial(self._link.reveal, updates.handle)
        return self._schedule.selected(updates.known, updates.norms, reveal).astype(float)

    def aggregate(
        self,
        updates: Updates,
        weights: Any = None,
        *,
        groups: Sequence[Clients] | None = None,
        aps: Sequence[Clients] | None = None,
    ) -> Aggregate:
        """The weighted mean of the updates, through the codecs and over the air.

        weights: [clients], in any unit, with 0 for one that is not to send; by default the numbers of samples.
        groups, aps: several sums at once, as for `link.aggregate`.
        """
        if not isinstance(updates, Updates) or updates.standing is None:
            raise InputError("aggregate: it takes what `round.train` returned")
        link, invited = self._link, updates.standing.weights
        weights = invited if weights is None else as_weights(weights, len(invited))
        if (strangers := np.flatnonzero((weights > 0) & (invited == 0))).size:
            raise InputError(f"weights: client {strangers[0]} has a weight, but was not asked to train")
        link.cohort.resume(updates.standing)
        self._require_latest(updates, weights)
        reports = list(updates.reports.values())
        scales = self._global.uplink_scales(reports)
        parted = as_groups(groups, aps, weights, link.air.phy.size.aps)
        result = link.aggregate(updates, weights, scales, groups=parted)
        statistics = result.beside.get(STATISTICS)
        self._global.note_buffers(
            statistics,
            scales,
            reports[-1].counters,
            np.atleast_2d(parted.weights if parted else weights).sum(1),
        )
        return result

    def apply(self, result: Aggregate) -> None:
        """Move `model` by a sum, through the algorithm's `apply` and any server optimiser."""
        if result.estimate.ndim != 1:
            raise InputError(
                "apply: it takes one sum. With `groups`, move each model by its row of `estimate` yourself"
            )
        if result.model_id is None and self._has_applied and self._global.remembers():
            raise InputError(
                f"apply: this is the round's second step of a server with a memory. {NAME_THE_MODEL}"
            )
        view, error, model_id = self._server, result.predicted_error, result.model_id or 0
        view.state, self._has_applied = self._global.state_of("algorithm", model_id), True
        view.parameters = self._checked(self.model, "round.model")
        view.senders = np.flatnonzero(np.array(result.status) == SENT)
        view.gains = result.weights if np.isfinite(result.weights).all() else None
        view.noise_variance = error and error / len(result.estimate)
        self.model = self._global.apply(view, {UPDATE: result.estimate, **result.beside}, model_id)

    def evaluate(self, values: Tensor) -> Evaluation:
        """Test a model [d], which leaves `model` as it is. The result has `accuracy`, `loss` and `metrics`."""
        return self._global.evaluate(self._checked(values, "evaluate"))

    def finish(self, limits: StoppingRule) -> dict[str, Any]:
        """End the round once its loop has returned. Returns its metrics, which count against `limits`."""
        ledger, model = self._link.ledger, self._checked(self.model, "round.model")
        figures = merged(ledger.figures, len(self.sizes))
        limits.charge(ledger.bill() | ledger.charges())
        if not limits.passed:  # a round that goes over a budget does not count
            self._global.keep(model)
        evaluation = (
            self._global.evaluate() if self._global.is_evaluated(self.number) or limits.reason else None
        )
        limits.judge(evaluation.accuracy if evaluation else None, evaluated=bool(evaluation))
        record = {
            "round": self.number,
            "test_accuracy": evaluation and evaluation.accuracy,
            "test_loss": evaluation and evaluation.loss,
            "train_loss": self._train_loss(),
            "trained": sorted({client for client, _ in self._reports}),
            **figures,
            **({OVER_BUDGET: True} if limits.passed else {}),
        }
        at_clients = over_clients(ledger.client_logs, self._sizes)
        return ledger.metrics(record, at_clients, evaluation.metrics if evaluation else {})

    @cached_property
    def _schedule(self) -> Schedule:
        return self._global.schedule(self.number, self.log, self._access, self.previous)

    @property
    def _sizes(self) -> np.ndarray:
        return self._global.sizes.astype(float)

    def _require_latest(self, updates: Updates, weights: np.ndarray) -> None:
        """Refuse updates of a client that has trained again, and so lost their statistics and what `send` needs."""
        if not (updates.statistics or self._global.sends):
            return
        latest = dict(self._reports)
        for client, report in updates.reports.items():
            if weights[client] and latest[client] is not report:
                raise InputError(
                    f"aggregate: client {client} has trained again since. With BatchNorm's statistics or an "
                    "algorithm's `send`, aggregate each training before the next"
                )

    def _checked(self, values: Any, name: str) -> Tensor:
        """Check a model [d] that the loop gave, and return a copy. name: what errors call it."""
        like = self._server.parameters
        checked = as_values(values, name, None, str(like.device))
        if len(checked) != len(like):
            raise InputError(f"{name}: has {len(checked)} values, but the model has {len(like)}")
        return checked.clone()

    def _train_loss(self) -> float | None:
        losses = [report.loss for _, report in self._reports if report.loss is not None]
        if not losses or len(losses) < len(self._reports):
            return None
        return float(np.average(losses, weights=[self._sizes[client] for client, _ in self._reports]))
