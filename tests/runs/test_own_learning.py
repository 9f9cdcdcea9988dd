"""Users' models, data, losses and logs, through `ota.run`."""

import copy
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import otafl_hw as ota
from fl import models
from fl.data import reading
from fl.data.samples import crop_and_flip
from fl.seeding import seeded
from otafl_hw.build.task_data import client_sizes
from otafl_hw.build.tasks import build_task
from tests.fl import users_inputs
from tests.fl.test_inputs import X, Y, dense

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
DATA = (X[:40], Y[:40]), (X[40:], Y[40:])
NAMES = np.array(["ant", "bee", "cat"])


@pytest.fixture
def in_turn(monkeypatch):
    """Only samples in memory are trained on as a batch, which rounds differently."""
    monkeypatch.setattr("fl.clients.can_be_stacked", lambda learner: False)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with seeded(np.random.default_rng(0)):
        yield


def config_of(rounds=2, **settings):
    usual = {
        "network.clients": 2,
        "uplink.scheme": "ideal",
        "model.name": "linear",
        "training.rounds": rounds,
    }
    more = {key.replace("__", "."): value for key, value in settings.items()}
    return ota.load_config("demo", usual | {"training.learning_rate": 0.5} | more)


def train(model=None, data=DATA, config=None, out=None, **parts):
    return ota.run(config or config_of(), out, model=model, data=data, report=False, **parts)


def last_step(rows):
    return torch.stack([steps[-4:] for steps, _ in rows]), torch.tensor([label for _, label in rows])


@pytest.mark.parametrize(
    ("case", "parts", "accuracy"),
    [
        ("weight_norm", {}, 0.9),
        ("dict_rows", {}, 1),
        ("next_token", {}, 1),
        ("ragged", {"collate": last_step}, 0.9),
    ],
)
def test_users_inputs_train(case, parts, accuracy):
    run = train(*getattr(users_inputs, case)(), config_of(8), **parts)
    assert run.metrics[-1]["test_accuracy"] >= accuracy


def test_complex_targets_are_regressed():
    last = train(*users_inputs.complex_targets(), config_of(6)).metrics[-1]
    assert last["test_accuracy"] is None and last["test_loss"] < 1e-6


def test_an_observer_trains_the_same_whatever_the_test_inputs_are():
    model, (own, (inputs, targets)) = users_inputs.observer()
    first, second = (train(model, (own, (scale * inputs, targets))).state_dict() for scale in (1, 50))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def holding(value):
    model = nn.Sequential(nn.Linear(8, 3))
    model[0].held = value
    return model, DATA


class Rows:
    """Loads its samples one by one. broken: the read at which sample 17 fails."""

    def __init__(self, row=lambda n: (X[n], Y[n]), broken=None):
        self.row, self.broken, self.reads = row, broken, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += index == 17
        if index == 17 and self.reads == self.broken:
            raise OSError("17.png is truncated")
        return self.row(index)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (users_inputs.half_precision, r"bfloat16.*model\.float\(\)"),
        (users_inputs.ragged, "sample 37 of the training set.*collate"),
        (lambda: holding(threading.Lock()), "`0.held` cannot be copied"),
        (lambda: holding(each for each in X), "`0.held` cannot be copied"),
        (lambda: (nn.Linear(8, 3, device="meta"), DATA), "meta device"),
        (lambda: (dense(3, torch.detach), DATA), "does not require grad"),
        (lambda: (dense(3, lambda out: out.sigmoid().mul_(2)), DATA), "inplace operation"),
        (lambda: (dense(3, lambda out: {}["key"]), DATA), "KeyError"),
        (lambda: (None, (Rows(broken=1), DATA[1])), "sample 17 of the training set: OSError: 17.png"),
        (lambda: (None, (Rows(lambda n: (object(), 0)), DATA[1])), "sample 0 .*make it a tensor"),
        (lambda: (None, (Rows(lambda n: {"x": X[n], "class": Y[n]}),) * 2), "one input and one target"),
        (lambda: (nn.Linear(8, 3), (Rows(lambda n: {"x": X[n]}),) * 2), "name it `labels`"),
        (lambda: (nn.Linear(8, 3), (Rows(lambda n: (X[n], Y[n], n)),) * 2), "does not fit"),
        (lambda: (None, (pd.DataFrame({"town": ["a"] * 9, "label": 0}),) * 2), r"\['town'\] hold no numbers"),
        (lambda: (None, ((X, Y * 10**12),) * 2), "at most 100,000"),
        (lambda: (None, ((X.to_sparse(), Y),) * 2), "make it dense"),
        (lambda: (None, ((X, Y), (X, 0 * Y - 100))), "are padding"),
        (lambda: (None, (Rows(lambda n: {"xz"[n == 7]: X[n], "y": 1}),) * 2), "sample 7 .*'z'"),
        (lambda: (None, ((X, NAMES[Y]), (X, Y))), "labels are text"),
        (lambda: (None, ([DATA[0]] * 3, DATA[1])), "network.clients is 2, .* 3 clients"),
    ],
)
def test_what_a_trial_can_find_is_refused_before_anything_is_written(case, cause, tmp_path):
    with pytest.raises(ota.InputError, match=cause):
        train(*case())
    assert not any(tmp_path.iterdir())


def test_a_later_failure_names_the_sample(tmp_path):
    config, tokens = config_of(9, data__train_samples=39), Y[:40].index_fill(0, torch.tensor(18), 3)
    with pytest.raises(ota.InputError, match=r"sample 18 of the training set.*IndexError"):
        train(nn.Embedding(3, 3), ((tokens, Y[:40]), (Y, Y)), config, "a")
    assert not any(tmp_path.iterdir())
    with pytest.raises(ota.InputError, match=r"sample 17 of the training set: OSError"):
        train(None, (Rows(broken=9), DATA[1]), config, "b")
    assert not any(tmp_path.iterdir())


def on_disk(inputs, targets):
    np.save(path := f"{len(inputs)}.npy", inputs)
    return np.load(path, mmap_mode="r"), targets


FORMS = {
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "text labels": lambda x, y: (x, NAMES[y].tolist()),
    "frame and series": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(NAMES[y], dtype="category")),
    "frame": lambda x, y: pd.DataFrame(x.numpy()).assign(label=NAMES[y]).set_index(np.arange(len(y))[::-1]),
    "columns": lambda x, y: {"features": x, "target": y},
    "dict rows": lambda x, y: [
        {"id": "a", "pixels": a.tolist(), "label": NAMES[b]} for a, b in zip(x, y, strict=True)
    ],
    "wrapped": lambda x, y: Subset(ConcatDataset([TensorDataset(x, y)] * 2), range(len(y))),
    "memory map": on_disk,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_run(form, in_turn):
    whole, apart = (FORMS[form](*each) for each in DATA), [(X[:10], Y[:10]), (X[10:40], Y[10:40])]
    assert train(None, tuple(whole)).metrics == train().metrics
    own = train(None, ([FORMS[form](*each) for each in apart], FORMS[form](*DATA[1])))
    assert own.metrics == train(partition=[range(10), np.arange(10, 40)]).metrics
    assert own.manifest["task"]["client_samples"] == [10, 30]


def by_label(targets, clients, rng, first):
    return [np.flatnonzero(targets == first), np.flatnonzero(targets != first)]


def named_data():
    return DATA


def test_a_partition_can_be_named_and_a_wrong_one_is_refused():
    named = {"data__name": f"{__name__}:named_data", "data__partition": f"{__name__}:by_label"}
    config = config_of(**named, data__partition_options={"first": 2}, data__train_samples=30)
    task = build_task(config)
    assert [set(task.train.targets[share].tolist()) for share in task.shares] == [{2}, {0, 1}]
    assert client_sizes(config).sum() == 30
    for wrong in ([[0], []], [[0], [40]], [[0], [-1]], [[0], [0.5]], 3):
        with pytest.raises(ota.InputError, match=r"data\.partition"):
            train(partition=wrong)
    train(out="a", partition={0: {0, 1}, 1: [2, 3]})
    with pytest.raises(ota.InputError, match="partition: changed"):
        train(out="a", partition={0: {0, 1}, 1: [2, 4]}, resume=True)


