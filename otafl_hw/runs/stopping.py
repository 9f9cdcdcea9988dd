"""Signal handling, so that Ctrl-C and SIGTERM stop a run cleanly. Light to import."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

CAN_BLOCK_SIGNALS = hasattr(signal, "pthread_sigmask")
"""Whether this system can block signals. Windows cannot."""


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM, which Slurm sends, raise KeyboardInterrupt. A handler of the caller's own is left in place."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # `timeout` sends two, and the clean-up must finish
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C and SIGTERM until the block ends. Threads and processes started inside it have both blocked."""
    stops = (signal.SIGINT, signal.SIGTERM)
    arrived: list[int] = []
    with ExitStack() as stack:
        stack.callback(lambda: signal.raise_signal(arrived[0]) if arrived else None)
        for each in stops if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, each, signal.signal(each, lambda got, _: arrived.append(got)))
        if CAN_BLOCK_SIGNALS:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield
