"""Runs a script in a process of its own, forked from one that has loaded torch and Sionna, which take seconds."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["sim_backend.seeding"])


def run(code, folder):
    """Returns its exit status."""
    process = FORKS.Process(target=_as_main, args=(code, folder))
    process.start()
    process.join()
    return process.exitcode


def _as_main(code, folder):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    Path("block.py").write_text(code, encoding="utf-8")
    runpy.run_path("block.py", run_name="__main__")
