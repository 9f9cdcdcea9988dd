"""The 784-128-10 network of the study in low-rank.yaml."""

from torch import nn


def network() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
