"""The controller's connections to its nodes: requests that are repeated until answered, and lease renewal."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from otafl_hw.hardware import wire
from otafl_hw.hardware.keys import key_pair, public_key
from otafl_hw.hardware.settings import Device
from otafl_hw.hardware.wire import Command, Fault, RadioError, Reply
from phy.errors import InputError
from phy.seams.air import MAX_QUEUED, Hosted

REPEAT_S = 0.25
"""An unanswered request is sent again after this long, then ever less often. Nodes act on it only once."""
CURVE_BYTES = 33
RENEW_PERIOD_S = 0.25
HEARTBEAT_MS = 2000


@dataclass(frozen=True)
class NodeAnswer:
    """A node's decoded reply, with its samples or with an edge client's report on each part."""

    reply: Reply
    samples: np.ndarray = field(default_factory=lambda: np.zeros(0, np.complex64))
    reports: list[Hosted] = field(default_factory=list)

    @property
    def fault(self) -> Fault | None:
        return self.reply.fault


class Peer:
    """The controller's connection to one node, and what it knows of that node's device."""

    def __init__(self, device: Device, context: zmq.Context, own_key: Path | None) -> None:
        self.device, self._context = device, context
        self.name, self.address = device.name, device.address or ""
        self._keys = (public_key(device.key), *key_pair(own_key)) if device.key and own_key else None
        self.socket = self.connect()
        self.last_id = 0
        self.traffic = 0
        """The bytes sent and received. Repeats and renewals, whose number follows the host's load, are left out."""
        self.session = ""
        self.facts: dict[str, Any] = {}
        self.offset = 0
        """The radio's device time less the lab's time, in ticks."""
        self.gained = 0
        """The ticks that a free-running clock has gained on the lab's since it was set, or a few less."""
        self.doubt_s = 0.0
        """The largest error of `offset`, where the network has set the time."""
        self.margin_s: float | None = None
        """The least time to spare with which the orders of this round reached the radio."""
        self.rate_hz = 0.0
        """The sample rate that the radio gave, which a B2x0 rounds by up to 1.4e-8."""
        self.fault: Fault | None = Fault(kind="silent", message="it has not been opened")
        """Why the radio must be opened and synchronised before it can be used. None if it is ready."""
        self.calls: dict[int, NodeCall] = {}
        """The requests that await their answer, by id, oldest first."""
        self.missed = False
        """Whether the node left a request unanswered. It then gets no order until it has answered another."""
        self.heard_at = self.dropped_at = self.tried_at = time.monotonic()

    def connect(self, monitored: bool = False, largest: int = wire.MAX_FRAME_BYTES) -> zmq.Socket:
        """Open a new socket to the node, encrypted if keys were given. largest: the largest frame to accept."""
        socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.immediate, socket.ipv6 = 0, True, "[" in self.address
        socket.sndhwm, socket.rcvhwm, socket.maxmsgsize = 2 * MAX_QUEUED, 64, largest
        # A host that loses power closes no connection.
        socket.heartbeat_ivl, socket.heartbeat_timeout = HEARTBEAT_MS, 10 * HEARTBEAT_MS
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

    def read(self) -> None:
        """Read the replies that have come, without blocking, and hand each to its request."""
        with suppress(zmq.Again):
            while True:
                frames = self.socket.recv_multipart(zmq.NOBLOCK)
                self.heard_at = time.monotonic()
                if call := self.calls.pop(wire.id_of(frames), None):
                    self.count(frames)
                    try:
                        if wire.is_hosted(frames):
                            reply, reports = wire.decode_hosted(Reply, frames)
                            call.answer = NodeAnswer(reply, reports=reports)
                        else:
                            call.answer = NodeAnswer(*wire.decode(Reply, frames))
                    except RadioError as error:
                        call.answer = NodeAnswer(Reply(id=call.id, fault=error.fault))

    def count(self, frames: list[bytes]) -> int:
        """Add a message to `traffic`, with ZeroMQ's framing and CURVE's."""
        sizes = [len(frame) + CURVE_BYTES * bool(self._keys) for frame in frames]
        self.traffic += (total := sum(size + (2 if size < 256 else 9) for size in sizes))
        return total

    def drop(self, fault: Fault) -> None:
        """Take the radio out of use until it is opened again."""
        if self.fault is None:
            self.dropped_at = time.monotonic()
        self.fault = fault

    def silence(self) -> Fault:
        """The fault of a node that does not answer."""
        return Fault(kind="silent", message=f"no answer at {self.address}: is `otafl node` running there?")


