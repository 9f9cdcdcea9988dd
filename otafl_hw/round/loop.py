"""The built-in round of training, and its record."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fl.algorithms import UPDATE, Server
from fl.clients import MODEL, TrainingReport
from fl.learner import Evaluation
from fl.limits import OVER_BUDGET, StoppingRule
from fl.logs import over_clients
from fl.server import GlobalModel
from fl.settings import LOGGED
from otafl_hw.round.server import Aggregate, Round, Updates


def play(round: Round, model: GlobalModel, limits: StoppingRule) -> dict[str, Any]:
    """Schedule, broadcast, train, aggregate and evaluate. Returns the round's metrics, which count against `limits`."""
    server = model.begin(round.number)
    schedule = model.schedule(server, partial(round.sound, server.parameters), round.cohort.radios.of_client)
    round.cohort.invite(schedule.invited.astype(float))

    updates = train(round, model, server)
    reports = list(updates.reports.values())
    weights = schedule.selected(updates.known, _norms(updates), partial(round.reveal, updates.handle))
    scales = model.uplink_scales(reports)
    result = round.aggregate(updates, weights.astype(float), scales)

    limits.charge(result.metrics)
    if not limits.passed:  # a round that goes over a budget does not count
        _tell_algorithm(server, result)
        model.apply(server, {UPDATE: result.estimate, **result.beside}, scales, reports[-1].counters)
    evaluation = model.evaluate(round.number, is_last=bool(limits.reason))
    limits.judge(evaluation.accuracy if evaluation else None, evaluated=bool(evaluation))
    return _record(round, server, updates.reports, result, evaluation, limits)


def train(round: Round, model: GlobalModel, server: Server) -> Updates:
    """Broadcast the model and the algorithm's vectors, and have the clients train from their copies."""
    vectors, order = model.to_broadcast(server, partial(round.collect, weights=model.sizes.astype(float)))
    copies = {name: round.broadcast(values, is_model=name == MODEL) for name, values in vectors.items()}
    return round.train(copies, order, server.shapes)


def _norms(updates: Updates) -> np.ndarray:
    norms = np.zeros(len(updates.known))
    norms[updates.known] = [report.norm for report in updates.reports.values()]
    return norms


def _tell_algorithm(server: Server, result: Aggregate) -> None:
    """Give the algorithm's view of the server the sum's senders, gains and noise, for its `apply`."""
    server.senders = np.flatnonzero(np.array(result.status) == "sent")
    server.gains = result.weights if np.isfinite(result.weights).all() else None
    server.noise_variance = result.predicted_error and result.predicted_error / len(result.estimate)


def _record(
    round: Round,
    server: Server,
    reports: Mapping[int, TrainingReport],
    result: Aggregate,
    evaluation: Evaluation | None,
    limits: StoppingRule,
) -> dict[str, Any]:
    """The round's line of metrics: the learning's, the link's, and then all that the parts logged."""
    losses = [report.loss for report in reports.values() if report.loss is not None]
    sizes, link = server.sizes[list(reports)], dict(result.metrics)
    logged_on_link = {name: link.pop(name) for name in link.pop(LOGGED, ())}
    record = {
        "round": round.number,
        "test_accuracy": evaluation and evaluation.accuracy,
        "test_loss": evaluation and evaluation.loss,
        "train_loss": float(np.average(losses, weights=sizes)) if len(losses) == len(reports) else None,
        "trained": list(reports),
        **link,
        **({OVER_BUDGET: True} if limits.passed else {}),
    }
    at_clients = over_clients(round.client_logs, server.sizes)
    tested = evaluation.metrics if evaluation else {}
    return round.with_logs(record, logged_on_link, server.log.means(), at_clients, tested)
