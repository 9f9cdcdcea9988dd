"""A run resumes only as the experiment that it was, wherever its folder has moved."""

import importlib
import os
import shutil
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import otafl_hw as ota
from otafl_hw import fingerprint, identity
from otafl_hw.build import data_digests, task_data
from tests.runs import project
from tests.runs.parts import blobs, network, tiny


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    yield from project.entered(tmp_path, monkeypatch)


def train(rounds, config="mine.yaml", overrides=None, **parts):
    config = ota.load_config(config, {"training.rounds": rounds} | (overrides or {}))
    return ota.run(config, "a", resume=True, report=False, **parts)


@pytest.mark.parametrize("change", project.CHANGES)
def test_a_change_to_anything_that_was_used_is_refused_by_name(change):
    train(1)
    before = {path: path.read_bytes() for path in Path("a").iterdir()}
    named = project.change(change)
    for rounds in (1, 2):  # a finished run is not handed back as the new experiment's either
        with pytest.raises(ota.InputError, match=named):
            train(rounds)
    assert before == {path: path.read_bytes() for path in Path("a").iterdir()}


def test_a_moved_project_with_other_line_ends_resumes_exactly(monkeypatch):
    unbroken = ota.run(ota.load_config("mine.yaml", {"training.rounds": 2}), "b", report=False)
    train(1)
    project.move(monkeypatch)
    Path("layers.py").write_bytes(Path("layers.py").read_bytes().replace(b"\n", b"\r\n"))
    run = train(2)
    assert run.metrics == unbroken.metrics and len(run.manifest["changes"]) == 1
    assert ota.load_config("a/config.yaml").network.file == Path("network.npz").resolve()


def test_operational_settings_may_change_and_the_report_says_so():
    train(1)
    changed = {"usrp.lead_time_s": 0.2, "usrp.timeout_s": 9, "radios.ue0.address": "tcp://127.0.0.1:5600"}
    train(2, overrides=changed)
    run = train(3, overrides=changed)
    said = "usrp.lead_time_s was 0.05, and is now 0.2"
    assert {"after_round": 1, "change": said} in run.manifest["changes"]
    assert f"Resumed after round 1: {said}" in ota.report(["a"]).read_text()
    with pytest.raises(ota.InputError, match=r"uplink\.power_dbm"):
        train(4, overrides={"uplink.power_dbm": 3})


def test_codecs_and_downlinks_are_covered_with_their_files():
    Path("tables").mkdir()
    Path("tables/a.txt").write_text("1")
    Path("down.py").write_text("class Down: ...")
    codecs = [{"name": "mine:model", "options": {"tables": ["tables"], "root": ".", "label": "no:module"}}]
    config = tiny(uplink__codecs=codecs, downlink__scheme="down:Down")
    before = identity.of_references(identity.references(config))
    assert {"module down", "module mine", "module layers"} < before.keys()
    Path("tables/a.txt").write_text("2")
    Path("notes.txt").touch()
    after = identity.of_references(identity.references(config))
    assert identity.differences(before, after) == ["content of uplink.codecs.0.options.tables.0: changed"]


def test_imports_are_followed_through_packages_and_functions_but_not_into_libraries():
    Path("pack/deep").mkdir(parents=True)
    Path("pack/__init__.py").write_text("import json, numpy, otafl_hw")
    Path("pack/top.py").write_text("def f():\n    from .deep import leaf\n    import absent")
    Path("pack/deep/leaf.py").write_text("from .. import top\nfrom layers import *")
    Path("pack/unused.py").touch()
    sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    assert list(fingerprint.modules("pack.top")) == ["layers", "pack", "pack.deep.leaf", "pack.top"]


def test_pretrained_weights_count_and_the_seed_does_not():
    pretrained = {"model.name": "mine:pretrained"}
    np.save("first.npy", np.ones((5, 4)))
    first = train(1, overrides=pretrained).manifest["fingerprint"]
    other_seed = ota.load_config("mine.yaml", pretrained | {"seed": 5, "data.train_samples": 20})
    assert ota.run(other_seed, "b", report=False).manifest["fingerprint"] == first
    np.save("first.npy", np.zeros((5, 4)))
    with pytest.raises(ota.InputError, match="model's loaded weights: changed"):
        train(2, overrides=pretrained)


def test_a_codec_object_counts_by_its_attributes_but_not_by_its_state():
    class Scaled(ota.Codec):
        def __init__(self, factor):
            self.factor = factor

        def encode(self, update, client):
            client.state["rounds"] = client.state.get("rounds", 0) + 1
            return update * self.factor

    codecs = [Scaled(1), Scaled(0.5)]
    train(1, codecs=codecs)
    with pytest.raises(ota.InputError, match=r"codecs\.1\.factor: changed"):
        train(2, codecs=[Scaled(1), Scaled(2)])
    assert "update NMSE" in train(2, codecs=codecs).outcome()


def test_a_log_that_a_part_writes_is_no_input():
    logging = {"training.scheduler": "mine:Logging", "training.scheduler_options.log": "log.txt"}
    for rounds in (1, 2, 3):
        assert train(rounds, overrides=logging).status == "finished"
    assert Path("log.txt").read_text() == "123"


def scheduler(source="[0, 1]", first=0, settings=None):
    """A scheduler whose class has no file, as in a notebook."""
    names = {"ota": ota, "__name__": "__main__", "SETTINGS": {"last": 2, "rounds": 1} | (settings or {})}
    text = f"class Mine(ota.Scheduler):\n def invite(self, round): return [*{source}, SETTINGS['last']]"
    exec(text, names)
    made = names["Mine"]()
    made.table = {"first": torch.tensor([first])}
    return made


