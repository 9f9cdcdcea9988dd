"""One process that runs, edits a module and runs again: the fingerprint is that of the code that ran."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import otafl_hw as ota
from tests.runs import project
from tests.runs.parts import blobs, tiny

CODEC = """
import otafl_hw as ota
from layers import FACTOR

class Scaled(ota.Codec):
    def encode(self, update, client):
        import layers
        client.log(factor=FACTOR * 1)
        return update
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    for _ in project.entered(tmp_path, monkeypatch):
        Path("mine.py").write_text(CODEC)
        Path("layers.py").write_text("FACTOR = 2")
        sys.path.append(str(Path.cwd()))
        yield


def edit(module):
    old, new = {"mine": ("* 1", "* 3"), "layers": ("2", "6")}[module]
    path = Path(f"{module}.py")
    path.write_text(path.read_text().replace(old, new))


def train(out, rounds=1, **arguments):
    config = tiny(training__rounds=rounds, uplink__codecs=[{"name": "mine:Scaled"}])
    return ota.run(config, out, resume=True, report=False, **arguments)


@pytest.mark.parametrize("module", ["mine", "layers"])
@pytest.mark.parametrize("first_use", [lambda: train("first"), lambda: importlib.import_module("mine")])
def test_old_code_is_not_recorded_as_the_new_file(module, first_use):
    first_use()
    edit(module)
    stale = train("stale")
    assert stale.column("factor") == [2]
    project.restart()
    with pytest.raises(ota.InputError, match=f"module {module}: changed"):
        train("stale", 2)
    assert train("fresh").column("factor") == [6]


def test_a_run_on_old_code_says_so_and_a_study_is_refused():
    first = train("first")
    edit("layers")
    stale = train("stale")
    assert stale.manifest["fingerprint"] == first.manifest["fingerprint"]
    assert "Edited after Python imported it: layers." in ota.report(["stale"]).read_text()
    Path("study.yaml").write_text("base: first/config.yaml\nseeds: 1")
    with pytest.raises(ota.InputError, match="module layers: changed after Python imported it"):
        ota.sweep("study.yaml", "study")
    assert not Path("study").exists()


def test_reloaded_code_counts_as_the_new_file_and_half_a_reload_is_refused():
    train("first")
    edit("layers")
    importlib.reload(sys.modules["layers"])
    with pytest.raises(ota.InputError, match="reload mine as well"):
        train("second")
    importlib.reload(sys.modules["mine"])
    train("second")
    project.restart()
    assert train("second", 2).column("factor") == [6, 6]


def test_code_that_was_swapped_in_place_counts_as_the_new_file():
    """As IPython's autoreload does, where only a function's body has changed."""
    train("first")
    edit("mine")
    exec(Path("mine.py").read_text(), new := {})
    sys.modules["mine"].Scaled.encode.__code__ = new["Scaled"].encode.__code__
    train("second")
    project.restart()
    assert train("second", 2).column("factor") == [6, 6]


def test_an_edit_during_a_run_is_not_taken_for_a_parts_memory():
    train("run", 2, on_round=lambda record: edit("layers"))
    assert train("run", 3).column("factor") == [2, 2, 2]


def test_a_library_that_is_not_installed_is_read_once_for_all_layers(monkeypatch):
    layer = (
        "import torch\nclass Layer(torch.nn.Module):\n def forward(self, x):\n  import layers\n  return x\n"
    )
    Path("mine.py").write_text("\n".join(layer.replace("Layer", f"Layer{n}") for n in range(25)))
    library, reads, read_bytes = importlib.import_module("mine"), [], Path.read_bytes
    model = torch.nn.Sequential(*(getattr(library, f"Layer{n}")() for n in range(25)), torch.nn.Linear(4, 3))
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path.name) or read_bytes(path))
    ota.run(tiny(training__rounds=1), "run", model=model, data=blobs(), report=False)
    assert 0 < reads.count("layers.py") < 5


def test_a_reload_that_failed_is_refused_until_one_succeeds():
    train("first")
    Path("mine.py").write_text("open('table.txt').close()\n" + CODEC.replace("* 1", "* 3"))
    with pytest.raises(OSError, match=r"table\.txt"):
        importlib.reload(sys.modules["mine"])
    with pytest.raises(ota.InputError, match="reloading mine failed"):
        train("second")
    Path("table.txt").touch()
    importlib.reload(sys.modules["mine"])
    assert train("second").metrics[0]["factor"] == 6
