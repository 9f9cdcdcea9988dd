"""The transmit and receive streamers of a virtual USRP. They fail on the same misuse as UHD's do."""

from collections import deque
from typing import Any

import numpy as np

from otafl_hw.hardware.node.radio import rotation
from otafl_hw.virtual_lab.board import Board

PACKET = 2040
"""The samples in one packet between the host and the device."""
MOST_AT_ONCE = 8 * PACKET
"""The most samples that one call of `send` or `recv` moves."""
TRANSIENT = 24
"""Samples that are spoiled at the start of a burst or capture, and held back at the end of a burst."""
LEAK = 0.01
"""The amplitude that a port without an antenna picks up, relative to one with an antenna."""
B2X0_INVERTS_FROM_DB = 34
"""From this receive gain up, a B210's phase is shifted by 180 degrees, as was measured at 920 MHz."""
WRONG_CARRIER = 0.1
"""The carrier error under the fault `wrong-carrier`, as a share of the sample rate. The radio does not report it."""


class Streamer:
    """The base of both streamers: it models the device's synthesisers, mixers and gains."""

    def __init__(self, usrp: Board, channels: list[int]) -> None:
        self._usrp, self._air, self._channels = usrp, usrp.air, channels

    def _front_end(self, way: str, tick: int, count: int) -> tuple[np.ndarray, dict[str, Any]]:
        """The front end's factors on outgoing samples, [channels, count], and its channels and gains over nominal.

        The synthesiser turns with the air's time, and the digital mixer starts again at each burst.
        """
        usrp, rate = self._usrp, self._air.rate
        chains = [usrp.chains[way][channel] for channel in self._channels]
        offsets = np.array([chain.lo_hz - usrp.air_carrier_hz for chain in chains]) / rate
        offsets += WRONG_CARRIER * ("wrong-carrier" in self._air.faults)
        mixers = np.array([chain.mixer_hz for chain in chains]) / rate
        gains = np.array([1.0 if chain.antenna == usrp.ports[way] else LEAK for chain in chains])
        if way == "rx" and usrp.model.is_b2x0:
            gains *= [-1 if chain.gain_db >= B2X0_INVERTS_FROM_DB else 1 for chain in chains]
        weights = rotation(offsets, tick, 1) * (gains * (np.abs(offsets) < 0.5)).astype(np.float32)[:, None]
        turning = rotation(offsets + mixers, 0, count)
        gains_db = [chain.gain_db - usrp.model.nominal_gain_db[way] for chain in chains]
        return weights * turning, {"channels": self._channels, "gains_db": gains_db}

    def _usable(self, array: np.ndarray) -> bool:
        """Whether UHD would read or fill this array correctly, which needs contiguous complex64."""
        if len(array) < len(self._channels):
            raise RuntimeError("RuntimeError: the array has fewer rows than the streamer has channels")
        return array.dtype == np.complex64 and array.flags.c_contiguous


