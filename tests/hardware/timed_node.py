"""A node whose radio keeps the host's time, as a real one does, and hears a steady carrier.

python -m tests.hardware.timed_node FILE
"""

import sys
import time
from pathlib import Path

import numpy as np

from otafl_hw.hardware.node import service
from otafl_hw.hardware.node.devices import InstalledLibraries
from otafl_hw.hardware.node.server import serve
from otafl_hw.hardware.node_file import read_node_file


class TimedDriver:
    def __init__(self):
        self._zero = time.monotonic()

    def select_reference(self, source):
        return True

    def has_lock_sensor(self, lock):
        return False

    def now(self):
        return round((time.monotonic() - self._zero) * self._rate)

    def last_pps(self):
        return 0

    def set_time(self, tick, at_pps):
        self._zero = time.monotonic() - tick / self._rate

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
