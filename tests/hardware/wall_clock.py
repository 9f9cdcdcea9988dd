"""A test device that keeps the wall clock, as a real one does: `driver: tests.hardware.wall_clock:WallClockRadio`.

Its `device` is `FOLDER[,KEY=NUMBER...]`. The folder is the air: each burst is a file there, named for its true time.
`delay` is the radio's pipeline in samples, and `opens_s` how long it takes to open.
"""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

from otafl_hw.drivers import Driver, RadioError
from phy.streams import complex_normal, stream

NOISE = 3e-4
GAINS = 0.3 * np.array([[1, 0.6j], [-0.5, 0.9]])
"""From each channel of any radio to each channel of any radio."""


class WallClockRadio(Driver):
    def __init__(self, device, channels, transmits):
        folder, *options = device.split(",")
        options = {key: float(value) for key, _, value in (option.partition("=") for option in options)}
        self._air, self._channels, self._delay = Path(folder), channels, round(options.get("delay", 0))
        self._ahead, self._pending = 0, None
        for _ in range(round(10 * options.get("opens_s", 0))):  # As in UHD, no other thread runs meanwhile.
            ctypes.PyDLL(None).usleep(100_000)

    def start(self, sample_rate_hz):
        self._rate = round(sample_rate_hz)
        return sample_rate_hz

    def select_reference(self, source):
        return True

    def tune(self, way, row, asked):
        return asked

    def _true(self):
        return time.monotonic_ns() * self._rate // 10**9

    def _read(self):
        true = self._true()
        if self._pending and true >= self._pending[0]:
            self._ahead, self._pending = self._pending[1], None
        return true

    def now(self):
        return self._read() + self._ahead

    def last_pps(self):
        return self._read() // self._rate * self._rate + self._ahead

    def set_time(self, tick, at_pps):
        edge = (self._true() // self._rate + 1) * self._rate if at_pps else self._true()
        self._pending = edge, tick - edge

    def _await(self, tick):
        while (left := tick - self.now()) > 0:
            time.sleep(left / self._rate)

    def send(self, tick, samples, wait_s):
        draft = self._air / f"{os.getpid()}.draft"
        with draft.open("wb") as file:
            np.save(file, GAINS[:, self._channels] @ samples)
        if tick < self.now():
            raise RadioError("late", "its burst came late")
        draft.rename(self._air / f"{tick - self._ahead + self._delay}_{samples.shape[1]}_{os.getpid()}.npy")
        return lambda: self._await(tick + samples.shape[1])

    def receive(self, tick, count, wait_s):
        if tick < self.now():
            raise RadioError("late", "its capture came late")
        self._await(tick + count)
        heard, first = (
            NOISE * complex_normal(stream(0, "noise", str(tick)), 2, count),
            tick - self._ahead - self._delay,
        )
        for path in self._air.glob("*.npy"):
            start, length, _ = map(int, path.stem.split("_"))
            if (low := max(start, first)) < (high := min(start + length, first + count)):
                heard[:, low - first : high - first] += np.load(path)[:, low - start : high - start]
        return tick, heard[self._channels].astype(np.complex64)
