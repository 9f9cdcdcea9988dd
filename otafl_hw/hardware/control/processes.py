"""The node and client processes that a controller starts on its own host."""

import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otafl_hw.hardware.settings import Device, LabSettings
from otafl_hw.storage.reading import write_yaml
from phy.errors import InputError, LinkError

WATCHDOG = "trap '' HUP; read _; kill -s KILL 0"
"""A shell script that kills the lab's process group once its input closes, which happens however the controller
ends. A frozen node could not end itself."""
CLIENT = "-client"
Files = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class Launch:
    """How to start one process: the content of its file, the module that runs it, and its Python environment."""

    file: dict[str, Any]
    module: tuple[str, ...]
    environment: Path | None = None


class Nodes:
    """Starts and stops nodes, and edge clients in front of them. Their files, sockets and logs are in `folder`.

    Only this user can enter that folder, so they need no keys.
    """

    def __init__(self, timeout_s: float) -> None:
        """timeout_s: the longest wait for a process to listen."""
        if not hasattr(socket, "AF_UNIX"):
            raise InputError(
                "virtual and `local://` nodes need Unix sockets, which Python lacks on Windows. Use WSL, or "
                "simulate the same radios with `backend: sionna-waveform`"
            )
        self._timeout_s, self._stack = timeout_s, ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="otafl-")))
        self.addresses: dict[str, str] = {}
        """Where the controller reaches each device."""
        self.launches: dict[str, Launch] = {}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        # In a group of their own, the nodes miss Ctrl-C, and the controller stops them in order.
        self._watchdog = self._stack.enter_context(
            subprocess.Popen(["/bin/sh", "-c", WATCHDOG], stdin=subprocess.PIPE, process_group=0)
        )

    def add(self, device: str, node: Launch, client: dict[str, Any] | None) -> None:
        """Write the file of a device's node, and of its edge client if it has one, whose name is `DEVICE-client`."""
        self._write(device, node)
        if client:
            launch = Launch(client | {"node": self.addresses[device]}, ("otafl_hw.edge.client",))
            self._write(device + CLIENT, launch)

    def _write(self, name: str, launch: Launch) -> None:
        self.launches[name] = launch
        address = self.addresses[name.removesuffix(CLIENT)] = f"ipc://{self.folder / name}"
        (self.folder / f"{name}.yaml").write_text(write_yaml(launch.file | {"listen": address}), "utf-8")

    def start_all(self) -> None:
        """Start every process, and wait until all listen."""
        for name in self.launches:
            self.start(name)
        for name in self.launches:
            self.await_listening(name)

    def start(self, name: str) -> None:
        """Start the process of a node, such as `ue0`, or of a client, such as `ue0-client`, and do not wait for it."""
        launch = self.launches[name]
        python = launch.environment / "bin" / "python" if launch.environment else sys.executable
        variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        if not launch.environment:  # it is to find the parts that this process finds
            variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        with (self.folder / f"{name}.err").open("ab") as errors:
            try:
                self.processes[name] = subprocess.Popen(
                    [python, "-m", *launch.module, self.folder / f"{name}.yaml"],
                    cwd=self.folder if "virtual" in launch.file else None,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    process_group=self._watchdog.pid,
                )
            except OSError as error:
                key = "usrp.virtual_environment" if "virtual" in launch.file else "usrp.nodes: environment"
                raise InputError(
                    f"{key}: cannot run {python}: {error.strerror}. docs/lab.md shows how to install it"
                ) from error

    def await_listening(self, name: str) -> None:
        """Wait until a started process listens, or raise with the last line of its error output."""
        output = self.processes[name].stdout
        assert output is not None
        if not (select.select([output], [], [], self._timeout_s)[0] and output.readline()):
            lines = (self.folder / f"{name}.err").read_text(errors="replace").splitlines()
            raise LinkError(f"the node {name} did not start: {lines[-1] if lines else 'no output'}")

    def stop(self, name: str) -> None:
        """Kill a process, since a frozen one obeys only SIGKILL. A node has closed its radio when its lease ended."""
        with self.processes.pop(name) as process:
            process.kill()

    def before_closing(self, callback: Callable[[], object]) -> None:
        """Have `close` call this once the processes have ended, while their folder is still there."""
        self._stack.callback(callback)

    def close(self) -> None:
        with self._stack:
            for name in list(self.processes):
                self.stop(name)


def local_nodes(settings: LabSettings, clients: Files) -> Nodes | None:
    """The nodes of the devices under `usrp.nodes`, not yet started, or None if the lab has none.

    clients: the files of the edge clients, by their devices' names.
    """
    devices = {name: device.local_node for name, device in settings.devices.items() if device.local_node}
    if not devices:
        return None
    if untyped := [line for name in devices for line in _untyped(settings, settings.devices[name])]:
        raise InputError("\n  ".join(["this lab's file is not filled in yet", *untyped]))
    nodes = Nodes(settings.usrp.setup_timeout_s)
    for name, entry in devices.items():
        node = settings.usrp.nodes[entry]
        file = node.model_dump(mode="json", exclude={"environment"})
        file["log"] = str(node.log or Path(f"{entry}.emissions.jsonl").absolute())
        nodes.add(name, Launch(file, ("otafl_hw", "node"), node.environment), clients.get(name))
    return nodes


def _untyped(settings: LabSettings, device: Device) -> Iterator[str]:
    """What the operator has still to type for a local device. A preset cannot know it."""
    key, node = f"usrp.nodes.{device.local_node}", settings.usrp.nodes[device.local_node or ""]
    if not (node.device or node.driver):
        yield f"{key}.device: type it as `uhd_find_devices` shows it, such as serial=31A2B3C"
    if not node.limits.bands_hz and any(role.tx_gain_db is not None for role in device.roles.values()):
        yield f"{key}.limits.bands_hz: type where you may transmit, as [[lowest, highest]] in Hz"
