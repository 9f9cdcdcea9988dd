"""Clients that share pilots on frames: the cost, the error against its closed form, the weights, and a lost client."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import otafl_hw as ota
from otafl_hw.measure import probe_updates, run_trials, summarise
from phy.seams.sharing import MarkLayout, Marks, Sharing
from phy.streams import stream
from phy.units import to_db
from phy.waveform.marks import by_client, missing_marks
from phy.waveform.receiver import FrameReading
from sim_backend.grid import SimulatedGrid

SIZE = 4000
GRID = {"backend": "sionna", "uplink.scheme": "mrc", "downlink.scheme": "ideal"}


def bench(settings):
    return ota.load_config("virtual-lab", GRID | settings)


def later(config, rounds, size=SIZE, weights=None):
    """The trials after the first round, in which new clients are sounded."""
    with ota.open_link(config) as link:
        return list(run_trials(link, rounds + 1, size, weights))[1:]


@given(
    st.integers(4, 64).map(lambda half: 2 * half),
    st.integers(1, 700),
    st.integers(1, 4),
    st.integers(0, 10**6),
)
def test_every_client_has_a_mark_of_its_own(tones, clients, mark_tones, hop):
    layout = MarkLayout(tones, clients, mark_tones, hop)
    marks = layout.grid(np.arange(clients))
    assert ((marks != 0).sum(0) <= 1).all() and ((marks != 0).sum((1, 2)) >= mark_tones).all()
    assert ((marks**2).sum((1, 2)) <= tones * (1 + 1e-9)).all()
    assert layout.symbols <= 2 * clients * mark_tones / tones + 1


@pytest.mark.parametrize(("clients", "antennas"), [(30, 2), (200, 2), (200, 16), (600, 16)])
def test_one_pilot_meets_its_closed_form_at_a_cost_that_hardly_grows(clients, antennas):
    """The common half of the probes passes exactly. The individual half leaks with 1 / (M - 1) on M antennas."""
    config = bench(
        {"network.clients": clients, "network.antennas": antennas, "network.angular_spread_deg": 180}
    )
    figures = summarise(later(config, 3))
    assert figures["uplink_nmse_db"] == pytest.approx(to_db(1 / (2 * antennas - 1)), abs=1.2)
    assert figures["predicted_nmse_db"] == pytest.approx(figures["uplink_nmse_db"], abs=1)
    marks = -(-clients // (52 // -(-8 // (2 * antennas))))
    assert figures["airtime_s"] == pytest.approx((40 + 3 + 8 + marks) * config.ofdm.symbol_s)
    assert any("one pilot together" in note for note in figures["notes"])


@pytest.mark.parametrize(
    "settings",
    [
        {"channel.static": True, "network.client_gain_db": [-80, -40]},
        {"channel.static": True, "network.pilots": 3, "network.association": "all"},
        {"channel.static": True, "network.aps": 1, "network.antennas": 1},
        {"channel.model": "rayleigh", "channel.coherence_tones": 1},
    ],
    ids=["unequal gains", "three pilots", "one antenna", "rayleigh"],
)
def test_each_client_has_its_weight_in_the_mean(settings):
    config = bench({"network.clients": 8, "network.pilots": 1, "channel.snr_db": 60} | settings)
    figures = summarise(later(config, 60, 1000, np.arange(1.0, 9)))
    assert (abs(np.array(figures["client_gains"]) - 1) < 4 * np.array(figures["client_gain_errors"])).all()
    assert np.median(figures["client_gain_errors"]) < 0.06


def test_the_marks_mend_mean_gains_that_one_draw_of_the_fading_got_wrong():
    config = bench({"network.clients": 8, "network.pilots": 1, "network.aps": 1})
    with ota.open_link(config) as link:
        truth, spreads = np.log(link.phy.channel._propagation.scene.layout.gain), []
        for _ in run_trials(link, 80, 200):
            spreads.append(np.std(np.log(link.state_dict()["kept/mean gains"].numpy()) - truth))
    assert spreads[-1] < 0.15 < spreads[0]


@pytest.mark.parametrize("scheme", ["mrc", "aligned", "paper-mrc"])
def test_a_client_that_falls_silent_is_noticed_and_the_others_keep_their_weights(scheme, monkeypatch):
    carry = SimulatedGrid.carry

    def without_one(self, direction, clients, grid, sounding, job=None):
        return carry(
            self, direction, clients, grid * (sounding | (clients != 7))[:, None, None], sounding, job
        )

    monkeypatch.setattr(SimulatedGrid, "carry", without_one)
    pilots = {"network.pilots": 10} if scheme == "paper-mrc" else {}
    config = bench({"network.clients": 40, "network.antennas": 8, "uplink.scheme": scheme} | pilots)
    with ota.open_link(config) as link:
        result = link.aggregate(torch.ones(40, SIZE))
    assert [n for n, status in enumerate(result.status) if status != "sent"] == [
        7
    ] and "mark" in result.status[7]
    if scheme != "paper-mrc":
        assert float(result.estimate.mean()) == pytest.approx(1, abs=0.01)


def test_a_mark_that_noise_could_hide_is_not_missing():
    noise = np.array([[1e-4, 1.0]])
    marks = Marks(np.zeros((1, 4, 2), complex), np.arange(2), np.arange(2), noise, noise, clients=2)
    assert missing_marks(marks, expected=np.ones((2, 1))).tolist() == [True, False]


def test_a_shared_pilots_estimate_is_shared_out_by_the_mean_gains():
    """A client with the share s of its pilot's gain gets s of the estimate, and misses 1 - s of its own."""
    ones, gains = np.ones((1, 1, 1)), np.array([[1.0], [3.0]])
    reading = FrameReading(None, 8 * ones[..., None], 0 * ones, None, ones, None, None, None)
    found = by_client(reading, Sharing(np.zeros(2, int), 1, gains=gains))
    assert found.channel.ravel().tolist() == [2, 6] and found.error.ravel().tolist() == [0.75, 0.75]


