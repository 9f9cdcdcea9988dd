"""A Flower strategy that puts another one's training rounds on the link."""

import copy
import weakref
from collections.abc import Iterable
from logging import INFO, WARNING
from os import PathLike
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import validate_message_reply_consistency

from otafl_hw.aggregation import Link
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.config.unused import unused_settings
from otafl_hw.flower import sealed
from otafl_hw.flower.exchange import Exchange
from otafl_hw.flower.layout import Arrays, Layout
from otafl_hw.links import open_link
from otafl_hw.runs import figures, notices
from otafl_hw.runs.stopping import sigterm_as_interrupt
from otafl_hw.storage.folders import plain
from phy.errors import InputError

_REFUSED_AT_ONCE = (
    *(flower.Bulyan, flower.FedMedian, flower.FedTrimmedAvg, flower.MultiKrum, flower.QFedAvg),
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
    flower.DifferentialPrivacyServerSideFixedClipping,
)
"""The sealed replies would refuse these too, but only after a round of training."""


class OverTheAir(flower.Strategy):
    """Each client trains its own noisy copy of the model, and `strategy` gets the mean that the air gave.

    config: an experiment file, a preset's name or a `Config`. link_options: those of `open_link`, such as `codecs`.
    `start` opens and closes the link. Around a loop of your own, use a `with` block.
    """

    def __init__(
        self, strategy: flower.Strategy, config: Config | str | PathLike[str], **link_options: Any
    ) -> None:
        if not isinstance(strategy, flower.Strategy):
            raise InputError(
                f"strategy: should be an object of flwr.serverapp.strategy, not {strategy!r:.80}"
            )
        self.strategy, self.experiment = strategy, load_config(config)
        self.places: dict[int, int] = {}
        """Each node's index among the network's clients, by its id."""
        self.link_metrics: list[dict[str, Any]] = []
        """All the link's figures, a record a round."""
        nested = [strategy]
        while isinstance(inner := getattr(nested[-1], "strategy", None), flower.Strategy):
            nested.append(inner)
        self._key = getattr(nested[-1], "weighted_by_key", "num-examples")
        if refused := [each for each in nested if isinstance(each, _REFUSED_AT_ONCE)]:
            raise sealed.refusal(refused[0], self._key)
        self._configure, self._aggregate = strategy.configure_train, strategy.aggregate_train
        self._options, self._rounds = link_options, 0
        self._link: Link | None = None
        self._layout: Layout | None = None
        self._state: dict[str, Any] = {}
        self._sizes: dict[int, float] = {}
        """Each client's latest weight."""
        self._invited: list[int] = []
        self._sent: dict[int, Message] = {}

    def __getattr__(self, name: str) -> Any:
        """An app may go on to use its strategy's own methods."""
        if name == "strategy":
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Closes the link. A later round opens it again, with the codecs' states as they were."""
        if link := self._link:
            self._link = None
            try:
                self._state = link.state_dict()
            finally:
                self._close()

    def start(self, *args: Any, **kwargs: Any) -> flower.Result:
        """The inner strategy's `start`, which an app may have overridden, with its training on the air."""
        ours = {"configure_train": self.configure_train, "aggregate_train": self.aggregate_train}
        with sigterm_as_interrupt(), self:
            vars(self.strategy).update(ours)
            try:
                return self.strategy.start(*args, **kwargs)
            finally:
                for name in ours:
                    delattr(self.strategy, name)

    def summary(self) -> None:
        self.strategy.summary()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The inner strategy's messages, each with that client's copy. One whom the downlink missed gets none."""
        messages = list(self._configure(server_round, arrays, config, grid))
        self._invited, self._sent = [], {}
        if not messages:
            return []
        self._place(grid, [message.metadata.dst_node_id for message in messages])
        by_client = {self.places[message.metadata.dst_node_id]: message for message in messages}
        records = [dict(message.content.array_records) for message in messages]
        if len(by_client) < len(messages) or len(records[0]) != 1 or any(r != records[0] for r in records):
            raise InputError(
                f"{type(self.strategy).__name__} must send each node one message, with one ArrayRecord that is "
                "the same for all: the downlink is a broadcast"
            )
        model = _numbers(messages[0])
        layout = self._layout = self._layout or Layout(model)
        layout.check(model, "the global model")
        link = self._link = self._link or self._open(layout)
        self._invited, self._rounds = list(by_client), self._rounds + 1
        link.start_round(self._rounds, np.isin(np.arange(link.phy.size.clients), self._invited))
        self._exchange = Exchange(link, layout, model)
        for client in filter(link.reached().__getitem__, by_client):
            received = {name: Array(each) for name, each in self._exchange.copy(client).items()}
            self._sent[client] = _with_arrays(by_client[client], received)
        return list(self._sent.values())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The inner strategy's result from the air's mean, with the link's figures among the metrics."""
        if not self._invited:
            return self._aggregate(server_round, replies)
        by_client = dict(sorted((self.places[each.metadata.src_node_id], each) for each in replies))
        heard, record = self._sum({client: each for client, each in by_client.items() if each.has_content()})
        self.link_metrics.append(record := plain({"round": server_round} | record))
        for note in record["notes"]:
            log(WARNING, "Over the air: %s", note)
        for client, reply in by_client.items():
            if reply.has_content() and client not in heard:
                lost = Error(0, "its update is not in the air's sum")
                by_client[client] = Message(lost, reply_to=self._sent[client])
        with sealed.refusing_other_uses(self.strategy, self._key):
            arrays, metrics = self._aggregate(server_round, list((by_client | heard).values()))
        if any(each.stype == sealed.SEALED for each in (arrays or {}).values()):
            raise sealed.refusal(self.strategy, self._key)
        metrics = MetricRecord(dict(metrics or {}))
        for name, value in figures.numbers(record).items():
            if value is not None and name != "round":
                metrics[f"link_{name}" if name in metrics else name] = value
        return arrays, metrics

    def _sum(self, replies: dict[int, Message]) -> tuple[dict[int, Message], dict[str, Any]]:
        """The replies that are in the air's sum, with their arrays sealed; and the round's figures."""
        assert self._link and self._layout
        if replies:
            validate_message_reply_consistency([each.content for each in replies.values()], self._key, True)
        trained = {client: _numbers(reply) for client, reply in replies.items()}
        for client, reply in replies.items():
            self._layout.check(trained[client], f"the reply of node {reply.metadata.src_node_id}")
            [metrics] = reply.content.metric_records.values()
            self._sizes[client] = float(metrics[self._key])  # type: ignore[arg-type]
        if not any(self._sizes[client] for client in replies):
            record = self._link.bill() | {"missing_weight": 1.0}
            self._link.end_round()
            return {}, record
        sizes, usual = np.zeros(self._link.phy.size.clients), np.mean(list(self._sizes.values()))
        sizes[self._invited] = [self._sizes.get(client, usual) for client in self._invited]
        mean, record = self._exchange.mean(trained, sizes)
        for client in self._sent.keys() - replies.keys():
            record["client_status"][client] = "its node failed, or did not reply"
        senders = record["participants"]
        arrays = {name: sealed.sealed(each, sizes[senders]) for name, each in mean.items()}
        return {
            client: _with_arrays(replies[client], {name: each[place] for name, each in arrays.items()})
            for place, client in enumerate(senders)
        }, record

    def _place(self, grid: Grid, sampled: list[int]) -> None:
        """In the order of registering, which in Flower's simulation is that of `partition-id`."""
        nodes = sorted(grid.get_nodes(), key=lambda node: (node.registered_at, node.node_id))
        for node_id in [node.node_id for node in nodes] + sampled:
            self.places.setdefault(node_id, len(self.places))
        if len(self.places) > self.experiment.network.clients:
            raise InputError(
                f"{self.experiment.name}: network.clients is {self.experiment.network.clients}, but Flower has "
                f"had {len(self.places)} nodes, and each needs a place of its own"
            )

    def _open(self, layout: Layout) -> Link:
        config = self.experiment
        link = open_link(config, size=sum(layout.weights.sizes), **self._options)
        self._close = weakref.finalize(self, link.close)  # at the latest, when the program ends
        link.shapes = list(layout.weights.shapes.values())
        if self._state:
            link.load_state_dict(self._state)
        facts = link.describe()
        backend = "virtual radios" if facts.get("virtual") else f"backend {config.backend}"
        log(INFO, "Over the air: %s, on %s", config.name, backend)
        for text in notices.of_unused(unused_settings(config, trains=False)) + facts.get("notes", []):
            log(WARNING, "Over the air: %s", text)
        return link


def _numbers(message: Message) -> Arrays:
    [record] = message.content.array_records.values()
    return {name: array.numpy() for name, array in record.items()}


def _with_arrays(message: Message, arrays: dict[str, Array]) -> Message:
    """A copy with these arrays in place of their namesakes. Flower's messages share their content."""
    [(key, record)] = message.content.array_records.items()
    message, replaced = copy.copy(message), ArrayRecord()
    replaced.update(dict(record) | arrays)  # the constructor would make plain arrays of sealed ones
    message.content = RecordDict(dict(message.content) | {key: replaced})
    return message
