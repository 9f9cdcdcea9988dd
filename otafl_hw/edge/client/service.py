"""The client's side of the command protocol: it joins one run at a time, and carries out that run's commands."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Lock, Thread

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
from phy.seams.air import MAX_QUEUED, client_name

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

    It serves all the clients of its device. They take turns, since they share torch's random generator.
    The run ends, and its vectors are dropped, when the node's lease is released or passes to another controller.
    """

    def __init__(self, file: ClientFile, context: zmq.Context) -> None:
        self._file, self._context = file, context
        self._node_keys = (
            (public_key(file.node_key), *key_pair(file.key)) if file.node_key and file.key else None
        )
        self._runs: dict[str, JoinedRun] = {}
        """By the client's name."""
        self._working = Lock()
        self._controller: str | None = None
        """The secret name under which the node was last claimed through this client."""
        self._latest: dict[int, tuple[tuple[bytes, str], int, Future[list[bytes]]]] = {}
        """For each client, the latest command's connection and session, its id, and its reply."""

    def answer(self, sender: bytes, frames: list[bytes], reply: Callable[[list[bytes]], None]) -> None:
        """Start a command, or answer a poll for the latest one. `reply` may be called from another thread."""
        try:
            request, tensors = m.decode(m.CommandRequest, frames)
            latest = self._latest.get(request.client)
            if latest and latest[0] == (sender, request.session) and request.id <= latest[1]:
                if request.id == latest[1] and latest[2].done():  # none is carried out twice
                    reply(latest[2].result())
                return
            if isinstance(request.command, m.Poll):
                raise m.EdgeError("lost", "its client was restarted, or its connection broke")
            if latest and not latest[2].done():
                raise m.EdgeError("busy", "its client is still at work on an earlier command")
        except m.EdgeError as error:
            return reply(m.encode(m.CommandReply(id=m.id_of(frames) or 0, fault=error.fault)))
        coming: Future[list[bytes]] = Future()
        coming.add_done_callback(lambda done: reply(done.result()))
        self._latest[request.client] = (sender, request.session), request.id, coming
        Thread(target=lambda: coming.set_result(self._attempt(sender, request, tensors)), daemon=True).start()

    def to_node(self) -> zmq.Socket:
        """Open a new connection to this client's node."""
        socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.sndhwm, socket.ipv6 = 0, 2 * MAX_QUEUED, "[" in self._file.node
        if self._node_keys:
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = self._node_keys
        socket.connect(self._file.node)
        return socket

    def run_under(self, session: str, name: str) -> JoinedRun | None:
        """The run of the client `name`, if its controller holds the node under this session."""
        run = self._runs.get(name)
        return run if run and run.session == session else None

    def note_claim(self, controller: str, session: str) -> None:
        """Note that the node has granted a lease. A controller that claims it again, after a fault, keeps its run."""
        if controller != self._controller:
            self.close()
        self._controller = controller
        for run in list(self._runs.values()):
            run.session = session

    def note_release(self, session: str) -> None:
        """Leave the run of a controller that has given up its lease."""
        if any(run.session == session for run in list(self._runs.values())):
            self.close()

    def close(self) -> None:
        """Leave the run, and drop its vectors. Its states stay on disk."""
        for name in list(self._runs):
            self._leave(name)

    def _leave(self, name: str) -> None:
        if run := self._runs.pop(name, None):
            run.participant.transceiver.close()

    def _attempt(self, sender: bytes, request: m.CommandRequest, tensors: Tensors) -> list[bytes]:
        """Carry out a command once no other is running, and return its reply, which may be a fault."""
        with self._working:
            return self._carry_out(sender, request, tensors)

    def _carry_out(self, sender: bytes, request: m.CommandRequest, tensors: Tensors) -> list[bytes]:
        command, reveal = request.command, False
        try:
            if isinstance(command, m.Setup):
                if command.index != request.client:
                    raise m.EdgeError("malformed", "its `index` is not the header's `client`")
                ready = self._set_up(sender, request.session, command)
                return m.encode(m.CommandReply(id=request.id, ready=ready))
            if (run := self._runs.get(client_name(request.client))) is None or sender != run.connection:
                raise m.EdgeError("no_run", NO_RUN)
            run.session, reveal = request.session, run.reveals_errors  # it may have changed during the set-up
            done, tensors = run.participant.carry_out(request.id, command, tensors)
            return m.encode(m.CommandReply(id=request.id, done=done), tensors)
        except BaseException as error:  # a user's part may raise anything, and may call sys.exit
            fault = fault_of(error, f"`{command.op}` failed", reveal)
            return m.encode(m.CommandReply(id=request.id, fault=fault))

    def _set_up(self, sender: bytes, session: str, setup: m.Setup) -> m.Ready:
        self._check_lease(session)
        self._leave(name := client_name(setup.index))
        admitted, folder = admit(self._file_of(name), setup), self._file.folder
        assert folder is not None
        # A trial, as by `otafl check`, leaves nothing on the host.
        if setup.history or admitted.config.record:
            Snapshots(folder / setup.run, setup).join(admitted.concealed_data)
        self._runs[name] = JoinedRun(
            Participant(admitted, setup, folder), sender, session, admitted.reveals_errors
        )
        log.info("run %s: client %d, with %d samples", setup.run, setup.index, admitted.ready.size)
        return admitted.ready

    def _file_of(self, name: str) -> ClientFile:
        """The client file with this client's data. Two clients may not train on one set of the host's own."""
        file = self._file
        if name in file.data_of:
            return file.model_copy(update={"data": file.data_of[name]})
        if file.data.name and (others := self._runs.keys() - file.data_of.keys()):
            advice = "give each its own under `data_of` in the client's file"
            raise m.EdgeError(
                "refused", f"{min(others)} is on the same host, and trains on its `data`: {advice}"
            )
        return file

    def _check_lease(self, session: str) -> None:
        """Refuse a controller that does not hold the node's lease."""
        with self.to_node() as node:
            node.send_multipart(wire.encode(wire.Request(id=0, session=session, command=wire.Renew())))
            if not node.poll(NODE_WAIT_MS) or wire.decode(wire.Reply, node.recv_multipart())[0].fault:
                raise m.EdgeError("refused", "this controller holds no lease on its node")