def test_aligned_clients_pay_for_their_own_pilots_only_in_the_sounding():
    settings = {"network.clients": 60, "uplink.scheme": "aligned", "ofdm.burst_symbols": 32}
    common, own = (summarise(later(bench(settings | each), 1, 9000)) for each in ({}, {"network.pilots": 60}))
    assert common["airtime_s"] < 0.5 * own["airtime_s"]
    assert common["uplink_nmse_db"] < own["uplink_nmse_db"] + 1


def test_a_receiver_of_ones_own_still_gets_each_clients_channel():
    class Mine(ota.schemes.Mrc):
        def combine(self, transfer, sent):
            assert next(transfer.receive(sent)).channel.shape[2] == 30
            return super().combine(transfer, sent)

    assert not any(
        "one pilot" in note
        for note in ota.measure_link(bench({"network.clients": 30}), 1, size=500, scheme=Mine())["notes"]
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"network.pilots": 1},
        {"network.pilots": 2, "uplink.scheme": "paper-mrc"},
        {"network.pilots": 1, "uplink.scheme": "aligned", "clock": "free"},
        {"uplink.scheme": "aligned", "beams.design": "reciprocal", "channel.reciprocal": True},
    ],
    ids=["mrc", "paper", "aligned", "reciprocal"],
)
def test_recordings_replay_and_a_restored_link_goes_on_exactly(settings, tmp_path):
    config = bench({"backend": "sionna-waveform"} | settings)
    updates = probe_updates(stream(0, "test"), 4, SIZE)
    with ota.open_link(config, record_dir=tmp_path) as link:
        link.aggregate(updates)
        state, second = link.state_dict(), link.aggregate(updates).estimate
    with ota.open_link(config) as link:
        link.load_state_dict(state)
        assert torch.equal(link.aggregate(updates).estimate, second)
    replayed = list(ota.replay(ota.load_config(config, {"backend": "replay", "replay.dir": tmp_path})))
    assert len(replayed) == 2 and torch.allclose(replayed[1].estimate, second, atol=1e-4)


@pytest.mark.parametrize("individual", [0.01, 1, 100])
def test_the_error_is_predicted_however_alike_the_updates_are(individual):
    draws = torch.from_numpy(stream(0, "test").standard_normal((41, SIZE), dtype=np.float32))
    with ota.open_link(bench({"network.clients": 40, "network.antennas": 8})) as link:
        result = link.aggregate(draws[0] + individual**0.5 * draws[1:])
    error = float((result.estimate - result.target).square().sum())
    assert result.metrics["attempts"] == 1 and to_db(result.predicted_error / error) == pytest.approx(
        0, abs=3
    )
