"""The main loop of `otafl client`. One socket takes both its own commands and the requests for its node."""

from contextlib import ExitStack
from functools import partial
from typing import TextIO

import zmq

from otafl_hw.edge import messages
from otafl_hw.edge.client.faults import log
from otafl_hw.edge.client.relay import Relay
from otafl_hw.edge.client.service import ClientService
from otafl_hw.edge.client.settings import ClientFile
from otafl_hw.hardware.listening import Outbox, listen
from otafl_hw.hardware.node.server import become_a_service

MAX_RELAYS = 16
"""The most connections to the node. Beyond it, the one that was used least recently is closed."""


def serve(file: ClientFile, output: TextIO | None = None) -> None:
    """Run a client until Ctrl-C or SIGTERM. output: where it announces that it listens; stdout by default."""
    become_a_service()
    with ExitStack() as stack:
        router, outbox = listen(file, stack, messages.MAX_FRAME_BYTES), Outbox(stack)
        service = ClientService(file, router.context)
        stack.callback(service.close)
        relays: dict[bytes, Relay] = {}  # by the controller's connection, least recently used first
        if file.key and not file.node_key and file.node.startswith("tcp://"):
            log.warning(
                "any user of this host can claim the node at %s: give it keys, and set `node_key`", file.node
            )
        print(f"listening on {file.listen}, for the node at {file.node}", file=output, flush=True)
        while True:
            sockets = [router, outbox.wakeup, *(relay.socket for relay in relays.values())]
            ready = zmq.select(sockets, [], [])[0]
            for relay in relays.values():
                if relay.socket in ready:
                    relay.from_node()
            if router in ready:
                sender, *frames = router.recv_multipart()
                reply = partial(outbox.put, sender)
                if frames[0] == messages.TAG:
                    service.answer(sender, frames, reply)
                else:
                    if sender not in relays:
                        relays[sender] = Relay(service.to_node(), service, reply)
                    relay = relays[sender] = relays.pop(sender)  # moves it to the end
                    relay.to_node(frames)
            if len(relays) > MAX_RELAYS:
                relays.pop(next(iter(relays))).socket.close()
            outbox.flush(router)
