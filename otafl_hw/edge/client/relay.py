"""Passes a controller's requests on to the client's node, and the node's replies back.

A hosted order carries a recipe in place of samples. Its samples are made or read here, and never cross the cable.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import zmq

from otafl_hw.edge.client.faults import fault_of
from otafl_hw.edge.client.service import NO_RUN, ClientService
from otafl_hw.edge.client.signals import Finish
from otafl_hw.edge.messages import EdgeError
from otafl_hw.edge.recipes import Recipe
from otafl_hw.hardware import wire
from phy.seams.air import MAX_QUEUED, Hosted

Finishes = Callable[[np.ndarray], list[Hosted]]
"""Makes the reports on an order's parts, from all that the node captured."""


class Relay:
    """Joins one of a controller's connections to one connection to the node."""

    def __init__(
        self, socket: zmq.Socket, service: ClientService, reply: Callable[[list[bytes]], None]
    ) -> None:
        """socket: to the node. reply: sends frames to the controller."""
        self.socket, self._service, self._reply = socket, service, reply
        self._hosted: dict[int, Finishes | list[bytes] | None] = {}
        """By the id of a hosted order: the function that finishes it, or its reply once that is made."""
        self._claim: tuple[int, str] | None = None
        """The id of a claim that awaits its reply, and the controller's name in it."""

    def to_node(self, frames: list[bytes]) -> None:
        """Pass a request on, with the samples filled in if it is a hosted order."""
        if wire.is_hosted(frames):
            try:
                frames = self._filled(frames)
            except Exception as error:
                return self._reply(_refusal(frames, error))
        else:
            self._follow_lease(frames)
            if self._hosted and (number := wire.id_of(frames)):  # ids that start again are another run's
                self._hosted = {earlier: each for earlier, each in self._hosted.items() if earlier < number}
        with suppress(zmq.Again):  # the controller repeats it
            if frames:
                self.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def from_node(self) -> None:
        """Pass the node's next reply on, with a report in place of a hosted order's capture."""
        frames = self.socket.recv_multipart()
        number = wire.id_of(frames)
        if self._claim and self._claim[0] == number:
            with suppress(wire.RadioError):  # the controller will report it
                if session := wire.decode(wire.Reply, frames)[0].session:
                    self._service.note_claim(self._claim[1], session)
                    self._claim = None
        if callable(finish := self._hosted.get(number)):
            try:
                reply, capture = wire.decode(wire.Reply, frames)
                frames = frames if reply.fault else wire.encode_hosted(reply, finish(capture))
            except Exception as error:
                frames = _refusal(frames, error)
            self._hosted[number] = frames
        elif finish:
            return
        self._reply(frames)

    def _follow_lease(self, frames: list[bytes]) -> None:
        """Note a claim, and end the run on its controller's release."""
        with suppress(wire.RadioError):  # the node will refuse it
            request = wire.decode(wire.Request, frames)[0]
            if isinstance(request.command, wire.Claim):
                self._claim = request.id, request.command.controller
            elif isinstance(request.command, wire.Release):
                self._service.note_release(request.session)

    def _filled(self, frames: list[bytes]) -> list[bytes]:
        """Turn an order with recipes into one with samples, for the node. A repeated order gives no frames."""
        request, recipes = wire.decode_hosted(wire.Request, frames)
        if not isinstance(order := request.command, wire.TimedOrder) or len(recipes) != len(order.parts):
            raise EdgeError("malformed", "only an order has recipes, one for each part")
        runs = [run for part in order.parts if (run := self._service.run_under(request.session, part.role))]
        if len(runs) < len(recipes):
            raise EdgeError("no_run", NO_RUN)
        if isinstance(known := self._hosted.get(request.id), list):
            self._reply(known)
        if known:
            return []
        made = [
            run.participant.transceiver.order(
                Recipe.model_validate_json(each.text), np.array(each.values), request.id
            )
            for run, each in zip(runs, recipes, strict=True)
        ]
        kept = [(number, each) for number, each in self._hosted.items() if number >= order.oldest]
        finish = partial(_reports, order, [finish for _, finish in made])
        self._hosted = dict(kept[-2 * MAX_QUEUED :]) | {request.id: finish}
        return wire.encode(request, *(samples for samples, _ in made if samples is not None))


def _reports(order: wire.TimedOrder, finishes: list[Finish], captured: np.ndarray) -> list[Hosted]:
    """Each part's report. A client has one antenna, so its capture has `count` samples."""
    captures = np.split(captured, np.cumsum([part.count for part in order.parts[:-1]], dtype=int))
    return [finish(capture) for finish, capture in zip(finishes, captures, strict=True)]


def _refusal(frames: list[bytes], error: Exception) -> list[bytes]:
    """The reply to a hosted order that the client could not carry out."""
    if isinstance(error, wire.RadioError):
        return wire.refusal(frames, error.fault)
    fault = fault_of(error, "its modem failed")
    kind: wire.FaultKind = "no_run" if fault.kind == "no_run" else "dropped"
    return wire.refusal(frames, wire.Fault(kind=kind, message=fault.message))
