"""The client's side of the command protocol: it joins one run at a time, and carries out that run's commands."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread

import zmq

from otafl_hw.edge import messages as m
from otafl_hw.edge.client.admission import admit
from otafl_hw.edge.client.faults import fault_of, log
from otafl_hw.edge.client.participant import Participant
from otafl_hw.edge.client.settings import ClientFile
from otafl_hw.edge.client.snapshots import Snapshots
from otafl_hw.hardware import wire
from otafl_hw.hardware.keys import key_pair, public_key
from otafl_hw.storage.tensors import Tensors
from phy.seams.air import MAX_QUEUED

NODE_WAIT_MS = 5000
NO_RUN = "its client was restarted, has left this run, or has joined another run"


@dataclass
class JoinedRun:
    """The run that a client takes part in, and who may command it."""

    participant: Participant
    connection: bytes
    """The connection that set the run up. Commands from any other are refused."""
    session: str
    """The token of the controller's lease on the node. Radio orders with a recipe are refused under any other."""
    reveals_errors: bool


class ClientService:
    """Answers a controller's commands, each in a thread of its own, so that the node's traffic goes on meanwhile.

    The run ends, and its vectors are dropped, when the node's lease is released or passes to another controller.
    """

    def __init__(self, file: ClientFile, context: zmq.Context) -> None:
        self._file, self._context = file, context
        self._node_keys = (
            (public_key(file.node_key), *key_pair(file.key)) if file.node_key and file.key else None
        )
        self._run: JoinedRun | None = None
        self._controller: str | None = None
        """The secret name under which the node was last claimed through this client."""
        self._latest: tuple[tuple[bytes, str], int, Future[list[bytes]]] | None = None
        """The latest command's connection and session, its id, and its reply."""

    def answer(self, sender: bytes, frames: list[bytes], reply: Callable[[list[bytes]], None]) -> None:
        """Start a command, or answer a poll for the latest one. `reply` may be called from another thread."""
        try:
            request, tensors = m.decode(m.CommandRequest, frames)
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
            return reply(m.encode(m.CommandReply(id=m.id_of(frames) or 0, fault=error.fault)))
        coming: Future[list[bytes]] = Future()
        coming.add_done_callback(lambda done: reply(done.result()))
        self._latest = (sender, request.session), request.id, coming
        Thread(target=lambda: coming.set_result(self._attempt(sender, request, tensors)), daemon=True).start()

    def to_node(self) -> zmq.Socket:
        """Open a new connection to this client's node."""
        socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.sndhwm, socket.ipv6 = 0, 2 * MAX_QUEUED, "[" in self._file.node
        if self._node_keys:
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = self._node_keys
        socket.connect(self._file.node)
        return socket

    def run_under(self, session: str) -> JoinedRun | None:
        """The run, if its controller holds the node under this session."""
        run = self._run
        return run if run and run.session == session else None

    def note_claim(self, controller: str, session: str) -> None:
        """Note that the node has granted a lease. A controller that claims it again, after a fault, keeps its run."""
        if controller != self._controller:
            self.close()
        self._controller = controller
        if run := self._run:
            run.session = session

    def close(self) -> None:
        """Leave the run, and drop its vectors. Its states stay on disk."""
        run, self._run = self._run, None
        if run:
            run.participant.transceiver.close()

    def _attempt(self, sender: bytes, request: m.CommandRequest, tensors: Tensors) -> list[bytes]:
        command, reveal = request.command, False
        try:
            if isinstance(command, m.Setup):
                return m.encode(
                    m.CommandReply(id=request.id, ready=self._set_up(sender, request.session, command))
                )
            if (run := self._run) is None or sender != run.connection:
                raise m.EdgeError("no_run", NO_RUN)
            run.session, reveal = request.session, run.reveals_errors  # it may have changed during the set-up
            done, tensors = run.participant.carry_out(request.id, command, tensors)
            return m.encode(m.CommandReply(id=request.id, done=done), tensors)
        except BaseException as error:  # a user's part may raise anything, and may call sys.exit
            return m.encode(
                m.CommandReply(id=request.id, fault=fault_of(error, f"`{command.op}` failed", reveal))
            )

    def _set_up(self, sender: bytes, session: str, setup: m.Setup) -> m.Ready:
        self._check_lease(session)
        self.close()
        admitted, folder = admit(self._file, setup), self._file.folder
        assert folder is not None
        # A trial, as by `otafl check`, leaves nothing on the host.
        if setup.history or admitted.config.record:
            Snapshots(folder / setup.run, setup).join(admitted.concealed_data)
        self._run = JoinedRun(Participant(admitted, setup, folder), sender, session, admitted.reveals_errors)
        log.info("run %s: client %d, with %d samples", setup.run, setup.index, admitted.ready.size)
        return admitted.ready

    def _check_lease(self, session: str) -> None:
        """Refuse a controller that does not hold the node's lease."""
        with self.to_node() as node:
            node.send_multipart(wire.encode(wire.Request(id=0, session=session, command=wire.Renew())))
            if not node.poll(NODE_WAIT_MS) or wire.decode(wire.Reply, node.recv_multipart())[0].fault:
                raise m.EdgeError("refused", "this controller holds no lease on its node")
