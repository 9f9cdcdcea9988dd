"""Requests and replies between virtual radios and the shared air, over a Unix socket.

A message is a JSON header, and then complex64 samples.
"""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np

from otafl_hw.hardware.addresses import is_abandoned
from phy.errors import InputError

Header = dict[str, Any]
Answer = Callable[[str, Header, np.ndarray], tuple[Header, np.ndarray | None]]
"""Makes the header and the samples of a reply, from a radio's name and its request's header and samples."""


def ask(
    connection: Connection, request: Header, samples: np.ndarray | None = None
) -> tuple[Header, np.ndarray]:
    """Send a request to the air, and return its reply and samples. Like UHD, it raises `RuntimeError` on a failure."""
    try:
        _put(connection, request, samples)
        reply, payload = _get(connection)
    except (OSError, EOFError) as error:
        raise RuntimeError("the virtual air is gone") from error
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply, payload


class AirServer:
    """Listens at a Unix socket, and answers each connection's requests on a thread of its own.

    A connection belongs to the radio that its requests last gave as `name`.
    """

    def __init__(self, path: Path, answer: Answer) -> None:
        self._path, self._answer = path, answer
        self._closed = False
        self._sockets: dict[Thread, socket.socket] = {}
        self._listener = _listen(path)
        self._acceptor = Thread(target=self._accept, name="virtual air", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed = True
        with socket.socket(socket.AF_UNIX) as waker:
            waker.connect_ex(str(self._path))
        self._acceptor.join(5)
        self._listener.close()
        self._path.unlink(missing_ok=True)
        for thread, peer in list(self._sockets.items()):
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            thread.join(5)

    def _accept(self) -> None:
        while True:
            peer, _ = self._listener.accept()
            if self._closed:
                peer.close()
                return
            self._sockets = {thread: other for thread, other in self._sockets.items() if thread.is_alive()}
            thread = Thread(target=self._serve, args=(peer,), name="virtual air", daemon=True)
            self._sockets[thread] = peer
            thread.start()

    def _serve(self, peer: socket.socket) -> None:
        with peer, Connection(peer.dup().detach()) as connection, suppress(EOFError, OSError):
            name = ""
            while True:
                request, samples = _get(connection)
                name = request.get("name", name)
                try:
                    reply, heard = self._answer(name, request, samples)
                except Exception as error:  # The radio reports it, which names the radio.
                    reply, heard = {"error": f"the virtual air: {error}"}, None
                _put(connection, reply, heard)


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if is_abandoned(path):
            path.unlink()
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen(128)
    except OSError as error:
        listener.close()
        raise InputError(f"cannot serve the virtual air at {path}: {error.strerror or error}") from error
    return listener


def _put(connection: Connection, header: Header, samples: np.ndarray | None) -> None:
    connection.send_bytes(json.dumps(header).encode())
    connection.send_bytes(b"" if samples is None else np.asarray(samples, np.complex64).tobytes())


def _get(connection: Connection) -> tuple[Header, np.ndarray]:
    return json.loads(connection.recv_bytes()), np.frombuffer(connection.recv_bytes(), np.complex64)
