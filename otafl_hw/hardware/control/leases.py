"""Keeps the leases alive while the controller trains, and notices which nodes answer."""

import time
from collections.abc import Iterable
from contextlib import suppress
from threading import Event, Thread

import zmq

from otafl_hw.hardware import wire
from otafl_hw.hardware.control.peer import Peer

PERIOD_S = 0.25


class LeaseKeeper:
    """It has sockets of its own. A node without a lease answers with a fault, which also shows life."""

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
            due = time.monotonic() + PERIOD_S
            while (left_s := due - time.monotonic()) > 0 and not self._stop.is_set():
                for socket in zmq.select(list(self._peers), [], [], min(left_s, 0.05))[0]:
                    socket.recv_multipart()
                    self._peers[socket].heard_at = time.monotonic()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        for socket in self._peers:
            socket.close()
