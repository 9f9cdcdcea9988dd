"""The server's side of a round: broadcast, have the clients train, and aggregate what they hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl.algorithms import UPDATE
from fl.clients import LARGEST, MODEL, STATISTICS, TrainingOrder, TrainingReport
from fl.codecs.clients import Terms
from fl.state import SERVER, Memory
from fl.vectors import Shapes
from otafl_hw.build.parts import Parts
from otafl_hw.round import messages as m
from otafl_hw.round.aggregation import NO_COPIES, Aggregation, Broadcast, Origin, Payload, SumObserver, Uplink
from otafl_hw.round.cohort import Cohort, Standing
from otafl_hw.round.downlink import ModelChanges, send_down
from otafl_hw.round.figures import merged
from otafl_hw.round.ledger import Ledger, check_interval
from otafl_hw.round.pool import Answers, ClientPool, Handle, give
from otafl_hw.round.weak_radios import Advice
from otafl_hw.storage.tensors import Tensors
from phy.errors import InputError, LinkError
from phy.link.metrics import CopyErrors, Truth
from phy.schemes.groups import Groups
from phy.streams import stream

SAMPLED_VALUES = 500
"""About how many values of the latest sum are kept for reports."""
NAME_THE_MODEL = (
    "Say whose memory it is to use: give each model a number of its own, as `broadcast(..., model_id=0)`"
)


@dataclass(frozen=True)
class Aggregate:
    """The result of `aggregate`: the estimated mean of the updates, and how it came about.

    With `groups`, the arrays have a first axis of groups.
    """

    estimate: Tensor
    """[d]: the weighted mean of the updates, as received."""
    target: Tensor
    """[d]: the exact weighted mean over those who sent. NaN where their updates stay on their hosts."""
    weights: np.ndarray
    """[clients]: each client's actual weight in the estimate. NaN for a sender whose scheme reports no gains."""
    status: list[str]
    """For each client, `sent` or the reason why it is not in the sum."""
    predicted_error: float | None
    """The squared norm of the error that the receiver expects in `estimate`."""
    metrics: dict[str, Any]
    beside: dict[str, Tensor]
    """The weighted means of what was sent beside the updates."""
    model_id: int | None = None
    """In a loop: which model the updates are of, as given to `broadcast`."""

    def to(self, device: torch.device) -> "Aggregate":
        """A copy of this result, with its tensors on `device`."""
        beside = {name: each.to(device) for name, each in self.beside.items()}
        return replace(self, estimate=self.estimate.to(device), target=self.target.to(device), beside=beside)


@dataclass(frozen=True)
class Updates:
    """The handle of the clients' updates, which stay with them. It serves for one round."""

    handle: Handle
    shapes: Shapes
    """The shapes of the tensors in an update, for the codecs."""
    known: np.ndarray
    """Which clients' updates are real: [clients] bool."""
    origin: Origin
    reports: Mapping[int, TrainingReport] = field(default_factory=dict)
    """Each client's report on its training. Empty for updates that a caller gave."""
    statistics: int = 0
    """How many values of statistics, such as BatchNorm's running means, go with each trained update."""
    standing: Standing | None = None
    """Which clients were invited to train, and which of them the downlink reached."""
    model_id: int | None = None
    """Which of a loop's models was trained. The codecs keep a state for each."""

    @property
    def clients(self) -> np.ndarray:
        """The indices of the clients that trained."""
        return np.flatnonzero(self.known)

    @property
    def norms(self) -> np.ndarray:
        """The reported norm of each update, [clients]. Zero for a client that did not train."""
        return self._each_client({client: report.norm for client, report in self.reports.items()})

    @property
    def losses(self) -> np.ndarray:
        """Each client's reported training loss, [clients]. Zero for one that gave none."""
        return self._each_client({client: report.loss or 0 for client, report in self.reports.items()})

    def _each_client(self, values: Mapping[int, float]) -> np.ndarray:
        return np.array([values.get(client, 0.0) for client in range(len(self.known))])


@dataclass
class LinkState:
    """The clients, parts and states that all of a link's rounds share."""

    clients: ClientPool
    parts: Parts
    observer: SumObserver | None = None
    steer: Callable[..., None] | None = None
    """The channel model's `steer`, if it has one."""
    traffic: Callable[[], int] | None = None
    """On radios, the bytes that have gone to and from the clients' hosts so far."""
    codec_states: Memory = field(default_factory=Memory)
    """The codecs' states at the server."""
    changes: ModelChanges = field(default_factory=ModelChanges)
    advice: Advice = field(default_factory=Advice)
    sample: dict[str, list[float]] = field(default_factory=dict)
    """Some values of the latest sum, as they were sent and received, for reports."""


