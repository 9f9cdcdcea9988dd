"""A virtual radio's connection to the shared air. It also serves as the clock of the radio's node."""

from multiprocessing.connection import Client, Connection
from pathlib import Path
from threading import Event, Lock, current_thread, main_thread
from typing import Any

import numpy as np

from otafl_hw.virtual_lab.transport import ask

THREAD_SLACK_S = 5.0
"""The longest wait for a flowgraph's threads on a busy host. No simulated time passes meanwhile."""


class AirConnection:
    """A virtual radio's client of the shared air, and its node's `NodeClock`.

    Its ticks are the air's, common to all radios. Every call refreshes `tick` and `faults`.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._connection: Connection | None = None
        self._lanes: dict[str, Connection] = {}
        """A connection each for `tx` and `rx`, so that one can wait for its turn while the other works."""
        self._lock = Lock()
        self._origin_s = 0.0
        self.rate, self.tick = 1.0, 0
        self.faults: list[str] = []

    def attach(self) -> dict[str, Any]:
        """Connect to the air, as if powering up. Returns the radio's model, and the air's rate and carrier."""
        with self._lock:
            for connection in filter(None, (self._connection, *self._lanes.values())):
                connection.close()
            try:
                self._connection = Client(str(self._path), "AF_UNIX")
                self._lanes = {way: Client(str(self._path), "AF_UNIX") for way in ("tx", "rx")}
            except OSError as error:
                raise RuntimeError(f"no virtual air at {self._path}, which is usrp.virtual_air") from error
        before_s = self.now()
        facts, _ = self.call("attach", name=self._name)
        self.rate = facts["rate"]
        self._origin_s = max(self._origin_s, before_s - self.tick / self.rate)
        return facts

    def call(
        self, op: str, samples: np.ndarray | None = None, **fields: Any
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Send one request to the air, and return its reply and samples."""
        with self._lock:
            assert self._connection is not None
            reply, payload = ask(self._connection, {"op": op, **fields}, samples)
        self.tick, self.faults = reply["tick"], reply["faults"]
        return reply, payload

    def look(self) -> int:
        """The air's tick. Only the main thread asks the air: the others got the time with their order's turn."""
        return self.call("wait", ticks=0)[0]["tick"] if current_thread() is main_thread() else self.tick

    def take_up(self, order: int, way: str, arrived_s: float, dropped: Event) -> float:
        """Wait for the controller to give this order its turn. Returns when the order arrived, in seconds."""
        while not dropped.is_set():
            reply, _ = ask(self._lanes[way], {"op": "turn", "name": self._name, "order": order})
            if "arrival" in reply:
                self.tick, self.faults = reply["tick"], reply["faults"]
                return self._origin_s + reply["arrival"] / self.rate
        return arrived_s

    def hold(self, dropped: Event, seconds: float) -> None:
        """Return at once. A virtual order has had its turn by now, and can no longer be dropped."""

    def now(self) -> float:
        return self._origin_s + self.tick / self.rate

    def sleep(self, seconds: float) -> None:
        self.call("wait", ticks=round(seconds * self.rate))

    def wait(self, event: Event, seconds: float) -> bool:
        return event.wait(THREAD_SLACK_S)
