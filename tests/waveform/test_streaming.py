"""Bursts ordered ahead, beacons followed at each radio, and the hosts' time."""

import itertools
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import otafl_hw as ota
from phy.link.delivery import Pieces, _carry
from phy.link.repairs import Repairs
from phy.link.retries import RetryPolicy
from phy.schemes.context import RoundCosts, Spoiled
from phy.seams.air import BeaconWatch, Emission, Window
from phy.seams.following import MAX_RATE, Follower
from phy.settings import Faults
from phy.streams import complex_normal, stream
from phy.units import from_db, to_db
from sim_backend.settings import Impairments
from sim_backend.waveform.medium import Medium
from tests.channels.bench import Wire, air_of, only, scene
from tests.link.support import bench, updates
from tests.waveform.test_faults import hum, tamper

FREE = {"clock": "free", "ofdm.carrier_hz": 2.45e9}
PATTERN = np.pad(complex_normal(stream(0, "pattern"), 240), 50)


def plus_jitter(limit_db):
    """A limit on the NMSE for radios with 0.5 degrees of jitter, raised by what the jitter at 2.45 GHz adds.

    Jitter of variance s^2 turns that share of a signal into error. Seven eighths of it change within a symbol, where
    no pilot shows them. A sum of K probes gets 2 s^2 / (K + 1) from its clients, and from s^2 / 2 to s^2 from its
    two APs: about s^2 in all.
    """
    jitter_deg = Impairments().oscillator("free", FREE["ofdm.carrier_hz"]).jitter_deg
    return to_db(from_db(limit_db) + np.radians(jitter_deg) ** 2 - np.radians(0.5) ** 2)


def watched(follower, tick, phase, fresh=False, level=1.0):
    capture = level * np.exp(1j * phase) * (np.roll(PATTERN, 7) + 0.5j * np.roll(PATTERN, 9))
    noise = 0.01 * complex_normal(stream(0, "noise", tick), 1, len(PATTERN))
    return follower.watch(BeaconWatch(tick, PATTERN, fresh, (1e-7, 1e-15)), capture + noise)


def test_a_follower_learns_the_rate_and_bridges_a_missed_beacon():
    follower, rate = Follower(), 1e-4
    found = [watched(follower, n * 10_000, 2 + rate * n * 10_000, level=n != 6) for n in range(7)]
    assert found == [True] * 6 + [False]
    turned = follower.turned(70_000, np.ones((1, 5000), np.complex64))[0]
    assert np.angle(turned * np.exp(-1j * rate * (70_000 - 170 + np.arange(5000)))) == pytest.approx(
        0, abs=0.02
    )
    assert watched(follower, 80_000, 1.0, fresh=True) and follower.line(90_000) == (0, 0)


def test_no_beacon_can_move_a_burst_out_of_its_band():
    follower = Follower()
    for n in range(3):
        follower.watch(BeaconWatch(n * 10, PATTERN, False, (0, 1)), np.exp(2j * n) * PATTERN[None])
    assert abs(follower.line(100)[1]) <= MAX_RATE


@pytest.mark.parametrize(("clients", "limit_db"), [(8, plus_jitter(-27)), (32, -26)], ids=["8", "32"])
def test_beacons_hold_free_clocks_together(clients, limit_db):
    figures = ota.measure_link(bench(FREE, {"network.clients": clients}), 15, size=13_610)
    assert np.median(figures["trial_nmse_db"]) < limit_db
    assert all("one pilot together" in note for note in figures["notes"])
    gains, reported, errors = (
        np.array(figures[key]) for key in ("client_gains", "predicted_client_gains", "client_gain_errors")
    )
    assert (abs(gains - reported) < 4 * errors).all() and gains.mean() == pytest.approx(1, abs=0.03)


def test_the_error_does_not_grow_along_a_long_payload():
    """Unscrambled, so that each part of it is one burst's. The last is a second after the only sounding."""
    sent = updates(8, 1_000_000)
    with ota.open_link(bench(FREE, {"network.clients": 8, "uplink.scramble": False})) as link:
        result = link.aggregate(sent)
    errors_db = 10 * np.log10(
        (result.estimate - result.target).view(5, -1).var(1).numpy() / float(result.target.var())
    )
    assert errors_db.max() < plus_jitter(-26.5) and result.metrics["attempts"] == 1


