import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fl import models
from fl.convolution import FourierConv2d
from fl.data.reading import as_samples
from fl.errors import Diverged, TaskError
from fl.learner import Learner
from fl.schedulers import Largest, Random, Scheduler
from fl.seeding import CPU, seeded
from tests.fl.support import MeanLink, federation_of

INPUTS = torch.tensor(np.random.default_rng(0).normal(size=(60, 5))).float()
SAMPLES = as_samples((INPUTS, INPUTS[:, :3].argmax(1)), "training")
SHARES = np.split(np.arange(60), [6, 16, 30])


@pytest.fixture(autouse=True)
def initial_weights():
    with seeded(np.random.default_rng(0)):
        yield


def federation(model, scheduler=None, samples=SAMPLES, **settings):
    return federation_of(Learner(model, samples, CPU), samples, SHARES, scheduler, **settings)


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("cnn-small", (1, 28, 28), 13_610),
        ("cnn-mnist", (1, 28, 28), 454_922),
        ("cnn-cifar", (3, 32, 32), 307_498),
        ("resnet18", (3, 32, 32), 11_173_962),
        ("linear", (1, 28, 28), 7_850),
    ],
)
def test_models_have_the_published_sizes(name, shape, count):
    model = models.build(name, shape, 10)
    assert sum(each.numel() for each in model.parameters()) == count
    assert model(torch.zeros(2, *shape)).shape == (2, 10)


@given(st.integers(1, 17), st.integers(1, 17), st.sampled_from([1, 3, 5, 7]))
def test_the_fourier_convolution_is_the_plain_one(height, width, kernel):
    layer = FourierConv2d(3, 4, kernel).double()
    maps = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    results = [
        (output, *torch.autograd.grad(output.sin().sum(), [maps, *layer.parameters()]))
        for output in (layer(maps), nn.Conv2d.forward(layer, maps))
    ]
    torch.testing.assert_close(*results)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.first, self.second, self.norm = (
            nn.Linear(5, 5),
            nn.Linear(5, 5),
            nn.BatchNorm1d(5, momentum=None),
        )
        self.second.weight = self.first.weight
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, -torch.inf]))

    def forward(self, inputs):
        return self.second(self.norm(self.first(self.frozen(inputs))).relu()) + self.mask


def test_rounds_equal_federated_averaging_written_the_usual_way():
    expected = Awkward()
    server = federation(copy.deepcopy(expected), local_steps=3, batch_size=60, learning_rate=0.2)
    assert server.learner.payload.size == 25 + 5 + 5 + 10 + 2 + 10
    for number in (1, 2):
        states = []
        for share in SHARES:
            local = copy.deepcopy(expected).train()
            optimiser = torch.optim.SGD(local.parameters(), lr=0.2)
            for _ in range(3):
                optimiser.zero_grad()
                nn.functional.cross_entropy(local(INPUTS[share]), SAMPLES.targets[share]).backward()
                optimiser.step()
            states.append(local.state_dict())
        pairs = list(zip(states, SHARES, strict=True))
        expected.load_state_dict({k: sum(s[k].double() * len(n) for s, n in pairs) / 60 for k in states[0]})
        record = server.play(number, MeanLink())
        torch.testing.assert_close(server.learner.model.state_dict(), expected.state_dict())
        correct = expected.eval()(INPUTS).argmax(1) == SAMPLES.targets
        assert record["test_accuracy"] == pytest.approx(correct.float().mean().item())


def test_noise_makes_no_variance_negative():
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    record = federation(model).play(1, MeanLink(offset=-1e3))
    assert model[1].running_var.tolist() == [1, 1, 1] and model[1].running_mean.max() < -4
    assert model[1].num_batches_tracked == 5 and np.isfinite(record["test_loss"])


def test_a_clients_work_depends_on_no_other_client_and_no_global_generator():
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 3))
    everyone, some = MeanLink(), MeanLink(reach=(False, True, False, True))
    federation(copy.deepcopy(model), batch_size=4).play(1, everyone)
    server = federation(model, batch_size=4)
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    server.play(1, some)
    assert torch.equal(some.updates, everyone.updates * torch.tensor(some.reach)[:, None])
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), np.random.get_state()[1].tolist())


def test_random_scheduling_trains_only_those_drawn():
    server, link, drawn = federation(nn.Linear(5, 3), Random(2)), MeanLink(), set()
    for number in range(1, 9):
        server.play(number, link)
        assert np.array_equal(link.invited, link.weights) and np.count_nonzero(link.weights) == 2
        assert np.array_equal(link.updates.any(1), link.weights > 0)
        drawn.add(tuple(link.weights))
    assert len(drawn) > 2


def test_the_largest_updates_are_sent_at_their_data_weights():
    link = MeanLink()
    federation(nn.Linear(5, 3), Largest(2)).play(1, link)
    norms = link.updates.norm(dim=1).numpy()
    assert link.weights.tolist() == (np.array([6, 10, 14, 30]) * (norms >= np.sort(norms)[2])).tolist()


@pytest.mark.parametrize("choice", [[4], [-1], [0.5], [True, False, True, True], None])
def test_a_schedulers_bad_choice_is_refused(choice):
    class Bad(Scheduler):
        def invite(self, round):
            return choice

    with pytest.raises(TaskError, match="invite"):
        federation(nn.Linear(5, 3), Bad()).play(1, MeanLink())


def test_a_select_from_a_mixin_gets_the_updates():
    class Smallest:
        def select(self, round, trained, updates):
            return trained[[int(updates[trained].norm(dim=1).argmin())]]

    class Mixed(Smallest, Scheduler):
        pass

    class Declared(Mixed):
        reads_updates = False

    federation(nn.Linear(5, 3), Mixed()).play(1, MeanLink())
    with pytest.raises(TaskError, match="reads the updates"):
        federation(nn.Linear(5, 3), Declared()).play(1, MeanLink())


def test_a_regression_converges_and_too_large_a_step_diverges():
    samples = as_samples((INPUTS, INPUTS @ torch.arange(5.0)), "training")
    server = federation(nn.Linear(5, 1), samples=samples, rounds=20, evaluate_every=15)
    records = [server.play(number, MeanLink()) for number in range(1, 21)]
    assert [each["round"] for each in records if each["test_loss"] is not None] == [15, 20]
    assert records[-1]["test_loss"] < 1e-4 and records[-1]["test_accuracy"] is None
    with pytest.raises(Diverged, match="client 0"):
        federation(nn.Linear(5, 1), samples=samples, learning_rate=1e4).play(1, MeanLink())


def test_bfloat16_changes_an_update_a_little():
    model, links = nn.Linear(5, 3), (MeanLink(), MeanLink())
    for precision, link in zip(("float32", "bfloat16"), links, strict=True):
        federation(copy.deepcopy(model), precision=precision).play(1, link)
    assert 0 < (links[0].updates - links[1].updates).norm() / links[0].updates.norm() < 2**-5


@pytest.mark.parametrize("shape", [(4, 3), (5, 2)])
def test_a_model_that_does_not_fit_the_data_is_refused(shape):
    with pytest.raises(TaskError, match="does not fit"):
        Learner(nn.Linear(*shape), SAMPLES, CPU)
