"""What a run takes users' names, outputs, targets and settings to mean: it is right, says so, or refuses."""

import json
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import otafl_hw as ota

X = torch.randn(240, 4, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)
BINARY = (X[:, 0] > 0).long()
WORDS = np.array(["ant", "bee", "cat"])[Y].tolist()
FRAME = pd.DataFrame(X.numpy(), columns=list("abcd"))
TABLE = FRAME.assign(label=Y.numpy())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def train(data=((X, Y), (X, Y)), settings=None, out=None, rounds=1, report=False, **parts):
    usual = {"network.clients": 2, "uplink.scheme": "ideal", "model.name": "linear"}
    config = ota.load_config("demo", usual | {"training.rounds": rounds} | (settings or {}))
    return ota.run(config, out, data=data, report=report, **parts)


def trained(model, run):
    model.load_state_dict(run.state_dict())
    return model.eval()


class Then(nn.Linear):
    def __init__(self, outputs, function):
        super().__init__(4, outputs)
        self.function = function

    def forward(self, inputs):
        return self.function(super().forward(inputs))


def folder(**names):
    """As torchvision's ImageFolder, which numbers the class folders that it finds."""
    data = TensorDataset(X, BINARY)
    vars(data).update(names)
    return data


ALL, NO_BEES = {"ant": 0, "bee": 1, "cat": 2}, {"ant": 0, "cat": 1}
SETS = [(X[:120], Y[:120]), (X[120:], Y[120:])]


@pytest.mark.parametrize(
    ("training", "test", "cause"),
    [
        (TABLE, TABLE[[*"cabd", "label"]], "the test set and the training set .* different orders"),
        (TABLE, (FRAME[list("cabd")], Y), "different orders"),
        ([TABLE, TABLE[[*"cabd", "label"]]], (X, Y), "client 1's set and client 0's set"),
        (TABLE, TABLE.rename(columns={"d": "id"}), r"columns \['d', 'id'\]"),
        ((X, FRAME), (X, FRAME[list("cabd")]), "different orders"),
        (({"x": FRAME}, Y), ({"x": FRAME[list("cabd")]}, Y), "different orders"),
        (
            folder(class_to_idx=ALL),
            folder(class_to_idx=NO_BEES),
            "'cat' is class 1 in the test set, but 'cat' is class 2",
        ),
        (
            [Subset(folder(classes=["ant", "bee"]), range(9)), folder(classes=["ant", "cat"])],
            folder(),
            "'cat' is class 1 in client 1's set, but 'bee' is class 1 in client 0's",
        ),
        (
            ConcatDataset([folder(class_to_idx=ALL), folder(class_to_idx=NO_BEES)]),
            folder(),
            "part 1 of the training",
        ),
        (
            (X, WORDS),
            (X, [word + "." for word in WORDS]),
            r"none of the training set's labels. It has 'ant\.'",
        ),
        (SETS, SETS, "one test set"),
        ([TABLE[:120], TABLE[120:]], [TABLE[:120], TABLE[120:]], "one test set"),
        ([folder()] * 2, [folder()] * 2, "one test set"),
        ((X, Y), SETS, "one test set"),
        (dict(zip("ab", SETS, strict=True)), (X, Y), "pass them in a list"),
        ((X, Y), X, "sample 0 of the test set"),
        (
            [(X, WORDS), (X, Y)],
            (X, WORDS),
            "client 0's set has a text label, and sample 0 of client 1's set has none",
        ),
        ((X.index_fill(0, torch.tensor(7), torch.nan), Y), (X, Y), "sample 7 .*an input is NaN"),
    ],
)
def test_data_sets_that_do_not_agree_are_refused_with_the_cause(training, test, cause, tmp_path):
    with pytest.raises(ota.InputError, match=cause):
        train((training, test))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "data",
    [
        (TABLE[["label", *"abcd"]], (FRAME, TABLE[["label"]])),
        (TABLE, (pd.DataFrame(X.numpy()), Y)),
        (folder(class_to_idx=ALL | {"wasp": 1}), folder(classes=["ant", "bee"])),
        ((X.tolist(), X[:, :3].tolist()),) * 2,
    ],
)
def test_data_sets_that_agree_train_without_a_note(data):
    assert train(data).manifest["notes"] == []


def cross_entropy(outputs, targets):
    return functional.binary_cross_entropy(outputs.flatten(), targets.float())


@pytest.mark.parametrize(
    "last", [torch.sigmoid, lambda out: out.sigmoid().squeeze(), lambda out: out.sigmoid()[:, 0]]
)
def test_a_final_sigmoid_is_read_as_a_probability(last):
    model, data = Then(1, last), ((X, BINARY),) * 2
    run = train(data, model=model, loss=cross_entropy, rounds=4)
    right = ((trained(model, run)(X).flatten() > 0.5) == BINARY).float().mean().item()
    assert run.metrics[-1]["test_accuracy"] == pytest.approx(right) and right > 0.8
    with pytest.raises(ota.InputError, match="ends in a sigmoid"):
        train(data, model=model)


