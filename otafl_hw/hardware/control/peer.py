"""The controller's end of one node's connection, and requests to many nodes at once."""

import itertools
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from otafl_hw.hardware import wire
from otafl_hw.hardware.keys import key_pair, public_key
from otafl_hw.hardware.wire import Command, Fault, RadioError, Reply
from phy.errors import InputError

REPEAT_S = 0.25
"""An unanswered request is sent again after this long, then ever less often. Nodes act on it only once."""


@dataclass(frozen=True)
class Answer:
    reply: Reply
    samples: np.ndarray = field(default_factory=lambda: np.zeros(0, np.complex64))

    @property
    def fault(self) -> Fault | None:
        return self.reply.fault


class Peer:
    def __init__(
        self, name: str, address: str, context: zmq.Context, node_key: Path | None, own_key: Path | None
    ) -> None:
        self.name, self.address, self._context = name, address, context
        self._keys = (public_key(node_key), *key_pair(own_key)) if node_key and own_key else None
        self.socket = self.connect()
        self.ids = itertools.count(1)
        self.session = ""
        self.facts: dict[str, Any] = {}
        self.offset = 0
        """Its device time less the lab's."""
        self.rate_hz = 0.0
        """The sample rate that it gave, which a B2x0 rounds by up to 1.4e-8."""
        self.fault: Fault | None = Fault(kind="silent", message="it has not been opened")
        """Why it must be opened and synchronised before it can be used."""
        self.missed = False
        self.heard_at = self.dropped_at = self.tried_at = time.monotonic()

    def connect(self, monitored: bool = False) -> zmq.Socket:
        socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.immediate, socket.ipv6 = 0, True, "[" in self.address
        socket.sndhwm, socket.rcvhwm, socket.maxmsgsize = 4, 64, wire.MAX_FRAME_BYTES
        # A host that loses power closes no connection.
        socket.heartbeat_ivl, socket.heartbeat_timeout = 2000, 20_000
        if self._keys:
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = self._keys
        if monitored:
            socket.get_monitor_socket()
        try:
            socket.connect(self.address)
        except zmq.ZMQError as error:
            socket.close()
            raise InputError(f"radios.{self.name}.address: cannot connect to {self.address}") from error
        return socket

    def drop(self, fault: Fault) -> None:
        if self.fault is None:
            self.dropped_at = time.monotonic()
        self.fault = fault

    def silence(self) -> Fault:
        return Fault(kind="silent", message=f"no answer at {self.address}: is `otafl node` running there?")


class Call:
    """A request on its way."""

    def __init__(self, peer: Peer, command: Command, samples: np.ndarray | None = None) -> None:
        self.peer, self.id = peer, next(peer.ids)
        self._frames = wire.encode(wire.Request(id=self.id, session=peer.session, command=command), samples)
        self._pause_s = REPEAT_S
        self.send()

    def send(self) -> None:
        try:
            self.peer.socket.send_multipart(self._frames, zmq.NOBLOCK)
        except zmq.Again:
            self.due = time.monotonic() + 0.01
        else:
            self.due, self._pause_s = time.monotonic() + self._pause_s, 2 * self._pause_s

    def read(self) -> Answer | None:
        """The answer, if it is among the messages that have come."""
        with suppress(zmq.Again):
            while True:
                frames = self.peer.socket.recv_multipart(zmq.NOBLOCK)
                self.peer.heard_at = time.monotonic()
                if wire.id_of(frames) == self.id:
                    try:
                        return Answer(*wire.decode(Reply, frames))
                    except RadioError as error:
                        return Answer(Reply(id=self.id, fault=error.fault))
        return None


def gather(calls: Iterable[Call], timeout_s: float) -> dict[Peer, Answer]:
    """An answer for each, in their order. Silence is a fault."""
    calls = list(calls)
    answers: dict[Peer, Answer] = {}
    deadline = time.monotonic() + timeout_s
    waiting = {call.peer.socket: call for call in calls}
    while waiting:
        wake = min(deadline, *(call.due for call in waiting.values()))
        for socket in zmq.select(list(waiting), [], [], max(wake - time.monotonic(), 0) + 0.001)[0]:
            if answer := waiting[socket].read():
                answers[waiting.pop(socket).peer] = answer
        if time.monotonic() >= deadline:
            break
        for call in waiting.values():
            if call.due <= time.monotonic():
                call.send()
    for call in calls:
        call.peer.missed = call.peer not in answers
    return {
        call.peer: answers.get(call.peer) or Answer(Reply(id=call.id, fault=call.peer.silence()))
        for call in calls
    }


def explain_silence(peers: Iterable[Peer]) -> Mapping[Peer, Fault]:
    """Connect once more, and watch the handshake: to a request, a refused key looks like no node."""
    sockets = {peer: peer.connect(monitored=True) for peer in peers}
    if sockets:
        time.sleep(0.5)
    found = {}
    for peer, socket in sockets.items():
        with socket, socket.get_monitor_socket() as monitor:
            events = set()
            while monitor.poll(0):
                events.add(recv_monitor_message(monitor)["event"])
            socket.disable_monitor()
        if zmq.EVENT_HANDSHAKE_FAILED_AUTH in events:
            words = "its node refused this controller's key: add the public key to `allow` in its node file"
        elif events & {zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL}:
            words = f"the handshake at {peer.address} failed: radios.{peer.name}.key must be its public key"
        else:
            continue
        found[peer] = Fault(kind="silent", message=words)
    return found
