"""The publications' three CNNs, and a linear model.

Pooling comes before ReLU. The two commute, and ReLU then has a quarter of the values to work on.
"""

import math

import torch
from torch import nn

from fl.convolution import FourierConv2d
from fl.errors import TaskError


def build(name: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """shape: of one input; (channels, height, width) for a CNN."""
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))
    if len(shape) != 3 or min(shape[1:]) < 8:
        raise TaskError(f"model.name: {name} needs inputs [channels, height, width], 8 by 8 or more: {shape}")
    layers = {"cnn-small": _small, "cnn-mnist": _mnist, "cnn-cifar": _cifar}[name](*shape, outputs)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _same(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    """The transforms pay once each output value takes some hundreds of products."""
    if inputs * kernel**2 >= 512:
        return FourierConv2d(inputs, outputs, kernel)
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)


def _pool() -> list[nn.Module]:
    return [nn.MaxPool2d(2), nn.ReLU()]


def _small(channels: int, height: int, width: int, outputs: int) -> list[nn.Module]:
    features = 8 * ((height - 2) // 2) * ((width - 2) // 2)
    return [nn.Conv2d(channels, 8, 3), *_pool(), nn.Flatten(), nn.Linear(features, outputs)]


def _mnist(channels: int, height: int, width: int, outputs: int) -> list[nn.Module]:
    return [
        _same(channels, 32, 5),
        *_pool(),
        _same(32, 64, 5),
        *_pool(),
        nn.Flatten(),
        nn.Linear(64 * (height // 4) * (width // 4), 128),
        nn.ReLU(),
        nn.Linear(128, outputs),
    ]


def _cifar(channels: int, height: int, width: int, outputs: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for before, after, dropout in ((channels, 32, 0.2), (32, 64, 0.3), (64, 128, 0.4)):
        layers += [
            _same(before, after, 3),
            nn.ReLU(inplace=True),
            _same(after, after, 3),
            *_pool(),
            nn.Dropout(dropout),
        ]
    # He's initialisation. With torch's default, the signal fades over six layers and SGD stalls at chance.
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return [*layers, nn.Flatten(), nn.Linear(128 * (height // 8) * (width // 8), outputs)]
