"""The operator's limits on a transmitter, its duty cycle among them, and the log of what it sent."""

import json
import math
from collections import deque
from datetime import datetime, timezone
from typing import Any, TextIO

import numpy as np

from otafl_hw.hardware.node_file import NodeLimits
from otafl_hw.hardware.wire import RadioError, is_within_full_scale


class Airtime:
    """A duty cycle: at most `budget_s` on air in any `window_s`. A node enforces it, and the controller plans by it."""

    def __init__(self, budget_s: float, window_s: float) -> None:
        self._budget_s, self._window_s = budget_s, window_s
        self._bursts: deque[tuple[float, float]] = deque()
        self._total_s = 0.0

    def book(self, start_s: float, duration_s: float, now_s: float) -> None:
        """Record a burst, and forget those that ended more than a window before `now_s`."""
        while self._bursts and sum(self._bursts[0]) < now_s - self._window_s:
            self._total_s -= self._bursts.popleft()[1]
        self._bursts.append((start_s, duration_s))
        self._total_s += duration_s

    def earliest(self, duration_s: float) -> float:
        """When a burst this long may start, after those that are booked: -inf for any time, and inf for never."""
        excess_s = self._total_s + duration_s - self._budget_s
        if excess_s <= 1e-9:
            return -math.inf
        for start_s, on_air_s in self._bursts:
            if excess_s <= on_air_s + 1e-9:
                return start_s + excess_s + self._window_s - duration_s
            excess_s -= on_air_s
        return math.inf

    def recent(self, now_s: float) -> tuple[float, float]:
        """The time on air within the last window, and how long ago it ended."""
        bursts = [burst for burst in self._bursts if sum(burst) > now_s - self._window_s]
        return sum(burst[1] for burst in bursts), now_s - max(map(sum, bursts), default=now_s)


class Guard:
    """Refuses tunings and bursts that break the operator's limits, and writes the emission log.

    It lasts as long as the node, so that a new lease does not reset the time on air.
    """

    def __init__(self, limits: NodeLimits, log: TextIO) -> None:
        self.limits = limits
        self._log = log
        self.airtime = Airtime(limits.max_duty_cycle * limits.duty_window_s, limits.duty_window_s)

    def check_tuning(self, carrier_hz: float, sample_rate_hz: float, gain_db: float) -> None:
        """Refuse a band outside `limits.bands_hz`, or a gain over `limits.max_tx_gain_db`."""
        low, high = carrier_hz - sample_rate_hz / 2, carrier_hz + sample_rate_hz / 2
        if not any(band[0] <= low and high <= band[1] for band in self.limits.bands_hz):
            bands = ", ".join(f"{a / 1e6:g} to {b / 1e6:g} MHz" for a, b in self.limits.bands_hz) or "none"
            raise RadioError(
                "limit",
                f"{low / 1e6:g} to {high / 1e6:g} MHz is outside its limits.bands_hz ({bands}): "
                "change ofdm.carrier_hz, or that key in its node file or under usrp.nodes",
            )
        if gain_db > self.limits.max_tx_gain_db:
            raise RadioError(
                "limit",
                f"a gain of {gain_db:g} dB is over its limits.max_tx_gain_db of "
                f"{self.limits.max_tx_gain_db:g}: lower tx_gain_db",
            )

    @staticmethod
    def check_samples(samples: np.ndarray) -> None:
        """Refuse samples that are not finite, or are over full scale."""
        if not is_within_full_scale(samples):
            raise RadioError("bad_samples", "I and Q must be finite and within full scale")

    def check_airtime(self, start_s: float, duration_s: float) -> None:
        """Refuse a burst that is too long, or would exceed the duty cycle."""
        limits = self.limits
        if duration_s > limits.max_burst_s:
            raise RadioError(
                "limit",
                f"a burst of {duration_s:.3g} s is over its limits.max_burst_s of {limits.max_burst_s:g}: "
                "lower ofdm.burst_symbols",
            )
        if start_s < self.airtime.earliest(duration_s):
            raise RadioError(
                "limit",
                f"the burst would pass its limits.max_duty_cycle of {limits.max_duty_cycle:g}: "
                "lower ofdm.burst_symbols",
            )

    def book(self, start_s: float, duration_s: float, **facts: Any) -> None:
        """Check, log and count a burst. Call it before the handover, so that what cannot be logged is not sent."""
        self.check_airtime(start_s, duration_s)
        self.record("burst", duration_s=duration_s, **facts)
        self.airtime.book(start_s, duration_s, start_s)

    def record(self, event: str, **facts: Any) -> None:
        """Append one JSON line to the emission log."""
        line = {
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            "event": event,
            **facts,
        }
        try:
            print(json.dumps(line), file=self._log, flush=True)
        except OSError as error:
            raise RadioError("limit", f"it cannot write its emission log: {error.strerror}") from error
