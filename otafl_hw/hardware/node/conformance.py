"""The conformance test of a `Driver`: it keeps time, acts at the ticks that it is given, and reports what was late."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from otafl_hw.hardware.clock import HostClock, NodeClock
from otafl_hw.hardware.node.driver import Driver, Tuning
from otafl_hw.hardware.wire import WAYS, RadioError

LEAD_S, BURST_S, WAIT_S = 0.3, 0.01, 2.0
START_S = 100
"""The device time that the test sets, in seconds. It leaves room for orders in the past."""


def check_driver(
    make: Callable[[str, list[int], bool], Driver],
    device: str = "",
    *,
    carrier_hz: float,
    sample_rate_hz: float = 1e6,
    channels: Sequence[int] = (0,),
    transmits: bool = False,
    clock: NodeClock | None = None,
) -> list[str]:
    """Test a driver on its device, and return a line for each promise that it breaks. Its own errors are raised.

    transmits: also send zeros at the lowest gain, for which you need the right to use `carrier_hz`. clock: the time
    that the device keeps, if not the host's.
    """
    with closing(make(device, list(channels), transmits)) as driver:
        driver.select_reference("internal")
        rate_hz = driver.start(sample_rate_hz)
        for way in WAYS if transmits else WAYS[:1]:
            for row in range(len(channels)):
                driver.tune(
                    way, row, Tuning(carrier_hz, driver.gain_range(way)[0], "TX/RX" if way == "tx" else "RX2")
                )
        json.dumps(driver.facts())
        trial = _Trial(driver, rate_hz, len(channels), clock or HostClock())
        checks = [trial.keeps_time, trial.captures_on_time, trial.refuses_a_late_capture]
        if transmits:
            checks += [trial.sends_on_time, trial.reports_a_late_burst, trial.captures_on_time_while_sending]
        return [f"it fails this: {check.__doc__}" for check in checks if not check()]


class _Trial:
    """The checks on one open driver. Each docstring is the promise that it tests."""

    def __init__(self, driver: Driver, rate_hz: float, channels: int, clock: NodeClock) -> None:
        self._driver, self._rate, self._clock = driver, rate_hz, clock
        self._zeros = np.zeros((channels, round(BURST_S * rate_hz)), np.complex64)
        self._count, self._lead = self._zeros.shape[1], round(LEAD_S * rate_hz)

    def keeps_time(self) -> bool:
        """`now` counts on from the tick of `set_time`, at the rate that `start` returned."""
        before_s = self._clock.now()
        self._driver.set_time(round(START_S * self._rate), at_pps=False)
        self._clock.sleep(LEAD_S)
        passed_s = self._driver.now() / self._rate - START_S
        return 0.9 * LEAD_S <= passed_s <= 1.1 * (self._clock.now() - before_s)

    def captures_on_time(self) -> bool:
        """`receive` gives finite complex64 [channels, count] from the tick asked for, once that time has come."""
        return self._captures(self._driver.now() + self._lead)

    def refuses_a_late_capture(self) -> bool:
        """`receive` raises the fault `late` for a tick that has passed, and works again afterwards."""
        tick = self._driver.now() - self._lead
        return _is_late(lambda: self._driver.receive(tick, self._count, WAIT_S)) and self.captures_on_time()

    def sends_on_time(self) -> bool:
        """A burst is confirmed, and not before its end."""
        tick = self._driver.now() + self._lead
        self._driver.send(tick, self._zeros, WAIT_S)()
        return self._driver.now() >= tick + self._count

    def reports_a_late_burst(self) -> bool:
        """A burst whose tick has passed raises the fault `late`, and the next one is sent."""
        tick = self._driver.now() - self._lead
        return _is_late(lambda: self._driver.send(tick, self._zeros, WAIT_S)()) and self.sends_on_time()

    def captures_on_time_while_sending(self) -> bool:
        """`send` and `receive` work at once, on two threads."""
        tick = self._driver.now() + self._lead
        with ThreadPoolExecutor(1) as sender:
            sent = sender.submit(lambda: self._driver.send(tick, self._zeros, WAIT_S)())
            return self._captures(tick) and sent.exception() is None

    def _captures(self, tick: int) -> bool:
        first, samples = self._driver.receive(tick, self._count, WAIT_S)
        whole = (
            samples.shape == self._zeros.shape
            and samples.dtype == np.complex64
            and np.isfinite(samples).all()
        )
        return bool(whole) and abs(first - tick) <= 1 and self._driver.now() >= tick + self._count


def _is_late(order: Callable[[], object]) -> bool:
    try:
        order()
    except RadioError as error:
        return error.fault.kind == "late"
    return False