def test_lazy_targets_are_not_held_and_are_augmented_with_their_inputs(monkeypatch):
    monkeypatch.setattr(reading, "MAX_HELD_BYTES", 100)

    def mirrored(n):
        row = X[n] if torch.rand(()) < 0.5 else -X[n]
        return row, row[:2]

    data = Rows(mirrored), Rows(mirrored)
    assert build_task(config_of(data__name="python:object"), data).train.targets is None
    train(None, data, config_of(3), "a")
    resumed = train(None, data, config_of(9), "a", resume=True)
    assert (
        resumed.metrics == train(None, data, config_of(9)).metrics and resumed.metrics[-1]["test_loss"] < 1e-3
    )


def test_crops_shift_by_four_at_most_and_digits_are_never_mirrored():
    images = torch.zeros(2000, 1, 20, 20, dtype=torch.uint8)
    images[:, 0, 9, 5] = 1
    for flips, columns in ((False, {*range(1, 10)}), (True, {*range(1, 19)})):
        _, _, down, across = crop_and_flip(images, flips).nonzero(as_tuple=True)
        assert len(down) == 2000 and set(down.tolist()) == {*range(5, 14)} and set(across.tolist()) == columns
    tasks = [build_task(config_of(data__augment=each)) for each in (False, True)]
    same = [
        torch.equal(*(getattr(t, role).inputs(torch.arange(9)) for t in tasks)) for role in ("train", "test")
    ]
    assert same == [False, True]


