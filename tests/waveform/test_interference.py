"""Another system's bursts: finding the symbols that they hit, and sending only those again."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from phy.link.repairs import PATIENCE, Incomplete, Repairs
from phy.schemes.context import RoundCosts
from phy.seams.air import BeaconWatch
from phy.seams.following import Follower
from phy.seams.grid import guard_bins, used_bins
from phy.settings import Ofdm
from phy.streams import complex_normal, stream
from phy.units import from_db, to_db
from phy.waveform.clocks import LongBeacon
from phy.waveform.interference import find_hits
from phy.waveform.ofdm import Sync, Waveform
from tests.link.support import bench, updates
from tests.waveform import test_recordings as recordings
from tests.waveform.test_faults import interfere, stop, tamper
from tests.waveform.test_streaming import PATTERN, deafen

SIZE = 13_610
BOTH_WAYS = {"downlink.scheme": "multicast"}


def room(share, level_db=35):
    return {"impairments.interference": {"share": share, "level_db": level_db}}


def play(*layers, rounds=6, size=SIZE):
    """Each round's metrics, for a broadcast and a sum."""
    config, records = bench(BOTH_WAYS, *layers), []
    with ota.open_link(config) as link:
        for index in range(rounds):
            sent = updates(config.network.clients, size, index)
            link.broadcast(sent[0])
            records.append(link.aggregate(sent).metrics)
    return records


def mean_db(records, name):
    return to_db(np.mean([from_db(record[name]) for record in records]))


def symbols(records):
    return sum(record["uplink_symbols"] + record["downlink_symbols"] for record in records)


def hits_in(interference, antennas=1, snr=1000.0):
    """What is detected in a frame whose symbols have this much interference over the noise."""
    rng, ofdm = stream(0, "frame"), Ofdm()
    spectrum = complex_normal(rng, antennas, len(interference), 64) * np.sqrt(1 + interference)[:, None]
    signal = snr**0.5 * complex_normal(rng, antennas, len(interference), 52)
    return find_hits(spectrum[..., used_bins(ofdm)] + signal, spectrum[..., guard_bins(ofdm)])


@pytest.mark.parametrize("antennas", [1, 4])
@pytest.mark.parametrize("snr", [0.1, 1000.0])
def test_exactly_the_symbols_that_were_hit_are_found(antennas, snr):
    interference = np.zeros(4000)
    interference[100:105], interference[105], interference[3999] = 3000, 40, 3000
    hits = hits_in(interference, antennas, snr)
    assert np.flatnonzero(hits.raised).tolist() == np.flatnonzero(interference).tolist()
    assert hits.floor == pytest.approx(1, abs=0.03)


def test_hits_are_found_where_they_fill_most_of_a_short_frame():
    assert hits_in(np.array([0, 0] + [3000] * 10)).strong.tolist() == [False] * 2 + [True] * 10


@pytest.mark.parametrize(
    "settings",
    [{"uplink.scheme": "mrc"}, {"uplink.scheme": "aligned"}, {"uplink.scheme": "aligned", "clock": "free"}],
    ids=["mrc", "aligned", "free"],
)
def test_interference_costs_symbols_and_no_accuracy(settings):
    quiet, busy, crowded = (play(settings, each) for each in ({}, room(0.05), room(0.2)))
    assert symbols(quiet) < symbols(busy) < 1.5 * symbols(quiet)
    for records in (busy, crowded):
        for name in ("uplink_nmse_db", "downlink_nmse_db"):
            assert mean_db(records, name) < mean_db(quiet, name) + 2
        assert all(record["participants"] == [0, 1, 2, 3] for record in records)
        assert mean_db(records, "predicted_nmse_db") == pytest.approx(
            mean_db(quiet, "predicted_nmse_db"), abs=1
        )
    assert np.median([record["interference_db"] for record in crowded]) == pytest.approx(35, abs=3)
    assert all("sent again what interference hit" in record["notes"] for record in crowded)


def test_only_the_symbols_that_were_hit_go_again():
    """300 samples touch at most 5 symbols. A repair adds 13: preamble, pilots, blanks and one tracking symbol."""
    with ota.open_link(bench()) as link:
        usual = link.aggregate(updates(4, SIZE)).metrics
        tamper(link, 1, capture=interfere(3000, 300))
        metrics = link.aggregate(updates(4, SIZE)).metrics
    assert metrics["interfered_bursts"] == 1 and metrics["uplink_nmse_db"] < -28
    assert 13 < (metrics["uplink_symbols"] - usual["uplink_symbols"]) / 52 <= 13 + 5


def test_a_large_model_arrives_a_fifth_of_whose_symbols_are_hit():
    (record,) = play(room(0.2), rounds=1, size=454_922)
    assert record["uplink_nmse_db"] < -28 and record["downlink_nmse_db"] < -21


@pytest.mark.parametrize("level_db", [5, 15, 25, 60])
def test_interference_is_not_taken_for_motion(level_db):
    for record in play(room(0.2, level_db), rounds=4):
        assert not any("shortened" in note for note in record["notes"]) and record["uplink_nmse_db"] < -24


