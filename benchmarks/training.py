"""Local training beside the usual loop: copy the model, make an optimiser, convolution, ReLU, pooling.

Both take the same steps on the same batches with the same threads, in turns. Each counts its best time.
"""

import argparse
import copy
import time
from functools import partial

import numpy as np
import torch
from torch import nn

from fl import models
from fl.algorithms import FedAvg
from fl.clients import MODEL, Method, Trainers, TrainingOrder
from fl.data import datasets
from fl.learner import Learner
from fl.optimizers import OptimizerSpec
from fl.seeding import CPU
from fl.settings import Training
from fl.state import Memory
from fl.vectors import Rows
from phy.streams import stream

CASES = [("cnn-mnist", 50, 12), ("cnn-small", 100, 5), ("cnn-small", 20, 5)]


def usual_model(name):
    if name == "cnn-small":
        return nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1352, 10)
        )
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def usual_update(model, images, labels, settings, rng):
    local = copy.deepcopy(model)
    optimiser = torch.optim.SGD(local.parameters(), lr=settings.learning_rate)
    for _ in range(settings.local_steps):
        batch = torch.from_numpy(rng.choice(len(labels), settings.batch_size, replace=False))
        optimiser.zero_grad()
        nn.functional.cross_entropy(local(images[batch]), labels[batch]).backward()
        optimiser.step()
    with torch.no_grad():
        flat = nn.utils.parameters_to_vector
        return flat(local.parameters()) - flat(model.parameters())


def compare(name, batch_size, steps, repeats, precision):
    """Seconds for one client's round: the usual loop in float32, and ours."""
    train, _ = datasets.load("mnist-5k", None)
    share, rng = np.arange(len(train)), np.random.default_rng(0)
    images, usual = train.inputs(torch.from_numpy(share)), usual_model(name)
    learner = Learner(models.build(name, (1, 28, 28), 10), train, CPU)
    settings = Training(local_steps=steps, batch_size=batch_size, learning_rate=0.01, precision=precision)
    method = Method(settings, FedAvg(), OptimizerSpec.named("sgd", {}))
    client, start = Trainers(learner, train, {0: share}, method, partial(stream, 0)), learner.payload.read()

    def ours():
        client.begin(1, 1, Memory())
        copies = Rows(np.arange(1), start[None])
        client.train(
            copies.clients, {MODEL: copies}, TrainingOrder(settings.learning_rate, {}, torch.empty(0))
        )

    calls = [lambda: usual_update(usual, images, train.targets, settings, rng), ours]
    best = [float("inf")] * len(calls)
    for _ in range(repeats):
        for index, call in enumerate(calls):
            began = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - began)
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    print(f"One client's round, {torch.get_num_threads()} thread(s), {arguments.precision}")
    for name, batch_size, steps in CASES:
        usual, ours = compare(name, batch_size, steps, arguments.repeats, arguments.precision)
        print(
            f"{name}, {steps} steps of {batch_size}: "
            f"usual {usual * 1e3:.1f} ms, ours {ours * 1e3:.1f} ms, {usual / ours:.2f} times faster"
        )
