"""The stored runs hold this file's fingerprint, so it must stay as it is."""

import torch

import otafl_hw as ota


def _points(count):
    labels = torch.arange(count) % 3
    inputs = (torch.arange(count * 4).view(count, 4) % 7) / 8 + torch.nn.functional.one_hot(labels, 4)
    return inputs, labels


def blobs():
    return _points(36), _points(12)


class Items(torch.utils.data.Dataset):
    def __init__(self, count):
        self.inputs, self.labels = _points(count)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def items():
    return Items(2100), Items(12)


def partly_frozen():
    return torch.nn.Sequential(torch.nn.Linear(4, 5).requires_grad_(False), torch.nn.Linear(5, 3))


class Feedback(ota.Codec):
    """Sends half of what it has, and logs what it found and left."""

    def encode(self, update, client):
        found = client.state.get("residual", torch.zeros_like(update))
        client.state["residual"] = left = (update + found) / 2
        client.log(**{f"found{client.index}": found.norm(), f"left{client.index}": left.norm()})
        return left
