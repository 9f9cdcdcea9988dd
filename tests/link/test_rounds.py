"""A round of several sums and broadcasts, and what the two sides know of each other."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import otafl_hw as ota
from phy.link.metrics import energy
from tests.link.support import Flaky, bench, mean_and_error, small, updates

BILL = (
    "airtime_s",
    "energy_mj",
    "pilot_airtime_s",
    "uplink_symbols",
    "downlink_symbols",
    "side_channel_bytes",
)


@pytest.mark.parametrize("backend", [small, bench])
def test_a_round_has_one_bill_for_all_its_sums_and_broadcasts(backend):
    config, bills = backend({"downlink.scheme": f"{__name__}:FirstAntenna", "uplink.scheme": "mmse"}), []
    sent = updates(config.network.clients)
    for times in (1, 2):
        with ota.open_link(config) as link:
            for turn in range(times):
                link.broadcast(sent[0])
                metrics = link.aggregate(sent, last=turn == times - 1).metrics
            bills.append(np.array([metrics[key] for key in BILL]))
            assert link.aggregate(sent).metrics["downlink_symbols"] == 0
    assert bills[1] == pytest.approx(2 * bills[0], rel=0.02)
    assert metrics["uplink_symbols"] + metrics["downlink_symbols"] == round(
        52 * bills[1][0] / config.ofdm.symbol_s
    )


class Listens(ota.schemes.Mmse):
    def combine(self, transfer, sent):
        self.channel = next(transfer.receive(sent)).channel[:13]
        return super().combine(transfer, sent)


@pytest.mark.parametrize("backend", [small, bench])
@pytest.mark.parametrize("way", ["last", "start_round"])
def test_sums_of_one_round_share_the_fading_and_not_the_noise(backend, way):
    scheme, errors, channels = Listens(), [], []
    with ota.open_link(backend({"uplink.power_dbm": 10}), scheme=scheme) as link:
        for _ in range(2):
            if way == "start_round":
                link.start_round(1)
            result = link.aggregate(updates(link.phy.size.clients, 20_000), last=way != "last")
            errors.append(result.estimate - result.target)
            channels.append(scheme.channel.abs())
    assert 0 < (channels[0] - channels[1]).norm() < 0.2 * channels[0].norm()
    assert abs(np.corrcoef(*errors)[0, 1]) < 0.05


def test_what_goes_beside_the_updates_has_its_own_scale_and_the_same_senders():
    sent, large = updates(6), 1e4 * updates(6, 40, seed=1)
    with ota.open_link(small()) as link, ota.open_link(small()) as alone:
        both, usual = link.aggregate(sent, beside={"large": large}), alone.aggregate(sent)
    assert both.metrics["uplink_nmse_db"] == pytest.approx(usual.metrics["uplink_nmse_db"], abs=1)
    assert both.metrics["large_nmse_db"] < -5
    for attempt in (0, 1):
        with ota.open_link(small(), scheme=Flaky(lost={attempt: 0})) as link:
            result = link.aggregate(sent, beside={"large": large})
        assert_close(result.estimate, sent[1:].mean(0))
        assert_close(result.beside["large"], large[1:].mean(0), rtol=1e-5, atol=0.01)


def test_a_schemes_encode_gets_all_rows_of_the_updates_alone_once_and_on_a_copy():
    class Negates(Flaky):
        seen = ()

        def encode(self, rows):
            self.seen += (rows.clone(),)
            return rows.neg_()

        def decode(self, values):
            return -values

    scheme, sent = Negates(spoiled=[0], lost={1: 3}), updates(6)
    with ota.open_link(small(), scheme=scheme) as link:
        result = link.aggregate(sent, [1, 0, 1, 1, 1, 1], beside={"other": sent[:, :5]})
    [seen] = scheme.seen
    assert torch.equal(sent, updates(6)) and torch.equal(
        seen, sent * torch.tensor([1, 0, 1, 1, 1, 1])[:, None]
    )
    assert_close(result.estimate, sent[[0, 2, 4, 5]].mean(0))
    assert_close(result.beside["other"], result.estimate[:5], atol=0.02, rtol=0)  # it went by mmse


class Calibrates(ota.Scheme):
    """Works out its noise as a privacy analysis would, from the scale and the receiver's noise."""

    def combine(self, transfer, sent):
        def receiver(chunk):
            beams = transfer.tensor(transfer.weights) @ torch.linalg.pinv(chunk.channel * transfer.scale)
            self.variance += (
                transfer.unit**2 * float(chunk.share @ (beams.abs().square() @ chunk.noise_mw)) / 2
            )
            return (beams[:, None] @ chunk.received)[:, 0]

        self.variance, self.unit = 0, transfer.unit
        return ota.Outcome(transfer.gather(sent, receiver))


