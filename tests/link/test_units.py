"""The link's figures keep their units, whatever the payload's size and scale, and however it is split."""

import numpy as np
import pytest
import torch
from pytest import approx

import otafl_hw as ota
from phy.link.metrics import energy
from tests.link.support import bench, small, updates


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_check_values_show_the_same_error_at_any_scale(scale):
    def estimated_db(scale):
        with ota.open_link(bench({"backend": "sionna", "uplink.scheme": "mmse"})) as link:
            return link.aggregate(scale * updates(4)).metrics["estimated_nmse_db"]

    assert estimated_db(scale) == approx(estimated_db(1), abs=0.01)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_alpha_multiplies_the_updates_own_values(scale):
    def power_dbm(scale):
        with ota.open_link(small({"uplink.scheme": "paper-mrc", "uplink.alpha": 0.1 / scale})) as link:
            return link.aggregate(scale * updates(6)).metrics["tx_power_dbm"]

    assert power_dbm(scale) == approx(power_dbm(1), abs=0.01)


def test_a_payloads_noise_and_error_are_the_means_of_its_pieces():
    class Claims(ota.schemes.Ideal):
        sounds, pieces = True, 0

        def send(self, transfer):
            self.pieces += 1
            return ota.Outcome(super().send(transfer).estimate, transfer.weights, mse=3.0, noise=2.0)

    with ota.open_link(bench({"backend": "sionna"}), scheme=Claims()) as link:
        result = link.aggregate(updates(4, 60_000))
    assert link.scheme.pieces > 1
    assert (result.metrics["uplink_noise"], result.predicted_error) == approx((2, 3 * 30_000))


def test_the_copies_noise_is_predicted_where_it_comes_back_up():
    class Noisy(ota.Downlink):
        linear = False

        def send(self, transfer):
            draws = transfer.context.rng.normal(size=(len(transfer.clients), transfer.size, 2)) @ [1, 1j]
            return [ota.Outcome(transfer.symbols[0] + transfer.tensor(each), mse=2.0) for each in draws]

    sent = updates(6, 4000)
    with ota.open_link(
        small({"uplink.scheme": "ideal", "uplink.payload": "models"}), downlink=Noisy()
    ) as link:
        link.broadcast(sent[0])
        result = link.aggregate(sent, [1, 1, 1, 4, 4, 4])
    assert float(energy(result.estimate - result.target)) == approx(
        result.predicted_error, rel=4 * (2 / 4000) ** 0.5
    )


def test_power_through_a_precoder_by_sub_band_is_what_was_radiated():
    class Meters(ota.schemes.Aligned):
        def combine(self, transfer, sent):
            band = transfer.context.band
            subband = torch.arange(transfer.size) % band.tones // band.subband_tones
            self.radiated_mw = band.tones * (
                sent.burst.precoder[subband].T * transfer.symbols
            ).abs().square().mean(1)
            return super().combine(transfer, sent)

    with ota.open_link(small(), scheme=Meters()) as link:
        reported_mw = link.aggregate(updates(6)).metrics["client_power_mw"]
    assert reported_mw == approx(link.scheme.radiated_mw.tolist(), rel=1e-4)


def test_no_two_sums_give_a_codec_the_same_draws():
    class Draws(ota.Codec):
        def encode(self, update, client):
            draws.extend([client.rng.random()] + [client.shared_rng.random()] * (client.index == 0))
            return update

    draws = []
    with ota.open_link(small({"uplink.scheme": "ideal"}), codecs=[Draws(), Draws()]) as link:
        for index, last in [(1, False), (1, True), (1, True), (2, True)]:
            link.start_round(index)
            link.aggregate(updates(6, 10), last=last)
    assert len(np.unique(draws)) == 4 * 2 * 7


@pytest.mark.parametrize("bad", [0, 1])
def test_a_round_reports_its_worst_stage(bad):
    class Halves(ota.schemes.Ideal):
        sums = -1

        def send(self, transfer):
            self.sums += 1
            return ota.Outcome(super().send(transfer).estimate / (2 if self.sums == bad else 1))

    class Twice(ota.Codec):
        def reply(self, mean, server):
            return None if server.stage else mean

        def answer(self, reply, client):
            return reply

    with ota.open_link(small(), scheme=Halves(), codecs=[Twice()]) as link:
        assert link.aggregate(updates(6)).metrics["uplink_nmse_db"] == approx(-6.02, abs=0.01)
