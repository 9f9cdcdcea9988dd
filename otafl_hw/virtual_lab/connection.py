"""A virtual radio's connection to the shared air, which is also its node's clock."""

import json
from multiprocessing.connection import Client, Connection
from pathlib import Path
from threading import Event, Lock
from typing import Any

import numpy as np

THREAD_SLACK_S = 5.0
"""How long a busy host may keep a flowgraph's threads waiting. It costs no device time."""


def put(connection: Connection, header: dict[str, Any], samples: np.ndarray | None = None) -> None:
    connection.send_bytes(json.dumps(header).encode())
    connection.send_bytes(b"" if samples is None else np.asarray(samples, np.complex64).tobytes())


def get(connection: Connection) -> tuple[dict[str, Any], np.ndarray]:
    return json.loads(connection.recv_bytes()), np.frombuffer(connection.recv_bytes(), np.complex64)


class AirConnection:
    """Ticks here are the air's, common to all radios. Every call refreshes `tick` and `faults`."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._connection: Connection | None = None
        self._lock = Lock()
        self._origin_s = 0.0
        self.rate, self.tick = 1.0, 0
        self.faults: list[str] = []

    def attach(self) -> dict[str, Any]:
        """Power the radio up. Returns what it is: its model, and the air's carrier."""
        with self._lock:
            if self._connection:
                self._connection.close()
            try:
                self._connection = Client(str(self._path), "AF_UNIX")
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
        with self._lock:
            assert self._connection is not None
            try:
                put(self._connection, {"op": op, **fields}, samples)
                reply, payload = get(self._connection)
            except (OSError, EOFError) as error:
                raise RuntimeError("the virtual air is gone") from error
        if "error" in reply:
            raise RuntimeError(reply["error"])
        self.tick, self.faults = reply["tick"], reply["faults"]
        return reply, payload

    def look(self) -> int:
        return self.call("wait", ticks=0)[0]["tick"]

    def now(self) -> float:
        return self._origin_s + self.tick / self.rate

    def sleep(self, seconds: float) -> None:
        self.call("wait", ticks=round(seconds * self.rate))

    def wait(self, event: Event, seconds: float) -> bool:
        if event.wait(THREAD_SLACK_S / 5):
            return True
        self.look()  # It queues behind a capture that waits for the other radios.
        return event.wait(THREAD_SLACK_S)
