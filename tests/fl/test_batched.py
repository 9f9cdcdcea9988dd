"""Clients that train as one batch get what they would get in turn."""

import random

import pytest
import torch
from torch import nn

import otafl_hw as ota
from fl import batched, clients
from tests.runs.parts import tiny


class Tied(nn.Module):
    """Uses one layer twice, another never, and has a frozen one."""

    def __init__(self):
        super().__init__()
        self.first, self.unused, self.last = nn.Linear(4, 4), nn.Linear(2, 2), nn.Linear(4, 3)
        self.last.bias.requires_grad_(False)

    def forward(self, inputs):
        return self.last(self.first(self.first(inputs).tanh()))


class Jittery(Tied):
    def forward(self, inputs):
        return super().forward(inputs + self.training * random.random())


class Branching(Tied):
    def forward(self, inputs):
        return super().forward(inputs if inputs.mean() > 0.5 else -inputs)


class Aliased(Tied):
    def __init__(self):
        super().__init__()
        self.weights = [self.first.weight]

    def forward(self, inputs):
        return super().forward(inputs @ self.weights[0])


def by_position():
    """A layer without a bias on inputs of three axes, whose outputs are then changed in place."""
    first = nn.Linear(2, 3, bias=False)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), first, nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(6, 3))


def repeated():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.ReLU(), layer, nn.Linear(4, 3))


def hooked():
    model = Tied()
    model.first.weight.register_hook(lambda gradient: 0 * gradient)
    return model


@pytest.mark.parametrize(
    ("make", "settings", "stacked"),
    [
        (Tied, {}, 4),
        (by_position, {}, 4),
        (Tied, {"training.local_epochs": 2, "training.batch_size": 7}, 4),
        (Tied, {"downlink.scheme": "multicast", "data.partition": "iid"}, 4),
        (lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), {}, 0),
        (Jittery, {}, 0),
        (Branching, {}, 0),
        (Aliased, {}, 0),
        (repeated, {}, 0),
        (hooked, {}, 0),
        (Tied, {"training.clip_norm": 0.1}, 0),
        (Tied, {"training.algorithm": "fedprox"}, 0),
    ],
)
def test_a_stack_trains_as_its_clients_do_in_turn(make, settings, stacked, tmp_path, monkeypatch):
    counts = [0]

    def counting(*arguments):
        losses = batched.train_stacked(*arguments)
        counts.append(len(losses))
        return losses

    config, model = ota.load_config(tiny(uplink__scheme="ideal"), settings), make()
    monkeypatch.setattr(batched, "STACKED_CLIENTS", 3)
    monkeypatch.setattr(clients, "train_stacked", counting)
    at_once = ota.run(config, tmp_path / "a", model=model, report=False)
    monkeypatch.setattr(clients, "can_be_stacked", lambda learner: False)
    in_turn = ota.run(config, tmp_path / "b", model=model, report=False)
    assert max(counts) == stacked
    assert at_once.column("train_loss") == pytest.approx(in_turn.column("train_loss"), rel=1e-5)
    torch.testing.assert_close(at_once.state_dict(), in_turn.state_dict())
