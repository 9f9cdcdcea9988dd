"""The privacy that `private` reports is never more than it gives."""

import itertools
import re

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from torch import nn

import otafl_hw as ota
from fl.codecs.private import epsilon
from tests.link.support import Flaky, Half, bench, small, updates
from tests.runs.parts import blobs

Private = ota.codecs.Private
MULTIPLIER, DELTA, SIZE = 4, 1e-5, 20_000
PRIVATE = {"name": "private", "options": {"clip": 1, "noise_multiplier": MULTIPLIER}}
IDEAL = {"uplink.scheme": "ideal", "uplink.codecs": [PRIVATE]}
RUN = {"uplink.codecs": [PRIVATE], "model.name": "linear", "training.rounds": 3, "training.local_steps": 1}


def vectors_in(eps, multiplier=MULTIPLIER):
    """How many of a client's noisy vectors, seen alone, spend this much."""
    return (brentq(lambda mu: epsilon(mu, DELTA) - eps, 1e-3, 1e5) * multiplier / 2) ** 2


def spent(metrics):
    return [vectors_in(metrics[name]) for name in ("epsilon", "epsilon_local")]


def test_the_accountant_meets_the_closed_form():
    assert epsilon(1, 0.12694) == pytest.approx(1, abs=1e-4)
    assert epsilon(1e-6, 1e-5) == 0
    assert epsilon(2e6, 1e-30) > 2e12


@pytest.mark.parametrize("scheme", ["ideal", "mrc", "aligned", "truncated-inversion"])
def test_the_noise_over_a_clients_reach_is_at_least_what_was_counted(scheme):
    """Two neighbours under one secret seed have the same noise, so their difference is the client's reach."""
    results, sent = [], updates(6, SIZE)
    for sign in (1e3, -1e3):
        with ota.open_link(
            small({"uplink.scheme": scheme, "uplink.codecs": [PRIVATE]}), secret_seed=0
        ) as link:
            results.append(link.aggregate(torch.cat([sign * sent[:1], sent[1:]]), [3, 1, 1, 2, 1, 0]))
    reach = (results[0].estimate - results[1].estimate) @ sent[0] / sent[0].norm()
    seen, (counted, local) = (
        (reach / results[0].estimate.std() * MULTIPLIER / 2) ** 2,
        spent(results[0].metrics),
    )
    assert local == pytest.approx(1) and seen <= counted * (1 + 4 * (2 / SIZE) ** 0.5)
    assert counted == pytest.approx(9 / 16 if scheme == "ideal" else 1)
    assert seen == pytest.approx(9 / 16, rel=0.04) or scheme != "ideal"


class Overheard(Flaky):
    def send(self, transfer):
        self.overheard = [*getattr(self, "overheard", []), transfer.symbols[0].clone()]
        return super().send(transfer)


def test_a_retry_repeats_its_noise_and_a_lost_client_lends_none():
    scheme = Overheard(spoiled=[0], lost={1: 5, 2: 4})
    with ota.open_link(
        small({"faults.on_missing": "proceed", "uplink.codecs": [PRIVATE]}), scheme=scheme, secret_seed=0
    ) as link:
        result = link.aggregate(torch.zeros(6, SIZE))
    assert len(scheme.overheard) == 4 and all(
        torch.equal(each, scheme.overheard[0]) for each in scheme.overheard
    )
    assert float(result.estimate.std()) == pytest.approx(MULTIPLIER / 2, rel=4 / (2 * SIZE) ** 0.5)
    assert spent(result.metrics)[0] >= 1 / 4 and spent(result.metrics)[1] == pytest.approx(1)


def test_a_sum_that_fails_is_still_counted_and_so_is_its_repeat():
    scheme = Overheard(spoiled=[0])
    with ota.open_link(small({"faults.retries": 0, "uplink.codecs": [PRIVATE]}), scheme=scheme) as link:
        with pytest.raises(ota.LinkError):
            link.aggregate(updates(6))
        link.start_round(1)
        assert spent(link.aggregate(updates(6)).metrics) == pytest.approx([1 + 1 / 6, 2])
    assert not torch.equal(*scheme.overheard)


def test_each_client_has_an_account_of_its_own():
    with ota.open_link(small({"uplink.scheme": "ideal", "uplink.codecs": [PRIVATE]})) as link:
        link.aggregate(updates(6), [1, 1, 0, 0, 0, 0])
        assert spent(link.aggregate(updates(6), [0, 0, 1, 1, 1, 1]).metrics) == pytest.approx([1 / 2, 1])


def test_a_later_codec_takes_the_credit_for_the_others_noise_away():
    with ota.open_link(small({"uplink.scheme": "ideal"}), codecs=[Private(1, MULTIPLIER), Half()]) as link:
        assert spent(link.aggregate(updates(6)).metrics) == pytest.approx([1, 1])


def noise_of(config, **options):
    with ota.open_link(config, **options) as link:
        return link.aggregate(torch.zeros(config.network.clients, 2000)).estimate


