"""Optimisers and algorithms, against plain torch and against what the mathematics says."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import otafl_hw as ota
from fl.data.reading import as_samples
from fl.learner import Learner
from fl.schedulers import Random
from fl.seeding import CPU, seeded
from tests.fl.support import MeanLink, federation_of

X = torch.randn(60, 5, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)
SHARES = np.split(np.argsort(Y.numpy(), kind="stable"), [6, 16, 30])
DATA = [(X[share], Y[share]) for share in SHARES], (X, Y)
STEPS = 3
SOME = {"scheduler": "random", "participants": 2}
MOMENTUM = {"optimizer_options": {"momentum": 0.9}}


def network():
    with seeded(np.random.default_rng(0)):
        return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))


def config_of(**training):
    usual = {"rounds": 6, "local_steps": STEPS, "batch_size": 60, "learning_rate": 0.1}
    return ota.load_config(
        "demo", {"network.clients": 4, "uplink.scheme": "ideal", "training": usual | training}
    )


def train(folder, settings, **parts):
    return ota.run(config_of(**settings), folder, model=network(), data=DATA, report=False, **parts)


def flat(model):
    return parameters_to_vector(model.parameters()).detach()


def reference(
    rounds, local=torch.optim.SGD, server=None, mu=0, scaffold=False, keep=False, clip=None, decay=1
):
    """As the papers have it: FedProx as a term of the loss, and SCAFFOLD's option II."""
    model, sizes = network(), torch.tensor([len(share) for share in SHARES]) / 60
    server, variates, kept = server and server(model.parameters()), torch.zeros(4, len(flat(model))), {}
    for number, clients in enumerate(rounds):
        start, mean, variate, rate = flat(model), 0, sizes @ variates, 0.1 * decay**number
        for client in clients:
            own = copy.deepcopy(model)
            optimizer = local(own.parameters(), lr=rate)
            if keep and client in kept:
                optimizer.load_state_dict(kept[client])

            def closure(own=own, client=client, start=start, variate=variate):
                own.zero_grad()
                loss = nn.functional.cross_entropy(own(X[SHARES[client]]), Y[SHARES[client]])
                weights = parameters_to_vector(own.parameters())
                loss += mu / 2 * (weights - start).square().sum() + weights @ (variate - variates[client])
                loss.backward()
                if clip:
                    nn.utils.clip_grad_norm_(own.parameters(), clip)
                return loss.detach()

            for _ in range(STEPS):
                optimizer.step(closure)
            kept[client], update = optimizer.state_dict(), flat(own) - start
            if scaffold:
                variates[client] += -variate - update / (STEPS * rate)
            mean += update * sizes[client] / sizes[clients].sum()
        if server:
            server.zero_grad()
            (parameters_to_vector(model.parameters()) @ -mean).backward()
            server.step()
        else:
            vector_to_parameters(start + mean, model.parameters())
    return dict(model.state_dict())


def made(kind, **options):
    return lambda parameters, **more: kind(parameters, **options, **more)


