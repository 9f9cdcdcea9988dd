"""Users' models and data either train rightly, or are refused with the cause."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

from fl.data.reading import as_samples
from fl.errors import TaskError
from fl.learner import Learner
from fl.seeding import CPU, seeded
from phy.streams import stream
from tests.fl.support import MeanLink, federation_of

X = torch.randn(60, 8, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)
TOKENS = (torch.arange(60)[:, None] + torch.arange(7)) % 6
SHARES = np.split(np.arange(60), 2)
SETTINGS = {"local_steps": 3, "batch_size": 10, "learning_rate": 0.5, "evaluate_every": 400}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def initial_weights():
    with seeded(np.random.default_rng(0)):
        yield


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def learner_of(model, inputs=X, targets=Y):
    samples = as_samples((inputs, targets), "training")
    return Learner(model, samples, CPU), samples


def play(learner, samples, rounds, after=lambda: None):
    """Federated averaging of two equal clients."""
    server = federation_of(learner, samples, SHARES, **SETTINGS)
    for number in rounds:
        server.play(number + 1, MeanLink(2))
        after()
    return learner.payload.read()


class Noted(nn.Linear):
    def get_extra_state(self):
        return {"note": 1}


def tagger(*more):
    return nn.Sequential(nn.Embedding(6, 16), nn.Linear(16, 6), *more)


def dense(outputs, function):
    return nn.Sequential(nn.Linear(8, outputs), Then(function))


@pytest.mark.parametrize(
    ("model", "inputs", "targets", "cause"),
    [
        (lambda: nn.Linear(8, 3), X, 0.2 * torch.complex(X[:, 0], X[:, 1]), "complex ones two"),
        (lambda: dense(2, torch.view_as_complex), X, X[:, 0], "one output each"),
        (lambda: dense(6, lambda out: torch.view_as_complex(out.view(-1, 3, 2))), X, Y, "not real scores"),
        (lambda: nn.Linear(8, 3), X, Y - 1, "a target is -1.*padding is -100"),
        (
            lambda: nn.Linear(8, 3),
            X.index_fill(0, torch.tensor(37), torch.nan),
            Y,
            "sample 37 of the tr.*NaN",
        ),
        (lambda: dense(3, lambda out: (out, out.sum())), X, Y, "whole loss is ambiguous"),
        (lambda: dense(3, lambda out: None), X, Y, "NoneType with no tensor"),
        (lambda: nn.Linear(8, 3), X * 1j, Y, "inputs are torch.complex64"),
        (lambda: nn.Linear(8, 3), X, nn.functional.one_hot(Y), "one-hot"),
        (lambda: nn.Linear(8, 3), X, X[:, :3] > 0, "one-hot"),
        (lambda: nn.Linear(8, 1), X, Y, "2 classes apart, but a target is 2"),
        (lambda: nn.Linear(8, 3), X, Y.float(), "classes must be integers"),
        (lambda: dense(6, lambda out: out.view(-1, 3, 2)), X, X[:, :6].view(-1, 2, 3), "targets' order"),
        (lambda: dense(4, lambda out: out.T), X, X[:, :4], r"\[4, 3\] for targets \[3, 4\]"),
        (lambda: dense(3, lambda out: (out, out)), X, Y, "which of its outputs.*ambiguous"),
        (tagger, TOKENS[:, :5], nn.functional.one_hot(TOKENS[:, 5]), "follows the input's size"),
        (lambda: dense(36, lambda out: out.view(-1, 6, 6)), X, TOKENS[:, :6], "ambiguous.*spare class"),
        (lambda: Noted(8, 3), X, Y, "only tensors.*_extra_state"),
        (lambda: nn.Linear(8, 3).bfloat16(), X, Y, r"bfloat16.*model\.float\(\)"),
    ],
)
def test_what_would_be_misread_is_refused(model, inputs, targets, cause):
    with pytest.raises(TaskError, match=cause):
        learner_of(model(), inputs, targets)


WAVES = torch.view_as_complex(X.view(-1, 4, 2))
MAPS = torch.randn(60, 3, 3, 3, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize(
    ("model", "inputs", "targets"),
    [
        (lambda: nn.Conv2d(3, 3, 1), MAPS, MAPS.argmax(1)),
        (lambda: nn.Conv2d(3, 3, 1), MAPS[..., :2], MAPS[..., :2].argmax(1)),
        (lambda: tagger(Then(lambda out: out.movedim(-1, 1))), TOKENS[:, :6], TOKENS[:, 1:]),
        (lambda: dense(12, lambda out: out.view(-1, 2, 6)), X, X[:, :6] > 0),
        (lambda: nn.Linear(8, 2), X, X[:, 0] > 0),
        (lambda: nn.Sequential(Then(torch.imag), nn.Linear(8, 3)), X.double() * 1j, Y),
        (lambda: nn.Linear(8, 6), X, X[:, :6].view(-1, 2, 3)),
        (tagger, TOKENS[:, :6], TOKENS[:, 1:]),
        (tagger, TOKENS[:, :5], TOKENS[:, 1:6]),
        (lambda: nn.Linear(8, 1), X, X[:, 0] > 0),
        (lambda: dense(1, torch.squeeze), X, (X[:, :1] > 0).int()),
        (lambda: dense(3, lambda out: (out.repeat(1, 2), out)), X, Y),
        (lambda: dense(3, lambda out: {"out": out}), X, Y),
        (lambda: nn.Linear(8, 2), X, torch.complex(X[:, 0], X[:, 1])),
        (lambda: nn.Linear(4, 1, dtype=torch.complex64), WAVES / 2, WAVES[:, :1] * 1j),
        (lambda: nn.Sequential(nn.Linear(8, 32).bfloat16().requires_grad_(False), nn.Linear(32, 3)), X, Y),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)), X, Y),
        (lambda: nn.LazyLinear(3), X, Y),
        (lambda: nn.utils.weight_norm(nn.Linear(8, 3)), X, Y),
        (lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3))), X, Y),
    ],
)
def test_what_can_be_read_trains(model, inputs, targets):
    learner, samples = learner_of(model(), inputs, targets)
    play(learner, samples, range(15))
    result = learner.evaluate(samples, stream(0, "test"))
    assert result.loss < 1e-3 if result.accuracy is None else result.accuracy > 0.9


def test_the_test_set_has_the_training_sets_kind_of_target():
    learner, _ = learner_of(nn.Linear(8, 3))
    with pytest.raises(TaskError, match="integer classes"):
        learner.check(as_samples((X, nn.functional.one_hot(Y).float()), "test"))


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (
            [(row[: 7 if n == 37 else 8], 0) for n, row in enumerate(X)],
            r"sample 37 .* has the shapes \[\[7\]",
        ),
        ([{"inputs": row, "labels": 0, "target": 1} for row in X], "sample 0 .*both `labels` and `target`"),
        (X, "sample 0 .*is a Tensor"),
        ([(None if n == 5 else row, 0) for n, row in enumerate(X)], "sample 5 .*NoneType"),
        ((X[:3], ["a", float("nan"), "b"]), "sample 1 .*nan among text"),
        (torch.utils.data.DataLoader(X), "its `dataset`"),
    ],
)
def test_items_that_are_no_input_and_target_are_named(items, cause):
    with pytest.raises(TaskError, match=cause):
        as_samples(items, "training")


class Centre(nn.Module):
    """Subtracts a running mean, which it updates in evaluation too."""

    def __init__(self, start, persistent=True):
        super().__init__()
        self.register_buffer("mean", start, persistent)
        self.register_buffer("steps", torch.tensor(0), persistent)

    def forward(self, inputs):
        self.steps += 1
        mean = inputs.detach().mean(0)
        self.mean = mean if self.mean is None else 0.9 * self.mean + 0.1 * mean
        return inputs - self.mean * (1 - 1 / self.steps)


class Peak(nn.Module):
    """Evaluation alone changes it, through a plain attribute."""

    peak = 1.0

    def forward(self, inputs):
        if not self.training:
            self.peak = max(self.peak, inputs.abs().max().item())
        return inputs / self.peak


class Table(nn.Module):
    """Builds a constant when it first needs it."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", None, persistent=False)

    def forward(self, inputs):
        if inputs.shape[1] > self.length:
            self.length, self.table = inputs.shape[1], torch.linspace(0, 1, inputs.shape[1])
        return inputs + self.table


