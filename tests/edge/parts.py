"""Parts that the tests' clients import."""

import os
import time
from pathlib import Path

import torch

import otafl_hw as ota

AT_SERVER = {}
"""By round: what to do once, when that round's sum has been accepted."""


def points(count, seed, classes=3):
    generator = torch.Generator().manual_seed(seed)
    targets = torch.arange(count) % classes
    return torch.randn(count, 200, generator=generator) + torch.eye(200)[targets] * 3, targets


def toy():
    return points(90, 0), points(60, 1)


def only_test():
    return None, points(60, 1)


def from_file(file):
    held = torch.load(file)
    return held["inputs"], held["targets"]


def wide():
    hidden = 4 if os.environ.get("OTAFL_TEST_HOST") else 8
    return torch.nn.Sequential(torch.nn.Linear(200, hidden), torch.nn.Linear(hidden, 3))


def frozen(file=None):
    """Its first layer is random and frozen. A host rounds it differently, as another processor does."""
    model = torch.nn.Sequential(torch.nn.Linear(200, 8).requires_grad_(False), torch.nn.Linear(8, 3))
    if file:
        model[0].load_state_dict(torch.load(file))
    elif os.environ.get("OTAFL_TEST_HOST"):
        model[0].weight.nextafter_(torch.ones(()))
    return model


def cells(cell="1", files=()):
    """The toy sets, after reading one cell of a table, and some files."""
    float(cell), [Path(each).read_bytes() for each in files]
    return toy()


def normed():
    return torch.nn.Sequential(torch.nn.Linear(200, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3))


class Feedback(ota.Codec):
    """Sends half of what it has, and logs what it found and left."""

    def __init__(self, fatal_round=None, marker=None):
        self.fatal_round, self.marker = fatal_round, marker

    def encode(self, update, client):
        found = client.state.get("residual", torch.zeros_like(update))
        client.state["residual"] = left = (update + found) / 2
        client.log(**{f"found{client.index}": found.norm(), f"left{client.index}": left.norm()})
        return left

    def decode(self, mean, server):
        AT_SERVER.pop(server.round, lambda: None)()
        if server.round == self.fatal_round and not Path(self.marker).exists():
            Path(self.marker).touch()
            os.kill(os.getpid(), 9)
        return mean


class TwoStages(ota.Codec):
    def encode(self, update, client):
        client.state["update"] = update
        return update[:100]

    def reply(self, mean, server):
        if server.stage == 0:
            server.state["head"] = mean
            return mean

    def answer(self, reply, client):
        client.log(heard=reply.norm())
        return client.state["update"][100:]

    def decode(self, mean, server):
        return torch.cat([server.state["head"], mean])


class Troubled(ota.Algorithm):
    """In round 2, client 1 does something else."""

    def __init__(self, trouble, folder=None):
        self.trouble, self.folder = trouble, folder

    def train(self, client):
        super().train(client)
        if (client.round, client.index) != (2, 1):
            return
        if self.trouble == "stall":
            Path(self.folder, "stalled").touch()
            while Path(self.folder, "stalled").exists():
                time.sleep(0.02)
        elif self.trouble == "nan":
            next(client.model.parameters()).data.fill_(torch.nan)
        else:
            raise SystemExit("a part gave up")


class Quoting(ota.Algorithm):
    """In round 2, client 1 fails with an error that quotes its data."""

    def send(self, update, client):
        if (client.round, client.index) == (2, 1):
            raise ValueError("cannot read " + "Jane Doe")
        return super().send(update, client)


class Peeking(ota.schemes.Mmse):
    def combine(self, transfer, sent):
        transfer.log(energy=transfer.symbols.abs().square().mean())
        return super().combine(transfer, sent)


class Nosy(ota.Scheduler):
    def select(self, round, trained, updates):
        return trained[updates[trained].abs().sum(1).argmax()].reshape(1)


class Whole(ota.schemes.Multicast):
    def send(self, transfer):
        return super().send(transfer)


def table(flipped=False):
    import pandas as pd  # here, since every host imports this module

    inputs, targets = points(60, 1)
    frame = pd.DataFrame(inputs.numpy()).add_prefix("sensor")
    return (frame.iloc[:, ::-1] if flipped else frame), targets
