"""The driver on a GNU Radio flowgraph, which runs for as long as the radio is open.

feeder -> tx_block -> usrp_sink        usrp_source -> rx_block -> collector
                  \\\\-> tx_tap                                  \\\\-> rx_tap
"""

import math
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

import numpy as np
import pmt
from gnuradio import gr

from otafl_hw.hardware.clock import NodeClock
from otafl_hw.hardware.node.driver import GRACE_S, LATE_ADVICE, Tuning
from otafl_hw.hardware.node.usrp_driver import (
    STREAM_OPTIONS,
    UsrpDriver,
    board_facts,
    import_library,
    judge_burst,
    overflow,
)
from otafl_hw.hardware.node_file import NodeFile
from otafl_hw.hardware.wire import RadioError, Way
from otafl_hw.plugins import find

LENGTH_TAG = "burst_length"
IDLE_S = 0.05
"""How long a block without samples waits, before it returns to GNU Radio's scheduler."""
REPORT_DELAY_S = 0.15
"""How long to wait for the radio's messages, which the sink passes on up to 100 ms late."""
SCHEDULER_WAIT_S = 10.0
"""The longest wait for the flowgraph to start, or to stop."""
DRAIN_S = 1.0
"""The longest wait, after a failed burst, for the samples that are left in the flowgraph to reach the sink."""


