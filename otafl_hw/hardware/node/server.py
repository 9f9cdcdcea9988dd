"""The main loop of `otafl node`."""

import logging
import signal
import sys
from contextlib import ExitStack
from functools import partial

import zmq

from otafl_hw.hardware.listening import Outbox, listen
from otafl_hw.hardware.node.devices import Libraries
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.service import NodeService
from otafl_hw.hardware.node_file import NodeFile
from phy.errors import InputError

SWITCH_S = 2e-4
"""How long one thread may keep the others waiting. Python's default of 5 ms is a radio's whole turnaround."""


def become_a_service() -> None:
    """Set this process up as a service: logging, a clean exit on SIGTERM, and quick switches between threads."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sys.setswitchinterval(SWITCH_S)


def serve(file: NodeFile, libraries: Libraries) -> None:
    """Run a node until Ctrl-C or SIGTERM."""
    become_a_service()
    with ExitStack() as stack:
        router, outbox, poller = listen(file, stack), Outbox(stack), zmq.Poller()
        for source in (router, outbox.wakeup):
            poller.register(source, zmq.POLLIN)
        assert file.log is not None
        try:
            emissions = stack.enter_context(file.log.open("a", encoding="utf-8"))
        except OSError as error:
            raise InputError(f"cannot write the node's `log`, {file.log}: {error.strerror}") from error
        service = NodeService(file, Guard(file.limits, emissions), libraries)
        stack.callback(service.release, "the node stopped")
        print(f"listening on {file.listen}", flush=True)
        while True:
            service.watch_radio()
            left_s = service.watch_lease()
            if router in dict(poller.poll(1000 if left_s is None else int(1000 * left_s) + 1)):
                sender, *frames = router.recv_multipart()
                service.answer(frames, partial(outbox.put, sender))
            outbox.flush(router)
