"""A transmitter is safe whatever it is told."""

import io
import json
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otafl_hw.hardware import wire
from otafl_hw.hardware.node import service
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.uhd_driver import UhdDriver
from otafl_hw.hardware.node.usrp_driver import import_library
from otafl_hw.hardware.node_file import NodeLimits
from tests.hardware.labs import RATE, burst, bursts_in, capture_order, send_order, watch_order

shares_a_node = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)


def test_a_burst_is_logged_with_what_the_device_gave(make_bench):
    bench = make_bench()
    bench.claim()
    assert bench.open(tx_gain_db=20.3).facts["roles"]["ue0"]["tx_gain_db"] == {"asked": 20.3, "got": 20.25}
    bench.ask(wire.SetTime(tick=0, at_pps=False))
    assert bench.send() is None
    (line,) = bursts_in(bench.log)
    assert (line["tick"], line["gain_db"], line["sample_rate_hz"]) == (50_000, 20.25, RATE)
    assert line["carrier_hz"] == pytest.approx(915e6, abs=2)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"carrier_hz": 2.4e9}, "limit", "bands_hz"),
        ({"carrier_hz": 927.9e6}, "limit", "bands_hz"),
        ({"carrier_hz": 902.4e6}, "limit", "bands_hz"),
        ({"sample_rate_hz": 30e6}, "limit", "bands_hz"),
        ({"tx_gain_db": 60}, "limit", "max_tx_gain_db"),
        ({"tx_gain_db": 50.2}, "limit", "50.25 dB"),
        ({"rx_gain_db": 200}, "coerced", "from 0 to 76"),
        ({"carrier_hz": 9e9, "tx_gain_db": None}, "coerced", "wrong carrier"),
        ({"sample_rate_hz": 0.9e6}, "coerced", "master clock"),
        ({"antennas": 4}, "device", "only 2 channels"),
    ],
)
def test_settings_beyond_the_limits_or_the_device_leave_it_closed(make_bench, changes, kind, words):
    bench = make_bench(device="master_clock_rate=16e6").arm()
    fault = bench.open(**changes).fault
    assert fault.kind == kind and words in fault.message
    assert bench.ask(wire.Status()).fault.kind == "out_of_order"


def test_a_b210_refuses_a_fast_master_clock_on_two_channels(make_bench):
    bench = make_bench("ap0", device="master_clock_rate=32e6")
    bench.claim()
    assert bench.open().fault is None
    assert "30.72" in bench.open(antennas=2).fault.message


def test_without_a_band_it_only_listens(make_bench):
    bench = make_bench(bands_hz=[])
    bench.claim()
    assert bench.open().fault.kind == "limit"
    assert bench.arm(tx_gain_db=None).send() == "limit"


@pytest.mark.parametrize("value", [np.nan, np.inf, 1.001, -1.001j, complex(0, np.nan)])
def test_samples_beyond_full_scale_are_refused(bench, value):
    samples = burst()
    samples[0, 77] = value
    assert bench.send(samples) == "bad_samples"
    assert not bursts_in(bench.log)


