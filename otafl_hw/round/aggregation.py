"""The server's side of the uplink: the sums of one aggregation, all over the same clients, and their metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from fl.algorithms import UPDATE
from fl.codecs.clients import Step, Terms
from fl.codecs.server import Decoding, Receive, StageMean
from fl.state import Memory
from fl.vectors import Rows
from otafl_hw.build.parts import Parts
from otafl_hw.round import messages as m
from otafl_hw.round.cohort import Cohort
from otafl_hw.round.pool import Answers, ClientPool, Handle
from otafl_hw.round.radios import Mixing
from otafl_hw.round.weak_radios import Advice, Arrivals, weak_radios_note
from phy.errors import LinkError
from phy.link.delivery import deliver_sums
from phy.link.metrics import CopyErrors, Sum, Truth, decoded_sum, errors_of
from phy.link.repairs import KeptBurst
from phy.link.round import Key
from phy.link.segmentation import Segmentation
from phy.link.senders import Load
from phy.schemes.groups import Groups
from phy.schemes.mmse import Mmse
from phy.seams.phy import Phy

NO_COPIES = "none of the clients with a weight holds a copy of the model"
"""The error for a round in which the downlink reached none of the scheduled clients."""


@dataclass(frozen=True)
class Broadcast:
    """A vector that the server has sent down, and the clients' copies of it."""

    values: Tensor
    copies: Handle
    mse: np.ndarray | None
    """The predicted error of each client's copy, per complex symbol: [clients]. None for exact copies."""


@dataclass(frozen=True)
class Origin:
    """The broadcast model that the updates were trained from, as far as their sum depends on it."""

    errors: CopyErrors | None = None
    """The predicted errors of the copies, one for each transmitter. None for exact copies."""
    echo: Broadcast | None = None
    """The model and its copies, if the clients send whole models and not only their changes."""


@dataclass(frozen=True)
class Payload:
    """The vectors that the clients hold ready for one over-the-air sum, with their weights."""

    key: Key
    """The key of the sum's randomness."""
    on_air: Handle
    """The vectors that are transmitted."""
    values: Handle
    """The vectors whose mean is wanted: those before the model's copy was added and the scheme encoded them."""
    weights: np.ndarray
    """The weights of all scheduled clients, even those since lost: [clients]."""
    known: np.ndarray
    """Which clients' vectors are real, and so can serve as the truth: [clients] bool."""
    auxiliary: bool = False
    """Whether this is an auxiliary vector and no update. The scheme does not encode it, and it is not recorded."""
    origin: Origin = field(default_factory=Origin)
    groups: Groups | None = None
    """The groups of clients, if each is to have a sum of its own."""


@dataclass(frozen=True)
class Measured:
    """A sum, with its measured and predicted NMSE by their metrics' names."""

    sum: Sum
    errors: dict[str, float | None]
    signals: int
    """The most transmitters that sent together in one of its bursts."""


class SumObserver(Protocol):
    """An observer of a round's sums of updates, such as the writer of a recording."""

    def accepted(self, index: int, bursts: list[KeptBurst]) -> None:
        """Called when piece `index` of a sum is accepted, with the bursts that carried it."""

    def summed(
        self, segmentation: Segmentation, summed: Sum, truth: Truth, echo: tuple[Tensor, Rows] | None
    ) -> None:
        """Called when a sum is complete. echo: the model and its copies, where they went up with the updates."""

    def end_round(self) -> None: ...


