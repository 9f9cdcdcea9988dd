"""The controller's connections to the edge clients: it sends commands to many at once, with a deadline."""

import itertools
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import zmq

from otafl_hw.edge import messages as m
from otafl_hw.edge.control.replies import MALFORMED
from otafl_hw.hardware.control.controller import Controller
from otafl_hw.storage.tensors import Tensors
from phy.seams.air import client_name

Replies = dict[int, tuple[m.CommandReply, Tensors]]
POLL_S = 0.5


class ClientHosts:
    """A command socket for each client, beside the one that `lab` has for its radio. Call `close` at the end."""

    def __init__(self, lab: Controller, clients: int) -> None:
        self._lab, self._ids = lab, itertools.count(1)
        self._peers = [lab.peers[client_name(client)] for client in range(clients)]
        with ExitStack() as stack:
            self._sockets = [
                stack.enter_context(peer.connect(largest=m.MAX_FRAME_BYTES)) for peer in self._peers
            ]
            self.close = stack.pop_all().close

    def ask(
        self, commands: Mapping[int, m.Command], tensors: Tensors, deadline_s: float
    ) -> tuple[int, Replies]:
        """Send each client its command, and wait for all the replies. All commands carry the same `tensors`.

        Returns the commands' id, and the replies in the order of `commands`. A client that is silent or misses the
        deadline gets the fault `absent`. A command is sent once, and then polled for, so none is carried out twice.
        """
        number, end = next(self._ids), time.monotonic() + deadline_s
        payload, unsent = m.pack(tensors), {}
        for client, command in commands.items():
            unsent[client] = [*m.encode(self._request(client, number, command))[:2], payload]
        sent = sum(self._peers[client].count(frames) for client, frames in unsent.items())
        replies: Replies = {}
        received, polled = 0, time.monotonic()
        while waiting := {self._sockets[client]: client for client in commands if client not in replies}:
            if time_to_poll := time.monotonic() > polled + POLL_S:
                polled = time.monotonic()
            for socket, client in waiting.items():
                if client in unsent or time_to_poll:
                    with suppress(zmq.Again):
                        frames = unsent.get(client) or m.encode(self._request(client, number, m.Poll()))
                        socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
                        unsent.pop(client, None)
            for socket in zmq.select(list(waiting), [], [], 0.01 if unsent else 0.1)[0]:
                if reply := _read(frames := socket.recv_multipart(), number):
                    replies[waiting[socket]] = reply
                    received += self._peers[waiting[socket]].count(frames)
            for socket, client in waiting.items():
                why = None if client in replies else self._given_up(client, end, deadline_s)
                if why and not socket.poll(0):
                    absent = m.ClientFault(kind="absent", message=why)
                    replies[client] = m.CommandReply(id=number, fault=absent), {}
        self._lab.spend_round_trip(sent + received)
        return number, {client: replies[client] for client in commands}

    def _request(self, client: int, number: int, command: m.Command) -> m.CommandRequest:
        return m.CommandRequest(
            id=number, session=self._peers[client].session, client=client, command=command
        )

    def _given_up(self, client: int, end: float, deadline_s: float) -> str | None:
        """Why to stop waiting for a client, or None. Lease renewals pass through it, and show that it is alive."""
        peer = self._peers[client]
        if time.monotonic() - peer.heard_at > self._lab.settings.usrp.timeout_s:
            return f"no answer at {peer.address}: are `otafl client` and its node running there?"
        return f"it missed the deadline of {deadline_s:g} s" if time.monotonic() > end else None


def _read(frames: list[bytes], number: int) -> tuple[m.CommandReply, Tensors] | None:
    """Decode a reply to command `number`. A malformed one becomes a fault; one to an earlier command gives None."""
    try:
        if len(frames) == 2:
            raise m.EdgeError("refused", "a node answers at its address: put `otafl client` in front of it")
        return m.decode(m.CommandReply, frames) if m.id_of(frames) in (number, None) else None
    except m.EdgeError as error:
        words = f"{MALFORMED}: {error}" if error.fault.kind == "malformed" else str(error)
        return m.CommandReply(id=number, fault=m.EdgeError(error.fault.kind, words).fault), {}