def renormalising():
    return nn.Sequential(
        Then(lambda x: (x[:, 0].abs() * 2).long().clamp(max=19)), nn.Embedding(20, 8, max_norm=1)
    )


STATEFUL = {
    "observer": quantization.FakeQuantize,
    "per-channel observer": partial(
        quantization.FakeQuantize, quantization.MovingAveragePerChannelMinMaxObserver, ch_axis=1
    ),
    "unsaved": lambda: Centre(torch.zeros(8), persistent=False),
    "grows and turns real": lambda: Centre(torch.tensor(0)),
    "starts as None": lambda: Centre(None, persistent=False),
    "attribute": Peak,
    "cache": Table,
    "parameter": renormalising,
    "frozen parameter": lambda: renormalising().requires_grad_(False),
}


@pytest.fixture(params=STATEFUL)
def model(request):
    return nn.Sequential(STATEFUL[request.param](), nn.Linear(8, 3))


def test_training_is_the_same_whatever_is_evaluated(model):
    wanted = play(*learner_of(copy.deepcopy(model)), range(3))
    (learner, samples), test = learner_of(model), as_samples((50 * X + 9, Y), "test")
    learner.check(test)
    got = play(learner, samples, range(3), lambda: learner.evaluate(test, stream(0, "test")))
    assert torch.equal(got, wanted) and got.isfinite().all()


