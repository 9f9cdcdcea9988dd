"""A client's answers to commands. They run in a thread of their own, so that the node's traffic goes on."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread

import zmq

from fl.errors import Diverged, TaskError, cause
from otafl_hw.edge import messages as m
from otafl_hw.edge.client.admission import UNTRAINABLE, admit
from otafl_hw.edge.client.participant import Participant
from otafl_hw.edge.client.settings import ClientFile
from otafl_hw.hardware import wire
from otafl_hw.storage.tensors import Tensors
from phy.errors import InputError, LinkError
from phy.seams.air import MAX_QUEUED

log = logging.getLogger("otafl.client")
NODE_WAIT_MS = 5000


class Service:
    def __init__(self, file: ClientFile, context: zmq.Context) -> None:
        self._file, self._context = file, context
        self.participant: Participant | None = None
        self._latest: tuple[tuple[bytes, str], int, Future[list[bytes]]] | None = None
        """Whose request it was, its id, and its reply."""
        self._owner: bytes | None = None

    def answer(self, sender: bytes, frames: list[bytes], reply: Callable[[list[bytes]], None]) -> None:
        try:
            request, tensors = m.decode(m.Request, frames)
            if (
                self._latest
                and self._latest[0] == (sender, request.session)
                and request.id <= self._latest[1]
            ):
                if request.id == self._latest[1] and self._latest[2].done():  # none is carried out twice
                    reply(self._latest[2].result())
                return
            if isinstance(request.command, m.Poll):
                raise m.EdgeError("lost", "its client was restarted, or its connection broke")
            if self._latest and not self._latest[2].done():
                raise m.EdgeError("busy", "its client is still at work on an earlier command")
        except m.EdgeError as error:
            return reply(m.encode(m.Reply(id=m.id_of(frames) or 0, fault=error.fault)))
        coming: Future[list[bytes]] = Future()
        coming.add_done_callback(lambda done: reply(done.result()))
        self._latest = (sender, request.session), request.id, coming
        Thread(target=lambda: coming.set_result(self._attempt(sender, request, tensors)), daemon=True).start()

    def to_node(self) -> zmq.Socket:
        socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.sndhwm, socket.ipv6 = 0, 2 * MAX_QUEUED, "[" in self._file.node
        socket.connect(self._file.node)
        return socket

    def _attempt(self, sender: bytes, request: m.Request, tensors: Tensors) -> list[bytes]:
        try:
            if isinstance(request.command, m.Setup):
                return m.encode(m.Reply(id=request.id, ready=self._set_up(sender, request, request.command)))
            if self.participant is None or sender != self._owner:
                raise m.EdgeError("no_run", "its client was restarted, or has joined another run")
            done, tensors = self.participant.carry_out(request.id, request.command, tensors)
            return m.encode(m.Reply(id=request.id, done=done), tensors)
        except BaseException as error:  # a user's part may raise anything, and may call sys.exit
            fault = fault_of(error)
            if self._file.data.name and isinstance(request.command, m.Train) and fault.kind == "refused":
                fault = m.Fault(kind="refused", message=UNTRAINABLE)
            return m.encode(m.Reply(id=request.id, fault=fault))

    def _set_up(self, sender: bytes, request: m.Request, setup: m.Setup) -> m.Ready:
        self._check_lease(request.session)
        self.close()
        admitted = admit(self._file, setup)
        assert self._file.folder is not None
        self.participant, self._owner = Participant(admitted, setup, self._file.folder), sender
        log.info("run %s: client %d, with %d samples", setup.run, setup.index, admitted.ready.size)
        return admitted.ready

    def _check_lease(self, session: str) -> None:
        """Whoever holds the node holds the client."""
        with self.to_node() as node:
            node.send_multipart(wire.encode(wire.Request(id=0, session=session, command=wire.Renew())))
            if not node.poll(NODE_WAIT_MS) or wire.decode(wire.Reply, node.recv_multipart())[0].fault:
                raise m.EdgeError("refused", "this controller holds no lease on its node")

    def close(self) -> None:
        participant, self.participant = self.participant, None
        if participant:
            participant.transceiver.close()


def fault_of(error: BaseException) -> m.Fault:
    if isinstance(error, m.EdgeError):
        return error.fault
    if isinstance(error, Diverged | TaskError | InputError | LinkError):
        log.warning("%s", error)
        return m.EdgeError("diverged" if isinstance(error, Diverged) else "refused", str(error)).fault
    log.error("a command failed", exc_info=error)
    return m.EdgeError("refused", cause(error) if isinstance(error, Exception) else repr(error)).fault