def test_motion_is_still_seen_amid_interference():
    records = play(room(0.05), {"channel.speed_m_s": 2, "uplink.scheme": "mmse"}, rounds=2)
    assert "the uplink's bursts were shortened, since the channel changes" in records[-1]["notes"]


@pytest.mark.parametrize(
    "settings",
    [
        {"channel.snr_db": 70},
        {"channel.snr_db": 50, "clock": "free", "ofdm.carrier_hz": 3.5e9},
        {"channel.snr_db": 10, "network.aps": 1, "network.antennas": 1},
        {"channel.snr_db": 50, "impairments.amplifier_saturation_dbfs": -6},
        {"channel.snr_db": 60, "network.client_gain_db": [-90, -50]},
        {"network.clients": 32, "downlink.scheme": "ideal"},
    ],
    ids=["strong", "phase noise", "one antenna", "amplifier", "unequal", "many"],
)
def test_a_quiet_room_raises_no_alarm(settings):
    for record in play(settings, rounds=2):
        assert not record.keys() & {"interference_db", "interfered_bursts"}


def test_a_scheme_that_has_no_check_values_is_repaired_too():
    sent, votes = updates(4, 4000)[:1].expand(4, -1), {"uplink.scheme": "fsk-vote"}
    with ota.open_link(bench(votes, room(0.2, 50))) as link:
        assert (link.aggregate(sent).estimate.sign() == sent[0].sign()).float().mean() > 0.995


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_missing_client_is_still_noticed(share):
    with ota.open_link(bench(room(0.2), {"faults.on_missing": "proceed"})) as link:
        tamper(link, 99, emit=stop("ue2", share))
        metrics = link.aggregate(updates(4, SIZE)).metrics
    assert metrics["participants"] == [0, 1, 3] and metrics["senders_nmse_db"] < -27


def test_a_jammer_stops_the_link_and_is_named():
    def jam(exchange):
        return interfere(0, min(samples.shape[1] for samples in exchange.captures.values()))(exchange)

    with ota.open_link(bench({"faults.on_missing": "proceed", "faults.retries": 1})) as link:
        link.aggregate(updates(4, SIZE))
        tamper(link, 99, capture=jam)
        with pytest.raises(ota.LinkError, match=r"no AP is left\n  ap0 +interference raised its noise floor"):
            link.aggregate(updates(4, SIZE))


@pytest.mark.parametrize(
    "scheme", [{}, {"uplink.scheme": "mmse", "uplink.options": {"group_size": 2}}], ids=str
)
def test_a_recording_with_repairs_replays(scheme, tmp_path):
    results = recordings.record(tmp_path, scheme, room(0.2), {"ofdm.burst_symbols": 40})
    for result, again in zip(results, ota.replay(recordings.replaying(tmp_path)), strict=True):
        assert result.metrics["interfered_bursts"] > 1
        torch.testing.assert_close(again.estimate, result.estimate, atol=1e-5, rtol=0)


def test_repairs_end_when_they_bring_nothing():
    """Also if a client's host keeps asking for other symbols."""
    repairs = Repairs(RoundCosts(np.zeros(1)))
    answers = [repairs.sends_again(0, Incomplete(["ue0"], np.array([n, n + 1]))) for n in range(PATIENCE + 1)]
    assert answers == [True] * PATIENCE + [False] and not repairs.lacking


@pytest.mark.parametrize("hit", [0, 3])
def test_a_short_beacon_that_was_hit_does_not_steer_the_rate(hit):
    follower = Follower()
    for number in range(5):
        noise = (2 if number == hit else 0.01) * complex_normal(stream(0, "noise", number), 1, len(PATTERN))
        follower.watch(BeaconWatch(number * 5000, PATTERN, False, (1e-8, 1e-15)), PATTERN + noise)
        assert abs(follower.line(0)[1]) * 10_000 < 0.01


def test_a_long_beacon_is_measured_on_the_symbols_that_were_not_hit():
    waveform = Waveform(Ofdm())
    beacon, rng = LongBeacon(waveform), stream(0, "beacon")
    sent = np.pad(waveform.modulate(beacon.symbols[None] / 52**0.5, Sync(0, 0, 700.0)), ((0, 0), (500, 600)))
    level = np.full(sent.shape[1], 0.05)
    level[400:1300] = 10
    found = beacon.find(
        (sent + level * complex_normal(rng, *sent.shape)).astype(np.complex64), Sync(500, 0, 0)
    )
    assert found.samples == 0 and abs(found.hz) == pytest.approx(700, abs=0.5)


def test_a_late_radio_is_ranged_amid_interference():
    late = {"seed": 5, "impairments.pipeline_samples": {"ue1": 150}, "downlink.scheme": "ideal"}
    (record,) = play(room(0.2), late, rounds=1, size=4000)
    assert record["participants"] == [0, 1, 2, 3] and record["uplink_nmse_db"] < -27


def test_a_client_whose_beacons_were_hit_is_not_given_up():
    """It misses ten in a row, after the two before the sounding."""
    with ota.open_link(bench(room(0.2), {"clock": "free", "faults.on_missing": "proceed"})) as link:
        deafen(link, "ue2", range(2, 12))
        metrics = link.aggregate(updates(4, SIZE)).metrics
    assert metrics["participants"] == [0, 1, 2, 3] and metrics["uplink_nmse_db"] < -27
