"""A USRP in software, with the calls of `uhd.usrp.MultiUSRP` and the failure modes of the real ones."""

import math
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

from otafl_hw.virtual_lab import types
from otafl_hw.virtual_lab.board import Board
from otafl_hw.virtual_lab.connection import AirConnection
from otafl_hw.virtual_lab.models import UBX_MODULUS, ad9361_clock_hz
from otafl_hw.virtual_lab.streamers import RxStreamer, TxStreamer
from otafl_hw.virtual_lab.types import Range, SensorValue

ALL = 2**64 - 1
"""UHD's index for all motherboards, or all channels."""
REFERENCE_LOCK_S, LO_LOCK_S = 0.2, 0.01
UBX_FALSE_READING = 7
"""Every so many readings, a UBX's lock sensor wrongly says unlocked. UHD's manual gives no rate."""


def virtual_uhd(uhd: Any, air: AirConnection) -> Any:
    """The module `uhd`, or its stand-in, with only the device and the read-only types replaced."""
    replaced = {"RXMetadata": types.RXMetadata, "TXAsyncMetadata": types.TXAsyncMetadata}
    return SimpleNamespace(
        __version__=getattr(uhd, "__version__", "unknown"),
        types=SimpleNamespace(**vars(uhd.types) | replaced),
        usrp=SimpleNamespace(
            StreamArgs=uhd.usrp.StreamArgs, MultiUSRP=lambda args: VirtualUsrp(args, air, uhd.types)
        ),
    )


