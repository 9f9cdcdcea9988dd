"""The ZeroMQ socket on which a node or an edge client takes requests: who may connect, and how replies leave."""

import logging
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import zmq

from otafl_hw.hardware import wire
from otafl_hw.hardware.addresses import is_abandoned
from otafl_hw.hardware.keys import key_pair, public_key
from otafl_hw.hardware.node_file import Access
from phy.errors import InputError
from phy.seams.air import MAX_QUEUED

log = logging.getLogger("otafl.node")

MAX_UNREAD = 2**14
"""The messages that may wait on one connection: an hour of lease renewals, during the longest opening.

UHD lets no Python thread run while it opens a device. ZeroMQ stops answering heartbeats once this queue is full, and
then aborts the process.
"""


@dataclass(frozen=True)
class Allowlist:
    """The public keys that may connect. ZeroMQ's authenticator asks `callback` about each new connection."""

    keys: frozenset[bytes]

    def callback(self, domain: str, key: bytes) -> bool:
        if key not in self.keys:
            log.warning("refused a controller whose key is not under `allow`: %s", key.decode())
        return key in self.keys


class Outbox:
    """Carries replies from any thread to the one that owns the socket. `wakeup` is readable while some wait."""

    def __init__(self, stack: ExitStack) -> None:
        self._replies: SimpleQueue[list[bytes]] = SimpleQueue()
        self.wakeup, self._waker = map(stack.enter_context, socket.socketpair())
        for end in (self.wakeup, self._waker):
            end.setblocking(False)

    def put(self, receiver: bytes, frames: list[bytes]) -> None:
        self._replies.put([receiver, *frames])
        with suppress(BlockingIOError):
            self._waker.send(b"!")

    def flush(self, router: zmq.Socket) -> None:
        """Send all waiting replies. Only the thread that owns `router` may call this."""
        with suppress(BlockingIOError):
            self.wakeup.recv(4096)
        while not self._replies.empty():
            router.send_multipart(self._replies.get(), copy=False)


def listen(file: Access, stack: ExitStack, largest: int = wire.MAX_FRAME_BYTES) -> zmq.Socket:
    """Bind a ROUTER socket, with CURVE encryption if `file` has a key. largest: the limit on a frame, in bytes."""
    context = zmq.Context()
    stack.callback(context.destroy, linger=0)
    router = context.socket(zmq.ROUTER)
    router.maxmsgsize = largest
    router.rcvhwm, router.sndhwm = MAX_UNREAD, 2 * MAX_QUEUED
    router.ipv6 = "[" in file.listen
    if file.key:
        from zmq.auth.thread import ThreadAuthenticator

        allowlist = Allowlist(frozenset(map(public_key, file.allow)))
        router.curve_publickey, router.curve_secretkey = key_pair(file.key)
        router.curve_server = True
        authenticator = ThreadAuthenticator(context)
        authenticator.start()
        stack.callback(authenticator.stop)
        authenticator.configure_curve_callback("*", allowlist)
    # ZeroMQ would replace whatever is at an ipc path: another node's socket, or any file.
    if file.listen.startswith("ipc://"):
        path = Path(file.listen.removeprefix("ipc://"))
        if path.exists() and not is_abandoned(path):
            raise InputError(f"cannot listen on {file.listen}: the path is in use")
    try:
        router.bind(file.listen)
    except zmq.ZMQError as error:
        raise InputError(
            f"cannot listen on {file.listen}: {zmq.strerror(error.errno or 0)}. "
            "Each node and client needs a port of its own, on a numeric address of this host"
        ) from error
    return router
