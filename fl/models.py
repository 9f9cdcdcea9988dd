"""The publications' three CNNs, ResNet-18, and a linear model.

Pooling comes before ReLU. The two commute, and ReLU then has a quarter of the values to work on.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from fl.convolution import FourierConv2d
from fl.errors import TaskError


def build(name: str, shape: tuple[int, ...], outputs: int, norm: str = "group") -> nn.Module:
    """Build a built-in model by name. shape: that of one input, which is (channels, height, width) for a CNN."""
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))
    if len(shape) != 3 or min(shape[1:]) < 8:
        raise TaskError(f"model.name: {name} needs inputs [channels, height, width], 8 by 8 or more: {shape}")
    if name == "resnet18":
        return _resnet18(shape[0], min(shape[1:]), outputs, norm)
    layers = {"cnn-small": _small, "cnn-mnist": _mnist, "cnn-cifar": _cifar}[name](*shape, outputs)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _same(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    """A convolution with `same` padding. It is a Fourier one once each output takes some hundreds of products."""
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


def _normalised(inputs: int, outputs: int, kernel: int, stride: int, norm: str) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(
        convolution, nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(2, outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: str) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _normalised(inputs, outputs, 3, stride, norm)
        self.second = _normalised(outputs, outputs, 3, 1, norm)
        self.shortcut = _normalised(inputs, outputs, 1, stride, norm) if stride > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return (self.second(self.first(maps).relu()) + self.shortcut(maps)).relu()


def _resnet18(channels: int, side: int, outputs: int, norm: str) -> nn.Module:
    """ResNet-18. Images of up to 64 pixels a side keep their size in the first layer, as is usual for CIFAR-10."""
    stem = [_normalised(channels, 64, *((3, 1) if side <= 64 else (7, 2)), norm), nn.ReLU()]
    stem += [nn.MaxPool2d(3, 2, 1)] * (side > 64)
    blocks = [_Residual(*pair, norm) for pair in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs))