@pytest.mark.parametrize(
    ("clock", "limit_s", "limit_db"), [({}, 1.4, -29), (FREE, 1.8, plus_jitter(-29))], ids=["shared", "free"]
)
def test_a_round_streams_and_sounds_once_each_way(clock, limit_s, limit_db):
    sent, frames = updates(4, 454_922), []
    with ota.open_link(bench(clock, {"downlink.scheme": "multicast"})) as link:
        carry = link.phy.channel.carry
        link.phy.channel.carry = lambda *frame: frames.append((frame[0], frame[3])) or carry(*frame)
        link.broadcast(sent[0])
        metrics = link.aggregate(sent).metrics
    assert [direction for direction, sounding in frames if sounding] == ["downlink", "uplink"]
    assert metrics["airtime_s"] + 4 * 0.1 < metrics["link_time_s"] < limit_s
    assert metrics["uplink_nmse_db"] < limit_db and metrics["downlink_nmse_db"] < -21


@pytest.mark.parametrize(
    ("settings", "added_s"),
    [
        (
            {"hosts.planning_s": 0.25},
            2 * 0.2,
        ),  # after the sounding and after the last burst, however many there are
        ({"hosts.message_s": 0.0105}, 2 * 0.01),  # the orders' messages are within the lead time
        ({"hosts.turnaround_s": 0.015, "ofdm.burst_symbols": 100}, 9 * 0.01),
    ],
)
def test_each_latency_is_charged(settings, added_s):
    usual, slower = (
        ota.measure_link(bench({"ofdm.burst_symbols": 100}, each), 1, size=100_000)["link_time_s"]
        for each in ({}, settings)
    )
    assert slower - usual == pytest.approx(added_s, abs=1e-3)


def test_a_slow_cable_bounds_the_rate():
    figures = ota.measure_link(bench({"hosts.network_bits_s": 1e8}), 1, size=100_000)
    assert figures["link_time_s"] > 4 * 32e6 * figures["airtime_s"] / 1e8 and not figures["notes"]


def test_a_slow_controller_bounds_the_rate():
    figures = ota.measure_link(bench({"hosts.processing_samples_s": 5e5}), 1, size=100_000)
    needed_s = 4 * 1e6 * figures["airtime_s"] / 5e5
    assert needed_s < figures["link_time_s"] < 1.2 * needed_s + 0.45 and not figures["notes"]


def test_an_order_that_would_be_late_on_a_bench_is_late():
    with pytest.raises(ota.LinkError, match=r"ms late: raise usrp\.lead_time_s"):
        ota.measure_link(bench({"usrp.lead_time_s": 0.004}), 1, size=100)
    air, samples = air_of(scene(), only(), "shared"), np.zeros((1, 1000), np.complex64)
    tick = air.next_tick({})
    air.order(
        {
            "ue0": Emission(tick, samples),
            "ue1": BeaconWatch(tick, PATTERN, True, (0, 0)),
            "ue2": Window(tick, 1000),
        }
    )
    soon = {name: Emission(tick + 3000, samples, follows=True) for name in ("ue0", "ue1", "ue2")}
    assert air.result(air.order(soon)).faults.keys() == {"ue0", "ue1"}


def test_a_spoiled_burst_in_mid_stream_costs_one_more():
    sent = updates(4, 200_000)
    with ota.open_link(bench(FREE)) as link:
        usual = link.aggregate(sent).metrics
        tamper(
            link,
            4,
            capture=lambda exchange, spoil=hum(3000, 800), seen=[]: (  # noqa: B008
                spoil(exchange) if seen.append(0) or len(seen) == 4 else exchange
            ),
        )
        metrics = link.aggregate(sent).metrics
    assert metrics["attempts"] == 2 and metrics["uplink_nmse_db"] < plus_jitter(-28)
    assert usual["uplink_symbols"] < metrics["uplink_symbols"] < 1.15 * usual["uplink_symbols"]


def deafen(link, name, numbers):
    """The radio misses these of its beacons, counted from 0."""
    air, count = link.phy.channel.air, iter(range(10**6))
    order = air.order

    def ordered(orders):
        if isinstance(orders.get(name), BeaconWatch) and next(count) in numbers:
            orders = orders | {name: replace(orders[name], pattern=np.conj(orders[name].pattern[::-1]))}
        return order(orders)

    air.order = ordered


