import torch


def blobs():
    labels = torch.arange(48) % 3
    inputs = (torch.arange(48 * 4).view(48, 4) % 7) / 8 + torch.nn.functional.one_hot(labels, 4)
    return (inputs[12:], labels[12:]), (inputs[:12], labels[:12])
