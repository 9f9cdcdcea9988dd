"""The node and client processes of a virtual lab."""

import os
import select
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otafl_hw.hardware.settings import LabSettings
from otafl_hw.storage.reading import write_yaml
from otafl_hw.virtual_lab.board import MODELS
from phy.errors import InputError, LinkError

WATCHDOG = "trap '' HUP; read _; kill -s KILL 0"
"""A shell script that kills the lab's process group once its input closes, which happens however the controller
ends. A frozen node could not end itself."""
CLIENT = "-client"
Files = Mapping[str, dict[str, Any]]


class Nodes:
    """Starts and stops a virtual lab's nodes and edge clients. Their files, sockets and logs are in `folder`."""

    def __init__(self, settings: LabSettings, folder: Path, clients: Files) -> None:
        """clients: the files of the edge clients, by their radios' names. Each is started as `NAME-client`."""
        self.folder, self.air = folder, folder / "air"
        self.addresses = {name: f"ipc://{folder / name}" for name in settings.roles}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._usrp = settings.usrp
        carrier_hz, rate_hz = settings.carrier_hz, settings.sample_rate_hz
        limits = {
            "bands_hz": [[max(carrier_hz - rate_hz, 1), carrier_hz + rate_hz]],
            "max_tx_gain_db": MODELS[self._usrp.virtual_model].nominal_gain_db["tx"] + 20,
            "max_burst_s": 1,
            "lease_s": 60,  # It runs in the host's time, which a busy host stretches.
        }
        for name, address in self.addresses.items():
            virtual = {
                "air": str(self.air),
                "name": name,
                "bindings": self._usrp.virtual_environment is not None,
            }
            file: dict[str, Any] = {"listen": address, "limits": limits, "virtual": virtual}
            (folder / f"{name}.yaml").write_text(write_yaml(file), encoding="utf-8")
        for name, client in clients.items():
            sockets = {"listen": f"ipc://{folder / name}{CLIENT}", "node": self.addresses[name]}
            (folder / f"{name}{CLIENT}.yaml").write_text(write_yaml(client | sockets), encoding="utf-8")
            self.addresses[name] = sockets["listen"]
        self.names = [*settings.roles, *(name + CLIENT for name in clients)]
        # In a group of their own, the nodes miss Ctrl-C, and the controller stops them in order.
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", WATCHDOG], stdin=subprocess.PIPE, process_group=0)

    def start(self, name: str) -> None:
        """Start the process of a node, such as `ue0`, or of a client, such as `ue0-client`, and do not wait for it."""
        environment = self._usrp.virtual_environment
        python = environment / "bin" / "python" if environment else sys.executable
        module, folder = "otafl_hw.virtual_lab", self.folder
        variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        if name.endswith(CLIENT):  # it is to find the parts that this process finds
            python, module, folder = sys.executable, "otafl_hw.edge.client", Path.cwd()
            variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        with (self.folder / f"{name}.err").open("ab") as errors:
            try:
                self.processes[name] = subprocess.Popen(
                    [python, "-m", module, self.folder / f"{name}.yaml"],
                    cwd=folder,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    process_group=self._watchdog.pid,
                )
            except OSError as error:
                raise InputError(
                    f"usrp.virtual_environment: cannot run {python}: {error.strerror}"
                ) from error

    def await_listening(self, name: str) -> None:
        """Wait until a started process listens, or raise with the last line of its error output."""
        output = self.processes[name].stdout
        assert output is not None
        if not (select.select([output], [], [], self._usrp.setup_timeout_s)[0] and output.readline()):
            lines = (self.folder / f"{name}.err").read_text(errors="replace").splitlines()
            raise LinkError(f"the virtual node {name} did not start: {lines[-1] if lines else 'no output'}")

    def stop(self, name: str) -> None:
        """Kill a process. A virtual radio needs no clean-up, and a frozen process obeys only SIGKILL."""
        with self.processes.pop(name) as process:
            process.kill()

    def close(self) -> None:
        with self._watchdog:
            for name in list(self.processes):
                self.stop(name)
