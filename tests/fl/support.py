"""Training without a config, over a link that is only arithmetic."""

from functools import partial

import numpy as np
import torch

import otafl_hw as ota
from fl import state
from fl.algorithms import FedAvg
from fl.clients import Method
from fl.limits import StoppingRule
from fl.optimizers import OptimizerSpec, learning_rates
from fl.schedulers import Scheduler
from fl.server import Policy
from fl.settings import Training
from fl.task import Task
from otafl_hw.build.parts import Parts, link_settings
from otafl_hw.round.client import ClientGroup, Membership
from otafl_hw.round.dry import dry_link
from otafl_hw.round.loop import Round, play
from otafl_hw.round.pool import LocalPool
from phy.schemes.context import NO_CHANNEL
from phy.streams import stream


class MeanLink(ota.schemes.Ideal):
    """The weighted mean. offset: added to the further sums. error: of each sum, as an amplitude over the rows'."""

    def __init__(self, clients=4, offset=0.0, reach=True, lost=(), error=0.0):
        self.offset, self.lost, self.error, self.reach = offset, lost, error, np.broadcast_to(reach, clients)
        self.rng = stream(0, "noise")

    def send(self, transfer):
        transfer.blame(np.isin(transfer.clients, self.lost), NO_CHANNEL)
        mean = super().send(transfer).estimate
        noise = torch.view_as_complex(torch.tensor(self.rng.normal(size=(len(mean), 2))).float())
        level = torch.view_as_real(transfer.symbols).square().mean().sqrt()
        return ota.Outcome(mean + self.error * level * noise, transfer.weights)

    def join(self, round):
        """Leaves out those whom it does not reach, and keeps what the round aggregates."""
        round.cohort.keep_only(self.reach)
        aggregate = round.aggregate

        def watched(updates, weights, scales, groups):
            self.invited, self.weights, self.updates = (
                round.cohort.weights,
                weights,
                round.reveal(updates.handle),
            )
            result = aggregate(updates, weights, scales)
            for mean in result.beside.values():
                mean += self.offset
            return result

        round.aggregate = watched
        return round


class Federation:
    """A server and its clients, which outlast the links that they are given."""

    def __init__(self, task, groups=None):
        streams, count, self.memory = partial(stream, 0), len(task.shares), state.Memory()
        self.learner, self.config = task.learner, ota.load_config("demo", {"network.clients": count})
        self.model = task.global_model(np.array([len(share) for share in task.shares]), streams)
        parts = Parts(MeanLink(), None, [], None)
        self.groups = [
            ClientGroup(
                Membership(np.array(each), count, streams), parts, self.memory, task.trainers(streams)
            )
            for each in groups or [range(count)]
        ]
        self.pool = LocalPool(self.groups, link_settings(self.config).faults.error_floor_db)

    def play(self, number, scheme):
        link = dry_link(self.config, Parts(scheme, None, [], None), self.pool)
        round = Round(scheme.join(link.start_round(number)), self.model)
        play(round)
        return round.finish(StoppingRule({}))

    def state_dict(self):
        return state.pack(self.model.states() | self.memory.states)


def task_of(learner, samples, shares, scheduler=None, algorithm=None, **settings):
    settings, algorithm = Training(**{"rounds": 400} | settings), algorithm or FedAvg()
    method = Method(settings, algorithm, OptimizerSpec.named(settings.optimizer, settings.optimizer_options))
    policy = Policy(settings, algorithm, scheduler or Scheduler(), learning_rates(settings), None, {})
    return Task(learner, samples, samples, shares, method, policy)


def federation_of(*arguments, groups=None, **settings):
    return Federation(task_of(*arguments, **settings), groups)
