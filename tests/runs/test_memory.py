"""Parts that remember: in `state`, which is checkpointed, or elsewhere, which is not."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import otafl_hw as ota
from otafl_hw.build.tasks import build_task
from otafl_hw.config.load import dump_config
from phy.schemes.context import NO_CHANNEL
from tests.runs.parts import tiny


class TopHalf(ota.Codec):
    """Error feedback at the clients, and momentum at the server."""

    def encode(self, update, client):
        total = update + client.state.get("residual", 0)
        sent = total * (total.abs() > total.abs().median())
        client.state["residual"] = total - sent
        return sent

    def decode(self, mean, server):
        if server.round == 5 and os.environ.get("TEST_KILL"):
            signal.raise_signal(signal.SIGKILL)
        server.state["velocity"] = mean + 0.5 * server.state.get("velocity", 0)
        server.log(senders=len(server.senders))
        return server.state["velocity"]


class Rested(ota.Scheduler):
    """Three at random, never the one that came first in the round before."""

    def invite(self, round):
        chosen = round.rng.choice([n for n in range(5) if n != self.state.get("first")], 3, replace=False)
        self.state["first"] = chosen[0]
        return chosen


def troubled(ideal=False):
    class Troubled(ota.schemes.Ideal if ideal else ota.schemes.Mrc):
        def send(self, transfer):
            outcome = super().send(transfer)
            attempt = self.state["attempts"] = self.state.get("attempts", 0) + 1
            if attempt % 3 == 0:
                raise ota.schemes.Spoiled("on purpose")
            transfer.blame((transfer.clients == transfer.clients[0]) & (attempt % 7 == 4), NO_CHANNEL)
            return outcome

    return Troubled()


SETTINGS = {
    "network.clients": 5,
    "training.rounds": 8,
    "training.scheduler": f"{__name__}:Rested",
    "uplink.scheme": f"{__name__}:troubled",
    "uplink.codecs": [{"name": f"{__name__}:TopHalf"}],
}


def test_a_killed_run_with_memory_retries_and_lost_clients_equals_an_unbroken_one(tmp_path):
    config = tiny(**SETTINGS, downlink__scheme="multicast", downlink__power_dbm=30)
    (tmp_path / "mine.yaml").write_text(dump_config(config))
    environment = os.environ | {"TEST_KILL": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "otafl_hw", "run", "mine.yaml", "--out", "a"]
    assert subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).returncode == -9
    assert len(ota.load_run(tmp_path / "a").metrics) == 4
    resumed, unbroken = (ota.run(config, tmp_path / name, resume=True, report=False) for name in "ab")
    assert resumed.metrics == unbroken.metrics
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    for half in (unbroken.metrics[:4], unbroken.metrics[4:]):
        assert {record["senders"] for record in half} == {2, 3} and max(each["attempts"] for each in half) > 1


def test_on_the_ideal_link_it_equals_a_plain_torch_loop(tmp_path):
    plain = {"model.name": "linear", "training.batch_size": 1000, "uplink.options": {"ideal": True}}
    config = tiny(**SETTINGS | plain)
    run, task = ota.run(config, tmp_path, report=False), build_task(config)
    model, residuals, velocity = task.learner.model, {}, 0
    for record in run.metrics:
        start, mean = parameters_to_vector(model.parameters()).detach(), 0
        for client in record["participants"]:
            local, share = copy.deepcopy(model), torch.from_numpy(task.shares[client])
            optimiser = torch.optim.SGD(local.parameters(), lr=0.1)
            for _ in range(2):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(
                    local(task.train.inputs(share)), task.train.targets[share]
                ).backward()
                optimiser.step()
            total = parameters_to_vector(local.parameters()).detach() - start + residuals.get(client, 0)
            sent = total * (total.abs() > total.abs().median())
            residuals[client] = total - sent
            mean += sent * len(share) / sum(len(task.shares[n]) for n in record["participants"])
        velocity = mean + 0.5 * velocity
        vector_to_parameters(start + velocity, model.parameters())
    assert any(record["missing_weight"] for record in run.metrics)
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))


class Hoards(ota.schemes.Mrc):
    residual = 0

    def encode(self, updates):
        self.residual = (updates + self.residual) / 2
        return self.residual


class Counts(ota.Scheduler):
    def invite(self, round):
        self.turn = getattr(self, "turn", 0) + 1
        return [self.turn % 4]


class Drifts(ota.Downlink):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def beam(self, transfer):
        return 1 + 0.1 * self.rng.random(transfer.antennas)


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ({"scheme": Hoards()}, "Hoards.residual"),
        ({"scheduler": Counts()}, "Counts.turn"),
        ({"downlink": Drifts()}, "Drifts.rng"),
    ],
)
def test_memory_outside_state_stays_in_its_run_and_is_not_resumed(parts, name, tmp_path):
    first, second = (ota.run(tiny(), tmp_path / each, report=False, **parts) for each in "ab")
    assert first.metrics == second.metrics
    with pytest.raises(ota.InputError, match=f"cannot resume.*{name} changed.*`state`"):
        ota.run(tiny(training__rounds=5), first.folder, resume=True, **parts)


def test_codecs_given_as_objects_know_the_models_shapes_and_are_in_the_record(tmp_path):
    class Measures(ota.Codec):
        def encode(self, update, client):
            assert client.shapes == [(7, 4), (7,), (7,), (7,), (3, 7), (3,)] and len(update) == 73
            return update * 0 + client.size

        def decode(self, mean, server):
            server.log(size=mean[0])
            return mean * 0

    run = ota.run(tiny(uplink__scheme="ideal"), tmp_path, codecs=[Measures()])
    sizes = np.array(run.manifest["task"]["client_samples"])
    assert run.metrics[0]["size"] == pytest.approx(sizes @ sizes / sizes.sum())
    with pytest.raises(ota.InputError, match=r"given a Python object.*codecs="):
        ota.run(tmp_path / "config.yaml")
