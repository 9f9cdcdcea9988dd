"""A node's queue: each burst at most once, within bounds, and never after it was dropped."""

import json
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import HostClock
from otafl_hw.hardware.node.radio import OpenRadio
from otafl_hw.hardware.node.uhd_driver import UhdDriver
from phy.seams.air import MAX_QUEUED
from phy.seams.following import Follower
from tests.hardware.labs import RATE, burst, bursts_in, capture_order, send_order, until, watch_order
from tests.hardware.test_node import shares_a_node


@shares_a_node
@given(steps=st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=20), forgets=st.booleans())
def test_no_order_or_repetition_of_requests_sends_a_burst_twice(bench, steps, forgets):
    """Four bursts and a `status` arrive in any order, any number of times, between the bursts' turns."""
    now, before, first = bench.now(), len(bench.emitted), bench.last_id + 1
    messages = [
        bench.frames(
            send_order(tick=now + 50_000 * (n + 1), count=200, oldest=(first + n) * forgets), burst(200)
        )
        if n != 3
        else bench.frames(wire.Status())
        for n in range(5)
    ]
    latest, waiting, expected = -1, [], 0
    for place, then_run in steps:
        bench.service.answer(messages[place], bench.replies.put if place > latest else lambda _: None)
        if place > latest:
            latest, waiting = place, [*waiting, first + place]
            if place == 3:
                assert [bench.reply().fault.kind for _ in waiting[1:]] == ["dropped"] * len(waiting[1:])
                assert bench.reply().fault is None
                waiting = []
        if then_run and waiting:
            assert bench.run(waiting.pop(0)).fault is None
            expected += 1
    for number in waiting:
        assert bench.run(number).fault is None
    ticks = [order[1] for order in bench.emitted[before:]]
    bench.now()
    assert len(ticks) == len(set(ticks)) == expected + len(waiting) and bench.replies.empty()
    assert not bench.service._lease.orders


def test_a_repeat_of_a_waiting_order_is_not_queued_again(bench):
    order = bench.frames(send_order(tick=50_000, count=200, oldest=0), burst(200))
    for _ in range(3):
        bench.post(order)
    number = bench.last_id
    assert bench.replies.empty() and bench.run(number).fault is None
    bench.queue(0, oldest=number)
    assert bench.reply().fault.kind == "late"
    bench.post(order)
    assert (
        (again := bench.reply()).id == number
        and not again.fault
        and bench.replies.empty()
        and len(bench.emitted) == 1
    )


def test_a_repeated_claim_begins_no_second_session(bench):
    claim = bench.frames(wire.Claim(controller="first"))
    assert bench.answer(claim).session == bench.answer(claim).session


def test_the_queue_is_bounded_and_makes_room_only_for_what_was_answered(bench):
    numbers = [bench.queue(50_000 + 1000 * place, burst(200)) for place in range(MAX_QUEUED)]
    bench.queue(900_000, oldest=numbers[-1])
    assert bench.reply().fault.kind == "queue_full"
    assert bench.run(numbers[0]).fault is None
    bench.queue(900_000)
    assert bench.reply().fault.kind == "queue_full"
    bench.queue(900_000, oldest=numbers[1])
    assert bench.replies.empty()


def test_the_samples_that_a_node_holds_are_bounded(bench):
    for place in range(5):
        bench.post(bench.frames(capture_order(tick=place * 2**24, count=wire.MAX_SAMPLES, oldest=0)))
    reply = bench.reply()
    assert (reply.id, reply.fault.kind) == (bench.last_id, "queue_full")


def test_a_radio_never_sends_and_listens_at_once(bench):
    bench.queue(50_000)
    assert "busy" in bench.ask(capture_order(tick=52_199, count=100, oldest=0)).fault.message


def test_the_horizon_counts_from_an_orders_arrival(bench):
    number, arrival = bench.queue(int(2.5 * RATE)), bench.air.tick
    bench.air.sleep(2)
    assert bench.run(number, arrival=arrival).fault.kind == "too_far"


@pytest.mark.parametrize("phase", [np.pi / 4, np.nan])
def test_a_burst_that_follows_a_beacon_stays_within_full_scale(bench, monkeypatch, phase):
    sent = []
    monkeypatch.setattr(Follower, "line", lambda self, tick: (phase, 0.0))
    monkeypatch.setattr(UhdDriver, "send", lambda self, tick, samples, wait_s: sent.append(samples) or int)
    fault = bench.run(bench.queue(50_000, np.full((1, 500), 0.9 + 0.9j), follows=True)).fault
    if np.isnan(phase):
        assert fault.kind == "bad_samples" and not sent
    else:
        assert (
            sent[0].dtype == np.complex64 and sent[0][0, 300].imag == abs(sent[0].view(np.float32)).max() == 1
        )


