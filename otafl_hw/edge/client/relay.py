"""A controller's way to the node. The samples of a hosted order are made and read here, and go no further."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import zmq

from otafl_hw.edge.client.service import Service, fault_of
from otafl_hw.edge.client.signals import Finish
from otafl_hw.edge.messages import EdgeError
from otafl_hw.edge.recipes import Recipe
from otafl_hw.hardware import wire
from phy.seams.air import MAX_QUEUED


class Relay:
    """One for each of the controller's sockets."""

    def __init__(self, socket: zmq.Socket, service: Service, reply: Callable[[list[bytes]], None]) -> None:
        self.socket, self._service, self._reply = socket, service, reply
        self._hosted: dict[int, Finish | list[bytes] | None] = {}
        """By id: how to finish an order, or its reply once that is made."""

    def to_node(self, frames: list[bytes]) -> None:
        if len(frames) == 3:
            try:
                frames = self._filled(frames)
            except Exception as error:
                return self._reply(wire.refusal(frames, _spoiled(error)))
        elif self._hosted and (number := wire.id_of(frames)):  # ids that start again are another run's
            self._hosted = {earlier: each for earlier, each in self._hosted.items() if earlier < number}
        with suppress(zmq.Again):  # the controller repeats it
            if frames:
                self.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def from_node(self) -> None:
        frames = self.socket.recv_multipart()
        if callable(finish := self._hosted.get(number := wire.id_of(frames))):
            try:
                reply, capture = wire.decode(wire.Reply, frames)
                frames = frames if reply.fault else wire.encode_hosted(reply, finish(capture))
            except Exception as error:
                frames = wire.refusal(frames, _spoiled(error))
            self._hosted[number] = frames
        elif finish:
            return
        self._reply(frames)

    def _filled(self, frames: list[bytes]) -> list[bytes]:
        """The plain order for the node; none for a repeat that has been answered."""
        request, values = wire.decode(wire.Request, frames[:2])
        if not isinstance(order := request.command, wire.TimedOrder):
            raise EdgeError("malformed", "only an order has a recipe")
        if isinstance(known := self._hosted.get(request.id), list):
            self._reply(known)
        if known:
            return []
        if self._service.participant is None:
            raise EdgeError("no_run", "its client was restarted")
        recipe = Recipe.model_validate_json(frames[2])
        samples, finish = self._service.participant.transceiver.order(recipe, np.array(values), request.id)
        kept = [(number, each) for number, each in self._hosted.items() if number >= order.oldest]
        self._hosted = dict(kept[-2 * MAX_QUEUED :]) | {request.id: finish}
        return wire.encode(request, samples)


def _spoiled(error: Exception) -> wire.Fault:
    return wire.Fault(kind="dropped", message=fault_of(error).message)