@dataclass(frozen=True)
class Uplink:
    """Makes one round's over-the-air sums, one at a time, and measures their errors."""

    cohort: Cohort
    clients: ClientPool
    parts: Parts
    observer: SumObserver | None
    advice: Advice

    def sum(self, payload: Payload) -> Measured:
        """The weighted mean of a payload, over the clients that are still in the round."""
        return self.sums(payload)[0]

    def sums(self, payload: Payload) -> list[Measured]:
        """The weighted mean of each of a payload's groups, from the same bursts. Without groups, that of all."""
        air, scheme, echo = self.cohort.air, self.parts.scheme, payload.origin.echo
        model, groups = echo.values if echo else None, payload.groups
        is_the_update = not (payload.auxiliary or groups)
        observer, mixing = self.observer if is_the_update else None, self._mixing(payload)
        if groups and self.observer:
            air.costs.note("the signals of sums for groups are recorded, but cannot be replayed")
        if payload.auxiliary and not (scheme.linear or (scheme.oracle and not scheme.encodes)):
            air.costs.note("values that are no update went by `mmse`, since the scheme is not linear")
            scheme = Mmse()
        # Only where the estimate is the sum itself can its error be traced to the radios.
        traces = is_the_update and scheme.linear and not (scheme.encodes or self.advice.given)
        bursts, on_air = _AcceptedBursts(air.phy, observer, traces), groups and mixing.on_air(groups)
        transmitters = _Transmitters(self.clients, payload.on_air, mixing)
        arrived = deliver_sums(
            air, scheme, payload.key, transmitters, mixing.sent_weights, bursts.accept, on_air
        )
        truth, measured = self.truth(payload.values, payload.known, model), []
        for group, received in enumerate(arrived):
            by_transmitter = decoded_sum(
                None if payload.auxiliary else scheme,
                received,
                payload.values.length,
                on_air.weights[group] if on_air else mixing.scheduled_weights,
                model,
                payload.origin.errors,
                air.settings.beams,
            )
            summed = mixing.by_client(by_transmitter, groups.weights[group] if groups else None)
            errors = errors_of(summed, truth)
            if bursts.arrivals:
                self._name_weak_radios(bursts.arrivals, by_transmitter, errors, received.segmentation.unit)
            if observer and truth:
                copies = self.clients.rows(echo.copies) if echo else None
                observer.summed(
                    received.segmentation, summed, truth, (echo.values, copies) if echo and copies else None
                )
            measured.append(Measured(summed, errors, max(bursts.signals.values(), default=0)))
        return measured

    def truth(self, values: Handle, known: np.ndarray, model: Tensor | None = None) -> Truth | None:
        """The clients' true vectors, if an observer may see them."""
        if (rows := self.clients.rows(values)) is None:
            return None
        return Truth(rows.clients, rows.values, known & np.isin(np.arange(len(known)), values.clients), model)

    def _name_weak_radios(
        self, arrivals: Arrivals, summed: Sum, errors: dict[str, float | None], unit: float
    ) -> None:
        """Add the note on weak radios, if they cause a large error. summed: over transmitters."""
        levels = (errors["senders_nmse_db"], errors["predicted_nmse_db"], summed.estimated_nmse_db)
        if (nmse_db := next((level for level in levels if level is not None), None)) is None:
            return
        if note := weak_radios_note(arrivals, summed, nmse_db, unit, self.parts.scheme.sounds):
            self.cohort.air.costs.note(note)
            self.advice.given = True

    def _mixing(self, payload: Payload) -> Mixing:
        """Decide who sends a payload, after making the round's joint design if that is still due."""
        cohort, air = self.cohort, self.cohort.air
        willing = (payload.weights > 0) & cohort.reached
        if air.needs_plan(self.parts.scheme) and willing.any():
            reports = [payload.on_air.reported[client] for client in np.flatnonzero(willing).tolist()]
            energy = float(np.mean([report.energy for report in reports]))
            air.plan_jointly(cohort.call_on(willing), payload.on_air.length, energy)
        sending = willing & cohort.planned
        if not cohort.call_on(sending).size:
            raise LinkError(NO_COPIES)
        return Mixing(cohort.radios, payload.weights, sending)


@dataclass
class _AcceptedBursts:
    """Records how many sent in a sum's bursts, and how strongly. The bursts themselves are too large to keep."""

    phy: Phy
    observer: SumObserver | None
    reads_arrivals: bool
    signals: dict[int, int] = field(default_factory=dict)
    """For each piece, the most transmitters that sent in one burst."""
    arrivals: Arrivals | None = None
    """How strongly the radios arrived, in the first piece that went on air."""

    def accept(self, index: int, kept: list[KeptBurst]) -> None:
        bursts = [each.sent for each in kept if not each.repair]
        if index in self.signals:  # the sum has started over
            self.signals, self.arrivals = {}, None
        precoders = [sent.burst.precoder for sent in bursts if sent.burst.precoder is not None]
        self.signals[index] = max((int(precoder.any(0).sum()) for precoder in precoders), default=0)
        if self.reads_arrivals and bursts and not self.arrivals:
            self.arrivals = Arrivals.of(self.phy, bursts)
        if self.observer:
            self.observer.accepted(index, kept)


@dataclass(frozen=True)
class _Transmitters:
    """The transmitters of a payload, in the form that `deliver_sums` takes: its length, its peak and its symbols."""

    clients: ClientPool
    payload: Handle
    mixing: Mixing

    @property
    def length(self) -> int:
        return self.payload.length

    def peak(self, senders: np.ndarray) -> float:
        """The largest magnitude that these transmitters' clients report. No weighted mean exceeds it."""
        clients = [client for sender in senders for client in self.mixing.clients_on(sender)]
        return max(self.payload.reported[client].peak for client in clients)

    def prepare(self, segmentation: Segmentation) -> Load:
        return self.clients.prepare(self.payload, segmentation, self.mixing)


