"""A Flower strategy that puts another one's training rounds on the link."""

import copy
import weakref
from collections.abc import Callable, Iterable
from itertools import count
from logging import INFO, WARNING
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord
from flwr.common import log
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import validate_message_reply_consistency

from otafl_hw.build.parts import make_codecs
from otafl_hw.config.conditions import unused_settings
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.flower.account import Account
from otafl_hw.flower.exchange import Exchange
from otafl_hw.flower.layout import ArrayLayout
from otafl_hw.flower.messages import arrays_of, numbers, packed, with_arrays, with_weight_alone
from otafl_hw.flower.trial import REPLACED, StrategyCheck, weight_key
from otafl_hw.links import open_link
from otafl_hw.round.link import Link
from otafl_hw.runs import figures, notices
from otafl_hw.runs.stopping import sigterm_as_interrupt
from otafl_hw.storage.folders import json_ready
from phy.errors import InputError

_WITHHELD = "a codec conceals the updates, so the clients' metrics are withheld, and no client evaluates"
_FROM_ZERO = (
    "epsilon counts from zero. If these clients' data has trained this model in another process, that is too low: "
    "give both trainings the same `account` file"
)


class OverTheAir(flower.Strategy):
    """Wraps a Flower strategy, so that its training rounds go over the air.

    Each client trains its own noisy copy of the model, and `strategy` gets the mean that the air gave. config: an
    experiment file, a preset's name or a `Config`. link_options: those of `open_link`, such as `codecs`. account: a
    file that keeps the privacy spent, for a training that goes on in another process. `start` opens and closes the
    link. Around a loop of your own, use a `with` block.
    """

    def __init__(
        self,
        strategy: flower.Strategy,
        config: Config | str | PathLike[str],
        *,
        account: str | PathLike[str] | None = None,
        **link_options: Any,
    ) -> None:
        if isinstance(strategy, OlderStrategy):
            raise InputError(
                f"strategy: {type(strategy).__name__} is of Flower's older interface, flwr.server.strategy. Migrate "
                "the app to Flower's Message API, and take the strategy from flwr.serverapp.strategy"
            )
        if not isinstance(strategy, flower.Strategy):
            raise InputError(
                f"strategy: should be an object of flwr.serverapp.strategy, not {strategy!r:.80}"
            )
        self.strategy, self.experiment = strategy, load_config(config)
        self.link_metrics: list[dict[str, Any]] = []
        """The link's metrics, with one record for each round."""
        self._configure, self._aggregate = strategy.configure_train, strategy.aggregate_train
        self._configure_evaluate = strategy.configure_evaluate
        self._trial, self._options = StrategyCheck(strategy, self._aggregate), link_options
        self._conceals = any(
            each.conceals for each in make_codecs(self.experiment, link_options.get("codecs"))
        )
        if account is not None and not self._conceals:
            raise InputError("account: it counts the privacy that is spent, so uplink.codecs needs `private`")
        self._file = None if account is None else Path(account)
        self._account = Account.read(self._file) if self._file else Account()
        self._link: Link | None = None
        self._close: Callable[[], object] = lambda: None
        self._layout: ArrayLayout | None = None
        self._exchange: Exchange | None = None
        self._state: dict[str, Any] = {}
        self._sizes: dict[int, float] = {}
        """Each client's weight, such as its number of examples, from its latest reply."""
        self._invited: list[int] = []
        self._sent: dict[int, Message] = {}
        self.places: dict[int, int] = {}
        """Each node's index among the network's clients, by its id."""
        self._own = set(vars(self))

    def __getattr__(self, name: str) -> Any:
        """Look an unknown attribute up on the inner strategy, so that an app can still use that one's methods."""
        if name == "strategy":
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an unknown attribute on the inner strategy, so that an app can still change that one's settings."""
        own = vars(self).get("_own")
        if own is None or name in own or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.strategy, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Close the link. A later round opens it again, with the codecs' states as they were."""
        if link := self._link:
            self._link = None
            try:
                self._state = link.state_dict()
            finally:
                self._close()

    def start(self, *args: Any, **kwargs: Any) -> flower.Result:
        """The inner strategy's `start`, which an app may have overridden, with its training on the air."""
        ours = {name: getattr(self, name) for name in REPLACED}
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
        """The inner strategy's messages. There are none under a privacy codec, since a reported loss would leak."""
        return [] if self._conceals else self._configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The inner strategy's messages, each with that client's copy. A client that the downlink missed gets none."""
        messages = list(self._configure(server_round, arrays, config, grid))
        self._invited, self._sent = [], {}
        if not messages:
            return []
        nodes = [message.metadata.dst_node_id for message in messages]
        records = [dict(message.content.array_records) for message in messages]
        if len(set(nodes)) < len(nodes) or len(records[0]) != 1 or any(r != records[0] for r in records):
            raise InputError(
                f"{type(self.strategy).__name__} must send each node one message, with one ArrayRecord that is "
                "the same for all: the downlink is a broadcast"
            )
        model = arrays_of(messages[0])
        layout = self._layout = self._layout or ArrayLayout(model)
        layout.check(model, "the global model")
        if self._conceals and not self._link:
            self._account.inherit(model)
            if self._file:  # another training may have added to it since
                self._account.add(Account.read(self._file))
        self._place(grid, nodes)
        by_client = {self.places[node]: message for node, message in zip(nodes, messages, strict=True)}
        link = self._link = self._link or self._open(layout)
        self._invited = list(by_client)
        self._account.rounds += 1
        self._keep_account()
        round = link.start_round(self._account.rounds, np.isin(np.arange(link.radios.clients), self._invited))
        exchange = self._exchange = Exchange(link, round, layout, model)
        for client in filter(link.reached().__getitem__, by_client):
            self._sent[client] = with_arrays(by_client[client], packed(exchange.copy(client)))
        return list(self._sent.values())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The inner strategy's result from the air's mean, with the link's figures among the metrics."""
        if not self._invited:
            return self._aggregate(server_round, replies)
        by_client = dict(sorted((self.places[each.metadata.src_node_id], each) for each in replies))
        answered = {client: each for client, each in by_client.items() if each.has_content()}
        heard, record = self._sum(server_round, answered)
        self.link_metrics.append(record := json_ready({"round": server_round} | record))
        for note in record["notes"]:
            log(WARNING, "Over the air: %s", note)
        for client, reply in by_client.items():
            if reply.has_content() and client not in heard:
                lost = Error(0, "its update is not in the air's sum")
                by_client[client] = Message(lost, reply_to=self._sent[client])
        arrays, metrics = self._aggregate(server_round, list((by_client | heard).values()))
        if arrays and self._conceals:
            self._account.claim(numbers(arrays))
        metrics = MetricRecord(dict(metrics or {}))
        for name, value in figures.numbers(record).items():
            if value is not None and name != "round":
                metrics[f"link_{name}" if name in metrics else name] = value
        return arrays, metrics

    def _sum(
        self, server_round: int, replies: dict[int, Message]
    ) -> tuple[dict[int, Message], dict[str, Any]]:
        """The replies that are in the air's sum, with the mean in place of their arrays; and the round's figures."""
        assert self._link and self._layout and self._exchange
        key = weight_key(self.strategy)
        if replies:
            validate_message_reply_consistency([each.content for each in replies.values()], key, True)
        trained = {client: arrays_of(reply) for client, reply in replies.items()}
        for client, reply in replies.items():
            self._layout.check(trained[client], f"the reply of node {reply.metadata.src_node_id}")
            [metrics] = reply.content.metric_records.values()
            self._sizes[client] = float(metrics[key])  # type: ignore[arg-type]
        if not any(self._sizes[client] for client in replies):
            record = self._exchange.round.bill() | {"missing_weight": 1.0}
            self._link.end_round()
            return {}, record
        sizes, usual = np.zeros(self._link.radios.clients), np.mean(list(self._sizes.values()))
        sizes[self._invited] = [self._sizes.get(client, usual) for client in self._invited]
        try:
            mean, record = self._exchange.mean(trained, sizes)
        finally:
            self._keep_account()
        for client in self._sent.keys() - replies.keys():
            record["client_status"][client] = "its node failed, or did not reply"
        senders, arrays = record["participants"], packed(mean)
        heard = {client: with_arrays(replies[client], arrays) for client in senders}
        if self._conceals:
            heard = {client: with_weight_alone(reply, key) for client, reply in heard.items()}
        start = self._exchange.model
        on_air = {
            name: start[name].astype(mean[name].dtype) for name in self._layout.floating if name in mean
        }
        self._trial.check(server_round, list(heard.values()), on_air, sizes[senders])
        return heard, record

    def _keep_account(self) -> None:
        assert self._link
        self._account.spent, self._account.places = copy.deepcopy(self._link.spent()), dict(self.places)
        if self._file:
            self._account.write(self._file)

    def _place(self, grid: Grid, sampled: list[int]) -> None:
        """Give each new node a client index, in the order of registering: in Flower's simulation, by `partition-id`.

        A node that the account knows keeps its place, and with it the privacy that it has spent.
        """
        nodes = sorted(grid.get_nodes(), key=lambda node: (node.registered_at, node.node_id))
        ids = list(dict.fromkeys([node.node_id for node in nodes] + sampled))
        if not self.places:
            self.places.update({node: place for node, place in self._account.places.items() if node in ids})
        taken = set(self.places.values())
        free = (place for place in count() if place not in taken)
        self.places.update({node: next(free) for node in ids if node not in self.places})
        if (needed := max(self.places.values()) + 1) > self.experiment.network.clients:
            raise InputError(
                f"{self.experiment.name}: network.clients is {self.experiment.network.clients}, but Flower has "
                f"had {needed} nodes, and each needs a place of its own"
            )

    def _open(self, layout: ArrayLayout) -> Link:
        config = self.experiment
        link = open_link(config, size=sum(layout.weights.sizes), **self._options)
        self._close = weakref.finalize(self, link.close)  # at the latest, when the program ends
        if self._state:
            link.load_state_dict(self._state)
        facts, cautions = link.describe(), notices.of_unused(unused_settings(config, trains=False))
        if self._conceals:
            link.add_spent(self._account.spent)
            cautions.append(_WITHHELD)
            if not self._account.rounds and not self._file:
                cautions.append(_FROM_ZERO)
        backend = "virtual radios" if facts.get("virtual") else f"backend {config.backend}"
        log(INFO, "Over the air: %s, on %s", config.name, backend)
        for text in cautions + facts.get("notes", []):
            log(WARNING, "Over the air: %s", text)
        return link