@pytest.mark.parametrize("size", [1e-12, 1e-4, 1e4])
def test_the_scale_and_the_noise_are_in_the_updates_own_units(size):
    scheme = Calibrates()
    with ota.open_link(small({"uplink.csi": "perfect", "uplink.power_dbm": -10}), scheme=scheme) as link:
        result = link.aggregate(size * updates(6, 52 * 2 * 400))
    assert float(energy(result.estimate - result.target)) / len(result.target) == pytest.approx(
        scheme.variance, rel=0.05
    )
    assert (scheme.unit == 1) == (size > 1e-6)
    assert np.isnan(result.weights).all() and result.metrics["client_weights"] is None
    assert result.metrics["effective_clients"] is None


class Firsts(ota.schemes.Mmse):
    def send(self, transfer):
        return super().send(transfer.among(np.arange(len(transfer.clients) // 2)))


def test_a_scheme_that_sends_among_some_is_reported_so():
    with ota.open_link(small(), scheme=Firsts()) as link:
        result = link.aggregate(updates(6))
    assert result.status == ["sent"] * 3 + ["silenced by the scheme"] * 3
    assert result.weights == pytest.approx([1 / 6] * 3 + [0] * 3, abs=1e-6)
    assert (result.metrics["participants"], result.metrics["missing_weight"]) == (
        [0, 1, 2],
        pytest.approx(0.5),
    )


@pytest.mark.parametrize("scheme", ["paper-mrc", "mmse", "aligned"])
@pytest.mark.parametrize("common", [0, 0.95])
def test_a_receiver_predicts_its_error_however_alike_the_updates_are(scheme, common):
    settings = {"uplink.scheme": scheme, "beams.design": "separate", "uplink.power_dbm": 20, "network.aps": 4}
    excess = []
    with ota.open_link(small(settings, {"channel.coherence_symbols": 2})) as link:
        for _ in range(12):
            draws = torch.randn(7, 2080, generator=torch.Generator().manual_seed(len(excess)))
            result = link.aggregate(
                common**0.5 * draws[0] + (1 - common) ** 0.5 * draws[1:], [1, 1, 1, 4, 4, 4]
            )
            excess.append(float(energy(result.estimate - result.target)) / result.predicted_error)
    ratio, error = mean_and_error(excess)
    assert ratio == pytest.approx(1, abs=4 * error)


class FirstAntenna(ota.Downlink):
    def beam(self, transfer):
        return np.eye(transfer.antennas)[0]


@pytest.mark.parametrize("backend", ["sionna", "usrp"])
def test_a_users_downlink_runs_and_its_error_shows(backend):
    model = updates(1)[0]
    config = bench({"backend": backend, "downlink.scheme": "tests.link.test_rounds:FirstAntenna"})
    with ota.open_link(config) as link:
        copies = link.broadcast(model)
        metrics = link.aggregate(updates(4)).metrics
    worst_db = 10 * np.log10(float(energy(copies - model).max() / energy(model)))
    assert metrics["downlink_nmse_db"] == pytest.approx(worst_db, abs=1e-3) and -35 < worst_db < -5


def test_a_downlink_may_stand_for_a_digital_link():
    class Rounds(ota.Downlink):
        linear = False

        def send(self, transfer):
            return [ota.Outcome(torch.view_as_complex(torch.view_as_real(transfer.symbols[0]).round()))] * 6

    with ota.open_link(small(), downlink=Rounds()) as link:
        assert torch.equal(link.broadcast(updates(1)[0]), updates(1).round().expand(6, -1))
        assert link.aggregate(updates(6)).metrics["downlink_nmse_db"] == pytest.approx(-10.8, abs=0.4)


def test_an_object_is_refused_where_its_name_would_be():
    with pytest.raises(ota.InputError, match="needs transmit CSI"):
        ota.open_link(small({"channel.coherence_symbols": 1}), scheme=ota.schemes.Aligned())


@pytest.mark.parametrize(
    "given",
    [{"beside": {"uplink": updates(6)}}, {"beside": {"": updates(6)}}, {"beside": [0]}, {"trained": [0, 2]}],
)
def test_nothing_beside_the_updates_takes_their_place_or_their_figure(given):
    with ota.open_link(small()) as link, pytest.raises(ota.InputError, match=next(iter(given))):
        link.aggregate(updates(6), **given)


@pytest.mark.parametrize("downlink", ["ideal", "multicast"])
def test_channel_uses_count_both_links_and_the_side_channel(downlink):
    config = small({"downlink.scheme": downlink, "network.control_bits_per_symbol": 2})
    with ota.open_link(config) as link:
        link.broadcast(updates(1, 2001)[0])
        link.broadcast(updates(1, 100)[0])
        bill = link.aggregate(updates(6)).metrics
    down = 1001 + 50 if downlink == "ideal" else bill["downlink_symbols"]
    assert bill["channel_uses"] == bill["uplink_symbols"] + down + 4 * bill["side_channel_bytes"]
    assert bill["side_channel_bytes"] > 0 and (bill["downlink_symbols"] == 0) == (downlink == "ideal")
