"""Flower's own client apps and messages, on a grid in this process."""

import random

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from torch import nn

import otafl_hw as ota

NODES = (70, 2**63 + 5, 11, 40)
"""The nodes' ids, in the order of registering."""
SIZES = (10, 20, 40, 90)
IDEAL = {"uplink.scheme": "ideal"}
NOISY_COPIES = IDEAL | {"downlink.scheme": "multicast", "downlink.power_dbm": -20}


def experiment(settings=IDEAL):
    return ota.load_config("demo", {"network.clients": 4, "network.aps": 4, "network.side_m": 100} | settings)


class LocalGrid(Grid):
    """Nodes are listed, and reply, in a new order each time."""

    set_run = run = create_message = push_messages = pull_messages = None

    def __init__(self, app, nodes=NODES, run_config=None):
        self.app, self.nodes, self.run_config = app, list(nodes), run_config or {}
        self.failing, self.silent, self.rounds = set(), set(), []
        self._rng = random.Random(0)
        random.seed(0)  # Flower samples with it

    def get_node_ids(self):
        return self._rng.sample(self.nodes, len(self.nodes))

    def get_nodes(self):
        return [NodeInfo(node_id=id, registered_at=str(self.nodes.index(id))) for id in sorted(self.nodes)]

    def send_and_receive(self, messages, *, timeout=None):
        by_index = {self.nodes.index(each.metadata.dst_node_id): each for each in messages}
        if by_index:
            self.rounds.append({index: numbers(each.content["arrays"]) for index, each in by_index.items()})
        replies = [self._reply(index, each) for index, each in by_index.items() if index not in self.silent]
        return self._rng.sample(replies, len(replies))

    def _reply(self, index, message):
        if index in self.failing:
            return Message(Error(2, "out of memory"), reply_to=message)
        node = {"partition-id": index, "num-partitions": len(self.nodes)}
        return self.app(message, Context(1, self.nodes[index], node, RecordDict(), self.run_config))


def numbers(record):
    return {name: array.numpy() for name, array in record.items()}


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(each)) for name, each in arrays.items()})


def client_app(train, key="num-examples", sizes=SIZES, mods=None):
    """train: from a client's index, its arrays and the round's config to its new arrays."""
    app = ClientApp(mods=mods)

    @app.train()
    def _(message, context):
        index = context.node_config["partition-id"]
        arrays = train(index, numbers(message.content["arrays"]), message.content["config"])
        metrics = MetricRecord({key: sizes[index], "train_loss": 1.0 + index})
        return Message(RecordDict({"arrays": record(arrays), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def _(message, context):
        return Message(RecordDict({"metrics": MetricRecord({key: 1, "loss": 0.5})}), reply_to=message)

    return app


def marking(index, arrays, config):
    """Each client adds 1 to its own entry of `w`, so the mean shows each one's weight."""
    return arrays | {"w": arrays["w"] + np.eye(len(arrays["w"]), dtype=arrays["w"].dtype)[index]}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))


def learning(index, arrays, config, input_scale=1):
    model = network()
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.from_numpy, arrays.values()), strict=True)))
    inputs = torch.randn(SIZES[index], 20, generator=torch.Generator().manual_seed(index))
    start = [each.detach().clone() for each in model.parameters()]
    for _ in range(2 + index):
        loss = nn.functional.cross_entropy(model(inputs * input_scale), inputs[:, :3].argmax(1))
        drift = sum((now - was).square().sum() for now, was in zip(model.parameters(), start, strict=True))
        model.zero_grad()
        (loss + config.get("proximal-mu", 0) / 2 * drift).backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad
    return dict(zip(arrays, (each.numpy() for each in model.state_dict().values()), strict=True))
