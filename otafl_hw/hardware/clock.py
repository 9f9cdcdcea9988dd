"""The clocks by which nodes and the controller wait. In a virtual lab they run on simulated time."""

import time
from threading import Event
from typing import Protocol


class NodeClock(Protocol):
    """The time by which a node waits: the host's on a real radio, and the simulated air's on a virtual one."""

    def now(self) -> float:
        """Monotonic seconds. No message can set this clock."""

    def sleep(self, seconds: float) -> None: ...

    def wait(self, event: Event, seconds: float) -> bool:
        """Wait for another thread to set the event, for up to `seconds` of device time. Returns whether it did."""

    def take_up(self, order: int, way: str, arrived_s: float, dropped: Event) -> float:
        """Wait until the node may begin the order with this id. Returns the order's time of arrival, in seconds.

        Only a virtual node waits here, for its turn on the shared air.
        """

    def hold(self, dropped: Event, seconds: float) -> None:
        """Delay an order for `seconds`, or until it is dropped."""


class LabClock(Protocol):
    """The time by which the controller waits: the host's in a real lab, and the simulated air's in a virtual one."""

    def now(self) -> float:
        """Monotonic seconds."""

    def sleep(self, seconds: float) -> None: ...

    def catch_up(self) -> None:
        """Advance simulated time to the latest that any node has reached. Call it once they have answered."""


class HostClock:
    """The `NodeClock` and `LabClock` of real radios: the host's monotonic time."""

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