class Feeder(gr.sync_block):
    """The source block that streams each burst put in `bursts`, with the tags that time it."""

    def __init__(self, channels: int) -> None:
        super().__init__("feeder", None, [np.complex64] * channels)
        self.bursts: SimpleQueue[tuple[tuple[int, float], np.ndarray]] = SimpleQueue()
        self._rest = np.zeros((channels, 0), np.complex64)

    def work(self, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> int:
        if not self._rest.size:
            try:
                (seconds, fraction), self._rest = self.bursts.get(timeout=IDLE_S)
            except Empty:
                return 0
            start = pmt.make_tuple(pmt.from_uint64(seconds), pmt.from_double(fraction))
            for key, value in (("tx_time", start), (LENGTH_TAG, pmt.from_long(self._rest.shape[1]))):
                self.add_item_tag(0, self.nitems_written(0), pmt.intern(key), value)
        count = min(len(outputs[0]), self._rest.shape[1])
        for output, samples in zip(outputs, self._rest, strict=True):
            output[:count] = samples[:count]
        self._rest = self._rest[:, count:]
        return count


class Collector(gr.sync_block):
    """The sink block that gathers one capture at a time. The USRP tags its first sample, and the first after a gap."""

    def __init__(self, channels: int) -> None:
        super().__init__("collector", [np.complex64] * channels, None)
        self._lock = Lock()
        self.expect(0, 0, 1.0)

    def expect(self, tick: int, count: int, rate_hz: float) -> None:
        """Begin to gather `count` samples from about `tick` on. `done` is set once they are in, or have a gap."""
        with self._lock:
            self._tick, self._count, self._rate = tick, count, rate_hz
            self.done = Event()
            self.parts: list[np.ndarray] = []
            self.first: int | None = None
            self.received, self.gap = 0, False

    def work(self, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> int:
        available = len(inputs[0])
        tags = self.get_tags_in_window(0, 0, available, pmt.intern("rx_time"))
        times = {tag.offset - self.nitems_read(0): pmt.to_python(tag.value) for tag in tags}
        count = min((offset for offset in times if offset), default=available)
        with self._lock:
            if 0 in times:
                seconds, fraction = times[0]
                tick = round(seconds * self._rate + fraction * self._rate)
                if self.first is None and abs(tick - self._tick) < self._count:
                    self.first = tick
                self.gap |= self.first is not None and tick != self.first + self.received
            if self.first is not None and not self.done.is_set():
                self.parts.append(np.array([samples[:count] for samples in inputs]))
                self.received += count
                if self.gap or self.received >= self._count:
                    self.done.set()
        return count


class Reports(gr.basic_block):
    """The block that gathers the USRP sink's async messages, which come in the order of the bursts."""

    def __init__(self, channels: int) -> None:
        super().__init__("reports", None, None)
        self._channels = channels
        self.message_port_register_in(pmt.intern("in"))
        self.set_msg_handler(pmt.intern("in"), self.note)
        self._lock = Lock()
        self._events: list[str] = []
        self.decided = Event()
        """Set while the oldest burst is acknowledged, or has an error."""

    def note(self, message: Any) -> None:
        """Store the event names of one async message, errors first."""
        codes = pmt.dict_ref(pmt.cdr(message), pmt.intern("event_code"), pmt.PMT_NIL)
        names = [pmt.symbol_to_string(pmt.nth(index, codes)) for index in range(pmt.length(codes))]
        with self._lock:
            self._events += sorted(names, key="burst_ack".__eq__)
            self._decide()

    def take(self, most: int | None = None) -> list[str]:
        """Remove and return the oldest `most` event names, or all."""
        with self._lock:
            taken = self._events[:most]
            del self._events[:most]
            self._decide()
        return taken

    def _decide(self) -> None:
        if len(self._events) >= self._channels or set(self._events) - {"burst_ack"}:
            self.decided.set()
        else:
            self.decided.clear()


def _finishes(call: Callable[[], None]) -> bool:
    """Run `call` on a thread, and return whether it ended in time. A block that hangs must not hang the node."""
    done = Event()

    def run() -> None:
        call()
        done.set()

    Thread(target=run, daemon=True).start()
    return done.wait(SCHEDULER_WAIT_S)


class GnuRadioDriver(UsrpDriver):
    """The `Driver` that sends and captures through gr-uhd's sink and source, and the operator's own blocks."""

    def __init__(
        self, uhd: Any, file: NodeFile, channels: list[int], transmits: bool, clock: NodeClock
    ) -> None:
        self._uhd, self._options, self._channels, self._clock = uhd, file.gnuradio, len(channels), clock
        self._device, self.time_spec = file.device, uhd.time_spec_t

        def stream(options: str) -> Any:
            return uhd.stream_args(cpu_format="fc32", args=options, channels=channels)

        self.board = uhd.usrp_source(file.device, stream(""), False)
        self._ends = {"rx": self.board}
        if transmits:
            self._ends["tx"] = uhd.usrp_sink(file.device, stream(STREAM_OPTIONS), LENGTH_TAG)
        self._graph = gr.top_block("otafl node")
        self._blocks: list[Any] = []
        """References to the operator's blocks, since a Python block is destroyed with its last reference."""
        self._feeder, self._collector = Feeder(self._channels), Collector(self._channels)
        self._reports = Reports(self._channels)
        self._fed, self._running = 0, False
        self._feeding = Lock()
        self._busy_until = 0.0
        """When the last burst that was fed will be over, on the host's clock."""
        self._lost: tuple[int, list[str]] = 0, []
        """After an error: the samples fed until then, and the error events that all those bursts share."""

    def start(self, sample_rate_hz: float) -> float:
        for end in self._ends.values():
            end.set_samp_rate(sample_rate_hz)
        self._connect("rx", self.board, self._collector)
        if sink := self._ends.get("tx"):
            self._connect("tx", self._feeder, sink)
            self._graph.msg_connect((sink, "async_msgs"), (self._reports, "in"))
        # A source that had nothing to give is left asleep for 250 ms: too long for a timed burst or capture.
        self.board.set_blkd_input_timer_value(0)
        self._feeder.set_blkd_input_timer_value(0)
        # The ends make their streamers here. An error on one of the scheduler's threads would never come back.
        for end in self._ends.values():
            end.start()
        self._running = _finishes(self._graph.start)
        if not self._running:
            raise RadioError("device", "its flowgraph did not start: mend its blocks, and restart the node")
        return self._adopt_rate(sample_rate_hz, [end.get_samp_rate() for end in self._ends.values()])

    def _connect(self, way: Way, source: Any, sink: Any) -> None:
        """Join `source` to `sink` on each channel, through the operator's block and tap for this direction."""
        name, tap = getattr(self._options, f"{way}_block"), getattr(self._options, f"{way}_tap")
        for channel in range(self._channels):
            output = source, channel
            if name:
                self._blocks.append(find(f"gnuradio.{way}_block", name)())
                self._graph.connect(output, (self._blocks[-1], 0))
                output = self._blocks[-1], 0
            self._graph.connect(output, (sink, channel))
            if tap and channel == 0:
                publisher = import_library("gnuradio.zeromq").pub_sink(gr.sizeof_gr_complex, 1, tap)
                self._graph.connect(output, (publisher, 0))

    def tune(self, way: Way, row: int, asked: Tuning) -> Tuning:
        end, request = self._ends[way], self._uhd.tune_request_t(asked.carrier_hz)
        request.dsp_freq_policy, request.dsp_freq = self._uhd.tune_request_t.POLICY_MANUAL, 0.0
        end.set_antenna(asked.antenna, row)
        end.set_center_freq(request, row)
        end.set_gain(asked.gain_db, row)
        return Tuning(end.get_center_freq(row), end.get_gain(row), end.get_antenna(row))

    def lo_locked(self, way: Way, row: int) -> bool:
        end = self._ends[way]
        return "lo_locked" not in end.get_sensor_names(row) or end.get_sensor("lo_locked", row).to_bool()

    def gain_range(self, way: Way) -> tuple[float, float]:
        limits = self._ends[way].get_gain_range(0)
        return limits.start(), limits.stop()

    def send(self, tick: int, samples: np.ndarray, wait_s: float) -> Callable[[], None]:
        seconds = math.floor(tick / self.rate_hz)
        if not self._feeding.acquire(blocking=False):
            raise RadioError("late", "its burst would have been late, after one that failed")
        try:
            self._fed += samples.shape[1]
            self._busy_until = time.monotonic() + min(wait_s - GRACE_S, DRAIN_S)
            self._feeder.bursts.put(((seconds, (tick - seconds * self.rate_hz) / self.rate_hz), samples))
            return partial(self._confirm, self._fed, wait_s)
        finally:
            self._feeding.release()

    def _confirm(self, fed: int, wait_s: float) -> None:
        """Wait for the radio to confirm the burst that ends at sample `fed`, and raise if it failed.

        The messages after an error cannot be told apart, so it spoils every burst that was fed by then.
        """
        if fed > self._lost[0]:
            self._clock.wait(self._reports.decided, wait_s)
            events = self._reports.take(self._channels)
            if events == ["burst_ack"] * self._channels:
                return
            with self._feeding:
                time.sleep(max(self._busy_until - time.monotonic(), 0) + REPORT_DELAY_S)
                # What is stuck in the flowgraph would go out with the next burst. This fault closes the radio.
                if not self._drains():
                    raise RadioError(
                        "device", "its burst is stuck: gnuradio.tx_block must pass every sample at once"
                    )
                self._lost = (
                    self._fed,
                    [event for event in events + self._reports.take() if event != "burst_ack"],
                )
        judge_burst(self._lost[1], self._channels)

    def _drains(self) -> bool:
        """Wait until the sink has read every sample that was fed, and return whether it did."""
        deadline = time.monotonic() + DRAIN_S
        while self._ends["tx"].nitems_read(0) != self._fed and time.monotonic() < deadline:
            time.sleep(IDLE_S)
        return self._ends["tx"].nitems_read(0) == self._fed

    def receive(self, tick: int, count: int, wait_s: float) -> tuple[int, np.ndarray]:
        collector = self._collector
        collector.expect(tick, count, self.rate_hz)
        command = self._uhd.stream_cmd_t(self._uhd.stream_mode_t.STREAM_MODE_NUM_SAMPS_AND_DONE)
        self.board.issue_stream_cmd(self._timed(command, tick, count))
        complete = self._clock.wait(collector.done, wait_s)
        if collector.first is None:  # The source only logs a late command.
            raise RadioError("late", f"its capture never began: {LATE_ADVICE}")
        if collector.gap or not complete:
            raise overflow()
        return collector.first, np.concatenate(collector.parts, axis=1)[:, :count]

    def facts(self) -> dict[str, Any]:
        return board_facts(self.board.get_usrp_info(0)) | {
            "device": self._device,
            "master_clock_hz": self.board.get_clock_rate(),
            "uhd": self._uhd.get_version_string(),
            "gnuradio": gr.version(),
        }

    def close(self) -> None:
        if self._running:
            self._graph.stop()
            if _finishes(self._graph.wait):
                self._graph.disconnect_all()
        self._ends.clear()
        self.board = None
