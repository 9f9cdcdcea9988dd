"""A module's functions, run in a process of their own, for libraries that can crash the one they are in.

Run as a script, this file is that process. It imports nothing of the project, and nor may the module.
"""

import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

_CHILDREN: "weakref.WeakValueDictionary[tuple[Path, int], Child]" = weakref.WeakValueDictionary()


class Crash(RuntimeError):
    """The process ended without an answer. The message is the last line that it wrote, or the time limit."""


class Child:
    """Calls a module's functions in a child process, which starts at the first call and ends with this object."""

    def __init__(self, module: Path) -> None:
        self._module, self._lock = module, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def of(cls, module: Path) -> "Child":
        """Get the child process for a module. Callers share one for as long as any of them holds it."""
        return _CHILDREN.setdefault((module, os.getpid()), cls(module))

    def call(self, function: str, *arguments: Any, limit_s: float = threading.TIMEOUT_MAX) -> Any:
        """Call a function in the child. Its exceptions come back as `ValueError`, and a crash or timeout as `Crash`."""
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            began, timer = time.monotonic(), threading.Timer(limit_s, process.kill)
            timer.start()
            try:
                pickle.dump((function, arguments), process.stdin)
                process.stdin.flush()
                failure, result = pickle.load(process.stdout)
            except BaseException as error:
                self._log.seek(0)
                said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                if time.monotonic() - began >= limit_s:
                    said = f"no answer in {limit_s:.0f} s"
                self._process = None
                self._end()
                if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise Crash(said[:300] or f"status {process.returncode}") from None
                raise
            finally:
                timer.cancel()
        if failure:
            raise ValueError(failure)
        return result

    def _start(self) -> "subprocess.Popen[bytes]":
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            command, pipe = [sys.executable, "-P", __file__, str(self._module)], subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
            stack.enter_context(suppress(BrokenPipeError))
            stack.enter_context(process)
            stack.callback(process.kill)
            self._end = weakref.finalize(self, stack.pop_all().close)
        return process


def _serve(module: str) -> None:
    """The child's main loop: answer pickled calls from the standard input."""
    # Ctrl-C is for the parent, which may go on, as a notebook does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries log to the standard output
    functions = runpy.run_path(module)
    reply: tuple[str | None, Any]
    while True:  # until the parent's end closes the pipe
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, functions[name](*arguments)
        except Exception as error:  # a library may refuse a file in any way that it likes
            reply = str(error) or type(error).__name__, None
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