class NodeCall:
    """One request to a node. It is sent when made, and `gather` repeats it until it is answered."""

    def __init__(
        self, peer: Peer, command: Command, samples: Sequence[np.ndarray] = (), hosted: Sequence[Hosted] = ()
    ) -> None:
        """samples: those of an order's parts. hosted: the recipes that stand in for them."""
        peer.last_id += 1
        self.peer, self.id, self.command = peer, peer.last_id, command
        request = wire.Request(id=self.id, session=peer.session, command=command)
        self._frames = wire.encode_hosted(request, hosted) if hosted else wire.encode(request, *samples)
        peer.count(self._frames)
        self._pause_s = REPEAT_S
        self.answer: NodeAnswer | None = None
        peer.calls[self.id] = self
        self.send()

    @property
    def roles(self) -> list[str]:
        """The roles that act in an order."""
        return [part.role for part in self.command.parts] if isinstance(self.command, wire.TimedOrder) else []

    def send(self) -> None:
        try:
            self.peer.socket.send_multipart(self._frames, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            self._sent, self.resend_at = False, time.monotonic() + 0.01
        else:
            self._sent, self.resend_at = True, time.monotonic() + self._pause_s
            self._pause_s *= 2

    def expect_in(self, seconds: float) -> None:
        """Put off repeating an order that ends in `seconds`, since it is answered only then."""
        if self._sent:
            self.resend_at = time.monotonic() + seconds + REPEAT_S


def gather(calls: Iterable[NodeCall], timeout_s: float) -> dict[NodeCall, NodeAnswer]:
    """Wait for the answers to requests. One that is not answered in time gets a fault."""
    calls = list(calls)
    deadline = time.monotonic() + timeout_s
    for peer in {call.peer for call in calls}:
        peer.read()
    while waiting := [call for call in calls if not call.answer]:
        if time.monotonic() >= deadline:
            break
        for call in waiting:
            if call.resend_at <= time.monotonic():
                call.send()
        peers = {call.peer.socket: call.peer for call in waiting}
        wake = min(deadline, *(call.resend_at for call in waiting))
        for socket in zmq.select(list(peers), [], [], max(wake - time.monotonic(), 0) + 0.001)[0]:
            peers[socket].read()
    unanswered = {call.peer for call in waiting}
    for call in calls:
        call.peer.missed = call.peer in unanswered
        call.peer.calls.pop(call.id, None)
    return {call: call.answer or NodeAnswer(Reply(id=call.id, fault=call.peer.silence())) for call in calls}


def explain_silence(peers: Iterable[Peer]) -> Mapping[Peer, Fault]:
    """Find the silent nodes whose key handshake fails, by connecting once more and watching it.

    To a request, a refused key looks the same as no node.
    """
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


class LeaseKeeper:
    """A thread that renews the nodes' leases while the controller trains, and notes which nodes answer.

    It has sockets of its own. A node without a lease answers with a fault, which also shows that it is alive.
    """

    def __init__(self, peers: Iterable[Peer]) -> None:
        self._peers = {peer.connect(): peer for peer in peers}
        self._stop = Event()
        self._thread = Thread(target=self._run, name="leases", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stop.is_set():
            for socket, peer in self._peers.items():
                request = wire.Request(id=0, session=peer.session, command=wire.Renew())
                with suppress(zmq.Again):
                    socket.send_multipart(wire.encode(request), zmq.NOBLOCK)
            renew_at = time.monotonic() + RENEW_PERIOD_S
            while (left_s := renew_at - time.monotonic()) > 0 and not self._stop.is_set():
                for socket in zmq.select(list(self._peers), [], [], min(left_s, 0.05))[0]:
                    socket.recv_multipart()
                    self._peers[socket].heard_at = time.monotonic()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        for socket in self._peers:
            socket.close()
