"""The link's contract: arguments, rounds, randomness, and clients without a channel."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import otafl_hw as ota
from phy.seams.phy import Burst, Pilots
from tests.link.support import EVERY_SYMBOL, small, updates


@pytest.fixture(scope="module")
def link():
    with ota.open_link(small()) as opened:
        yield opened


@pytest.mark.parametrize(
    ("given", "weights", "message"),
    [
        (np.ones((5, 4)), None, r"should be \[6, d\]"),
        (np.ones(6), None, r"should be \[6, d\]"),
        (np.ones((6, 0)), None, r"should be \[6, d\]"),
        (np.ones((6, 4), complex), None, "real"),
        ([["a"]] * 6, None, "real numbers"),
        (np.where(np.arange(6) == 4, np.nan, 1)[:, None], None, r"NaN .* clients \[4\]"),
        (np.ones((6, 4)), np.ones(5), "6 clients"),
        (np.ones((6, 4)), np.zeros(6), "not all zero"),
        (np.ones((6, 4)), np.arange(6) - 1, "none negative"),
    ],
)
def test_bad_arguments_are_named(link, given, weights, message):
    with pytest.raises(ota.InputError, match=message):
        link.aggregate(given, weights)


def test_a_round_is_a_function_of_seed_and_index(link):
    sent = updates(6)
    link.start_round(7)
    seventh, eighth = link.aggregate(sent).estimate, link.aggregate(sent).estimate
    with ota.open_link(small()) as other:
        other.start_round(8)
        assert torch.equal(other.aggregate(sent.double().numpy()).estimate, eighth)
    assert not torch.equal(seventh, eighth)


def test_the_callers_generators_and_updates_are_left_alone():
    torch.manual_seed(5)
    before, sent = torch.get_rng_state(), updates(6)
    with ota.open_link(small({"downlink.scheme": "multicast"})) as link:
        link.aggregate(sent)
        link.broadcast(sent[0])
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(sent, updates(6))


def test_schemes_and_participants_under_one_seed_see_the_same_fading():
    def fading(settings, clients):
        with ota.open_link(small(settings)) as link:
            link.start_round(3)
            burst = Burst("uplink", clients, link.phy.band("uplink", 100), Pilots(1.0, "perfect"))
            return next(link.phy.receive(link.phy.transmit(burst))).channel

    everyone = fading({"uplink.scheme": "paper-mrc"}, np.arange(6))
    assert torch.equal(fading({"uplink.scheme": "aligned"}, np.array([1, 4])), everyone[..., [1, 4]])
    assert not torch.equal(fading({"seed": 1}, np.arange(6)), everyone)
    few, many = (fading({"network.clients": 30}, clients) for clients in (np.array([1, 4]), np.arange(30)))
    assert (few - many[..., [1, 4]]).norm() < 1e-6 * few.norm()


@pytest.mark.parametrize(
    ("tones", "symbols", "distinct"), [(None, None, 1), (13, None, 4), (26, 2, 6), (1, 1, 260)]
)
def test_the_coherence_block_is_as_configured(tones, symbols, distinct):
    alone = {
        "network.clients": 1,
        "uplink.power_dbm": 150,
        "uplink.scramble": False,
        "uplink.scheme": "paper-mrc",
    }
    blocks = {"channel.coherence_tones": tones, "channel.coherence_symbols": symbols}
    with ota.open_link(small(alone, blocks)) as link:
        gains = link.aggregate(np.ones((1, 2 * 52 * 5))).estimate[::2].sort().values
    assert 1 + int((gains.diff() > 1e-6 * gains[1:]).sum()) == distinct


def test_the_ideal_link_is_the_weighted_mean():
    sent, weights = updates(6, 101), np.arange(6.0)
    with ota.open_link(small({"uplink.scheme": "ideal"})) as link:
        assert torch.equal(link.broadcast(sent[0]), sent[0].expand(6, -1))
        result = link.aggregate(sent, weights)
    assert_close(result.estimate, torch.from_numpy(weights / 15).float() @ sent)
    assert result.status == ["not scheduled"] + ["sent"] * 5


@pytest.mark.parametrize("scheme", ["paper-mrc", "mrc", "mmse", "aligned", "truncated-inversion", "digital"])
@pytest.mark.parametrize("downlink", ["ideal", "multicast"])
def test_a_client_without_a_channel_is_named_and_left_out(scheme, downlink, tmp_path):
    correlation = np.tile(1e-8 * np.eye(4), (3, 2, 1, 1))
    correlation[1] = 0
    np.savez(tmp_path / "r.npz", correlation=correlation)
    settings = {"network.file": tmp_path / "r.npz", "uplink.scheme": scheme, "downlink.scheme": downlink}
    with ota.open_link(ota.load_config("demo", settings)) as link:
        copies = link.broadcast(updates(1)[0])
        result = link.aggregate(updates(3))
    assert result.status == ["sent", "absent: no usable channel", "sent"]
    assert "ue1" in result.metrics["notes"][0]
    assert copies.isfinite().all() and result.metrics["senders_nmse_db"] < 0
    assert_close(result.target, updates(3)[[0, 2]].mean(0))
    with (
        ota.open_link(ota.load_config("demo", settings | {"faults.min_clients": 3})) as link,
        pytest.raises(ota.LinkError, match=r"ue1 +no usable channel"),
    ):
        link.aggregate(updates(3))


@pytest.mark.parametrize(
    "settings", [{}, EVERY_SYMBOL, {"uplink.scheme": "mmse"}, {"uplink.scheme": "aligned"}], ids=str
)
def test_a_client_whose_update_is_zero_does_no_harm(settings):
    sent = updates(6)
    sent[2] = 0
    with ota.open_link(small(settings)) as link:
        metrics = link.aggregate(sent).metrics
    assert metrics["uplink_nmse_db"] < -5
    assert metrics["client_power_mw"][2] == 0


def test_a_damaged_correlation_file_is_named(tmp_path):
    np.savez(tmp_path / "db.npz", correlation=np.tile(-80 * np.eye(2), (3, 2, 1, 1)))
    with pytest.raises(ota.InputError, match=r"db\.npz.*not in dB"):
        ota.open_link(ota.load_config("demo", {"network.file": tmp_path / "db.npz"}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"uplink.options": {"whitten": False}}, "did you mean `whiten`"),
        ({"uplink.scheme": "mmse", "uplink.options": {"group_size": "two"}}, "group_size"),
        ({"uplink.scheme": "no_such_module:Scheme"}, "uplink.scheme: cannot load"),
        ({"uplink.scheme": "builtins:object"}, "not an instance of otafl_hw.Scheme"),
    ],
)
def test_a_scheme_that_cannot_be_built_is_named(settings, message):
    with pytest.raises(ota.InputError, match=message):
        ota.open_link(small(settings))


def test_a_users_scheme_cannot_exceed_the_power_limit():
    class Loud(ota.Scheme):
        def send(self, transfer):
            return self.combine(transfer, transfer.transmit(2 * transfer.scale))

    with ota.open_link(small(), scheme=Loud()) as link, pytest.raises(ota.InputError, match="over the limit"):
        link.aggregate(updates(6))


@pytest.mark.parametrize("downlink", ["ideal", "multicast"])
def test_a_copy_can_be_trained_in_place(downlink):
    with ota.open_link(small({"downlink.scheme": downlink})) as link:
        copies = link.broadcast(updates(1)[0])
        copies[0] -= 50
        assert copies[1].abs().max() < 10
        assert (link.aggregate(updates(6)).metrics["downlink_nmse_db"] or -99) < 0


def test_counts_that_contradict_the_correlation_file_are_refused(tmp_path):
    np.savez(tmp_path / "r.npz", correlation=np.tile(np.eye(2), (3, 2, 1, 1)))
    with pytest.raises(ota.InputError, match=r"network\.antennas is 4, but network\.file has 2"):
        ota.load_config("demo", {"network.file": tmp_path / "r.npz", "network.antennas": 4})


def test_a_model_object_trains_with_a_subcarrier_for_each_pair_of_its_parameters(tmp_path):
    settings = {"network.clients": 3, "network.aps": 2, "training.rounds": 1, "training.batch_size": 4}
    data = (updates(30, 5), torch.arange(30) % 2)
    config = ota.load_config("paper-cell-free", settings)
    run = ota.run(config, tmp_path, model=torch.nn.Linear(5, 2), data=(data, data), report=False)
    assert run.metrics[0]["airtime_s"] == pytest.approx(11 * config.ofdm.symbol_s)
