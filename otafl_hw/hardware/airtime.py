"""A transmitter's duty cycle. A node enforces it, and the controller paces itself by it."""

import math
from collections import deque


class Airtime:
    """At most `budget_s` on air in any `window_s`."""

    def __init__(self, budget_s: float, window_s: float) -> None:
        self._budget_s, self._window_s = budget_s, window_s
        self._bursts: deque[tuple[float, float]] = deque()
        self._total_s = 0.0

    def book(self, start_s: float, duration_s: float, now_s: float) -> None:
        while self._bursts and sum(self._bursts[0]) < now_s - self._window_s:
            self._total_s -= self._bursts.popleft()[1]
        self._bursts.append((start_s, duration_s))
        self._total_s += duration_s

    def earliest(self, duration_s: float) -> float:
        """When a burst this long may start, after those that are booked. It may be infinite, either way."""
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
