"""A user's own parts, small enough to train in milliseconds, and the helpers that run them."""

import os
import signal

import torch
from torch import nn

import otafl_hw as ota

TINY = {
    "data.name": "tests.runs.parts:blobs",
    "data.partition": "dirichlet",
    "model.name": "tests.runs.parts:network",
    "training.rounds": 4,
    "training.local_steps": 2,
    "training.learning_rate": 0.1,
    "network.clients": 4,
    "network.aps": 4,
}


def tiny(**overrides):
    return ota.load_config("demo", TINY | {key.replace("__", "."): value for key, value in overrides.items()})


def train(config, out=None, **arguments):
    return ota.run(config, out, report=False, **arguments)


def same_model(one, other):
    return all(torch.equal(value, other.state_dict()[name]) for name, value in one.state_dict().items())


def blobs(samples=120):
    labels = torch.arange(samples) % 3
    inputs = torch.randn(samples, 4) + 2 * nn.functional.one_hot(labels, 4)
    return (inputs[30:], labels[30:]), (inputs[:30], labels[:30])


def network(width=7):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, 3))


class Signalled(ota.Scheduler):
    """In round 3, sends its own process the signal that the environment names."""

    def select(self, round, trained, updates):
        if round.number == 3 and (name := os.environ.get("TEST_SIGNAL")):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
            signal.raise_signal(signal.Signals[name])
        return trained
