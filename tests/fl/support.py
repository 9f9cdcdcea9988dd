"""A federation without a config, and a link that is only arithmetic."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from fl.algorithms import FedAvg
from fl.clients import Method
from fl.optimizers import OptimizerSpec, learning_rates
from fl.schedulers import Scheduler
from fl.server import Policy
from fl.settings import Training
from fl.task import Task
from phy.streams import stream


class MeanLink:
    """The weighted mean. offset: added to the further sums. error: of each sum, as an amplitude over the rows'."""

    def __init__(self, clients=4, offset=0.0, reach=True, lost=(), error=0.0):
        self.clients, self.offset, self.lost, self.error = clients, offset, lost, error
        self.reach = np.broadcast_to(reach, clients)

    def start_round(self, index, weights=None):
        self.invited, self.rng = weights, stream(0, "noise", index)

    def sound(self, index, like):
        raise NotImplementedError

    def broadcast(self, model):
        return model.repeat(self.clients, 1)

    def reached(self):
        return self.reach

    def collect(self, name, rows, weights):
        weights = weights * ~np.isin(np.arange(self.clients), self.lost)
        mean = torch.tensor(weights / weights.sum()).float() @ rows
        noise = torch.tensor(self.rng.normal(size=len(mean))).float()
        return mean + self.error * rows[weights > 0].square().mean().sqrt() * noise, np.flatnonzero(weights)

    def aggregate(self, updates, weights, beside):
        self.updates, self.weights = updates, weights
        estimate, heard = self.collect("update", updates, weights)
        return SimpleNamespace(
            estimate=estimate,
            beside={
                name: self.collect(name, rows, weights)[0] + self.offset for name, rows in beside.items()
            },
            status=["sent" if client in heard else "absent" for client in range(self.clients)],
            weights=weights / weights.sum(),
            predicted_error=None,
            metrics={},
        )


def task_of(learner, samples, shares, scheduler=None, algorithm=None, **settings):
    settings, algorithm = Training(**{"rounds": 400} | settings), algorithm or FedAvg()
    method = Method(settings, algorithm, OptimizerSpec.named(settings.optimizer, settings.optimizer_options))
    policy = Policy(settings, algorithm, scheduler or Scheduler(), learning_rates(settings), None, {})
    return Task(learner, samples, samples, shares, method, policy)


def federation_of(*arguments, groups=None, **settings):
    return task_of(*arguments, **settings).federation(partial(stream, 0), groups)
