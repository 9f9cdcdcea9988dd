"""What Windows lacks is taken away, in the study's process and in its workers. That is no test on Windows."""

import os
import subprocess
import sys
from pathlib import Path

import otafl_hw as ota
from otafl_hw.storage.reading import write_yaml
from tests.runs.parts import TINY

WITHOUT_POSIX = """
import os, signal, socket, sys, types
from multiprocessing import resource_tracker

LACKING = {
    signal: "pthread_sigmask pthread_kill SIG_BLOCK SIG_UNBLOCK SIG_SETMASK SIGKILL SIGHUP SIGALRM alarm",
    os: "fork killpg setsid getuid getpgid sched_getaffinity sysconf uname fchmod O_DIRECTORY O_NONBLOCK",
    socket: "AF_UNIX",
    resource_tracker: "ensure_running",
}


class Lacking(types.ModuleType):
    def __getattribute__(self, name):  # Python and the libraries know that they are on Linux, and keep them
        asker = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if asker in ("otafl_hw", "phy", "fl", "sim_backend") and name in LACKING[self].split():
            raise AttributeError(name)
        return super().__getattribute__(name)


for module in LACKING:
    module.__class__ = Lacking
"""


def otafl(folder, *arguments):
    (folder / "sitecustomize.py").write_text(WITHOUT_POSIX)
    paths = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
    command = [sys.executable, "-m", "otafl_hw", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )


def test_a_study_trains_on_a_worker(tmp_path):
    (tmp_path / "study.yaml").write_text(write_yaml({"set": TINY | {"training.rounds": 2}}))
    ended = otafl(tmp_path, "sweep", "study.yaml", "--out", "out")
    assert ended.returncode == 0, ended.stderr
    assert ota.load_results(tmp_path / "out").runs.status.tolist() == ["finished"]


def test_virtual_radios_are_refused_with_the_cause(tmp_path):
    ended = otafl(tmp_path, "link", "virtual-lab")
    assert ended.returncode == 2 and "Unix sockets" in ended.stderr
