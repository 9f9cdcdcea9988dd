"""Users' models and data either train rightly, or are refused with the cause."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

from fl.data.samples import as_samples
from fl.errors import TaskError
from fl.learner import Learner
from fl.seeding import CPU, seeded
from fl.settings import Training
from phy.streams import stream

X = torch.randn(60, 8, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)
TOKENS = (torch.arange(60)[:, None] + torch.arange(7)) % 6
SHARES = np.split(np.arange(60), 2)
SETTINGS = Training(local_steps=3, batch_size=10, learning_rate=0.5)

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
    payload = learner.payload
    for number in rounds:
        start, counters = payload.read(), payload.counters()
        train = partial(learner.train, start, counters, samples)
        results = [train(share, SETTINGS, stream(0, "test", number, n)) for n, share in enumerate(SHARES)]
        payload.write(start + sum(each.update for each in results) / 2)
        payload.set_counters(results[-1].counters)
        after()
    return payload.read()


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
        (lambda: nn.Linear(8, 2), X, 0.2 * torch.complex(X[:, 0], X[:, 1]), "complex.*view_as_real"),
        (lambda: dense(2, torch.view_as_complex), X, X[:, 0], "complex64, not real"),
        (lambda: nn.Linear(8, 3), X * 1j, Y, "inputs are torch.complex64"),
        (lambda: nn.Linear(8, 3), X * complex("nan"), Y, "NaN"),
        (lambda: nn.Linear(8, 3), X, nn.functional.one_hot(Y), "one-hot"),
        (lambda: nn.Linear(8, 3), X, X[:, :3] > 0, "one-hot"),
        (lambda: nn.Linear(8, 1), X, Y * 0, "two or more"),
        (lambda: nn.Linear(8, 3), X, Y.float(), "classes must be integers"),
        (lambda: dense(6, lambda out: out.view(-1, 3, 2)), X, X[:, :6].view(-1, 2, 3), "targets' order"),
        (lambda: dense(4, lambda out: out.T), X, X[:, :4], "targets' order"),
        (lambda: dense(3, lambda out: (out, out)), X, Y, "one tensor, not a tuple"),
        (tagger, TOKENS[:, :6], TOKENS[:, 1:], "follows the input's size.*movedim"),
        (tagger, TOKENS[:, :5], TOKENS[:, 1:6], r"gives \[4, 5, 6\].*movedim"),
        (tagger, TOKENS[:, :5], nn.functional.one_hot(TOKENS[:, 5]), "follows the input's size"),
        (lambda: dense(36, lambda out: out.view(-1, 6, 6)), X, TOKENS[:, :6], "ambiguous.*spare class"),
        (lambda: Noted(8, 3), X, Y, "only tensors.*_extra_state"),
        (lambda: nn.Linear(8, 3).bfloat16(), X, Y, r"bfloat16.*model\.float\(\)"),
    ],
)
def test_what_would_be_misread_is_refused(model, inputs, targets, cause):
    with pytest.raises(TaskError, match=cause):
        learner_of(model(), inputs, targets)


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
        (lambda: nn.LazyLinear(3), X, Y),
        (lambda: nn.utils.weight_norm(nn.Linear(8, 3)), X, Y),
        (lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3))), X, Y),
    ],
)
def test_what_can_be_read_trains(model, inputs, targets):
    learner, samples = learner_of(model(), inputs, targets)
    play(learner, samples, range(15))
    loss, accuracy = learner.evaluate(samples, stream(0, "test"))
    assert loss < 1e-3 if accuracy is None else accuracy > 0.9


def test_the_test_set_has_the_training_sets_kind_of_target():
    learner, _ = learner_of(nn.Linear(8, 3))
    with pytest.raises(TaskError, match="integer classes"):
        learner.check(as_samples((X, nn.functional.one_hot(Y).float()), "test"))


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([(row[: 7 if n == 37 else 8], 0) for n, row in enumerate(X)], r"sample 37 has the shapes \[\[7\]"),
        ([(row, row > 0, 1) for row in X], "sample 0 is a tuple of 3"),
        ([{"inputs": row, "labels": 0} for row in X], "sample 0 is a dict"),
        (X, "sample 0 is a Tensor"),
        ([(row, 1j) for row in X], "complex"),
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
    train = partial(learner.train, learner.payload.read(), learner.payload.counters())
    first = train(samples, SHARES[0], SETTINGS, stream(0, "test"))
    train(as_samples((1.2 * X, Y), "training"), SHARES[1], SETTINGS, stream(1, "test"))
    assert torch.equal(train(samples, SHARES[0], SETTINGS, stream(0, "test")).update, first.update)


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
