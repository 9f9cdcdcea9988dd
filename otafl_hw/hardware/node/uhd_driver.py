"""The driver on UHD's Python API."""

from collections.abc import Callable
from typing import Any

import numpy as np

from otafl_hw.hardware.node.driver import LATE_ADVICE, Tuning
from otafl_hw.hardware.node.usrp_driver import STREAM_OPTIONS, UsrpDriver, board_facts, judge_burst, overflow
from otafl_hw.hardware.wire import RadioError, Way

QUIET_S = 0.05
"""After an error, a silence this long means that no more messages or samples will follow."""


class UhdDriver(UsrpDriver):
    """The `Driver` that sends and captures through the streamers of UHD's `MultiUSRP`."""

    def __init__(self, uhd: Any, device: str, channels: list[int], transmits: bool) -> None:
        self._uhd, self._transmits = uhd, transmits
        self._numbers, self._channels = channels, len(channels)
        self._device, self.board = device, uhd.usrp.MultiUSRP(device)
        self.time_spec = uhd.types.TimeSpec
        self._rx: Any = None
        self._tx: Any = None

    def start(self, sample_rate_hz: float) -> float:
        if (available := self.board.get_rx_num_channels()) <= max(self._numbers):
            advice = "lower network.antennas, or change its roles' `channels`"
            raise RadioError("device", f"it has only {available} channels, counted from 0: {advice}")
        arguments = self._uhd.usrp.StreamArgs("fc32", "sc16")
        arguments.channels = self._numbers
        self.board.set_rx_rate(sample_rate_hz)
        if self._transmits:
            self.board.set_tx_rate(sample_rate_hz)
        self._rx = self.board.get_rx_stream(arguments)
        rates = [self.board.get_rx_rate()]
        if self._transmits:
            arguments.args = STREAM_OPTIONS
            self._tx = self.board.get_tx_stream(arguments)
            rates.append(self.board.get_tx_rate())
        return self._adopt_rate(sample_rate_hz, rates)

    def tune(self, way: Way, row: int, asked: Tuning) -> Tuning:
        channel, request = self._numbers[row], self._uhd.types.TuneRequest(asked.carrier_hz)
        request.dsp_freq_policy = self._uhd.types.TuneRequestPolicy.manual
        request.dsp_freq = 0.0
        settings = {"antenna": asked.antenna, "freq": request, "gain": asked.gain_db}
        for name, value in settings.items():
            getattr(self.board, f"set_{way}_{name}")(value, channel)
        got = {name: getattr(self.board, f"get_{way}_{name}")(channel) for name in settings}
        return Tuning(got["freq"], got["gain"], got["antenna"])

    def lo_locked(self, way: Way, row: int) -> bool:
        channel = self._numbers[row]
        if "lo_locked" not in getattr(self.board, f"get_{way}_sensor_names")(channel):
            return True
        return getattr(self.board, f"get_{way}_sensor")("lo_locked", channel).to_bool()

    def send(self, tick: int, samples: np.ndarray, wait_s: float) -> Callable[[], None]:
        event = self._uhd.types.TXAsyncMetadata()
        while self._tx.recv_async_msg(event, 0.0):  # Discard the messages of earlier bursts.
            pass
        metadata = self._uhd.types.TXMetadata()
        metadata.has_time_spec = metadata.end_of_burst = True
        sent = 0
        while sent < samples.shape[1]:
            # The rest of a burst carries its own time, or it would go at once after a late start.
            metadata.time_spec = self.time_spec.from_ticks(tick + sent, self.rate_hz)
            metadata.start_of_burst = sent == 0
            taken = self._tx.send(np.ascontiguousarray(samples[:, sent:], np.complex64), metadata, wait_s)
            if not taken:
                raise RadioError("device", "the radio takes no more samples: check its USB or network cable")
            sent += taken
        events: list[str] = []
        while self._tx.recv_async_msg(event, wait_s):
            events.append(event.event_code.name)
            if events.count("burst_ack") >= self._channels:
                wait_s = 0.0
            elif events[-1] != "burst_ack":
                wait_s = sent / self.rate_hz + QUIET_S
        return lambda: judge_burst(events, self._channels)

    def receive(self, tick: int, count: int, wait_s: float) -> tuple[int, np.ndarray]:
        types = self._uhd.types
        self._rx.issue_stream_cmd(self._timed(types.StreamCMD(types.StreamMode.num_done), tick, count))
        samples = np.empty((self._channels, count), np.complex64)
        metadata = types.RXMetadata()
        first = received = 0
        while received < count:
            # A slice of `samples` is strided, and some versions of UHD would fill a copy of it.
            part = np.empty((self._channels, count - received), np.complex64)
            got = self._rx.recv(part, metadata, wait_s)
            error, at = metadata.error_code.name, metadata.time_spec.to_ticks(self.rate_hz)
            first = first if received else at
            if error != "none" or not got or at != first + received:
                self._flush()
                if error == "late":
                    raise RadioError("late", f"its capture reached the radio late: {LATE_ADVICE}")
                if error == "timeout":
                    raise RadioError("device", "the radio gave no samples: check its USB or network cable")
                raise overflow()
            samples[:, received : received + got] = part[:, :got]
            received += got
        return first, samples

    def _flush(self) -> None:
        """Stop the stream, and discard the rest of a spoiled capture, so that it cannot reach the next one."""
        types = self._uhd.types
        self._rx.issue_stream_cmd(types.StreamCMD(types.StreamMode.stop_cont))
        spare, metadata = np.empty((self._channels, 65536), np.complex64), types.RXMetadata()
        for _ in range(1000):
            self._rx.recv(spare, metadata, QUIET_S)
            if metadata.error_code.name == "timeout":
                return
        raise RadioError("device", "the radio does not stop streaming")

    def facts(self) -> dict[str, Any]:
        return board_facts(self.board.get_usrp_rx_info(self._numbers[0])) | {
            "device": self._device,
            "master_clock_hz": self.board.get_master_clock_rate(),
            "uhd": getattr(self._uhd, "__version__", "unknown"),
        }

    def gain_range(self, way: Way) -> tuple[float, float]:
        limits = getattr(self.board, f"get_{way}_gain_range")(self._numbers[0])
        return limits.start(), limits.stop()

    def close(self) -> None:
        """Release the device, which UHD does when its last reference is gone."""
        self._rx = self._tx = self.board = None