def hinge(outputs, targets):
    return (1 - outputs[:, 0] * targets).relu().mean()


SIGNS = torch.ones_like(Y).index_fill(0, torch.arange(1, 70), -1)
RESPELT = [(X[:120], WORDS[:120]), (X[120:], [word.title() for word in WORDS[120:]])]


@pytest.mark.parametrize(
    ("data", "parts", "note"),
    [
        (
            ([{"x": X.tolist(), "y": Y.double().tolist()}] * 2, (X, Y.float())),
            dict,
            "whole numbers.*regression",
        ),
        ((RESPELT, (X, WORDS)), dict, "No test sample .*'Ant', 'Bee', 'Cat'"),
        (((X, WORDS), (X, ["ant."] * 24 + WORDS[24:])), dict, r"10\.0% of the test set's: 'ant\.'"),
        (((X, Y), (X, Y + 1)), dict, "No training sample .*: 3"),
        (((X, Y),) * 2, lambda: {"model": Then(3, partial(torch.softmax, dim=1))}, "taken for logits"),
        (
            ((X, BINARY),) * 2,
            lambda: {"model": Then(1, lambda out: 1 / (1 + (-out).exp())), "loss": cross_entropy},
            "If it is a probability, the accuracy is wrong",
        ),
        (
            ((X, Y),) * 2,
            lambda: {"model": Then(3, lambda out: (out.repeat(1, 2), out))},
            "1 is taken for its scores",
        ),
        (((X, SIGNS),) * 2, lambda: {"model": nn.Linear(4, 1), "loss": hinge}, "no accuracy.*a target is -1"),
        (({"x": X, "town": WORDS, "y": Y},) * 2, dict, "'town' is left out"),
        (((X, Y),) * 2, lambda: {"model": nn.Linear(4, 3).eval()}, "is trained in training mode"),
    ],
)
def test_a_run_says_what_it_assumed(data, parts, note):
    assert re.search(note, " ".join(train(data, **parts()).manifest["notes"]))


def test_the_terminal_and_the_report_show_the_notes(capsys):
    run = train(((X, Y.float()),) * 2, report=True, progress=True)
    assert "this is a regression" in capsys.readouterr().err
    assert "this is a regression" in run.report.read_text()


WEIGHTS = torch.tensor([1.0, 1, 20])


@pytest.mark.parametrize(
    ("loss", "ignored"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), -100),
        (lambda out, targets: functional.nll_loss(out.log_softmax(1), targets, WEIGHTS), -100),
        (nn.CrossEntropyLoss(WEIGHTS, ignore_index=0), 0),
        (partial(functional.cross_entropy, ignore_index=255), 255),
        (lambda out, targets: functional.cross_entropy(out, targets, ignore_index=-1), -1),
    ],
)
def test_the_test_figures_follow_the_losss_weights_and_ignored_class(loss, ignored):
    model, targets = nn.Linear(4, 3), Y.masked_fill(X[:, 0] > 1, ignored)
    order = targets.argsort()
    run = train(((X, targets), (X[order], targets[order])), model=model, loss=loss)
    scores = trained(model, run)(X)
    right = (scores.argmax(1) == targets)[targets != ignored].float().mean()
    assert run.metrics[-1]["test_loss"] == pytest.approx(loss(scores, targets).item(), rel=1e-5)
    assert run.metrics[-1]["test_accuracy"] == pytest.approx(right.item())


def test_the_test_loss_follows_the_weights_of_a_models_own_loss():
    class Weighted(nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"logits": logits, "loss": functional.cross_entropy(logits, labels, WEIGHTS)}

    model, rows = Weighted(4, 3), {"x": X[Y.argsort()], "labels": Y.sort().values}
    run = train((rows, rows), model=model)
    assert run.metrics[-1]["test_loss"] == pytest.approx(trained(model, run)(**rows)["loss"].item(), rel=1e-5)


def joined(graphs):
    return tuple(map(torch.cat, zip(*graphs, strict=True)))


@pytest.mark.parametrize("settings", [{}, {"data.train_samples": 20}])
def test_graphs_are_not_dealt_by_the_classes_of_other_graphs_nodes(settings):
    graphs = [(nodes, torch.full((4,), n % 2)) for n, nodes in enumerate(X.split(4))]
    parts = {"model": nn.Linear(4, 2), "collate": joined}
    with pytest.raises(ota.InputError, match="one-class needs one integer class a sample"):
        train((graphs, graphs), settings | {"data.partition": "one-class"}, **parts)
    run = train(
        (graphs, graphs), settings, partition=lambda targets, *_: targets.view(2, -1).tolist(), **parts
    )
    assert "samples' numbers" in run.manifest["notes"][0]


