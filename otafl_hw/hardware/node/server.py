"""The node's socket, and who may reach it."""

import logging
import signal
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import zmq

from otafl_hw.hardware import wire
from otafl_hw.hardware.keys import key_pair, public_key
from otafl_hw.hardware.node.devices import Libraries
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.service import Service, log
from otafl_hw.hardware.node.settings import NodeFile
from phy.errors import InputError


@dataclass(frozen=True)
class Allowlist:
    keys: frozenset[bytes]

    def callback(self, domain: str, key: bytes) -> bool:
        if key not in self.keys:
            log.warning("refused a controller whose key is not under `allow`: %s", key.decode())
        return key in self.keys


def serve(file: NodeFile, libraries: Libraries) -> None:
    """Runs until Ctrl-C or SIGTERM."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        router = _listen(file, stack)
        assert file.log is not None
        try:
            emissions = stack.enter_context(file.log.open("a", encoding="utf-8"))
        except OSError as error:
            raise InputError(f"cannot write the node's `log`, {file.log}: {error.strerror}") from error
        service = Service(file, Guard(file.limits, emissions), libraries)
        stack.callback(service.release, "the node stopped")
        print(f"listening on {file.listen}", flush=True)
        while True:
            left_s = service.watch_lease()
            if router.poll(1000 if left_s is None else int(1000 * left_s) + 1):
                sender, *frames = router.recv_multipart()
                router.send_multipart([sender, *service.answer(frames)])


def _listen(file: NodeFile, stack: ExitStack) -> zmq.Socket:
    context = zmq.Context()
    stack.callback(context.destroy, linger=0)
    router = context.socket(zmq.ROUTER)
    router.maxmsgsize = wire.MAX_FRAME_BYTES
    router.rcvhwm = router.sndhwm = 16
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
            "Each node needs a port of its own, on a numeric address of this host"
        ) from error
    return router
