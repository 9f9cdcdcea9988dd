"""How nodes and the controller wait for device time, which in a virtual lab is not the host's."""

import time
from threading import Event
from typing import Protocol


class NodeClock(Protocol):
    def now(self) -> float:
        """Seconds, monotonic. No message can set it."""

    def sleep(self, seconds: float) -> None: ...

    def wait(self, event: Event, seconds: float) -> bool:
        """Whether another thread set the event within that much device time."""

    def take_up(self, order: int, way: str, arrived_s: float, dropped: Event) -> float:
        """Waits until the time has come at which the node begins on this order. Returns when it arrived."""

    def hold(self, dropped: Event, seconds: float) -> None:
        """Keeps an order back for that long, unless it is dropped."""


class LabClock(Protocol):
    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...

    def catch_up(self) -> None:
        """All nodes have answered, so the time that they waited for has passed."""


class HostClock:
    """Both clocks, where time passes by itself."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, event: Event, seconds: float) -> bool:
        return event.wait(seconds)

    def take_up(self, order: int, way: str, arrived_s: float, dropped: Event) -> float:
        return arrived_s

    def hold(self, dropped: Event, seconds: float) -> None:
        dropped.wait(seconds)

    def catch_up(self) -> None:
        pass
