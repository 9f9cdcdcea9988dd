"""Faults that no radio reports, so that only the received signal can show them."""

from dataclasses import replace

import numpy as np
import pytest
from torch.testing import assert_close

import otafl_hw as ota
from phy.seams.air import Emission
from phy.streams import complex_normal
from tests.link.support import bench, updates

SIZE = 8000
DATA_SAMPLES = 5000
"""Soundings and beacons are shorter than this, or not from the radios that are tampered with."""


def tamper(link, times, emit=None, capture=None):
    """Change the next `times` data bursts."""
    air, left, chosen = link.phy.channel.air, [times], set()
    order, result = air.order, air.result

    def ordered(orders):
        if not left[0] or max(each.count for each in orders.values()) < DATA_SAMPLES:
            return order(orders)
        left[0] -= 1
        chosen.add(ticket := order(emit(dict(orders)) if emit else orders))
        return ticket

    air.order = ordered
    air.result = lambda ticket: capture(result(ticket)) if capture and ticket in chosen else result(ticket)


def stop(name, share):
    def emit(emissions):
        if isinstance(emissions.get(name), Emission):
            samples = emissions[name].samples.copy()
            samples[:, int(share * samples.shape[1]) :] = 0
            emissions[name] = replace(emissions[name], samples=samples)
        return emissions

    return emit


def interfere(start, count):
    def capture(exchange):
        for samples in exchange.captures.values():
            level = 2 * abs(samples).std() + abs(samples).mean()
            samples[:, start : start + count] += level * complex_normal(
                np.random.default_rng(0), len(samples), count
            )
        return exchange

    return capture


def hum(start, count):
    """A narrowband interferer, which leaves the guard subcarriers alone. Only the check values can show it."""

    def capture(exchange):
        tone = np.hanning(count) * np.exp(2j * np.pi * 5 / 64 * np.arange(count))
        for samples in exchange.captures.values():
            samples[:, start : start + count] += 6 * abs(samples).mean() * tone
        return exchange

    return capture


@pytest.mark.parametrize("scheme", ["mrc", "mmse", "aligned"])
@pytest.mark.parametrize(("share", "reason"), [(0, "not heard"), (0.5, "part way"), (0.97, "part way")])
def test_a_client_that_stays_away_is_named_and_the_rest_are_averaged(scheme, share, reason):
    sent = updates(4, SIZE)
    with ota.open_link(bench({"uplink.scheme": scheme, "faults.on_missing": "proceed"})) as link:
        tamper(link, 99, emit=stop("ue2", share))
        result = link.aggregate(sent)
    assert result.metrics["participants"] == [0, 1, 3]
    assert reason in result.status[2]
    assert_close(result.target, sent[[0, 1, 3]].mean(0))
    assert result.metrics["uplink_nmse_db"] < result.metrics["predicted_nmse_db"] + 3


@pytest.mark.parametrize("share", [0.07, 0.1])
def test_a_client_that_stops_early_is_not_taken_for_motion(share):
    with ota.open_link(bench({"uplink.scheme": "mmse"})) as link:
        tamper(link, 1, emit=stop("ue2", share))
        notes = link.aggregate(updates(4, 26_000)).metrics["notes"]
    assert notes == ["sent again for ue2: the signal stopped part way through the burst"]


@pytest.mark.parametrize(("times", "participants", "attempts"), [(2, [0, 1, 2, 3], 3), (99, [0, 1, 3], 5)])
def test_by_default_a_missing_client_is_waited_for_a_bounded_time(times, participants, attempts):
    with ota.open_link(bench()) as link:
        tamper(link, times, emit=stop("ue2", 0))
        metrics = link.aggregate(updates(4, SIZE)).metrics
    assert (metrics["participants"], metrics["attempts"]) == (participants, attempts)
    assert metrics["notes"][0].startswith("sent again for ue2")
    assert metrics["senders_nmse_db"] < -27