@dataclass
class Aggregation:
    """The sums that one mean of updates takes: one for each stage of the codecs, and one for each auxiliary vector."""

    uplink: Uplink
    terms: Terms
    first: Payload
    """The first stage's payload: the updates after all codecs' `encode`."""
    auxiliary: Mapping[str, Payload]
    broadcast: Callable[[Tensor], Broadcast]
    ask: Callable[[np.ndarray, m.Order], Answers]
    stages: list[Measured] = field(default_factory=list)
    beside: dict[str, Measured] = field(default_factory=dict)
    _answered: set[int] = field(default_factory=set)

    def run(self, memory: Memory, length: int) -> tuple[Tensor, Decoding]:
        """Make all the sums. Returns the decoded mean [length], and the pass of the codecs that gave it.

        memory: the codecs' states at the server. A sum that holds a client who has since been lost is made again, so
        that all have the same senders.
        """
        while True:
            if name := next((each for each in self.auxiliary if self._is_stale(self.beside.get(each))), None):
                self.beside[name] = self.uplink.sum(self.auxiliary[name])
            elif not self.stages or self._is_stale(self.stages[0]):
                if self._answered:
                    self.ask(np.array(sorted(self._answered)), m.Rewind())
                self.stages, self._answered = [], set()
                decoding = Decoding(self.uplink.parts.codecs, self.terms, Memory(memory), self._reply)
                estimate = decoding.decode(partial(self._receive, self.first), length)
            else:
                return estimate, decoding

    def run_groups(self) -> list["Aggregation"]:
        """Make all the sums for groups, which have no codecs. Returns each group's, as an aggregation of its own."""
        payloads, made = {**self.auxiliary, UPDATE: self.first}, dict[str, list[Measured]]()
        while due := [name for name in payloads if name not in made or any(map(self._is_stale, made[name]))]:
            made[due[0]] = self.uplink.sums(payloads[due[0]])
        return [
            replace(self, stages=[measured], beside={name: made[name][group] for name in self.auxiliary})
            for group, measured in enumerate(made[UPDATE])
        ]

    @property
    def heard(self) -> np.ndarray:
        """Which clients were in every stage's sum: [clients] bool."""
        return np.logical_and.reduce([stage.sum.transmitted for stage in self.stages])

    @property
    def sent(self) -> list[Measured]:
        """The stages' sums, without those of zeros alone. A codec that must broadcast first begins with such a sum."""
        return [stage for stage in self.stages if stage.sum.estimate.any()] or self.stages

    def worst(self) -> dict[str, Any]:
        """Each NMSE's highest value over the stages, by its metric's name. None if any stage's is unknown."""
        levels = [each.errors | {"estimated_nmse_db": each.sum.estimated_nmse_db} for each in self.sent]
        columns: dict[str, list[Any]] = {name: [each[name] for each in levels] for name in levels[0]}
        return {name: None if None in column else max(column) for name, column in columns.items()}

    def _is_stale(self, measured: Measured | None) -> bool:
        """Whether a sum is still to be made, or holds a client who has since been lost."""
        return measured is None or bool(measured.sum.target_weights[~self.uplink.cohort.able].any())

    def _receive(self, payload: Payload) -> StageMean:
        """Make one stage's over-the-air sum, and return it in the form that the codecs take."""
        self.stages.append(self.uplink.sum(payload))
        summed, scheme = self.stages[-1].sum, self.uplink.parts.scheme
        return StageMean(
            summed.estimate,
            None if summed.predicted_error is None else summed.predicted_error / len(summed.estimate),
            np.flatnonzero(summed.transmitted),
            summed.target_weights * summed.transmitted,
            summed.gains if np.isfinite(summed.gains).all() else None,
            scheme.exact and not scheme.encodes,
        )

    def _reply(self, step: Step, values: Tensor) -> Receive | None:
        """Broadcast a codec's reply, and have the clients make their answers ready."""
        cohort, reply = self.uplink.cohort, self.broadcast(values)
        weights = self.first.weights * cohort.able
        answers = self.ask(np.flatnonzero(weights), m.Answer(reply=reply.copies.label, stages=step.stages))
        self._answered |= answers.reports.keys()
        if not (made := answers.vectors):
            return None
        key = cohort.air.key("uplink")
        return partial(self._receive, Payload(key, made[m.PAYLOAD], made[m.CODED], weights, weights > 0))