def model(seed=0, activation=nn.ReLU, dropout=0.1):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(network(), activation(), nn.Dropout(dropout))


def test_objects_count_by_their_code_attributes_and_weights():
    (inputs, targets), test = data = blobs()
    same = {"model": model(), "data": data, "scheduler": scheduler()}
    train(1, tiny(), **same)
    for other, named in [
        ({"model": model(activation=nn.Tanh)}, "code of model"),
        ({"model": model(dropout=0.2)}, "code of model"),
        ({"model": model(seed=1)}, "initial weights"),
        ({"data": ((inputs.index_fill(0, torch.tensor(89), 0), targets), test)}, "training inputs"),
        ({"scheduler": scheduler("[0, 3]")}, "code of scheduler"),
        ({"scheduler": scheduler(settings={"last": 3})}, "code of scheduler"),
        ({"scheduler": scheduler(first=1)}, "scheduler.table"),
    ]:
        with pytest.raises(ota.InputError, match=f"experiment:\n  {named}: changed[^\n]*\nA resumed"):
            train(2, tiny(), **same | other)
    again = {"model": model(), "scheduler": scheduler(settings={"rounds": 2})}
    assert len(train(2, tiny(), **same | again).metrics) == 2


SCRIPT = """
import dataclasses, functools, numpy, torch
from otafl_hw import fingerprint

@dataclasses.dataclass
class Part:
    names: set
    rng: object

    @torch.no_grad()
    def act(self, name):
        return name in {"a", "b", "c", "d"} and functools.partial(max, 1)

torch.manual_seed(0)
part, model = Part({"x", "y", "z"}, numpy.random.default_rng(0)), torch.nn.LSTM(2, 2)
print(fingerprint.digest(part), fingerprint.code_and_weights(model))
"""


def test_digests_are_the_same_in_another_process_and_file(capsys):
    Path("script.py").write_text("# moved down\n" + SCRIPT)
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(Path(__file__).parents[2])}
    there = subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True, check=True)
    with torch.random.fork_rng([]):
        exec(SCRIPT, {"__name__": "__main__"})
    assert capsys.readouterr().out == there.stdout.decode()


def test_attributes_show_any_memory_outside_state():
    class Inner:
        __slots__ = ("values",)

    class Part:
        def __init__(self):
            self.state, self.lock, self.me = {}, threading.Lock(), self
            self.tensor, self.array = torch.zeros(2, 3, dtype=torch.bfloat16).T, np.zeros(3)[::2]
            self.nested, self.queue, self.inner = {"a": [{1}]}, deque(), Inner()
            self.rng, self.generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
            self.inner.values = [0]

    before = fingerprint.attributes(Part())
    for name, change in {
        None: lambda part: part.state.update(residual=1),
        "tensor": lambda part: part.tensor[2].fill_(1),
        "array": lambda part: part.array.fill(1),
        "nested": lambda part: part.nested["a"][0].add(2),
        "queue": lambda part: part.queue.append(0),
        "inner": lambda part: part.inner.values.append(0),
        "rng": lambda part: part.rng.random(),
        "generator": lambda part: torch.rand(1, generator=part.generator),
    }.items():
        change(part := Part())
        assert {key for key, value in fingerprint.attributes(part).items() if value != before[key]} == {
            name
        } - {None}


def test_a_tensor_counts_by_its_values_however_they_lie_in_memory():
    table = torch.arange(6.0).view(2, 3) * (1 + 1j)
    views = (
        table.T,
        table[:1, 1],
        table[1, 2],
        table[:0],
        table.conj(),
        table[1].expand(2, 3),
        table[1].real,
    )
    digests = [fingerprint.digest(view) for view in views]
    assert digests == [
        fingerprint.digest(torch.tensor(v.tolist(), dtype=v.dtype).view(v.shape)) for v in views
    ]
    assert len(set(digests)) == len(views)


def test_nesting_past_the_limit_is_refused():
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(ota.InputError, match="nested"):
        fingerprint.digest(nested)


class Augmented(torch.utils.data.Dataset):
    def __init__(self, count, noise):
        self.inputs, self.noise, self.reads = torch.arange(4.0 * count).view(-1, 4), noise, 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.reads += 1
        return self.inputs[index] + self.noise(), index % 3


@pytest.mark.parametrize("noise", [lambda: torch.rand(4), np.random.rand, np.random.default_rng().random])
def test_lazy_data_that_augments_has_one_fingerprint_at_a_bounded_cost(noise, monkeypatch):
    monkeypatch.setattr(data_digests, "MAX_ITEMS", 100)
    config, (first, second, edited) = tiny(), (Augmented(1000, noise) for _ in range(3))
    edited.inputs[501, 2] += 1
    prints = [task_data.load_data(config, (each, Augmented(9, noise)))[1] for each in (first, second, edited)]
    assert prints[0] == prints[1] and first.reads < 2400
    assert identity.differences(prints[0], prints[2])[0] == "training inputs: changed"


def test_inputs_that_are_only_on_disk_count_under_random_augmentation():
    class OnDisk:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return np.load("inputs.npy")[index] + np.random.rand(), index % 3

    first, second = (task_data.load_data(tiny(), (OnDisk(), OnDisk()))[1] for _ in range(2))
    project.change("option")
    assert first == second != task_data.load_data(tiny(), (OnDisk(), OnDisk()))[1]


def test_a_channel_file_counts_by_content():
    shutil.copy("network.npz", "channel.npz")
    named = (("channel.file", "channel.npz"),)
    before = identity.of_references(named)
    project.change("network")
    assert (
        identity.of_references(named) == before != identity.of_references((("channel.file", "network.npz"),))
    )
