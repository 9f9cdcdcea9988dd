"""Hierarchical federated learning: clusters of clients, each with an edge server at its AP, and a cloud above them.

In each round the clusters take turns, and each moves its own model by a sum over the air. Every `period` rounds the
cloud averages those models and hands the result back, over a backhaul whose bits are charged. The run's own model,
which is tested and saved, is the cloud's. Cluster n is received by AP n alone, so set `clusters` to network.aps.

Try: otafl sweep hierarchical.yaml
"""

import numpy as np
import torch

import otafl_hw as ota


def play(round: ota.Round, clusters: int = 2, period: int = 5) -> None:
    """One round at every edge server, and one at the cloud if it is due."""
    members = np.array_split(np.arange(len(round.sizes)), clusters)
    models = round.state.setdefault("models", round.model.repeat(clusters, 1))
    for ap, clients in enumerate(members):
        updates = round.train(round.broadcast(models[ap], clients=clients, model_id=ap))
        models[ap] += round.aggregate(updates, groups=[clients], aps=[[ap]]).estimate[0]

    if round.number % period == 0:
        samples = torch.tensor([round.sizes[clients].sum() for clients in members]).to(models)
        round.model = samples @ models / samples.sum()
        models[:] = round.model
        round.charge(backhaul_bits=2 * 32 * models.numel())  # each model goes up and comes down, as float32