def test_a_burst_that_follows_a_beacon_counts_against_the_duty_cycle(make_bench):
    bench = make_bench(max_duty_cycle=0.05, duty_window_s=1).arm()
    numbers = [bench.queue(tick, burst(30_000), follows=True) for tick in (50_000, 90_000)]
    assert bench.run(numbers[0]).fault is None and bench.run(numbers[1]).fault.kind == "limit"


@pytest.fixture
def timed(make_bench, monkeypatch):
    """A node whose orders wait on the host's clock, as on a bench. Its driver notes what it is handed."""
    bench, began = make_bench(max_ahead_s=60).arm(), time.monotonic()
    bench.service._schedule._clock, bench.handed = HostClock(), []
    monkeypatch.setattr(OpenRadio, "now", lambda self: round((time.monotonic() - began) * RATE))
    monkeypatch.setattr(
        UhdDriver, "send", lambda self, tick, samples, wait_s: bench.handed.append(tick) or int
    )
    return bench


@pytest.mark.parametrize("ending", [wire.Status(), wire.Release(), wire.Claim(controller="first"), None])
def test_on_the_hosts_clock_a_waiting_burst_is_not_with_the_radio_and_can_be_dropped(timed, ending):
    timed.queue(50 * RATE)
    timed.queue(51 * RATE)
    time.sleep(0.05)
    if ending:
        timed.post(timed.frames(ending))
    else:
        timed.service._lease.ends = 0
        timed.service.watch_lease()
    assert [timed.reply().fault.kind for _ in range(2)] == ["dropped"] * 2
    assert not timed.handed and not bursts_in(timed.log)


def test_on_the_hosts_clock_a_burst_waits_for_its_beacon_and_a_capture_holds_up_no_other_burst(
    timed, monkeypatch
):
    monkeypatch.setattr("otafl_hw.hardware.node.schedule.HANDOVER_S", 60)
    heard = []

    def receive(self, tick, count, wait_s):
        until(lambda: timed.handed)
        time.sleep(0.05)
        heard.append(len(timed.handed))
        return tick, np.zeros((1, count), np.complex64)

    monkeypatch.setattr(UhdDriver, "receive", receive)
    watch = watch_order(tick=50 * RATE, count=300, oldest=0, fresh=True, wander=(0, 0))
    timed.post(timed.frames(watch, burst(300)))
    timed.queue(51 * RATE)
    timed.queue(52 * RATE, follows=True)
    assert not any(timed.reply().fault for _ in range(3)) and heard == [1] and len(timed.handed) == 2


@pytest.mark.parametrize(("version", "side"), [(1, "controller"), (4, "node")])
def test_another_version_is_told_in_its_own_version_which_side_to_upgrade(bench, version, side):
    """A controller of version 1 shows a fault's words only if the reply has its version and no new key."""
    header = {"version": version, "id": 7, "session": "", "command": {"op": "claim", "controller": "a"}}
    bench.post([json.dumps(header).encode(), b""])
    reply = json.loads(bench.replies.get()[0])
    assert reply.keys() == {"version", "id", "fault"} and (reply["version"], reply["id"]) == (version, 7)
    assert f"upgrade otafl-hw on the {side}'s host" in reply["fault"]["message"]


def test_a_node_of_version_1_is_named_as_the_side_to_upgrade():
    reply = b'{"version":1,"id":1,"fault":{"kind":"version","message":"protocol version 2 met version 1"}}'
    with pytest.raises(wire.RadioError, match=r"version 1.*version 3: upgrade otafl-hw on the node's host"):
        wire.decode(wire.Reply, [reply, b""])


numbers = {
    "tick": st.integers(-(2**62) + 1, 2**62 - 1),
    "count": st.integers(1, 2**40),
    "oldest": st.integers(0, 2**62),
}


@given(
    st.builds(send_order, follows=st.booleans(), **numbers)
    | st.builds(capture_order, **numbers)
    | st.builds(watch_order, fresh=st.booleans(), wander=st.tuples(*[st.floats(0, 1e6)] * 2), **numbers)
)
def test_any_order_crosses_the_wire_exactly(order):
    request = wire.Request(id=1, command=order)
    assert wire.decode(wire.Request, wire.encode(request))[0] == request
