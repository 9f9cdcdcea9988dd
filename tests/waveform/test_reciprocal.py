"""Beams and precoders that are learnt over the air, and the calibration that they rest on."""

import numpy as np
import pytest

import otafl_hw as ota
from otafl_hw.measure import run_trials, summarise
from phy.beams.calibration import Chains, balance, calibrate, client_chains
from phy.schemes import reciprocal
from phy.streams import complex_normal, stream
from phy.waveform.frame import Frame
from tests.link.support import updates
from tests.waveform.test_shared_pilots import SIZE, later

RECIPROCAL = {"backend": "sionna-waveform", "beams.design": "reciprocal", "channel.reciprocal": True}
GRID = {"backend": "sionna"}


def bench(settings=()):
    return ota.load_config("virtual-lab", RECIPROCAL | dict(settings))


def test_the_calibration_finds_each_chain_among_very_unequal_links():
    rng, frequencies = stream(0, "test"), np.r_[-26:0, 1:27] / 64
    clients, antennas = (
        Chains(rng.uniform(0.5, 2, n) * np.exp(2j * np.pi * rng.random(n)), rng.uniform(-9, 9, n))
        for n in (6, 8)
    )
    down = complex_normal(rng, 52, 6, 8) * 10 ** rng.uniform(-3, 0, (6, 8))
    ratio = clients.over(frequencies)[..., None] / antennas.over(frequencies)[:, None]
    up, down = (each + 1e-3 * complex_normal(rng, 52, 6, 8) for each in (down * ratio, down))
    scale = balance(up, down, 1e-6)
    found = calibrate(up * scale, down * scale, frequencies)
    theirs = client_chains(up * scale, down * scale, found, frequencies).over(frequencies)
    assert abs(theirs[..., None] / found.over(frequencies)[:, None] / ratio - 1).max() < 0.06


@pytest.mark.parametrize("clients", [4, 32])
def test_after_the_first_round_a_client_costs_a_few_marks_and_under_32_bytes(clients):
    trials = later(bench({"network.clients": clients}), 3, 13_610)
    figures, rounds = summarise(trials), [trial.result.metrics for trial in trials]
    assert figures["uplink_nmse_db"] < -25 and figures["predicted_nmse_db"] == pytest.approx(
        figures["uplink_nmse_db"], abs=1.5
    )
    assert max(each["uplink_symbols"] + each["downlink_symbols"] for each in rounds) < 20_500
    assert all(each["side_channel_bytes"] <= 32 * clients and "calibrations" not in each for each in rounds)
    assert max(each["tx_power_dbm"] for each in rounds) <= 10


@pytest.mark.parametrize(
    "settings",
    [
        {"network.client_gain_db": [-70, -50]},
        {"network.aps": 1, "network.antennas": 1},
        {"channel.snr_db": 15},
    ],
    ids=["unequal gains", "one antenna", "weak"],
)
def test_each_client_has_its_weight(settings):
    figures = summarise(
        later(bench(GRID | settings | {"downlink.scheme": "ideal"}), 12, SIZE, np.arange(1.0, 5))
    )
    assert (
        abs(np.array(figures["client_gains"]) - 1) < 0.02 + 4 * np.array(figures["client_gain_errors"])
    ).all()


def test_the_exchanges_find_a_beam_in_a_channel_that_is_drawn_afresh(monkeypatch):
    learnt = summarise(later(bench(GRID), 4))
    monkeypatch.setattr(reciprocal, "EXCHANGES", 0)
    assert learnt["uplink_nmse_db"] < summarise(later(bench(GRID), 4))["uplink_nmse_db"] - 6


def test_free_clocks_are_calibrated_each_round():
    trials = later(bench({"network.clients": 32, "clock": "free", "channel.static": True}), 1)
    assert trials[0].result.metrics["uplink_nmse_db"] < -20 and trials[0].result.metrics["calibrations"] == 1


def test_a_calibration_that_has_aged_is_made_again():
    with ota.open_link(bench()) as link:
        trials = run_trials(link, 2, SIZE)
        next(trials)
        state = link.state_dict()
        state["kept/" + reciprocal.ANTENNAS][1, 1::2] += np.pi
        link.load_state_dict(state)
        metrics = next(trials).result.metrics
    assert metrics["uplink_nmse_db"] < -25 and any("had aged" in note for note in metrics["notes"])


def test_one_bad_frame_of_marks_does_not_cost_a_calibration(monkeypatch):
    trimmed, chance = reciprocal.Reciprocity._trimmed, [1.0]

    def once_wrong(self):
        precoding, error = trimmed(self)
        return precoding, chance.pop() if chance else error

    with ota.open_link(bench()) as link:
        link.aggregate(updates(4))
        monkeypatch.setattr(reciprocal.Reciprocity, "_trimmed", once_wrong)
        assert "calibrations" not in link.aggregate(updates(4)).metrics and not chance


def test_a_client_keeps_its_limit_whatever_its_shape():
    frame = Frame(8, 1, 2, 16, True, uplink=True)
    symbols, shapes = np.ones((2, 16), np.complex64), np.array([[0.5, 3]] * 8)
    grid = frame.carrying(frame.pilot_grid()[[0, 0]], symbols, shapes, limit_mw=8)
    assert (abs(grid[:, frame.data_rows]) ** 2).sum(2).mean(1) == pytest.approx([2, 8])


def test_a_precoder_that_is_twice_too_large_would_be_held_to_the_power_limit(monkeypatch):
    carrying, powers = Frame.carrying, []

    def measured(frame, pilots, symbols, precoder, *others):
        grid = carrying(frame, pilots, symbols, 2 * precoder, *others)
        if frame.uplink and symbols is not None:
            powers.append((abs(grid[:, frame.data_rows]) ** 2).sum(2).mean(1).max())
        return carrying(frame, pilots, symbols, precoder, *others)

    monkeypatch.setattr(Frame, "carrying", measured)
    later(bench(GRID | {"uplink.power_dbm": 10}), 1)
    assert max(powers) == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"channel.reciprocal": False}, "channel.reciprocal: true"),
        (GRID | {"channel.model": "rayleigh"}, "model: taps"),
    ],
)
def test_a_channel_that_cannot_serve_is_refused_with_the_key_to_set(settings, key):
    with pytest.raises(ota.InputError, match=key):
        bench(settings)


@pytest.mark.parametrize("half", [2, 30])
def test_clients_that_the_beam_was_not_made_for_are_served(half):
    first = np.arange(2 * half) < half
    with ota.open_link(bench({"channel.static": True, "network.clients": 2 * half})) as link:
        for _ in range(2):
            for members in (first, ~first):
                result = link.aggregate(updates(2 * half), members.astype(float), last=members is not first)
                assert result.metrics["uplink_nmse_db"] < -20 and result.metrics["attempts"] == 1
