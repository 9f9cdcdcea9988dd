"""A user's project folder, with a module that imports another, a data file and a network file."""

import sys
from pathlib import Path

import numpy as np

MODULES = {
    "layers": "from torch import nn\n\nActivation = nn.ReLU\n",
    "mine": """
import numpy as np
from torch import nn
import otafl_hw as ota
from layers import Activation

def model(**options):
    return nn.Sequential(nn.Linear(4, 5), Activation(), nn.Linear(5, 3))

def pretrained():
    net = model()
    net[0].weight.data[:] = net[0].weight.new_tensor(np.load("first.npy"))
    return net

def data(path):
    inputs, targets = np.load(path) + np.load("offset.npy"), np.arange(60) % 3
    return (inputs[12:], targets[12:]), (inputs[:12], targets[:12])

class Logging(ota.Scheduler):
    def __init__(self, log):
        self.log = log

    def select(self, round, trained, updates):
        with open(self.log, "a") as file:
            file.write(str(round.number))
        return trained
""",
}
CONFIG = """
data: {name: "mine:data", options: {path: inputs.npy}}
model: {name: "mine:model"}
training: {rounds: 1, local_steps: 1}
network: {file: network.npz}
"""
CHANGES = {
    "model": "module mine: changed",
    "import": "module layers: changed",
    "option": "content of data.options.path: changed",
    "unnamed": "training inputs: changed",
    "network": "content of network.file: changed",
}


def entered(tmp_path, monkeypatch):
    """Make the project's folder and work in it. A fixture uses it with `yield from`."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in MODULES.items():
        Path(f"{name}.py").write_text(text)
    Path("mine.yaml").write_text(CONFIG)
    np.save("inputs.npy", np.random.default_rng(0).normal(size=(60, 4)))
    np.save("offset.npy", 0)
    _save_network(1e-7)
    yield
    restart()


def restart():
    for name in (*MODULES, "down"):
        sys.modules.pop(name, None)


def move(monkeypatch):
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    restart()


def change(what):
    """Edit one of the project's inputs, a key of CHANGES. Returns the words in which a refusal names the edit."""
    if what in ("model", "import"):
        path = Path("mine.py" if what == "model" else "layers.py")
        path.write_text(path.read_text().replace("Activation()", "nn.Tanh()").replace("ReLU", "GELU"))
    elif what == "option":
        np.save("inputs.npy", 2 * np.load("inputs.npy"))
    elif what == "unnamed":
        np.save("offset.npy", 1)
    else:
        _save_network(2e-7)
    restart()
    return CHANGES[what]


def _save_network(gain):
    np.savez("network.npz", correlation=gain * np.ones((2, 2, 1, 1)) * np.eye(2))