@pytest.mark.parametrize(
    ("value", "kind"), [(-32768 / 32767, None), (np.nan, "bad_samples"), (np.inf, "bad_samples")]
)
def test_a_capture_leaves_its_node_within_full_scale_or_not_at_all(bench, monkeypatch, value, kind):
    def receive(driver, tick, count, wait_s):
        samples = np.full((1, count), 0.01, np.complex64)
        samples[0, count // 2] = complex(value, value)
        return tick, samples

    sent, encode = [], wire.encode
    monkeypatch.setattr(UhdDriver, "receive", receive)
    monkeypatch.setattr(wire, "encode", lambda *message: sent.append(encode(*message)) or sent[-1])
    fault = bench.ask(capture_order(tick=bench.now() + 50_000, count=2000)).fault
    capture = wire.decode(wire.Reply, sent[-1])[1]
    assert (fault and fault.kind) == kind
    assert capture.size == (0 if kind else 2000) and wire.is_within_full_scale(capture)


@pytest.mark.parametrize(
    ("lead", "kind"),
    [(-1, "late"), (100, "late"), (3 * RATE, "too_far"), (int(time.time() * RATE), "too_far")],
    ids=["past", "too soon", "beyond the horizon", "the host's time"],
)
def test_times_past_or_too_far_ahead_are_refused(bench, lead, kind):
    assert bench.send(lead=lead) == kind
    assert not bursts_in(bench.log)


def test_an_order_that_is_taken_up_too_late_is_not_sent(bench):
    number = bench.queue(50_000)
    bench.air.sleep(0.05)
    assert bench.run(number).fault.kind == "late" and not bursts_in(bench.log)


def test_burst_length_and_duty_cycle_hold_across_leases_and_time_settings(make_bench):
    bench = make_bench(max_burst_s=0.05, max_duty_cycle=0.05, duty_window_s=2).arm()
    assert bench.send(burst(50_000)) == "limit"
    assert [bench.send(burst(40_000)) for _ in range(3)] == [None, None, "limit"]
    bench.ask(wire.Release())
    assert bench.arm().send(burst(40_000)) == "limit"
    for _ in range(3):
        bench.ask(wire.AwaitPps())
    assert bench.send(burst(40_000)) is None


def test_the_duty_cycle_counts_a_burst_until_it_leaves_the_window():
    guard = Guard(NodeLimits(max_burst_s=1, max_duty_cycle=0.2, duty_window_s=10), io.StringIO())
    guard.book(0, 1)
    guard.book(8, 0.5)
    guard.check_airtime(9, 0.5)
    with pytest.raises(wire.RadioError, match="max_duty_cycle"):
        guard.check_airtime(9, 0.6)
    guard.check_airtime(10, 1)


def test_a_burst_must_end_within_the_horizon(bench):
    assert bench.send(burst(40_000), lead=2 * RATE - 20_000) == "too_far"
    assert bench.send(burst(40_000), lead=2 * RATE - 50_000) is None


def test_a_radio_that_lost_its_lock_sends_nothing_of_its_queue(bench):
    first, _ = bench.queue(50_000), bench.queue(60_000)
    bench.air.faults["ue0"].add("no-reference")
    assert [bench.run(first).fault.kind, bench.reply().fault.kind] == ["unlocked"] * 2
    assert not bench.emitted and not bursts_in(bench.log) and bench.log[-1]["event"] == "disarmed"


@pytest.mark.parametrize(("order", "call"), [(send_order, "emit"), (capture_order, "capture")])
def test_a_lock_that_is_lost_in_mid_burst_spoils_it(bench, order, call):
    carry_out = getattr(bench.medium, call)
    setattr(
        bench.medium, call, lambda *order: bench.air.faults["ue0"].add("no-reference") or carry_out(*order)
    )
    reply = bench.ask(order(tick=50_000, count=2000, oldest=0), burst() if call == "emit" else None)
    assert reply.fault.kind == "unlocked"


def test_turning_a_full_scale_burst_keeps_it_within_full_scale(make_bench, monkeypatch):
    """An X310's synthesiser misses the carrier, and the node turns the samples by the difference."""
    bench, sent = make_bench(overrides={"usrp.virtual_model": "x310"}).arm(tx_gain_db=5), []
    monkeypatch.setattr(UhdDriver, "send", lambda self, tick, samples, wait_s: sent.append(samples) or int)
    assert bench.send(np.full((1, 5000), 0.9 + 0.9j)) is None
    assert abs(sent[0].view(np.float32)).max() == 1


def test_one_antenna_that_clips_spoils_the_capture(make_bench):
    bench = make_bench("ap0").arm(antennas=2)
    heard = np.zeros((2, 2200), np.complex64)
    heard[1, 1000:1030] = 1
    bench.medium.capture = lambda *order: heard
    assert bench.ask(capture_order(tick=50_000, count=2000, role="ap0")).fault.kind == "clipping"


def test_what_cannot_be_logged_is_not_sent(bench, monkeypatch):
    def full(text):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(bench.stream, "write", full)
    assert bench.send() == "limit"
    assert bench.ask(wire.Status()).now == 0


def test_a_repeated_order_gets_the_same_answer_and_dies_with_its_session(bench):
    order = bench.frames(send_order(tick=50_000, count=2000, oldest=0), burst())
    assert [bench.answer(order).fault for _ in range(3)] == [None] * 3
    bench.arm()
    assert bench.answer(order).fault.kind == "no_lease"
    assert len(bursts_in(bench.log)) == 1


def test_one_controller_holds_the_lease_until_it_lapses(bench, monkeypatch):
    start = time.monotonic()

    def after(seconds):
        monkeypatch.setattr(service, "time", type("Time", (), {"monotonic": lambda: start + seconds}))

    after(500)
    assert bench.ask(wire.Renew()).fault is None
    after(1000)
    refusal = bench.claim("second")
    assert (refusal.fault.kind, refusal.retry_s) == ("busy", pytest.approx(100))
    bench.queue(50_000)
    after(1601)
    bench.service.watch_lease()
    assert bench.reply().fault.kind == "dropped"
    assert bench.log[-1]["event"] == "disarmed" and not bursts_in(bench.log)
    assert bench.claim("second").fault is None


def test_nothing_is_loaded_while_the_time_is_about_to_change(make_bench):
    bench = make_bench()
    bench.claim()
    bench.open()
    bench.ask(wire.SetTime(tick=-1000 * RATE, at_pps=True))
    assert bench.send() == "out_of_order"
    bench.ask(wire.AwaitPps())
    assert bench.send() is None


def test_a_burst_that_is_not_confirmed_closes_the_radio(bench):
    bench.air.faults["ue0"].add("no-ack")
    assert bench.send() == "no_ack" and bench.log[-1]["event"] == "disarmed"


def test_an_x310_that_throws_for_want_of_a_reference_is_unlocked(make_bench):
    bench = make_bench(overrides={"usrp.virtual_model": "x310", "usrp.virtual_faults.ue0": ["no-reference"]})
    bench.claim()
    fault = bench.open(tx_gain_db=5).fault
    assert fault.kind == "unlocked" and "REF IN" in fault.message


def test_a_lost_gps_lock_is_named(make_bench):
    bench = make_bench(overrides={"clock": "gpsdo"}).arm(clock="gpsdo")
    bench.air.faults["ue0"].add("no-gps")
    for _ in range(3):
        bench.ask(wire.AwaitPps())
    assert "lost its GPS lock" in bench.ask(wire.Status()).fault.message


def test_time_is_set_once_an_opening(bench):
    assert bench.ask(wire.SetTime(tick=5, at_pps=False)).fault.kind == "out_of_order"


@pytest.mark.parametrize(
    ("source", "words"),
    [("import absent_library", "cannot import"), ("import sys; sys.stderr.write('numpy Error')", "numpy<2")],
)
def test_a_missing_or_broken_library_is_named(tmp_path, monkeypatch, source, words):
    (tmp_path / f"bindings_{len(source)}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(wire.RadioError, match=words):
        import_library(f"bindings_{len(source)}")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@shares_a_node
@given(
    frames=st.lists(st.binary(max_size=60) | json_values.map(lambda v: json.dumps(v).encode()), max_size=4)
)
def test_any_bytes_get_an_error_and_the_node_goes_on(bench, frames):
    assert bench.answer(frames).fault.kind in ("malformed", "version")
    assert bench.ask(wire.Status()).fault is None


@shares_a_node
@given(data=st.data(), value=json_values, payload=st.binary(max_size=24))
def test_a_request_with_any_field_changed_is_answered_and_sends_nothing(bench, data, value, payload):
    commands = [
        capture_order(tick=50_000, count=100, oldest=0),
        send_order(tick=50_000, count=4, oldest=0),
        watch_order(tick=50_000, count=2, oldest=0, fresh=True, wander=(0, 0)),
        wire.SetTime(tick=0, at_pps=True),
    ]
    header = json.loads(bench.frames(data.draw(st.sampled_from(commands)))[0])
    part = data.draw(st.sampled_from([header, header["command"]]))
    part[data.draw(st.sampled_from(sorted({*part, "max_tx_gain_db"} - {"id"})))] = value
    reply = bench.answer([json.dumps(header).encode(), payload])
    assert reply.id == bench.last_id and (reply.fault is None or reply.fault.kind != "device")
    assert bench.ask(wire.Status()).fault is None and not bursts_in(bench.log)


@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        (lambda: [b'{"version": 4, "id": 7, "anything": []}', b""], "version"),
        (lambda: [b'{"id": 7, "command": {"op": "status"}}', b""], "version"),
        (lambda: [b"[" * 60_000, b""], "malformed"),
        (lambda: [b" " * (wire.MAX_HEADER_BYTES + 1), b""], "oversized"),
        (lambda: [b'{"version": 3, "id": 7}', bytes(4 * wire.MAX_SAMPLES + 4)], "oversized"),
    ],
)
def test_wrong_versions_and_sizes_are_named(bench, frames, kind):
    assert bench.answer(frames()).fault.kind == kind
    assert bench.send() is None


