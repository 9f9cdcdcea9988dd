"""Loops and parts of a user's own, for the tests of `training.loop`."""

import torch

import otafl_hw as ota


def builtin(round):
    updates = round.train(round.broadcast(round.model, clients=round.invite()))
    round.apply(round.aggregate(updates, round.select(updates)))


def by_hand(round):
    round.model = round.model + round.aggregate(round.train(round.broadcast(round.model))).estimate


def two_models(round, every=2):
    """Each half of the clients has a model, and both are summed at once."""
    halves = [list(range(len(round.sizes)))[start::2] for start in (0, 1)]
    models = round.state.get("models", {0: round.model, 1: round.model})
    updates = round.train(*(round.broadcast(models[half], clients=halves[half]) for half in (0, 1)))
    means = round.aggregate(updates, groups=halves).estimate
    models = {half: models[half] + means[half] for half in (0, 1)}
    round.model = (models[0] + models[1]) / 2
    if round.number % every == 0:
        models = dict.fromkeys(models, round.model)
        round.charge(backhaul_bits=64 * len(round.model))
    round.state["models"] = models
    round.log(draw=round.rng.random())


def first_is_heard(round):
    updates = round.train(round.broadcast(round.model))
    round.apply(round.aggregate(updates, torch.eye(len(round.sizes))[0]))


class Counting(ota.Algorithm):
    """Counts its trainings in both memories, and takes 1 s more than the client before it."""

    def train(self, client):
        for memory in (client.state, client.persistent):
            memory["trainings"] = memory.get("trainings", 0) + 1
        client.charge(compute_s=client.index + 1, joules=2)
        if client.index == 1:
            client.log(heard=client.state["trainings"], trained_ever=client.persistent["trainings"])
        super().train(client)