def test_a_missed_beacon_is_bridged_and_a_lost_one_is_reported():
    sent = updates(4, 200_000)
    with ota.open_link(bench(FREE, {"faults.on_missing": "proceed"})) as link:
        deafen(link, "ue2", [7])
        bridged = link.aggregate(sent).metrics
        deafen(link, "ue2", range(7, 10**6))
        lost = link.aggregate(sent).metrics
    assert bridged["notes"] == ["ue2 missed a beacon of ap0, and bridged it"]
    assert bridged["uplink_nmse_db"] < plus_jitter(-28)
    assert lost["client_status"][2].startswith("absent: it lost the beacon")
    assert lost["senders_nmse_db"] < plus_jitter(-28)


def test_bursts_shorten_as_the_oscillators_require_unless_they_are_set():
    def symbols(settings):
        with ota.open_link(bench(settings)) as link:
            return link.phy.band("uplink", 1).coherent_symbols

    assert (
        symbols({}) == symbols({"clock": "free"}) > symbols(FREE) > symbols(FREE | {"ofdm.carrier_hz": 3.5e9})
    )
    assert symbols(FREE | {"ofdm.burst_symbols": 500}) == 500


def test_a_channel_that_moves_is_followed_by_the_bursts_own_pilots():
    """In 0.6 s it moves by a fifth of a wavelength, and no sounding is repeated."""
    figures = ota.measure_link(bench({"channel.speed_m_s": 0.1, "network.clients": 8}), 1, size=600_000)
    assert figures["uplink_nmse_db"] < -18 and not figures["notes"]


@pytest.mark.parametrize(("carrier_hz", "phase", "frequency"), [(915e6, 9.6, 2.15), (2.45e9, 25.6, 5.8)])
def test_an_oscillator_worsens_with_the_carrier_unless_its_figure_is_set(carrier_hz, phase, frequency):
    usual, given = (
        Impairments(**each).oscillator("free", carrier_hz) for each in ({}, {"phase_walk_deg_sqrt_s": 4})
    )
    assert (usual.phase_walk_deg_sqrt_s, usual.frequency_walk_hz_sqrt_s) == pytest.approx(
        (phase, frequency), rel=0.01
    )
    assert given == usual._replace(phase_walk_deg_sqrt_s=4)


def test_mixers_leak_and_make_images_at_the_data_sheets_levels():
    usual, tone, images = Impairments(), np.exp(2j * np.pi * np.arange(640) / 8)[None], []
    mixers = only(**{key: getattr(usual, key) for key in ("iq_gain_db", "iq_phase_deg", "leakage_dbfs")})
    for seed in range(40):
        medium = Medium(scene(seed, {"clients": 1, "aps": 1, "antennas": 1}), mixers, "shared", Wire())
        medium.emit("ue0", 0, tone)
        power = abs(np.fft.fft(medium.capture("ap0", 0, 640)[0], norm="forward")) ** 2
        assert 10 * np.log10(power[0]) == pytest.approx(-50, abs=0.5)
        images.append(power[-80] / power[80] / 2)  # of two mixers
    assert 10 * np.log10(np.mean(images)) == pytest.approx(-35, abs=1.5)


def test_the_report_shows_where_the_time_goes(tmp_path):
    run = ota.run(bench({"training.rounds": 1, "training.local_steps": 1, "data.test_samples": 10}), tmp_path)
    assert "time goes" in run.report.read_text() and run.summary()["link_time_s"] > 0.2


@given(st.integers(1, 12), st.integers(1, 5), st.sets(st.integers(0, 20), max_size=6))
def test_every_piece_arrives_once_whichever_of_those_in_flight_fail(count, depth, failing):
    flying, arrived, attempts = [], [], itertools.count()
    phy = SimpleNamespace(has_room=lambda: len(flying) < depth, recover=flying.clear)
    now = SimpleNamespace(phy=phy, retries=RetryPolicy(phy, Faults(retries=9), RoundCosts(np.zeros(1))))

    def launch(index, clients):
        flying.append(attempt := next(attempts))

        def finish():
            flying.remove(attempt)
            if attempt in failing:
                raise Spoiled("planted")
            arrived.append(index)

        return finish

    _carry(
        now,
        "uplink",
        np.arange(1),
        lambda clients: Pieces(deque(range(count)), launch, None, Repairs(now.retries.costs)),
    )
    assert sorted(arrived) == list(range(count))
