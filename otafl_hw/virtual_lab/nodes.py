"""The node processes of a virtual lab."""

import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otafl_hw.hardware.settings import antennas_of
from otafl_hw.storage.reading import write_yaml
from otafl_hw.virtual_lab.models import MODELS
from phy.errors import InputError, LinkError

if TYPE_CHECKING:
    from otafl_hw.config.schema import Config


class Nodes:
    """Each has its node file, socket, emission log and error output in `folder`."""

    def __init__(self, config: "Config", folder: Path, **own_limits: float) -> None:
        self.folder, self.air = folder, folder / "air"
        self.addresses = {name: f"ipc://{folder / name}" for name in antennas_of(config)}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._usrp = config.usrp
        carrier_hz, rate_hz = config.ofdm.carrier_hz, config.ofdm.sample_rate_hz
        limits = {
            "bands_hz": [[max(carrier_hz - rate_hz, 1), carrier_hz + rate_hz]],
            "max_tx_gain_db": MODELS[self._usrp.virtual_model].nominal_gain_db["tx"] + 20,
            "max_burst_s": 10,
            "max_duty_cycle": 1,
            "duty_window_s": 60,
            "max_ahead_s": 12,
            "lease_s": 60,
        } | own_limits
        for name, address in self.addresses.items():
            virtual = {
                "air": str(self.air),
                "name": name,
                "bindings": self._usrp.virtual_environment is not None,
            }
            file: dict[str, Any] = {"listen": address, "limits": limits, "virtual": virtual}
            (folder / f"{name}.yaml").write_text(write_yaml(file), encoding="utf-8")

    def start(self, name: str) -> None:
        environment = self._usrp.virtual_environment
        python = environment / "bin" / "python" if environment else sys.executable
        with (self.folder / f"{name}.err").open("ab") as errors:
            try:
                self.processes[name] = subprocess.Popen(
                    [python, "-m", "otafl_hw.hardware.node", f"{name}.yaml"],
                    cwd=self.folder,
                    env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,  # Ctrl-C is for the controller, which then stops them in order.
                )
            except OSError as error:
                raise InputError(
                    f"usrp.virtual_environment: cannot run {python}: {error.strerror}"
                ) from error

    def await_listening(self, name: str) -> None:
        output = self.processes[name].stdout
        assert output is not None
        if not (select.select([output], [], [], self._usrp.setup_timeout_s)[0] and output.readline()):
            lines = (self.folder / f"{name}.err").read_text(errors="replace").splitlines()
            raise LinkError(f"the virtual node {name} did not start: {lines[-1] if lines else 'no output'}")

    def stop(self, name: str) -> None:
        """A virtual radio has nothing to put in order, and a frozen process obeys only this signal."""
        with self.processes.pop(name) as process:
            process.kill()

    def log(self, name: str) -> list[dict[str, Any]]:
        """The node's emission log."""
        lines = (self.folder / f"{name}.emissions.jsonl").read_text(encoding="utf-8").split("\n")
        return [json.loads(line) for line in lines[:-1]]

    def close(self) -> None:
        for name in list(self.processes):
            self.stop(name)
