"""A small network, and the 1,797 digits of 8 x 8 pixels that scikit-learn ships."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

TEST_SAMPLES = 300


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


def samples(part: slice) -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[part]
    return torch.from_numpy(images).float()[order] / 16, torch.from_numpy(labels)[order]
