"""Stand-ins for gr-uhd's sink and source, on a virtual USRP. The rest of the flowgraph is real."""

from threading import Event
from types import SimpleNamespace
from typing import Any

import numpy as np
import pmt
from gnuradio import gr

from otafl_hw.virtual_lab import types
from otafl_hw.virtual_lab.connection import AirConnection
from otafl_hw.virtual_lab.types import Range, SensorValue
from otafl_hw.virtual_lab.usrp import VirtualUsrp


def virtual_gr_uhd(uhd: Any, air: AirConnection) -> Any:
    """The module `gnuradio.uhd`, with its two blocks replaced. They share one device, as the real ones do."""
    devices: dict[str, VirtualUsrp] = {}

    def device(args: str) -> VirtualUsrp:
        if args not in devices:
            devices[args] = VirtualUsrp(args, air, types.UHD.types)
        return devices[args]

    blocks = {
        "usrp_source": lambda args, stream, on_start: VirtualSource(uhd, device(args), stream, on_start),
        "usrp_sink": lambda args, stream, length_tag: VirtualSink(uhd, device(args), stream, length_tag),
    }
    return SimpleNamespace(**vars(uhd) | blocks)


class UsrpBlock:
    """The calls of `usrp_block`, passed to one direction of the device. They count the stream's channels from 0."""

    _uhd: Any
    _usrp: VirtualUsrp
    _way: str
    _stream_args: Any
    _streamer: Any = None

    def _time(self, time_spec: Any) -> Any:
        rate = self._usrp.time.rate
        return self._uhd.time_spec_t.from_ticks(time_spec.to_ticks(rate), rate)

    def set_clock_source(self, source: str, mboard: int = 0) -> None:
        self._usrp.set_clock_source(source)

    def set_time_source(self, source: str, mboard: int = 0) -> None:
        self._usrp.set_time_source(source)

    def get_mboard_sensor_names(self, mboard: int = 0) -> list[str]:
        return self._usrp.get_mboard_sensor_names()

    def get_mboard_sensor(self, name: str, mboard: int = 0) -> SensorValue:
        return self._usrp.get_mboard_sensor(name)

    def get_time_now(self, mboard: int = 0) -> Any:
        return self._time(self._usrp.get_time_now())

    def get_time_last_pps(self, mboard: int = 0) -> Any:
        return self._time(self._usrp.get_time_last_pps())

    def set_time_now(self, time_spec: Any, mboard: int = 0) -> None:
        self._usrp.set_time_now(time_spec)

    def set_time_next_pps(self, time_spec: Any) -> None:
        self._usrp.set_time_next_pps(time_spec)

    def get_clock_rate(self, mboard: int = 0) -> float:
        return self._usrp.get_master_clock_rate()

    def get_usrp_info(self, chan: int = 0) -> dict[str, str]:
        return self._usrp.get_usrp_rx_info(chan)

    def _chain(self, verb: str, noun: str, *arguments: Any) -> Any:
        return getattr(self._usrp, f"{verb}_{self._way}_{noun}")(*arguments)

    def set_samp_rate(self, rate: float) -> None:
        self._chain("set", "rate", rate)

    def get_samp_rate(self) -> float:
        return self._chain("get", "rate")

    def set_center_freq(self, tune_request: Any, chan: int = 0) -> None:
        policy = types.TuneRequestPolicy[tune_request.dsp_freq_policy.name.removeprefix("POLICY_").lower()]
        self._chain(
            "set",
            "freq",
            types.TuneRequest(tune_request.target_freq, policy, tune_request.dsp_freq),
            self._stream_args.channels[chan],
        )

    def get_center_freq(self, chan: int = 0) -> float:
        return self._chain("get", "freq", self._stream_args.channels[chan])

    def set_gain(self, gain: float, chan: int = 0) -> None:
        self._chain("set", "gain", gain, self._stream_args.channels[chan])

    def get_gain(self, chan: int = 0) -> float:
        return self._chain("get", "gain", self._stream_args.channels[chan])

    def get_gain_range(self, chan: int = 0) -> Range:
        return self._chain("get", "gain_range", self._stream_args.channels[chan])

    def set_antenna(self, ant: str, chan: int = 0) -> None:
        self._chain("set", "antenna", ant, self._stream_args.channels[chan])

    def get_antenna(self, chan: int = 0) -> str:
        return self._chain("get", "antenna", self._stream_args.channels[chan])

    def get_sensor_names(self, chan: int = 0) -> list[str]:
        return self._chain("get", "sensor_names", self._stream_args.channels[chan])

    def get_sensor(self, name: str, chan: int = 0) -> SensorValue:
        return self._chain("get", "sensor", name, self._stream_args.channels[chan])


