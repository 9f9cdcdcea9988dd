"""A node's work between a beacon's last sample and the handing over of the burst that follows it.

It runs the node's own threads, checks and log, over a driver that takes no time. Sensors are not included.

python benchmarks/beacon.py
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from threading import Event

import numpy as np

from otafl_hw.hardware import wire
from otafl_hw.hardware.clock import HostClock
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.radio import OpenRadio
from otafl_hw.hardware.node.schedule import OrderQueue
from otafl_hw.hardware.node.server import SWITCH_S
from otafl_hw.hardware.node_file import NodeFile

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.hardware.labs import CARRIER, burst, send_order, watch_order
from tests.hardware.wall_clock import WallClockRadio

BEACON, CYCLES = 496, 200


class Stopwatch(WallClockRadio):
    def __init__(self, antennas: int) -> None:
        super().__init__("", list(range(antennas)), True)
        self.capture = np.repeat(burst(BEACON + 4000), antennas, 0)
        self.queued = Event()
        self.seconds: list[float] = []

    def receive(self, tick: int, count: int, wait_s: float) -> tuple[int, np.ndarray]:
        self.queued.wait()  # An order arrives long before its beacon.
        time.sleep(0.002)
        pad = (count - BEACON) // 2
        capture = self.capture[:, 2000 - pad : 2000 + BEACON + pad]
        self.heard_at = time.perf_counter()
        return tick, capture

    def send(self, tick: int, samples: np.ndarray, wait_s: float) -> Callable[[], object]:
        self.seconds.append(time.perf_counter() - self.heard_at)
        return int


def work_ms(rate_hz: float, antennas: int, burst_s: float) -> np.ndarray:
    """The median and the 99th percentile."""
    file = NodeFile(device="none", limits={"bands_hz": [[902e6, 928e6]], "max_duty_cycle": 1})
    driver, samples = Stopwatch(antennas), burst(round(burst_s * rate_hz), antennas)
    role = wire.RoleChannels(channels=tuple(range(antennas)), tx_gain_db=0, rx_gain_db=0)
    asked = wire.Open(
        driver="uhd", clock="free", carrier_hz=CARRIER, sample_rate_hz=rate_hz, roles={"ue0": role}
    )
    with tempfile.TemporaryFile("w") as log:
        radio = OpenRadio(driver, asked, file, Guard(file.limits, log), HostClock())
        radio.set_time(0, at_pps=False)
        schedule, pattern = OrderQueue(radio, HostClock(), ""), driver.capture[0, 2000 : 2000 + BEACON]
        for _ in range(CYCLES):
            tick = radio.now() + round(0.06 * rate_hz)
            watch = watch_order(tick, BEACON, fresh=False, wander=(4e-7, 3e-15))
            send = send_order(tick + round(5e-3 * rate_hz), samples.shape[1], follows=True)
            driver.queued.clear()
            replies = [schedule.add(0, watch, pattern), schedule.add(1, send, samples.ravel())]
            driver.queued.set()
            for reply in replies:
                header = wire.decode(wire.Reply, reply.result())[0]
                assert not header.fault and not header.missed, header
            schedule.drop()
        schedule.close()
    return 1e3 * np.quantile(driver.seconds, [0.5, 0.99])


if __name__ == "__main__":
    sys.setswitchinterval(SWITCH_S)
    print(
        "| Rate (MS/s) | Antennas | Burst (ms) | Median (ms) | 99th percentile (ms) |\n|---|---|---|---|---|"
    )
    for rate_hz, antennas, burst_s in ((1e6, 1, 0.01), (1e6, 2, 0.025), (1e7, 1, 0.01)):
        median, worst = work_ms(rate_hz, antennas, burst_s)
        print(f"| {rate_hz / 1e6:g} | {antennas} | {1e3 * burst_s:g} | {median:.2f} | {worst:.2f} |")
