"""Codecs: their two halves, their memory, and their stages."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import otafl_hw as ota
from fl import state
from phy.schemes import SCHEMES
from tests.link.support import Flaky, Half, mean_and_error, small, updates

IDEAL = {"uplink.scheme": "ideal"}


def mean(rows, weights):
    return torch.tensor(weights / np.sum(weights)).float() @ rows


def test_each_client_sends_its_own_residual_whoever_else_sends():
    residuals = torch.zeros(6, 50)
    with ota.open_link(small(IDEAL), codecs=[Half()]) as link:
        for index, weights in enumerate(
            np.array([[1, 2, 0, 0, 1, 1], [0, 0, 3, 1, 1, 0], [1, 0, 1, 0, 0, 2]])
        ):
            sent = updates(6, 50, index)
            result = link.aggregate(sent, weights)
            residuals[weights > 0] = (sent + residuals)[weights > 0] / 2
            assert_close(result.estimate, mean(residuals, weights))
            assert_close(result.target, mean(sent, weights))
            assert torch.equal(sent, updates(6, 50, index))
    assert result.metrics["uplink_nmse_db"] == -300 and result.metrics["update_nmse_db"] > -10
    assert result.metrics["kept"] == 0.5


def test_retries_encode_once_and_a_lost_client_keeps_what_it_had():
    codec, sent = Half(), updates(6, 50)
    with ota.open_link(small(), scheme=Flaky(spoiled=[0, 1], lost={2: 4}), codecs=[codec]) as link:
        first, second = (link.aggregate(sent) for _ in range(2))
    assert codec.calls == [(1, n) for n in range(6)] + [(2, n) for n in range(6)]
    assert first.metrics["attempts"] == 4 and first.metrics["missing_weight"] == pytest.approx(1 / 6)
    assert_close(first.estimate, sent[[0, 1, 2, 3, 5]].mean(0) / 2)
    assert_close(second.estimate, (sent * torch.tensor([0.75] * 4 + [0.5, 0.75])[:, None]).mean(0))
    wanted = sent.mean(0) / 2
    lost_db = 20 * np.log10(float((first.estimate - wanted).norm() / wanted.norm()))
    assert first.metrics["uplink_nmse_db"] == pytest.approx(lost_db, abs=0.01)


def test_a_round_that_fails_changes_no_state():
    with ota.open_link(small(), scheme=Flaky(spoiled=range(4)), codecs=[Half()]) as link:
        with pytest.raises(ota.LinkError):
            link.aggregate(updates(6, 50))
        assert_close(link.aggregate(updates(6, 50)).estimate, updates(6, 50).mean(0) / 2)


class Subsample(ota.Codec):
    """Sends a shared random third of the entries, a hundred times as large."""

    def encode(self, update, client):
        return 100 * update[client.shared_rng.permutation(len(update))[: len(update) // 3]]

    def decode(self, mean, server):
        [(size,)] = server.shapes
        self.server = server
        return torch.zeros(size).index_put(
            (torch.tensor(server.shared_rng.permutation(size)[: len(mean)]),), mean / 100
        )


@pytest.mark.parametrize("scheme", [*sorted(SCHEMES.keys() - {"fsk-vote"}), "joint"])
def test_codecs_stack_on_every_uplink(scheme):
    joint = {"uplink.scheme": "aligned", "beams.design": "joint", "downlink.scheme": "multicast"}
    sent = updates(1, 3000).expand(6, -1)
    config = small({"uplink.power_dbm": 30}, joint if scheme == "joint" else {"uplink.scheme": scheme})
    with ota.open_link(config, codecs=[Half(), Subsample()]) as link:
        link.broadcast(sent[0])
        result = link.aggregate(sent)
    estimate, kept = result.estimate / result.weights.sum(), result.estimate != 0
    assert kept.sum() == 1000
    assert float(estimate[kept] @ sent[0, kept] / sent[0, kept].square().sum()) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("scale", [1e-9, 1e-3, 1, 1e9])
def test_the_server_is_told_the_noise_in_the_units_of_what_was_encoded(scale):
    outer, inner, ratios = Half(), Subsample(), []
    with ota.open_link(small({"uplink.scheme": "mmse"}), codecs=[outer, inner]) as link:
        for index in range(12):
            result = link.aggregate(scale * updates(6, 3000, index), [index % 2] * 3 + [1 - index % 2] * 3)
            signal = (100 * result.estimate).double().square().sum() / 1000
            ratios.append(
                10 ** (result.metrics["uplink_nmse_db"] / 10) * float(signal) / inner.server.noise_variance
            )
    ratio, error = mean_and_error(ratios)
    assert ratio == pytest.approx(1, abs=4 * error + 0.05)
    assert outer.server.noise_variance is None  # the inner codec changed the units, and did not say how
    assert inner.server.senders.tolist() == [0, 1, 2]
    assert inner.server.gains == pytest.approx(inner.server.weights) == [1 / 3] * 3 + [0] * 3


class LowRank(ota.Codec):
    """One step of power iteration on a 10 x 5 matrix, in two sums."""

    def encode(self, update, client):
        client.state["total"] = update + client.state.get("total", 0)
        return client.state["total"].view(10, 5) @ torch.tensor(client.shared_rng.normal(size=5)).float()

    def reply(self, mean, server):
        if server.stage == 0:
            server.state["p"] = mean / mean.norm()
            return server.state["p"]

    def answer(self, reply, client):
        q = reply @ client.state["total"].view(10, 5)
        client.state["total"] -= torch.outer(reply, q).flatten()
        return q

    def decode(self, mean, server):
        return torch.outer(server.state["p"], mean).flatten()


@pytest.mark.parametrize("lost", [{}, {0: 2}, {1: 2}])
def test_a_codec_of_two_stages_has_the_same_senders_in_both(lost):
    sent, weights = updates(6, 50), np.array([1, 1, not lost, 1, 1, 1.0])
    with (
        ota.open_link(small(), scheme=Flaky(lost=lost), codecs=[LowRank()]) as link,
        ota.open_link(small(IDEAL), codecs=[LowRank()]) as without,
    ):
        first = link.aggregate(sent).estimate
        assert_close(first, without.aggregate(sent, weights).estimate)
        assert_close(link.aggregate(sent).estimate, without.aggregate(sent).estimate)
    p = torch.linalg.svd(first.view(10, 5))[0][:, 0]
    assert_close(first.view(10, 5), torch.outer(p, p) @ mean(sent, weights).view(10, 5))


def test_stages_are_billed_on_both_links_and_an_inner_codec_has_a_state_for_each():
    config = small({"downlink.scheme": "multicast"})
    with ota.open_link(config, codecs=[LowRank(), Half()]) as link, ota.open_link(config) as plain:
        for _ in range(2):
            metrics = link.aggregate(updates(6, 50)).metrics
        plain.broadcast(torch.ones(10))
        plain.aggregate(updates(6, 10), last=False)
        due = plain.aggregate(updates(6, 5)).metrics
    assert all(metrics[key] == due[key] > 0 for key in ("uplink_symbols", "downlink_symbols"))


def test_state_survives_a_checkpoint_and_belongs_to_one_link():
    codec, sent = LowRank(), updates(6, 50)
    with ota.open_link(small(), codecs=[codec]) as link, ota.open_link(small(), codecs=[codec]) as other:
        first = link.aggregate(sent).estimate
        assert torch.equal(other.aggregate(sent).estimate, first)
        link.aggregate(sent)
        other.load_state_dict(link.state_dict())
        assert torch.equal(other.aggregate(sent).estimate, link.aggregate(sent).estimate)


VALUES = st.one_of(
    st.booleans(),
    st.integers(-(2**62), 2**62),
    st.floats(allow_nan=False),
    st.floats(-1, 1, width=32).map(np.float32),
    st.integers(0, 3).map(lambda size: np.arange(2 * size).reshape(size, 2).T),
    st.sampled_from([torch.float32, torch.bfloat16, torch.complex64, torch.bool]).map(torch.eye(2).to),
)


@given(st.dictionaries(st.text(max_size=4) | st.integers(0, 20), VALUES, min_size=1, max_size=12))
def test_a_state_comes_back_with_its_types_and_its_order(held):
    packed = state.pack({(3, "part"): held})
    [(key, back)] = state.unpack(dict(sorted(packed.items()))).items()
    assert key == (3, "part") and repr(back) == repr(held)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"encode": lambda self, update, client: update[: client.index + 1]}, "client 1 has 2 values"),
        ({"encode": lambda self, update, client: None}, "Bad.encode must return a tensor"),
        ({"encode": lambda self, update, client: update.view(2, -1)}, "real vector"),
        ({"encode": lambda self, update, client: update / 0}, "NaN or infinite"),
        ({"encode": lambda self, update, client: update[:3]}, "gave 3 values for updates of 50"),
        ({"encode": lambda self, update, client: client.state.update(past={1}) or update}, "past.* is a set"),
        ({"decode": lambda self, mean, server: server.log(attempts=1) or mean}, "attempts is one of"),
        ({"decode": lambda self, mean, server: server.log(all=mean) or mean}, "one number"),
        (
            {"reply": lambda self, mean, server: mean, "answer": lambda self, reply, client: reply},
            "1000 stages",
        ),
    ],
)
def test_a_codecs_mistake_is_named(methods, message):
    config = small(IDEAL, {"network.clients": 2})
    codec = type("Bad", (ota.Codec,), methods)()
    with ota.open_link(config, codecs=[codec]) as link, pytest.raises(ota.InputError, match=message):
        link.aggregate(updates(2, 50))
        link.state_dict()


def test_a_config_names_codecs():
    with ota.open_link(small(IDEAL, {"uplink.codecs": [{"name": "tests.link.support:Half"}] * 2})) as link:
        assert_close(link.aggregate(updates(6)).estimate, updates(6).mean(0) / 4)
    with pytest.raises(ota.InputError, match=r"uplink\.codecs\.0\.name: .* otafl_hw\.Codec"):
        ota.open_link(small({"uplink.codecs": [{"name": "builtins:object"}]}))


def test_a_client_that_is_given_a_weight_late_gets_the_exact_replies_too():
    sent, weights = updates(6, 50), np.ones(6)
    with (
        ota.open_link(small(IDEAL), codecs=[LowRank()]) as late,
        ota.open_link(small(IDEAL), codecs=[LowRank()]) as usual,
    ):
        late.start_round(1, [1, 0, 1, 1, 1, 1])
        assert_close(late.aggregate(sent, weights).estimate, usual.aggregate(sent, weights).estimate)