CASES = {
    "momentum": (MOMENTUM, {"local": made(torch.optim.SGD, momentum=0.9)}),
    "kept momentum": (
        MOMENTUM | SOME | {"keep_optimizer_state": True},
        {"local": made(torch.optim.SGD, momentum=0.9), "keep": True},
    ),
    "adam": (
        {"optimizer": "Adam", "optimizer_options": {"betas": [0.8, 0.9]}},
        {"local": made(torch.optim.Adam, betas=(0.8, 0.9))},
    ),
    "lbfgs": (
        {"optimizer": "torch.optim:LBFGS", "optimizer_options": {"max_iter": 1}, "rounds": 1},
        {"local": made(torch.optim.LBFGS, max_iter=1)},
    ),
    "fedavgm": (
        {"server_optimizer": "sgd", "server_optimizer_options": {"lr": 1, "momentum": 0.9}},
        {"server": made(torch.optim.SGD, lr=1, momentum=0.9)},
    ),
    "fedadam": (
        {"server_optimizer": "adam", "server_optimizer_options": {"lr": 0.01, "eps": 1e-3}},
        {"server": made(torch.optim.Adam, lr=0.01, eps=1e-3)},
    ),
    "fedprox": ({"algorithm": "FedProx", "algorithm_options": {"mu": 2}}, {"mu": 2}),
    "scaffold": ({"algorithm": "scaffold"}, {"scaffold": True}),
    "scaffold, some": (
        SOME | {"algorithm": "scaffold", "algorithm_options": {"refresh_every": 4}},
        {"scaffold": True},
    ),
    "scaffold, largest": (SOME | {"algorithm": "scaffold", "scheduler": "largest"}, {"scaffold": True}),
    "clipping": ({"clip_norm": 0.2}, {"clip": 0.2}),
    "schedule": ({"lr_schedule": "exponential", "lr_schedule_options": {"gamma": 0.5}}, {"decay": 0.5}),
    "own schedule": (
        {"lr_schedule": f"{__name__}:decay", "lr_schedule_options": {"by": 0.7}},
        {"decay": 0.7},
    ),
    "epochs": ({"local_steps": 1, "local_epochs": STEPS}, {}),
}


def test_an_optimisers_options_stay_unless_another_is_named():
    configs = (
        ota.load_config(config_of(**MOMENTUM), {"training.optimizer": name}) for name in ("SGD", "adam")
    )
    assert [each.training.optimizer_options for each in configs] == [{"momentum": 0.9}, {}]


def decay(round, by):
    return by ** (round - 1)


@pytest.mark.parametrize("case", CASES)
def test_on_the_ideal_link_it_equals_plain_torch(case, tmp_path):
    run = train(tmp_path, CASES[case][0])
    expected = reference(run.column("participants"), **CASES[case][1])
    torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"optimizer": "adamm"}, "training.optimizer: 'adamm' is none of .*AdamW"),
        ({"optimizer_options": {"momentun": 0.9}}, "training.optimizer: .*momentun"),
        ({"optimizer_options": {"lr": 0.9}}, "training.learning_rate"),
        ({"optimizer": "sparseadam"}, "training.optimizer: .*dense gradients"),
        ({"server_optimizer": "lbfgs"}, "training.server_optimizer: .*closure"),
        ({"lr_schedule": "StepLR"}, "training.lr_schedule: .*step_size"),
        ({"lr_schedule": f"{__name__}:decay", "lr_schedule_options": {"by": -1}}, "-0.1 in round 2"),
        ({"algorithm": "fedprox", "algorithm_options": {"mu": -1}}, "mu"),
        ({"algorithm": "scaffold", "algorithm_options": {"mu": 1}}, "mu"),
        ({"algorithm": "torch.nn:ReLU"}, "otafl_hw.Algorithm"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(settings, cause, tmp_path):
    with pytest.raises(ota.InputError, match=cause):
        train(tmp_path / "run", settings)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("size", "batches"), [(4, [4, 4, 2]), (3, [3, 3, 4]), (1, [1] * 10), (99, [10])])
def test_an_epoch_has_each_sample_once_and_no_lone_last_one(size, batches):
    seen = []

    class Looks(ota.Algorithm):
        def train(self, client):
            seen.extend(batch.indices.tolist() for batch in client.batches())

    samples = as_samples((X, Y), "training")
    learner, settings = Learner(network(), samples, CPU), {"local_epochs": 2, "batch_size": size}
    record = federation_of(learner, samples, SHARES[1:2], algorithm=Looks(), **settings).play(1, MeanLink(1))
    first, second = np.concatenate(seen).reshape(2, -1).tolist()
    assert [len(each) for each in seen] == 2 * batches and record["train_loss"] is None
    assert first != second and sorted(first) == sorted(second) == sorted(SHARES[1])