class Round:
    """One round on a link. Its sums and broadcasts share its fading, the radios that are present, and its bill."""

    def __init__(self, cohort: Cohort, link: LinkState) -> None:
        self.number, self.cohort, self.air, self.clients = cohort.air.index, cohort, cohort.air, link.clients
        self._link, self._uplink = link, Uplink(cohort, link.clients, link.parts, link.observer, link.advice)
        self.ledger = Ledger(cohort, link.clients.in_process, link.traffic)
        self.log, self.bill, self.metrics = self.ledger.log, self.ledger.bill, self.ledger.metrics
        retaining = link.clients.begin(self.air, link.changes.last.copies if link.changes.last else None)
        link.changes.held_by = link.changes.held_by & retaining

    def sound(self, like: Tensor) -> tuple[np.ndarray, float, float | None]:
        """Measure the uplink by pilots, which are billed.

        Returns the channel [subbands, clients, antennas], and a subcarrier's noise and power limit in mW. A fixed
        alpha has no limit. like: [d], a payload whose length and level the pilots are to suit. Each client has
        its transmitter's channel.
        """
        radios = self.cohort.radios
        self.cohort.call_on(np.ones(radios.clients, bool))
        channel, noise_mw, limit_mw = self.air.sound(len(like), float(like.square().sum()))
        return channel.take(radios.of_client, axis=1), noise_mw, limit_mw

    def broadcast(self, values: Tensor, is_model: bool = False) -> Broadcast:
        """Send a vector [n] to the clients who take part. The model may go as its change since the last round."""
        sent = send_down(
            self.cohort, self.clients, self._link.parts, values, self._link.changes if is_model else None
        )
        if is_model:
            self.ledger.add_model_errors(sent.mse)
        return sent

    def origin(self, model: Broadcast) -> Origin:
        """The `Origin` of updates trained from this broadcast: the copies' errors, and the copies if models go up."""
        echoed = self.air.settings.sends_models(self._link.parts.scheme)
        errors = None if model.mse is None else CopyErrors(self.cohort.radios.largest(model.mse), echoed)
        return Origin(errors, model if echoed else None)

    def train(
        self, copies: Mapping[str, Broadcast], order: TrainingOrder, shapes: Shapes, whole: bool
    ) -> Updates:
        """Have the clients train that the downlink reached. copies: by name, with the parameters under "model".

        whole: each client is to hold its trained model, in place of its change.
        """
        if not (able := np.flatnonzero(self.cohort.weights * self.cohort.reached)).size:
            raise LinkError(NO_COPIES)
        labels = {name: each.copies.label for name, each in copies.items()}
        counters = {m.COUNTER + name: each for name, each in order.counters.items()}
        expected = m.Expected(
            {m.LEVELS: order.scales} | counters, {UPDATE: len(copies[MODEL].values)}, _has_levels
        )
        train = m.Train(learning_rate=float(order.learning_rate), copies=labels, whole=whole)
        answers = self._ask(able, train, {m.SCALES: order.scales} | counters, expected)
        reports = {
            client: TrainingReport(
                report.loss,
                report.norm,
                tensors[m.LEVELS].to(order.scales),
                {name: tensors[m.COUNTER + name] for name in order.counters},
            )
            for client, (report, tensors) in answers.reports.items()
        }
        self.air.costs.side_channel_bytes += sum(report.bytes for report in reports.values())
        known = np.isin(np.arange(len(self.cohort.weights)), list(reports))
        statistics = len(copies[STATISTICS].values) if STATISTICS in copies else 0
        origin, standing = self.origin(copies[MODEL]), self.cohort.standing()
        return Updates(answers.vectors[UPDATE], shapes, known, origin, reports, statistics, standing)

    def join(self, parts: Sequence[Updates]) -> Updates:
        """One handle for the updates of several trainings, each of other clients."""
        if len(parts) == 1:
            return parts[0]
        standings = [each.standing for each in parts if each.standing]
        invited = np.array([each.weights > 0 for each in standings])
        if (twice := np.flatnonzero(invited.sum(0) > 1)).size:
            raise InputError(f"train: client {twice[0]} is in more than one of the broadcasts")
        if parts[0].origin.echo:
            raise InputError(
                "train: several models' updates can share a sum only under uplink.payload: differences"
            )
        reached = (invited & [each.reached for each in standings]).any(0)
        weights = np.sum([each.weights for each in standings], 0)
        standing = replace(standings[0], weights=weights, reached=reached, plan=None)
        known = np.any([each.known for each in parts], 0)
        order = m.Join(labels=tuple(each.handle.label for each in parts))
        answers = self._ask(
            np.flatnonzero(known), order, None, m.Expected(lengths={UPDATE: parts[0].handle.length})
        )
        reports = {client: report for each in parts for client, report in each.reports.items()}
        errors = [each.origin.errors.mse for each in parts if each.origin.errors]
        return replace(
            parts[0],
            handle=answers.vectors[UPDATE],
            known=np.isin(np.arange(len(known)), list(answers.reports)),
            origin=Origin(CopyErrors(np.max(errors, 0), False) if errors else None),
            reports=dict(sorted(reports.items())),
            standing=standing,
        )

    def give(self, rows: Tensor) -> Handle:
        """Hand the first clients a row each of [clients, n], for a loop that does the training itself."""
        return give(self.clients, np.arange(len(rows)), rows)

    def reveal(self, handle: Handle) -> Tensor | None:
        """The clients' vectors [clients, n], zero for those who have none. None if they stay on their hosts."""
        rows = self.clients.rows(handle)
        return rows.among(np.arange(len(self.cohort.weights))) if rows else None

    def collect(self, name: str, weights: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The weighted mean of what the algorithm answers at all clients, and the indices of those who are in it."""
        everyone, expected = np.arange(len(weights)), m.Expected(lengths={m.PAYLOAD: None})
        handle = self._ask(everyone, m.Collect(name=name), None, expected).vectors[m.PAYLOAD]
        measured = self._uplink.sum(
            Payload(self.air.key("uplink", name), handle, handle, weights, weights > 0, auxiliary=True)
        )
        if (level := measured.errors["senders_nmse_db"]) is not None:
            self.air.costs.logged.append({f"{name}_nmse_db": level})
        return measured.sum.estimate, np.flatnonzero(measured.sum.transmitted)

    def aggregate(
        self,
        updates: Updates,
        weights: np.ndarray,
        scales: Tensor | None = None,
        beside: Mapping[str, Handle] | None = None,
        groups: Groups | None = None,
    ) -> Aggregate:
        """The weighted mean of the updates, through the codecs and over the air. weights: [clients], in any unit.

        scales: for trained updates, what to divide the change in each buffer of statistics by. beside: for given
        ones, further vectors to average over the same clients. groups: each gets a mean of its own.
        """
        air, link = self.air, self._link
        if groups:
            _require_separable(link.parts)
            weights = groups.weights.max(0)
        slot, serial = air.count("aggregation")
        if updates.model_id is not None:
            slot = updates.model_id
        elif slot and updates.reports and link.parts.codecs:
            raise InputError(
                f"aggregate: this is the round's second sum through uplink.codecs. {NAME_THE_MODEL}"
            )
        made = self._have_ready(updates, weights, slot, serial, scales, beside or {})
        auxiliary = {
            name.removeprefix(m.AUXILIARY): each
            for name, each in made.items()
            if name.startswith(m.AUXILIARY)
        }
        aggregation = Aggregation(
            self._uplink,
            Terms(air.index, slot, updates.shapes, partial(stream, air.settings.seed), serial),
            Payload(
                air.key("uplink"),
                made[m.PAYLOAD],
                made[m.CODED],
                weights,
                updates.known,
                origin=updates.origin,
                groups=groups,
            ),
            {
                name: Payload(
                    air.key("uplink", name), each, each, weights, updates.known, auxiliary=True, groups=groups
                )
                for name, each in auxiliary.items()
            },
            partial(send_down, self.cohort, self.clients, link.parts, changes=None, senders=weights > 0),
            self._ask,
        )
        if groups:
            sums = [(each, each.stages[0].sum.estimate) for each in aggregation.run_groups()]
        else:
            estimate, decoding = aggregation.run(link.codec_states, updates.handle.length)
            sums = [(aggregation, estimate)]
            self.ledger.add_codec_logs(decoding.log, weights)
        check_interval(air)
        truth = self._uplink.truth(made[UPDATE], updates.known)
        results = [self._result(*each, truth) for each in sums]
        self.ledger.figures += [each.metrics for each in results]
        figures = merged([each.metrics for each in results], len(weights))
        result = replace(_stacked(results) if groups else results[0], metrics=self.metrics(figures))
        if not groups:
            decoding.memory.keep([SERVER])
        self.clients.settle(
            set(figures["participants"] if groups else np.flatnonzero(aggregation.heard).tolist())
        )
        return replace(result, status=figures["client_status"], model_id=updates.model_id)

    def _ask(
        self,
        clients: np.ndarray,
        order: m.Order,
        tensors: Tensors | None = None,
        expected: m.Expected = m.NOTHING,
    ) -> Answers:
        """Have these clients carry out an order, and enter their logs and charges in the ledger."""
        answers = self.clients.ask(clients, order, tensors, expected)
        self.ledger.add_reports(answers.reports)
        return answers

    def _have_ready(
        self,
        updates: Updates,
        weights: np.ndarray,
        slot: int,
        serial: int,
        scales: Tensor | None,
        beside: Mapping[str, Handle],
    ) -> dict[str, Handle]:
        """Have the senders make their updates ready for the air. Returns the vectors that they then hold."""
        sending = (weights > 0) & (updates.known | self.cohort.reached)
        parts, length = self._link.parts, updates.handle.length
        if not (sending & self.cohort.reached).any():
            raise LinkError(NO_COPIES)
        for codec in parts.codecs:
            codec.expect(sending.copy())
        echo, senders = updates.origin.echo, np.flatnonzero(sending)
        which: dict[str, Any] = {"update": updates.handle.label, "base": echo and echo.copies.label}
        which |= {"slot": slot, "serial": serial, "with_energy": self.air.needs_plan(parts.scheme)}
        self.ledger.begin_aggregation()
        if scales is None:
            shapes = tuple(map(tuple, updates.shapes))
            labels = {name: each.label for name, each in beside.items()}
            order = m.Encode.model_construct(
                weights=tuple(weights[senders].tolist()), shapes=shapes, auxiliary=labels, **which
            )
            return self._ask(senders, order).vectors
        coded = None if parts.codecs else length
        lengths = {UPDATE: length, m.CODED: coded, m.PAYLOAD: None if parts.scheme.encodes else coded}
        lengths |= {m.AUXILIARY + STATISTICS: updates.statistics} if updates.statistics else {}
        offer = m.Offer(senders=tuple(senders.tolist()), **which)
        return self._ask(senders, offer, {m.SCALES: scales}, m.Expected(lengths=lengths)).vectors

    def _result(self, aggregation: Aggregation, estimate: Tensor, truth: Truth | None) -> Aggregate:
        """One mean of updates, whose `metrics` are only its own figures."""
        first, heard, worst = aggregation.sent[0].sum, aggregation.heard, aggregation.worst()
        has_codecs = bool(self._link.parts.codecs)
        update_db = worst["uplink_nmse_db"]
        if has_codecs:
            update_db = truth.nmse_db(estimate, first.intended) if truth else None
        status = self.cohort.statuses(first.intended, heard)
        # `worst` comes first for the order of the record's keys, and again to replace the first stage's estimate.
        metrics: dict[str, Any] = (
            worst
            | {"update_nmse_db": update_db}
            | first.figures
            | worst
            | {"client_status": status, "signals_added": aggregation.sent[0].signals}
        )
        for name, measured in aggregation.beside.items():
            if f"{name}_nmse_db" in (*metrics, "downlink_nmse_db", "sums_nmse_db"):
                raise InputError(
                    f"a further sum cannot be named {name!r}: {name}_nmse_db is the link's own metric"
                )
            metrics[f"{name}_nmse_db"] = measured.errors["senders_nmse_db"]
        target = (
            truth.mean(first.intended * heard) if truth else estimate.new_full((), np.nan).expand_as(estimate)
        )
        if truth:
            step = max(1, len(estimate) // SAMPLED_VALUES)
            self._link.sample = {"sent": target[::step].tolist(), "received": estimate[::step].tolist()}
        return Aggregate(
            estimate,
            target,
            first.gains,
            status,
            None if has_codecs else first.predicted_error,
            metrics,
            {name: measured.sum.estimate for name, measured in aggregation.beside.items()},
        )


def _require_separable(parts: Parts) -> None:
    """Refuse `groups` unless the scheme can take several sums from one burst, and there are no codecs."""
    scheme = parts.scheme
    if not (scheme.exact or (scheme.separates and scheme.streams)):
        raise InputError(
            f"groups: {type(scheme).__name__} cannot take several sums from one burst. Use `mrc`, `local-mmse`, "
            "`mmse` or `aligned`. A scheme of your own must declare `separates = True`, and have no `send`"
        )
    if parts.codecs:
        raise InputError("groups: uplink.codecs decode one sum at a time; aggregate each group by itself")


def _stacked(results: Sequence[Aggregate]) -> Aggregate:
    """The groups' results as one, with a first axis of groups."""
    first, errors = results[0], [each.predicted_error for each in results if each.predicted_error is not None]
    return replace(
        first,
        estimate=torch.stack([each.estimate for each in results]),
        target=torch.stack([each.target for each in results]),
        weights=np.stack([each.weights for each in results]),
        predicted_error=sum(errors) if len(errors) == len(results) else None,
        beside={name: torch.stack([each.beside[name] for each in results]) for name in first.beside},
    )


def _has_levels(tensors: Tensors) -> bool:
    """Whether the RMS levels in a client's training report are in range."""
    return bool(((tensors[m.LEVELS] >= 0) & (tensors[m.LEVELS] <= LARGEST)).all())
