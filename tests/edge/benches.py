import otafl_hw as ota
from otafl_hw.config.load import load_config
from tests.hardware.rig import Rig

PARTS = "tests.edge.parts:"
ALLOWED = [PARTS + name for name in ("toy", "cells", "normed", "frozen", "Feedback", "TwoStages")]
ALLOWED += [PARTS + name for name in ("Troubled", "Quoting", "Peeking")]
SMALL = {
    **{"network.clients": 2, "network.aps": 1, "data.name": PARTS + "toy", "model.name": "linear"},
    **{"training.rounds": 3, "training.local_steps": 2, "edge.enabled": True, "usrp.timeout_s": 30},
}


class Bench(Rig):
    """Two clients that outlive a run, as on real hosts."""

    def __init__(self, folder, **file):
        self.folder, self._runs = folder, 0
        file = {"parts": ALLOWED, "paths": [str(folder), str(folder / "frozen.pt")], "audit": True} | file
        files = {name: file | {"folder": str(folder / name)} for name in ("ue0", "ue1")}
        super().__init__(load_config("virtual-lab", SMALL), files, lease_s=600)

    def run(self, settings=None, out=None, **arguments):
        self._runs += 1
        out = out or self.folder / f"run-{self._runs}"
        return ota.run(load_config(self.config, settings or {}), out, report=False, **arguments)


def check_residuals(metrics, clients=2):
    """Each client found what it had left in the last round whose sum it was in."""
    due = dict.fromkeys(range(clients), 0.0)
    for record in metrics:
        for client in record["participants"]:
            assert abs(record[f"found{client}"] - due[client]) <= 1e-6 * due[client], (
                record["round"],
                client,
            )
            due[client] = record[f"left{client}"]
    assert all(due.values())