@pytest.mark.parametrize("start", [700, 1300, 1700, 4000])
@pytest.mark.parametrize("scheme", ["mmse", "aligned"])
def test_a_burst_of_interference_is_never_passed_on(scheme, start):
    """In the pilots, the blanks, and the data between two tracking symbols."""
    with ota.open_link(bench({"uplink.scheme": scheme})) as link:
        link.aggregate(updates(4, SIZE))
        tamper(link, 1, capture=interfere(start, 300))
        metrics = link.aggregate(updates(4, SIZE)).metrics
    assert metrics["attempts"] == 1 and metrics["interference_db"] > 25
    assert metrics["participants"] == [0, 1, 2, 3] and metrics["uplink_nmse_db"] < -14


def test_lasting_narrowband_interference_stops_the_link():
    with (
        ota.open_link(bench()) as link,
        pytest.raises(ota.LinkError, match=r"4 attempts failed.*interference"),
    ):
        tamper(link, 99, capture=hum(3000, 800))
        link.aggregate(updates(4, SIZE))


def test_a_spoiled_copy_of_the_model_is_sent_again():
    model = updates(1, SIZE)[0]
    with ota.open_link(bench({"downlink.scheme": "multicast"})) as link:
        tamper(link, 1, capture=hum(3000, 800))
        copies = link.broadcast(model)
    assert ((copies - model).norm(dim=1) < 0.1 * model.norm()).all()


@pytest.mark.parametrize("scheme", ["mmse", "aligned"])
@pytest.mark.parametrize("clock", ["shared", "free"])
def test_the_link_goes_on_without_a_dead_ap(scheme, clock):
    with ota.open_link(
        bench({"uplink.scheme": scheme, "clock": clock, "downlink.scheme": "multicast"})
    ) as link:
        air = link.phy.channel.air
        order, result, dead = air.order, air.result, set()

        def without(orders):
            ticket = order({name: each for name, each in orders.items() if name != "ap0"})
            dead.update([ticket] * ("ap0" in orders))
            return ticket

        air.order = without
        air.result = lambda ticket: replace(
            result(ticket), faults={"ap0": "no answer"} if ticket in dead else {}
        )
        link.broadcast(updates(1, SIZE)[0])
        metrics = link.aggregate(updates(4, SIZE)).metrics
    assert "went on without ap0: no answer" in metrics["notes"]
    assert metrics["participants"] == [0, 1, 2, 3]
    assert max(metrics["uplink_nmse_db"], metrics["downlink_nmse_db"]) < -10


SHORT = {"backend": "sionna", "ofdm.burst_symbols": 4, "uplink.scheme": "mmse"}


def spoil(link, chosen, change):
    """Change the frames whose numbers are in `chosen`. Returns the clients of each frame."""
    carry, frames = link.phy.channel.carry, []

    def spoiled(direction, clients, grid, *rest):
        frames.append(len(clients))
        return carry(direction, clients, change(grid) if len(frames) in chosen else grid, *rest)

    link.phy.channel.carry = spoiled
    return frames


def test_only_a_spoiled_burst_is_sent_again():
    """One in a hundred, of 423."""

    def flip(grid):
        grid[:, -3:-1] *= -1
        return grid

    with ota.open_link(bench(SHORT)) as link:
        frames = spoil(link, range(50, 500, 100), flip)
        metrics = link.aggregate(updates(4, 2 * 423 * (4 * 52 - 64))).metrics
    assert 423 + 4 <= len(frames) == 422 + metrics["attempts"] <= 1.03 * 423
    assert metrics["uplink_nmse_db"] < -15


def test_all_bursts_start_over_when_a_client_is_lost():
    def silence(grid):
        grid[1] = 0
        return grid

    sent = updates(4, 2 * 5 * (4 * 52 - 64))
    with ota.open_link(bench(SHORT, {"faults.on_missing": "proceed"})) as link:
        frames = spoil(link, [4], silence)
        result = link.aggregate(sent)
    assert frames == [4] * 4 + [3] * 5
    fitted = np.linalg.lstsq(sent.T, result.estimate)[0]
    assert fitted == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.01)