class Language(nn.Module):
    """Shifts its own labels, and returns its loss."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, 12)

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        return SimpleNamespace(logits=logits, loss=functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]))


def padded(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": tokens.clamp(min=0), "labels": tokens}


def test_a_model_that_shifts_its_labels_is_scored_on_the_next_token():
    rows = [(start + torch.arange(3 + start // 20)) % 12 for start in range(130)]
    model, metrics = Language(), {"tokens": lambda scores, targets: (targets != -100).sum()}
    run = train(model, (rows, rows), config_of(8, training__learning_rate=5), collate=padded, metrics=metrics)
    model.load_state_dict(run.state_dict())
    assert run.metrics[-1]["test_accuracy"] == 1 and run.metrics[-1]["tokens"] == sum(map(len, rows))
    assert run.metrics[-1]["test_loss"] == pytest.approx(model(**padded(rows)).loss.item(), rel=1e-5)


class Two(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))

    def train(self, mode=True):
        super().train(mode)  # and returns nothing


def test_inputs_go_by_position_or_by_name(in_turn):
    model = Two(8, 3)
    by_place = [TensorDataset(x[:, :3], x[:, 3:], y) for x, y in DATA]
    by_name = [({"right": x[:, 3:], "left": x[:, :3]}, y) for x, y in DATA]
    plain = nn.Linear(8, 3)
    plain.load_state_dict(model.state_dict())
    assert train(model, by_place).metrics == train(model, by_name).metrics == train(plain).metrics


def test_complex_weights_cross_the_air_and_resume():
    waves = torch.view_as_complex(X.view(-1, 4, 2)) / 2
    model, data = nn.Linear(4, 1, bias=False, dtype=torch.complex64), ((waves, waves[:, 0] * 1j),) * 2
    settings = {
        "uplink__scheme": "mrc",
        "training__algorithm": "scaffold",
        "training__optimizer_options": {"momentum": 0.1},
    }
    train(model, data, config_of(2, **settings), "a")
    run = train(model, data, config_of(12, **settings), "a", resume=True)
    assert run.metrics == train(model, data, config_of(12, **settings)).metrics
    assert run.manifest["task"]["payload_size"] == 8
    torch.testing.assert_close(run.state_dict()["weight"], torch.tensor([[1j, 0, 0, 0]]), atol=0.02, rtol=0)


def test_a_frozen_base_is_held_once_and_written_once():
    model = nn.Sequential(nn.Linear(8, 64).half().requires_grad_(False), nn.ReLU(), nn.Linear(64, 3))
    places, before = set(), copy.deepcopy(model.state_dict())

    class Looks(ota.Algorithm):
        def train(self, client):
            places.add(client.model[0].weight.data_ptr())
            super().train(client)

    folder = train(model, algorithm=Looks()).folder
    written = (folder / "base.safetensors").stat().st_mtime_ns
    run = train(model, DATA, config_of(4), folder, algorithm=Looks(), resume=True)
    assert (
        places == {model[0].weight.data_ptr()} and (folder / "base.safetensors").stat().st_mtime_ns == written
    )
    assert set(safetensors.torch.load_file(folder / "checkpoint.safetensors")) >= {"model/2.weight"}
    assert "model/0.weight" not in safetensors.torch.load_file(folder / "checkpoint.safetensors")
    assert run.metrics == train(model, DATA, config_of(4)).metrics
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.load_state_dict(run.state_dict())


def test_a_checkpoint_that_holds_the_base_is_loaded_beside_the_users_own():
    stored, given = (nn.Sequential(nn.Linear(8, 5).requires_grad_(False), nn.Linear(5, 3)) for _ in range(2))
    before, learner = given[0].weight.clone(), build_task(config_of(), DATA, model=given).learner
    learner.load_state_dict(stored.state_dict())
    assert torch.equal(learner.twin().model[0].weight, stored[0].weight) and torch.equal(
        given[0].weight, before
    )


def test_a_frozen_parameter_that_changes_is_not_the_users_own():
    model = nn.Sequential(nn.Embedding(3, 8, max_norm=1).requires_grad_(False), nn.Linear(8, 3))
    before = model[0].weight.clone()
    assert train(model, ((Y, Y), (Y, Y))).status == "finished" and torch.equal(model[0].weight, before)


@pytest.mark.parametrize(("norm", "buffers"), [("group", 0), ("batch", 60)])
def test_resnet18_takes_either_norm_and_any_size(norm, buffers):
    with torch.device("meta"):
        model = models.build("resnet18", (3, 224, 224), 1000, norm)
        assert sum(each.numel() for each in model.parameters()) == 11_689_512
        assert len(list(model.buffers())) == buffers


def recall(scores, targets):
    return (scores.argmax(1)[targets == 0] == 0).float().mean()


def test_a_users_loss_and_metrics_are_the_same_by_name_and_as_objects():
    options, records = {"label_smoothing": 0.3}, []
    named = {"training__loss": "torch.nn:CrossEntropyLoss", "training__loss_options": options}
    by_name = train(config=config_of(**named, training__metrics={"recall": f"{__name__}:recall"}))
    run = train(
        loss=nn.CrossEntropyLoss(**options), metrics={"recall": recall}, on_round=records.append, out="a"
    )
    assert (
        run.metrics == by_name.metrics == records
        and run.metrics[0]["train_loss"] > train().metrics[0]["train_loss"]
    )
    scores = functional.linear(DATA[1][0], run.state_dict()["1.weight"], run.state_dict()["1.bias"])
    assert run.summary()["recall"] == pytest.approx(recall(scores, DATA[1][1]).item())
    assert run.summary()["test_loss"] == pytest.approx(
        functional.cross_entropy(scores, DATA[1][1], **options).item()
    )
    with pytest.raises(ota.InputError, match="loss: changed"):
        train(loss=nn.CrossEntropyLoss(), metrics={"recall": recall}, out="a", resume=True)


def test_a_users_loss_takes_outputs_and_targets_of_any_form():
    data = [(x, {"sign": x[:, 0].sign().long(), "value": x[:, 1]}) for x, _ in DATA]

    def loss(outputs, targets):
        return (1 - outputs[0] * targets["sign"]).relu().mean() + functional.mse_loss(
            outputs[1], targets["value"]
        )

    run = train(
        dense(2, lambda out: out.unbind(1)), data, config_of(9, training__learning_rate=0.2), loss=loss
    )
    assert run.metrics[-1]["test_loss"] < 0.5 * run.metrics[0]["test_loss"] and not run.column(
        "test_accuracy"
    )


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one real number, not torch.float32 \[4\]"),
        ({"loss": nn.Bilinear(3, 1, 1)}, "trainable parameters"),
        ({"loss": 3}, "training.loss: expected a function"),
        ({"metrics": recall}, "dict of functions"),
        ({"metrics": {"all": lambda scores, targets: scores}}, "all should be one number"),
        ({"metrics": {"odd": lambda scores: 1}}, "training.metrics: odd: TypeError"),
        ({"metrics": {"seed": recall}}, "seed is one of"),
    ],
)
def test_a_loss_or_a_metric_that_cannot_work_is_refused(parts, cause, tmp_path):
    with pytest.raises(ota.InputError, match=cause):
        train(**parts)
    assert not any(tmp_path.iterdir())
