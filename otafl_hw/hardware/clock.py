"""How nodes and the controller wait for device time, which in a virtual lab is not the host's."""

import time
from contextlib import AbstractContextManager, nullcontext
from threading import Event
from typing import Protocol


class NodeClock(Protocol):
    def now(self) -> float:
        """Seconds, monotonic. No message can set it."""

    def sleep(self, seconds: float) -> None: ...

    def wait(self, event: Event, seconds: float) -> bool:
        """Whether another thread set the event within that much device time."""


class LabClock(Protocol):
    def now(self) -> float: ...

    def patience(self, seconds: float) -> float:
        """How many of the host's seconds may pass before that much device time has."""

    def sending(self) -> AbstractContextManager[None]:
        """Spans the time in which bursts are handed to the transmitters."""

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

    def patience(self, seconds: float) -> float:
        return seconds

    def sending(self) -> AbstractContextManager[None]:
        return nullcontext()

    def catch_up(self) -> None:
        pass