def quadratics(algorithm, scheduler=None, groups=None, batch_size=60):
    """Least squares at four clients with their own optima and curvatures, and the distance from the joint optimum."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(count, 5)) * rng.uniform(0.5, 2, 5) for count in (6, 10, 14, 30)]
    inputs, targets = np.concatenate(inputs), np.concatenate([each @ rng.normal(size=5) for each in inputs])
    samples, model = as_samples((inputs, targets), "training"), nn.Linear(5, 1, bias=False)
    nn.init.zeros_(model.weight)
    settings = {"local_steps": 4, "batch_size": batch_size, "learning_rate": 0.03, "evaluate_every": 400}
    shares, optimum = np.split(np.arange(60), [6, 16, 30]), np.linalg.lstsq(inputs, targets)[0]
    learner = Learner(model, samples, CPU)
    server = federation_of(learner, samples, shares, scheduler, algorithm, groups=groups, **settings)

    def distances(rounds, link):
        for number in rounds:
            server.play(number, link)
            yield np.sum((learner.payload.read().numpy() - optimum) ** 2) / np.sum(optimum**2)

    return server, lambda rounds, link: list(distances(rounds, link))


def test_scaffold_reaches_the_optimum_where_fedavg_does_not():
    assert quadratics(ota.algorithms.Scaffold(), Random(2))[1](range(1, 121), MeanLink())[-1] < 1e-9
    assert min(quadratics(ota.algorithms.FedAvg())[1](range(1, 61), MeanLink())[40:]) > 1e-3


@pytest.mark.parametrize("scheduler", [None, Random(2)])
def test_scaffold_does_not_drift_on_a_noisy_link(scheduler):
    """The error is 10 dB under the clients' own signals. With small batches, neither those nor their changes vanish."""
    play = quadratics(ota.algorithms.Scaffold(), scheduler, batch_size=5)[1]
    first, *_, last = np.reshape(play(range(1, 401), MeanLink(error=10**-0.5)), (4, 100)).mean(1)
    assert last < min(2 * first, 1)


def test_the_noise_of_changes_is_gone_after_a_refresh():
    server, play = quadratics(ota.algorithms.Scaffold(refresh_every=5), Random(2))
    play(range(1, 5), MeanLink(offset=0.5))
    assert play(range(5, 130), MeanLink())[-1] < 1e-9 and server.state_dict()


def test_a_client_that_was_not_heard_keeps_its_state_as_it_was():
    server, play = quadratics(ota.algorithms.Scaffold())
    play([1], MeanLink())
    before = copy.deepcopy(server.state_dict())
    play([2], MeanLink(lost=[2]))
    same = [name for name, value in server.state_dict().items() if torch.equal(value, before[name])]
    assert [name for name in same if "variate" in name] == ['[0, 2, "algorithm", "variate", "cpu"]']


def test_groups_of_one_equal_one_group_of_all():
    results = [
        quadratics(ota.algorithms.Scaffold(refresh_every=3), Random(2), groups)[1](range(1, 8), MeanLink())
        for groups in (None, [[0], [1], [2], [3]])
    ]
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"send": lambda self, update, client: update}, "dict of vectors"),
        ({"send": lambda self, update, client: {"update": update[1:]}}, "with 39 values"),
        (
            {"send": lambda self, update, client: {"update": update, f"n{client.index}": update}},
            "same further",
        ),
        ({"send": lambda self, update, client: {"update": update, "uplink": update}}, "uplink"),
        ({"broadcast": lambda self, server: {"model": server.parameters}}, "taken"),
        ({"broadcast": lambda self, server: {"mean": server.collect("x")}}, "no `answer`"),
        ({"apply": lambda self, means, server: server.collect("x")}, "only in `broadcast`"),
        ({"apply": lambda self, means, server: means["update"][1:]}, "38 values, not 39"),
        ({"train": lambda self, client: client.log(test_loss=1)}, "test_loss is one of"),
    ],
)
def test_an_algorithms_mistake_is_named(methods, cause, tmp_path):
    with pytest.raises(ota.InputError, match=cause):
        train(tmp_path, {}, algorithm=type("Mine", (ota.Algorithm,), methods)())
