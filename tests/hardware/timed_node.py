"""A node whose radio keeps the host's time, as a real one does, and hears a steady carrier.

python -m tests.hardware.timed_node FILE
"""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from otafl_hw.hardware.node import service
from otafl_hw.hardware.node.devices import InstalledLibraries
from otafl_hw.hardware.node.server import serve
from otafl_hw.hardware.node.settings import read_node_file
from otafl_hw.virtual_lab.types import TimeSpec


class TimedDriver:
    time_spec = TimeSpec

    def __init__(self):
        self._zero = time.monotonic()
        self.board = SimpleNamespace(
            get_mboard_sensor_names=list,
            set_clock_source=str,
            get_time_now=lambda: TimeSpec(time.monotonic() - self._zero),
            get_time_last_pps=lambda: TimeSpec(0),
            set_time_now=lambda now: setattr(self, "_zero", time.monotonic() - now.to_ticks(1e6) / 1e6),
        )

    def start(self, sample_rate_hz):
        self._rate = sample_rate_hz
        return sample_rate_hz

    def tune(self, way, channel, asked):
        return asked

    def lo_locked(self, way, channel):
        return True

    def gain_range(self, way):
        return 0, 90

    def send(self, tick, samples, wait_s):
        self._await(tick + samples.shape[1])
        return int

    def receive(self, tick, count, wait_s):
        self._await(tick + count)
        return tick, np.full((1, count), 0.1, np.complex64)

    def _await(self, tick):
        time.sleep(max(self._zero + tick / self._rate - time.monotonic(), 0))

    def facts(self):
        return {}

    def close(self):
        pass


if __name__ == "__main__":
    service.open_driver = lambda *_: TimedDriver()
    serve(read_node_file(Path(sys.argv[1])), InstalledLibraries())