def test_a_regression_on_graphs_has_the_mean_loss_of_all_nodes():
    sizes, model = [1] * 100 + [14] * 10, nn.Linear(4, 1)
    values = X[:, :1] * (1 + 9 * (torch.arange(240) >= 100))[:, None]
    graphs = list(zip(X.split(sizes), values.split(sizes), strict=True))
    run = train((graphs, graphs), model=model, collate=joined)
    wanted = functional.mse_loss(trained(model, run)(X), values).item()
    assert run.metrics[-1]["test_loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_fault_of_the_loss_is_not_laid_on_the_model():
    with pytest.raises(ota.InputError, match=r"^training\.loss: .*weight"):
        train(loss=nn.CrossEntropyLoss(torch.ones(5)))


def test_layers_in_evaluation_mode_stay_so():
    body = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Dropout(1.0)).eval()
    model = nn.Sequential(body, nn.LazyLinear(3), nn.BatchNorm1d(3))
    run = train(model=model, rounds=4, out="a")
    state = run.state_dict()
    assert not state["0.0.running_mean"].any() and state["2.running_mean"].all()
    assert run.metrics[-1]["test_accuracy"] > 0.7 and "statistics: '0'." in run.manifest["notes"][0]
    with pytest.raises(ota.InputError, match="eval_mode_layers"):
        train(model=model.train(), rounds=5, out="a", resume=True)


def test_statistics_with_no_momentum_get_no_noise():
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0), nn.Linear(4, 3), nn.BatchNorm1d(3))
    state = train(settings={"uplink.scheme": "mrc"}, model=model).state_dict()
    assert not state["0.running_mean"].any() and (state["0.running_var"] == 1).all()


def test_a_hook_on_a_gradient_is_kept():
    model = nn.Linear(4, 3)
    model.weight.register_hook(lambda gradient: gradient * torch.tensor([0, 1, 1, 1]))
    moved = train(model=model).state_dict()["weight"] != model.weight
    assert moved.any(0).tolist() == [False, True, True, True]


def without(run, section, *keys):
    """Make the run one that was stored before its manifest had these keys."""
    path = run.folder / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest[section] = {key: value for key, value in manifest[section].items() if key not in keys}
    path.write_text(json.dumps(manifest))


def test_a_stored_run_that_trained_all_layers_resumes_so():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    unbroken = train(model=model, rounds=3)
    without(train(model=model, out="a"), "task", "eval_mode_layers")
    model[0].eval()
    train(model=model, rounds=2, out="a", resume=True)
    assert train(model=model, rounds=3, out="a", resume=True).metrics == unbroken.metrics


class Files:
    """Items that no array holds. edited: the item that differs."""

    def __init__(self, edited=None, augments=False, size=6000):
        self.edited, self.augments, self.size = edited, augments, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        row = X[index % 240] + (index == self.edited)
        return row + self.augments * torch.rand(4), index % 3


@pytest.mark.parametrize("options", [{}, {"augments": True, "size": 2100}])
def test_one_edited_item_of_a_large_data_set_stops_a_resume(options):
    edited = Files(**options).size - 1  # none of the 2,048 that are evenly spread
    train((Files(**options), (X, Y)), out="a")
    with pytest.raises(ota.InputError, match="training items: changed"):
        train((Files(edited, **options), (X, Y)), out="a", rounds=2, resume=True)


def test_a_stored_run_with_no_digest_of_all_items_resumes_and_is_pooled():
    data = Files(size=2100), (X, Y)
    without(train(data, out="a"), "fingerprint", "training items")
    assert len(train(data, out="a", rounds=2, resume=True).metrics) == 2
    train(data, {"seed": 1}, out="b", rounds=2)
    assert "not pooled" not in ota.report(["a", "b"]).read_text()


def test_one_edited_text_stops_a_resume():
    class Reads(nn.Linear):
        def forward(self, texts):
            return super().forward(torch.tensor([[float(len(text))] for text in texts]))

    model, rows = Reads(1, 3), list(zip(WORDS, Y.tolist(), strict=True))
    train((rows, rows), model=model, out="a")
    train((rows, rows), model=model, out="a", rounds=2, resume=True)
    with pytest.raises(ota.InputError, match="training items: changed"):
        train(([("wasp", rows[0][1]), *rows[1:]], rows), model=model, out="a", rounds=3, resume=True)


def test_a_head_in_training_mode_leaves_the_rest_of_an_evaluating_model_alone():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    model[1].train()
    assert not train(model=model).state_dict()["0.running_mean"].any()