class TxStreamer(Streamer):
    """A stand-in for UHD's transmit streamer. It emits a burst once it has all of it, and queues its async messages."""

    def __init__(self, usrp: Board, channels: list[int], gives_up: bool) -> None:
        """gives_up: whether an error drops the rest of the burst, and not just one packet."""
        super().__init__(usrp, channels)
        self._gives_up = gives_up
        self._parts: list[np.ndarray] = []
        self._start = 0
        self._events: deque[tuple[str, int]] = deque()

    def send(self, np_array: np.ndarray, metadata: Any, timeout: float = 0.1) -> int:
        """Take samples of a burst, and return how many. As in UHD, this succeeds even if the burst is late."""
        time, rate = self._usrp.time, self._air.rate
        array = np.atleast_2d(np_array)
        part = array[: len(self._channels), :MOST_AT_ONCE]
        if not self._parts:
            now = time.now()
            self._start = time.on_air(
                metadata.time_spec.to_ticks(time.rate) if metadata.has_time_spec else now
            )
        elif self._start - self._air.tick > timeout * rate:
            self._air.sleep(timeout)  # The buffer is full until the burst begins.
            return 0
        self._parts.append(np.where(np.isfinite(part) & self._usable(array), part, 1 + 1j))
        if metadata.end_of_burst and part.shape[1] == array.shape[1]:
            burst, self._parts = np.concatenate(self._parts, axis=1).astype(np.complex64), []
            if burst.size:
                self._radiate(burst)
        return part.shape[1]

    def _radiate(self, burst: np.ndarray) -> None:
        """Emit what a real device would of a burst that may be late or broken, and queue its async messages."""
        faults, count = self._air.faults, burst.shape[1]
        late = -(-max(self._air.tick - self._start, "late" in faults) // PACKET)
        events = ["time_error"] * min(late, 1 if self._gives_up else -(-count // PACKET))
        first = count if late and self._gives_up else late * PACKET
        if first < count:
            burst[:, : first + TRANSIENT] = burst[:, -TRANSIENT:] = 0
            if "underflow" in faults:
                events.append("underflow")
                burst[:, count // 2 : count if self._gives_up else count // 2 + PACKET] = 0
            front_end, chains = self._front_end("tx", self._start, count)
            self._air.call("emit", burst * front_end, tick=self._start, **chains)
            if not (events and self._gives_up):
                events.append("burst_ack")
        channels = range(0 if "no-ack" in faults else len(self._channels))
        self._events.extend((name, channel) for name in events for channel in channels)

    def recv_async_msg(self, async_metadata: Any, timeout: float = 0.1) -> bool:
        if not self._events:
            if timeout:
                self._air.sleep(timeout)
            return False
        name, async_metadata.channel = self._events.popleft()
        async_metadata.event_code = getattr(self._usrp.types.TXMetadataEventCode, name)
        return True


class RxStreamer(Streamer):
    """A stand-in for UHD's receive streamer, for timed captures of a given length."""

    def __init__(self, usrp: Board, channels: list[int]) -> None:
        super().__init__(usrp, channels)
        self._order: tuple[int, int] | None = None
        self._samples = np.zeros((len(channels), 0), np.complex64)
        self._first_tick = self._next_tick = 0
        self._then = "timeout"
        """The error code that `recv` gives once the samples have run out."""

    def issue_stream_cmd(self, command: Any, /) -> None:
        if not command.num_samps:  # A stop. UHD 4.3 does not show a command's mode.
            self._order = None
            return
        if command.stream_now and len(self._channels) > 1:
            raise RuntimeError("RuntimeError: several channels cannot start in step without a time")
        time = self._usrp.time
        now = time.now()
        tick = now if command.stream_now else command.time_spec.to_ticks(time.rate)
        if tick < now or "late" in self._air.faults:
            self._then = "late"
        elif time.sets <= 1:  # Setting the time again and again kills real receivers.
            self._order, self._first_tick = (time.on_air(tick), command.num_samps), tick

    @property
    def busy(self) -> bool:
        """Whether `recv` has anything to give but a timeout."""
        return bool(self._order or self._samples.size) or self._then != "timeout"

    def recv(self, np_array: np.ndarray, metadata: Any, timeout: float = 0.1) -> int:
        array = np.atleast_2d(np_array)
        usable = self._usable(array)
        horizon = self._air.tick + timeout * self._air.rate
        if self._order and not self._samples.size and self._order[0] <= horizon:
            self._capture(*self._order)
        count = min(array.shape[1], self._samples.shape[1], MOST_AT_ONCE)
        if count:
            error = "none"
            if usable:
                array[: len(self._channels), :count] = self._samples[:, :count]
            metadata.time_spec = self._usrp.types.TimeSpec.from_ticks(self._next_tick, self._usrp.time.rate)
            self._samples, self._next_tick = self._samples[:, count:], self._next_tick + count
        else:
            error, self._then = self._then, "timeout"
            if error == "timeout":
                self._air.sleep(timeout)
        metadata.error_code = getattr(self._usrp.types.RXMetadataErrorCode, error)
        metadata.out_of_sequence = error == "overflow"
        return count

    def _capture(self, tick: int, count: int) -> None:
        self._order, self._next_tick = None, self._first_tick
        front_end, chains = self._front_end("rx", tick, count)
        _, heard = self._air.call("capture", tick=tick, count=count, **chains)
        self._samples = heard.reshape(-1, count) * front_end.conj()
        self._samples[:, :TRANSIENT] = 0.5
        if "overflow" in self._air.faults:
            self._samples, self._then = self._samples[:, : count // 2], "overflow"
