"""The main loop of `otafl node`, and the listening socket that nodes and edge clients both use."""

import logging
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import zmq

from otafl_hw.hardware import wire
from otafl_hw.hardware.keys import key_pair, public_key
from otafl_hw.hardware.node.devices import Libraries
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.service import NodeService, log
from otafl_hw.hardware.node_file import Access, NodeFile
from phy.errors import InputError
from phy.seams.air import MAX_QUEUED

SWITCH_S = 2e-4
"""How long one thread may keep the others waiting. Python's default of 5 ms is a radio's whole turnaround."""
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


def become_a_service() -> None:
    """Set this process up as a service: logging, a clean exit on SIGTERM, and quick switches between threads."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sys.setswitchinterval(SWITCH_S)


def serve(file: NodeFile, libraries: Libraries) -> None:
    """Run a node until Ctrl-C or SIGTERM."""
    become_a_service()
    with ExitStack() as stack:
        router, outbox, poller = listen(file, stack), Outbox(stack), zmq.Poller()
        for source in (router, outbox.wakeup):
            poller.register(source, zmq.POLLIN)
        assert file.log is not None
        try:
            emissions = stack.enter_context(file.log.open("a", encoding="utf-8"))
        except OSError as error:
            raise InputError(f"cannot write the node's `log`, {file.log}: {error.strerror}") from error
        service = NodeService(file, Guard(file.limits, emissions), libraries)
        stack.callback(service.release, "the node stopped")
        print(f"listening on {file.listen}", flush=True)
        while True:
            service.watch_radio()
            left_s = service.watch_lease()
            if router in dict(poller.poll(1000 if left_s is None else int(1000 * left_s) + 1)):
                sender, *frames = router.recv_multipart()
                service.answer(frames, partial(outbox.put, sender))
            outbox.flush(router)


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
    if (path := file.listen.removeprefix("ipc://")) != file.listen and Path(path).exists():
        with socket.socket(socket.AF_UNIX) as probe:
            if not Path(path).is_socket() or probe.connect_ex(path) == 0:
                raise InputError(f"cannot listen on {file.listen}: the path is in use")
    try:
        router.bind(file.listen)
    except zmq.ZMQError as error:
        raise InputError(
            f"cannot listen on {file.listen}: {zmq.strerror(error.errno or 0)}. "
            "Each node and client needs a port of its own, on a numeric address of this host"
        ) from error
    return router
