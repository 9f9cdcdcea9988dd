"""Virtual nodes that outlive a controller, behind a network that can be made to fail."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from threading import Event, Thread
from typing import Literal, Self

import zmq

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.hardware.settings import LabSettings
from otafl_hw.storage.reading import read_yaml, write_yaml
from otafl_hw.virtual_lab.lab import AIR, virtual_nodes

LATE_S = 0.4


@dataclass(frozen=True)
class Mishap:
    """Befalls the next request with this op, or its reply."""

    kind: Literal["lose", "delay", "repeat"]
    op: str
    reply: bool = False


class Relay:
    """Passes messages between any controller and one node, unless it is `cut` or has `mishaps` waiting."""

    def __init__(self, context: zmq.Context, address: str, node_address: str) -> None:
        self.cut, self.last_id = False, 0
        self.mishaps: deque[Mishap] = deque()
        self.delay_s: Callable[[bool], float] = lambda reply: 0
        self._front, self._back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
        self._front.bind(address)
        self._back.immediate = True
        self._back.connect(node_address)
        self._asked: dict[tuple[bool, int], tuple[bytes, str]] = {}
        self.bytes: Counter[str] = Counter()
        """By op, both ways."""
        self._held: deque[tuple[float, zmq.Socket, list[bytes]]] = deque()
        self._stop = Event()
        self._thread = Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stop.is_set():
            readable = zmq.select([self._front, self._back], [], [], 0.002 if self._held else 0.05)[0]
            if self._front in readable:
                sender, *frames = self._front.recv_multipart()
                header = json.loads(frames[edge := frames[0] == b"edge"])
                self._asked[edge, header["id"]] = sender, header["command"]["op"]
                self._asked.pop((edge, header["id"] - 300 or -1), None)
                self._pass(self._back, frames, header["command"]["op"], reply=False)
                self.last_id = max(self.last_id, 0 if edge else header["id"])
            if self._back in readable:
                frames = self._back.recv_multipart()
                sender, op = self._asked.get(
                    (edge := frames[0] == b"edge", json.loads(frames[edge])["id"]), (b"", "")
                )
                self._pass(self._front, [sender, *frames], op, reply=True)
            while self._held and self._held[0][0] <= time.monotonic():
                self._send(*self._held.popleft()[1:])

    def _pass(self, socket: zmq.Socket, frames: list[bytes], op: str, reply: bool) -> None:
        self.bytes[op] += sum(map(len, frames))
        due = self.mishaps and (self.mishaps[0].op, self.mishaps[0].reply) == (op, reply)
        kind = self.mishaps.popleft().kind if due else None
        if delay_s := self.delay_s(reply):
            self._held.append((time.monotonic() + delay_s, socket, frames))
        elif kind in (None, "repeat"):
            self._send(socket, frames)
        if kind == "repeat":
            self._send(socket, frames)
        if kind in ("delay", "repeat"):
            self._held.append((time.monotonic() + LATE_S, socket, frames))

    def _send(self, socket: zmq.Socket, frames: list[bytes]) -> None:
        if not self.cut:
            with suppress(zmq.Again):
                socket.send_multipart(frames, zmq.NOBLOCK)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()


class Rig:
    """Open a link on its `config`, and then disturb its `nodes` and `relays`.

    clients: the files of edge clients. limits: for the node files.
    """

    def __init__(self, config: Config, clients: dict[str, dict] | None = None, **limits: float) -> None:
        with ExitStack() as stack:
            lab = LabSettings.of(config)
            self.nodes = virtual_nodes(lab, clients or {})
            folder, self.air = self.nodes.folder, self.nodes.folder / AIR
            stack.callback(self.nodes.close)
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            self.relays: dict[str, Relay] = {}
            overrides: dict[str, object] = {"usrp.virtual_air": self.air}
            for name, address in self.nodes.addresses.items():
                path = folder / f"{name}.yaml"
                file = read_yaml(path)
                path.write_text(write_yaml(file | {"limits": file["limits"] | limits}))
                self.relays[name] = Relay(context, f"{address}.relay", address)
                stack.callback(self.relays[name].close)
                overrides |= {
                    f"radios.{role}.address": f"{address}.relay" for role in lab.devices[name].roles
                }
            self.nodes.start_all()
            self.config = load_config(config, overrides)
            self._stack = stack.pop_all()

    def restart(self, name: str, **keys) -> None:
        """With these keys added to its node file."""
        path = self.nodes.folder / f"{name}.yaml"
        path.write_text(write_yaml(read_yaml(path) | keys))
        self.nodes.stop(name)
        self.nodes.start(name)
        self.nodes.await_listening(name)

    def log(self, name: str) -> list[dict]:
        """The node's emission log."""
        lines = (self.nodes.folder / f"{name}.emissions.jsonl").read_text(encoding="utf-8").split("\n")
        return [json.loads(line) for line in lines[:-1]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