class VirtualSource(UsrpBlock, gr.sync_block):
    """A stand-in for `usrp_source`. It tags the time at the start of each capture, and reports no errors."""

    def __init__(
        self, uhd: Any, usrp: VirtualUsrp, stream_args: Any, issue_stream_cmd_on_start: bool
    ) -> None:
        gr.sync_block.__init__(self, "virtual usrp source", None, [np.complex64] * len(stream_args.channels))
        if issue_stream_cmd_on_start:
            raise RuntimeError("a virtual USRP does not stream without end")
        self._uhd, self._usrp, self._way, self._stream_args = uhd, usrp, "rx", stream_args
        self._ordered, self._tag_now = Event(), False

    def start(self) -> bool:
        self._streamer = self._streamer or self._usrp.get_rx_stream(self._stream_args)
        return True

    def issue_stream_cmd(self, cmd: Any) -> None:
        mode = types.StreamMode[{"STREAM_MODE_NUM_SAMPS_AND_DONE": "num_done"}[cmd.stream_mode.name]]
        self._streamer.issue_stream_cmd(types.StreamCMD(mode, cmd.num_samps, cmd.stream_now, cmd.time_spec))
        self._tag_now = True
        self._ordered.set()

    def work(self, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> int:
        if not self._streamer.busy:
            self._ordered.wait(0.05)
            self._ordered.clear()
            return 0
        part, metadata = np.empty((len(outputs), len(outputs[0])), np.complex64), types.RXMetadata()
        count = self._streamer.recv(part, metadata, 0.1)
        if count and self._tag_now:
            time = self._time(metadata.time_spec)
            value = pmt.make_tuple(
                pmt.from_uint64(time.get_full_secs()), pmt.from_double(time.get_frac_secs())
            )
            for channel in range(len(outputs)):
                self.add_item_tag(channel, self.nitems_written(channel), pmt.intern("rx_time"), value)
            self._tag_now = False
        for output, samples in zip(outputs, part, strict=True):
            output[:count] = samples[:count]
        return count


class VirtualSink(UsrpBlock, gr.sync_block):
    """A stand-in for `usrp_sink`. A length tag starts a burst, and samples outside a burst are dropped.

    A burst without a `tx_time` tag starts where the last one ended.
    """

    def __init__(self, uhd: Any, usrp: VirtualUsrp, stream_args: Any, tsb_tag_name: str) -> None:
        gr.sync_block.__init__(self, "virtual usrp sink", [np.complex64] * len(stream_args.channels), None)
        self._uhd, self._usrp, self._way, self._stream_args = uhd, usrp, "tx", stream_args
        self._length_tag, self._left = tsb_tag_name, 0
        self._metadata = types.TXMetadata()
        self.message_port_register_out(pmt.intern("async_msgs"))

    def start(self) -> bool:
        self._streamer = self._streamer or self._usrp.get_tx_stream(self._stream_args)
        return True

    def work(self, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> int:
        metadata, rate = self._metadata, self._usrp.time.rate
        for tag in self.get_tags_in_window(0, 0, 1):
            key, value = pmt.to_python(tag.key), pmt.to_python(tag.value)
            if key == "tx_time":
                metadata.has_time_spec, metadata.time_spec = True, self._uhd.time_spec_t(*value)
            elif key == self._length_tag:
                self._left = value
        if not self._left:
            return len(inputs[0])
        part = np.array([samples[: self._left] for samples in inputs])
        metadata.end_of_burst = part.shape[1] == self._left
        sent = self._streamer.send(part, metadata, 1.0)
        self._left -= sent
        metadata.time_spec = types.TimeSpec.from_ticks(metadata.time_spec.to_ticks(rate) + sent, rate)
        event = types.TXAsyncMetadata()
        while self._streamer.recv_async_msg(event, 0.0):
            report = pmt.dict_add(pmt.make_dict(), pmt.intern("channel"), pmt.from_uint64(event.channel))
            report = pmt.dict_add(
                report, pmt.intern("event_code"), pmt.list1(pmt.intern(event.event_code.name))
            )
            self.message_port_pub(pmt.intern("async_msgs"), pmt.cons(pmt.intern("uhd_async_msg"), report))
        return sent