@given(tick=st.integers(-(2**62) + 1, 2**62 - 1), count=st.integers(1, 50), seed=st.integers(0, 9))
def test_ticks_and_samples_cross_the_wire_as_a_usrp_would_round_them(tick, count, seed):
    request = wire.Request(id=1, command=send_order(tick=tick, count=count, oldest=0))
    samples = burst(2 * count + 8, 2, seed)[:, ::2]
    received, flat = wire.decode(wire.Request, wire.encode(request, samples))
    assert received == request
    assert abs((flat.reshape(2, -1) - samples).view(np.float32)).max() <= 0.51 / 32767


def test_every_16_bit_sample_crosses_the_wire_exactly_in_four_bytes():
    codes = np.arange(-32767, 32768).repeat(2).astype("<i2")
    samples = (codes / np.float32(32767)).view(np.complex64)
    frames = wire.encode(wire.Reply(id=1), samples)
    assert frames[1] == codes.tobytes()
    assert np.array_equal(wire.decode(wire.Reply, frames)[1], samples) and wire.is_within_full_scale(samples)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1.001, -1.001, 2.5j, 1e30])
def test_a_bad_sample_does_not_cross_the_wire_as_a_good_one(value):
    frames = wire.encode(wire.Reply(id=1), np.array([0.5, value], np.complex64))
    assert not wire.is_within_full_scale(wire.decode(wire.Reply, frames)[1])