class VirtualUsrp(Board):
    """A stand-in for `MultiUSRP`. Each `_set_NAME` and `_get_NAME` method becomes a `tx` and an `rx` call."""

    def __init__(self, args: str, air: AirConnection, uhd_types: Any) -> None:
        super().__init__(air, uhd_types)
        if "no-images" in air.faults:
            raise RuntimeError(
                f"LookupError: KeyError: No devices found for ----->\nDevice Address:\n    {args}"
                if self.model.is_b2x0
                else "RuntimeError: Expected FPGA compatibility number 39.0, but got 38.0"
            )
        self._clock_source, self._locks_at = "internal", 0.0
        self._rates = {"tx": 1e6, "rx": 1e6}
        self._streams: dict[str, int] = {}
        options = dict(part.strip().partition("=")[::2] for part in args.split(","))
        self._carriers = self.model.carrier_hz
        if self.model.has_ubx and "dboard_clock_rate" in options:
            self._carriers = replace(
                self._carriers, spacing=float(options["dboard_clock_rate"]) / UBX_MODULUS
            )
        clocks = self.model.master_clocks_hz
        self._master_clock_hz = float(options.get("master_clock_rate", clocks[0] if clocks else 0))
        if self._master_clock_hz and not (
            self._master_clock_hz in clocks if clocks else 5e6 <= self._master_clock_hz <= 61.44e6
        ):
            raise RuntimeError(f"ValueError: a {self.model.name} has no such master clock rate")

    def set_clock_source(self, source: str, mboard: int = ALL) -> None:
        if source == "gpsdo" and not self.has_gpsdo:
            raise RuntimeError("LookupError: KeyError: gpsdo selected, but no gpsdo detected!")
        self.time.lose()
        if not self.model.is_b2x0 and source != "internal" and "no-reference" in self.air.faults:
            self.air.sleep(30)
            raise RuntimeError(f"RuntimeError: Reference Clock PLL failed to lock to {source} source.")
        self._clock_source, self._locks_at = source, self.air.now() + REFERENCE_LOCK_S

    def set_time_source(self, source: str, mboard: int = ALL) -> None:
        if "b200mini" in self.air.faults and source == self._clock_source == "external":
            raise RuntimeError(
                "ValueError: external reference cannot be both a time source and a clock source"
            )
        self.time.lose()
        self.time.source = source

    def get_mboard_sensor_names(self, mboard: int = 0) -> list[str]:
        return ["ref_locked", *["gps_locked"] * self.has_gpsdo]

    def get_mboard_sensor(self, name: str, mboard: int = 0) -> SensorValue:
        self.air.look()
        referenced = self._clock_source != "internal" and self.air.now() >= self._locks_at
        if self.model.is_b2x0 and self.has_gpsdo and self._clock_source == "external":
            referenced = False
        sensors = {
            "ref_locked": referenced and "no-reference" not in self.air.faults,
            "gps_locked": "no-gps" not in self.air.faults,
        }
        return SensorValue(sensors[name])

    def get_time_now(self, mboard: int = 0) -> Any:
        return self.types.TimeSpec.from_ticks(self.time.now(), self.time.rate)

    def get_time_last_pps(self, mboard: int = 0) -> Any:
        self.time.now()
        return self.types.TimeSpec.from_ticks(self.time.latched, self.time.rate)

    def set_time_now(self, time_spec: Any, mboard: int = ALL) -> None:
        self.time.sets += 1
        self.time.base = time_spec.to_ticks(self.time.rate) - self.time.counted(self.air.look())

    def set_time_next_pps(self, time_spec: Any, mboard: int = ALL) -> None:
        self.time.now()
        self.time.sets += 1
        edge = self.time.edge(1 + ("second-off" in self.air.faults))
        self.time.pending = edge, time_spec.to_ticks(self.time.rate) - self.time.counted(edge)

    def get_master_clock_rate(self, mboard: int = 0) -> float:
        return self._asked_clock_hz(self._rates["rx"]) * (1 + self.time.fast)

    def _asked_clock_hz(self, rate: float) -> float:
        return self._master_clock_hz or rate * max(1, 30.72e6 // rate)

    def get_rx_num_channels(self) -> int:
        return self.channels

    def get_usrp_rx_info(self, chan: int = 0) -> dict[str, str]:
        return {
            "mboard_id": self.model.name,
            "mboard_serial": self.serial,
            "rx_subdev_name": self.model.front_end,
        }

    def _open_stream(self, way: str, arguments: Any) -> list[int]:
        channels = list(arguments.channels) or [0]
        if way in self._streams:
            raise RuntimeError("a streamer was created again, which in time crashes the real radios")
        if max(channels) >= self.channels or arguments.cpu_format != "fc32":
            raise RuntimeError("LookupError: no such channel or format")
        self._streams[way] = len(channels)
        if self.model.is_b2x0:
            if sum(self._streams.values()) == 3:
                raise RuntimeError("a B210 cannot stream on two channels one way and on one the other")
            if self._asked_clock_hz(self._rates["rx"]) * len(channels) > 61.44e6:
                raise RuntimeError("ValueError: with two channels, the master clock is at most 30.72 MHz")
            self.time.lose()
        return channels

    def get_rx_stream(self, arguments: Any, /) -> RxStreamer:
        return RxStreamer(self, self._open_stream("rx", arguments))

    def get_tx_stream(self, arguments: Any, /) -> TxStreamer:
        """Create the transmit streamer. Only a B2x0 obeys the argument `underflow_policy`."""
        gives_up = self.model.is_b2x0 and "next_burst" in str(arguments.args)
        return TxStreamer(self, self._open_stream("tx", arguments), gives_up)

    def _set_rate(self, way: str, rate: float, chan: int = ALL) -> None:
        clock_hz = self._master_clock_hz
        self._rates[way] = clock_hz / min(max(round(clock_hz / rate), 1), 512) if clock_hz else rate
        if self.model.is_b2x0:
            asked_hz = self._asked_clock_hz(rate)
            self.time.fast = ad9361_clock_hz(asked_hz) / asked_hz - 1

    def _get_rate(self, way: str, chan: int = 0) -> float:
        return self._rates[way] * (1 + self.time.fast)

    def _set_freq(self, way: str, tune_request: Any, chan: int = 0) -> None:
        chain, covered = self.chains[way][chan], self._carriers
        chain.lo_hz = covered.nearest(tune_request.target_freq)
        reachable_hz = min(max(tune_request.target_freq, covered.low), covered.high)
        manual = tune_request.dsp_freq_policy.name == "manual"
        chain.mixer_hz = tune_request.dsp_freq if manual else reachable_hz - chain.lo_hz
        if self.model.is_b2x0:  # Its channels share one synthesiser.
            for other in self.chains[way]:
                other.lo_hz = chain.lo_hz
        self.air.call("retune")
        missed = "lo-misses-once" in self.air.faults and not chain.tunings
        chain.locks_at = math.inf if missed else self.air.now() + LO_LOCK_S
        chain.tunings += 1

    def _get_freq(self, way: str, chan: int = 0) -> float:
        return self.chains[way][chan].lo_hz + self.chains[way][chan].mixer_hz

    def _set_gain(self, way: str, gain: float, chan: int = 0) -> None:
        self.chains[way][chan].gain_db = self.model.gain_db[way].nearest(gain)

    def _get_gain(self, way: str, chan: int = 0) -> float:
        return self.chains[way][chan].gain_db

    def _get_gain_range(self, way: str, chan: int = 0) -> Range:
        return self.model.gain_db[way]

    def _set_antenna(self, way: str, ant: str, chan: int = 0) -> None:
        if ant != "TX/RX" and (way, ant) != ("rx", "RX2"):
            raise RuntimeError(f"ValueError: there is no {way} antenna {ant}")
        self.chains[way][chan].antenna = ant

    def _get_antenna(self, way: str, chan: int = 0) -> str:
        return self.chains[way][chan].antenna

    def _get_sensor_names(self, way: str, chan: int = 0) -> list[str]:
        return ["lo_locked"]

    def _get_sensor(self, way: str, name: str, chan: int = 0) -> SensorValue:
        chain = self.chains[way][chan]
        chain.readings += 1
        honest = not self.model.has_ubx or chain.readings % UBX_FALSE_READING > 0
        locked = self.air.now() >= chain.locks_at and "no-lo" not in self.air.faults
        return SensorValue({"lo_locked": locked and honest}[name])


for _way in ("tx", "rx"):
    for _name, _method in list(vars(VirtualUsrp).items()):
        if _name.startswith(("_set_", "_get_")):
            setattr(VirtualUsrp, f"{_name[1:4]}_{_way}_{_name[5:]}", partialmethod(_method, _way))
