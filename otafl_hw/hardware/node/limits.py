"""The operator's limits on a transmitter, and the log of what it sent."""

import json
from datetime import UTC, datetime
from typing import Any, TextIO

import numpy as np

from otafl_hw.hardware.airtime import Airtime
from otafl_hw.hardware.node.settings import NodeLimits
from otafl_hw.hardware.wire import RadioError


class Guard:
    """It outlives leases, so that a new lease does not bring a new duty cycle."""

    def __init__(self, limits: NodeLimits, log: TextIO) -> None:
        self.limits = limits
        self._log = log
        self.airtime = Airtime(limits.max_duty_cycle * limits.duty_window_s, limits.duty_window_s)

    def check_tuning(self, carrier_hz: float, sample_rate_hz: float, gain_db: float) -> None:
        low, high = carrier_hz - sample_rate_hz / 2, carrier_hz + sample_rate_hz / 2
        if not any(band[0] <= low and high <= band[1] for band in self.limits.bands_hz):
            bands = ", ".join(f"{a / 1e6:g} to {b / 1e6:g} MHz" for a, b in self.limits.bands_hz) or "none"
            raise RadioError(
                "limit",
                f"{low / 1e6:g} to {high / 1e6:g} MHz is outside its limits.bands_hz ({bands}): "
                "change ofdm.carrier_hz, or the node file",
            )
        if gain_db > self.limits.max_tx_gain_db:
            raise RadioError(
                "limit",
                f"a gain of {gain_db:g} dB is over its limits.max_tx_gain_db of "
                f"{self.limits.max_tx_gain_db:g}: lower tx_gain_db",
            )

    @staticmethod
    def check_samples(samples: np.ndarray) -> None:
        peak = np.abs(samples.view(np.float32)).max()
        if not peak <= 1:
            raise RadioError("bad_samples", f"I and Q must be finite and within full scale, but reach {peak}")

    def check_airtime(self, start_s: float, duration_s: float) -> None:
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
        """Call it before the burst is handed over: what cannot be logged is not sent."""
        self.check_airtime(start_s, duration_s)
        self.record("burst", duration_s=duration_s, **facts)
        self.airtime.book(start_s, duration_s, start_s)

    def record(self, event: str, **facts: Any) -> None:
        line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **facts}
        try:
            print(json.dumps(line), file=self._log, flush=True)
        except OSError as error:
            raise RadioError("limit", f"it cannot write its emission log: {error.strerror}") from error