def test_a_client_inherits_nothing_from_the_one_before(model):
    learner, samples = learner_of(model)
    links = MeanLink(2), MeanLink(2, reach=(False, True))
    for link in links:
        federation_of(learner.twin(), samples, SHARES, **SETTINGS).play(1, link)
    assert torch.equal(links[0].updates[1], links[1].updates[1])


def test_a_learners_state_resumes_exactly(model):
    (unbroken, samples), (resumed, _) = learner_of(copy.deepcopy(model)), learner_of(model)
    play(unbroken, samples, range(2))
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    assert torch.equal(play(resumed, samples, [2]), play(unbroken, samples, [2]))


def test_unsaved_buffers_stay_out_of_the_modules_state():
    from fl.learner import module_state

    model = nn.Sequential(Centre(torch.zeros(8), persistent=False), nn.Linear(8, 3))
    (trained, samples), (fresh, _) = learner_of(copy.deepcopy(model)), learner_of(copy.deepcopy(model))
    play(trained, samples, [0])
    model.load_state_dict(module_state(trained.state_dict()))
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.model[1].weight, trained.model[1].weight) and fresh.model[0].steps == 0


def test_the_trials_leave_a_buffers_first_value_and_send_no_cache():
    learner, _ = learner_of(nn.Sequential(Centre(torch.tensor(2)), Table(), nn.Linear(8, 3)))
    assert learner.payload.statistics == [8] and learner.payload.read()[-8:].tolist() == [2] * 8
    assert learner.payload.counters() == {"0.steps": 0}


class Habit(nn.Linear):
    def __init__(self, step):
        super().__init__(8, 3)
        self.step, self.calls, self.level = step, 0, torch.zeros(())
        self.register_buffer("kept", torch.zeros(4))

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.step(self, inputs)


def unregistered_level(layer, inputs):
    return layer.level.add_(inputs.std()) * 0 + 1 if layer.training else 1 + layer.level


def late_change(layer, inputs):
    layer.kept += len(inputs) > 4
    return 1


def last_batch(layer, inputs):
    layer.kept = inputs[:, 0]
    return 1


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda layer, _: 1 + (layer.calls > 100), "register_buffer"),
        (unregistered_level, "register_buffer"),
        (late_change, "changed its buffer `kept`"),
        (last_batch, r"`kept` went from torch.float32 \[4\] to torch.float32 \[10\]"),
    ],
)
def test_state_that_cannot_be_averaged_is_refused(step, cause):
    with pytest.raises(TaskError, match=cause):
        play(*learner_of(Habit(step)), [0])


def test_a_harmless_attribute_is_set_back():
    learner, samples = learner_of(Habit(lambda *_: 1))
    play(learner, samples, [0])
    assert learner.model.calls == 0