def are_unrelated(first, second):
    """Fresh noise passes the bound once in 1e15 times."""
    return abs(np.corrcoef(first, second)[0, 1]) < 8 / len(first) ** 0.5


def test_two_links_under_one_seed_draw_other_noise():
    assert are_unrelated(noise_of(small(IDEAL)), noise_of(small(IDEAL)))


def test_a_secret_seed_repeats_the_noise_but_never_on_radios():
    first, again, other = (noise_of(small(IDEAL), secret_seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and are_unrelated(first, other)
    radios = bench({"backend": "usrp", "network.clients": 1, "network.aps": 1, "uplink.codecs": [PRIVATE]})
    assert are_unrelated(*(noise_of(radios, secret_seed=1) for _ in range(2)))


def test_a_run_repeats_its_noise_unless_it_goes_on_from_another(tmp_path):
    def step(name, model):
        run = ota.run(small(RUN, IDEAL), tmp_path / name, model=model, data=data, report=False)
        return run.state_dict(), (run.state_dict()["weight"] - model.weight.detach()).flatten()

    torch.manual_seed(0)
    model, data = nn.Linear(4, 500), blobs()
    state, first = step("first", model)
    assert torch.equal(step("again", model)[1], first)
    model.load_state_dict(state)
    assert are_unrelated(step("continued", model)[1], first)


def played(link, rounds):
    return spent([link.aggregate(updates(6)) for _ in range(rounds)][-1].metrics)


def test_loading_an_earlier_state_rolls_no_privacy_back():
    with ota.open_link(small(IDEAL)) as link:
        unused = link.state_dict()
        played(link, 1)
        earlier = link.state_dict()
        played(link, 3)
        for state, due in ((earlier, 5), (earlier, 6), (unused, 7)):
            link.load_state_dict(state)
            assert played(link, 1) == pytest.approx([due / 6, due])


def test_what_two_links_have_spent_adds_up_at_its_own_multiplier():
    with (
        ota.open_link(small(IDEAL), codecs=[Private(1, MULTIPLIER / 2)]) as first,
        ota.open_link(small(IDEAL)) as second,
    ):
        played(first, 2), played(second, 3)
        for due in (2 * 4 + 3 + 1, 2 * 4 + 3 + 2):
            second.load_state_dict(first.state_dict())
            assert played(second, 1) == pytest.approx([due / 6, due])


def test_a_state_of_format_version_2_keeps_its_count():
    state = {
        "round": torch.tensor(3),
        'state/[0, "server", "codec.0", "credit", "array"]': torch.full((6,), 2.5, dtype=torch.float64),
        'state/[0, "codec 0", "", "vectors", "array"]': torch.full((6,), 3.0, dtype=torch.float64),
    }
    with ota.open_link(small(IDEAL)) as link:
        link.load_state_dict(link.state_dict() | state)
        assert played(link, 1) == pytest.approx([4 / 6, 4])


def test_a_resumed_run_logs_the_same_epsilon_to_the_last_bit(tmp_path):
    parts = {"data": blobs(), "report": False}
    settings = RUN | IDEAL | {"data.partition": "dirichlet", "network.clients": 3, "training.rounds": 8}
    whole = ota.run(small(settings), tmp_path / "whole", **parts)
    ota.run(small(settings, {"training.rounds": 3}), tmp_path / "parts", **parts)
    assert ota.run(small(settings), tmp_path / "parts", resume=True, **parts).metrics == whole.metrics


def test_the_report_says_beside_epsilon_that_its_figures_use_the_true_updates(tmp_path):
    page = ota.run(small(RUN), tmp_path, data=blobs()).report.read_text()
    [table] = [each for each in re.findall("<table.*?</table>", page, re.DOTALL) if "epsilon_local" in each]
    assert "true updates" in table and re.search('class="caution">Epsilon[^<]*true updates', page)


def test_a_round_that_is_played_again_on_other_data_has_other_noise():
    estimates = []
    with ota.open_link(small(IDEAL), secret_seed=0) as link:
        for seed, index in enumerate((1, 2, 1, 1, 2)):
            link.start_round(index)
            estimates.append((result := link.aggregate(updates(6, SIZE, seed))).estimate)
    assert abs(np.corrcoef(estimates) - np.eye(5)).max() < 4 / SIZE**0.5
    assert spent(result.metrics) == pytest.approx([5 / 6, 5])


AT_RECEIVER, SUMS, CRASHES = [], [], []
"""Over all starts of a run: client 0's vector in each attempt, each sum that arrived, and where to stop."""
FAINT = 1e-3
"""So little noise that the first entry of a vector shows the update."""


class Tapped(Flaky):
    def send(self, transfer):
        AT_RECEIVER.append(torch.view_as_real(transfer.symbols[0]).flatten())
        outcome = super().send(transfer)
        SUMS.append(torch.view_as_real(outcome.estimate).flatten())
        return outcome


class Marking(ota.Algorithm):
    """Client 0 moves the first weight by nearly `clip`. The last digits follow from its batch and its model."""

    def train(self, client):
        loss = client.loss(next(client.batches())).item()
        client.model.weight.data[0, 0] += (client.index == 0) * (1 - loss % 0.01)

    def apply(self, means, server):
        if CRASHES[:1] == [server.round]:
            raise KeyboardInterrupt(CRASHES.pop(0))
        return super().apply(means, server)


def measured_vectors(seen):
    """What the best test on all of `seen` learns of client 0, against the neighbour whose updates are opposite.

    That is r^T C^-1 r, for its reach r and the noise's covariance C. A vector that is repeated adds nothing, and
    one that repeats the noise on another update adds without bound.
    """
    seen = torch.stack(seen).double().numpy()
    reach, covariance = 2 * seen[:, 0], np.cov(seen[:, 1:])
    ridge = 1e-9 * covariance.trace() * np.eye(len(seen))
    return reach @ np.linalg.solve(covariance + ridge, reach) * (FAINT / 2) ** 2


@pytest.mark.parametrize(("backend", "vectors", "in_sums"), [("sionna", 3, 7 / 6), ("usrp", 4, 10 / 6)])
def test_the_noise_over_the_reach_holds_through_a_retry_a_lost_client_and_a_resume(
    tmp_path, monkeypatch, backend, vectors, in_sums
):
    """Round 2 is spoiled, loses a client, and is cut short between its sum and its checkpoint."""
    entropy, seeded = itertools.count(), np.random.default_rng
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: seeded(next(entropy) if seed is None else seed)
    )
    AT_RECEIVER[:], SUMS[:], CRASHES[:] = [], [], [2]
    settings = {"backend": backend, "network.clients": 3, "network.aps": 1, "downlink.scheme": "ideal"}
    config = ota.load_config("virtual-lab", settings | {"training.rounds": 3, "faults.on_missing": "proceed"})
    torch.manual_seed(0)
    parts = {"model": nn.Linear(4, SIZE // 5), "data": blobs(), "algorithm": Marking(), "report": False}
    parts |= {"scheme": Tapped(spoiled=[1], lost={2: 2}), "codecs": [Private(1, FAINT)]}
    with pytest.raises(KeyboardInterrupt):
        ota.run(config, tmp_path, **parts)
    run = ota.run(config, tmp_path, resume=True, **parts)
    assert run.column("participants") == [[0, 1, 2], [0, 1], [0, 1, 2]]
    assert (len(AT_RECEIVER), len(SUMS)) == (8, 4)
    for name, seen, due in (("epsilon_local", AT_RECEIVER, vectors), ("epsilon", SUMS, in_sums)):
        measured, error = measured_vectors(seen), 4 * (2 / SIZE) ** 0.5
        assert measured <= vectors_in(run.metrics[-1][name], FAINT) * (1 + error)
        assert measured == pytest.approx(due, rel=error + 0.02)
        assert run.column(name) == sorted(run.column(name))
    assert vectors_in(run.metrics[-1]["epsilon_local"], FAINT) == pytest.approx(vectors)


class Telling(ota.Algorithm):
    def train(self, client):
        super().train(client)
        client.log(steps=client.steps)


def test_clients_report_nothing_of_their_training(tmp_path):
    record = ota.run(small(RUN), tmp_path, algorithm=Telling(), report=False).metrics[-1]
    assert record["train_loss"] is None and record["logged"] == ["epsilon", "epsilon_local"]


@pytest.mark.parametrize(
    ("settings", "parts", "message"),
    [
        ({"training.algorithm": "scaffold"}, {}, "Scaffold"),
        ({"training.scheduler": "largest", "training.participants": 2}, {}, "Largest"),
        ({}, {"model": nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.BatchNorm1d(10))}, "BatchNorm"),
        ({}, {"codecs": [Half(), Private()]}, "must come first"),
    ],
)
def test_what_would_go_round_the_codec_is_refused(tmp_path, settings, parts, message):
    with pytest.raises(ota.InputError, match=message):
        ota.run(small(RUN, settings), tmp_path / "run", **parts)
    assert not (tmp_path / "run").exists()


def test_a_further_sum_is_refused():
    with ota.open_link(small(), codecs=[Private()]) as link, pytest.raises(ota.InputError, match="counts"):
        link.aggregate(updates(6), beside={"counts": updates(6)})


@pytest.mark.parametrize(
    ("multiplier", "rounds", "delta", "outside"),
    [(2, 1, 1e-5, 4.377178), (8, 10, 1e-5, 3.341410), (20, 100, 1e-8, 5.776099), (4, 30, 1e-3, 11.548596)],
)
def test_epsilon_agrees_with_an_outside_accountant(multiplier, rounds, delta, outside):
    """dp-accounting 0.7.0's PLDAccountant gave these, for so many GaussianDpEvents under REPLACE_ONE."""
    with ota.open_link(small({"uplink.scheme": "ideal"}), codecs=[Private(1, multiplier, delta)]) as link:
        results = [link.aggregate(torch.zeros(6, 2)) for _ in range(rounds)]
    assert results[-1].metrics["epsilon_local"] == pytest.approx(outside, abs=2e-6)
