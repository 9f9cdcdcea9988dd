"""Under `device: cuda:1` on the stand-in, nothing is on the wrong device, and the results are the CPU's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import otafl_hw as ota
from fl import seeding
from fl.settings import ALGORITHMS, CODECS, COUNTING_SCHEDULERS, SCHEDULERS
from phy.schemes import DOWNLINKS, SCHEMES
from phy.schemes.transfer import Transfer
from tests.devices.stand_in import Misplaced, gpus, sionna_on_gpus
from tests.link.support import EVERY_SYMBOL, bench, small, updates
from tests.runs.parts import TINY, blobs

GPU = {"device": "cuda:1"}
SHORT = TINY | {"training.rounds": 2, "training.local_steps": 1, "network.clients": 2, "network.aps": 1}
PLAIN = {"model.name": "tests.devices.test_runs:plain"}
MEMORY = {
    **{"training.algorithm": "scaffold", "training.optimizer": "adam", "training.keep_optimizer_state": True},
    **{"training.server_optimizer": "adam", "training.clip_norm": 1, "uplink.codecs": ["low-rank"]},
    **{"downlink.scheme": "multicast", "downlink.full_model_every": 3, "training.rounds": 3},
}


def plain():
    return nn.Sequential(nn.Linear(4, 12), nn.Dropout(0.2), nn.Linear(12, 12), nn.Linear(12, 3))


def weights(run):
    return torch.cat([each.flatten().float() for _, each in sorted(run.state_dict().items())])


def compare(config, folder, device=GPU, **parts):
    on_cpu = ota.run(config, folder / "cpu", report=False, **parts)
    with sionna_on_gpus(), gpus() as stand_in:
        other = ota.run(ota.load_config(config, device), folder / "other", report=False, **parts)
    assert other.status == "finished" and (stand_in.operations > 100) == (device["device"] != "cpu")
    torch.testing.assert_close(weights(other), weights(on_cpu), rtol=1e-4, atol=1e-5)
    assert other.column("test_loss") == pytest.approx(on_cpu.column("test_loss"), rel=1e-4)


def cases(*settings):
    names = [
        ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in each.items()) for each in settings
    ]
    return pytest.mark.parametrize("settings", settings, ids=[name[:60] for name in names])


@cases(
    *({"uplink.scheme": name} for name in SCHEMES),
    *({"downlink.scheme": name} for name in DOWNLINKS if name != "ideal"),
    *({"uplink.codecs": [name]} | PLAIN for name in CODECS),
    *({"training.algorithm": name} for name in ALGORITHMS if name != "fedavg"),
    *({"training.scheduler": name, "training.participants": 1} for name in COUNTING_SCHEDULERS),
    *({"training.scheduler": name} for name in SCHEDULERS if name not in ("all", *COUNTING_SCHEDULERS)),
    {"beams.design": "joint", "uplink.scheme": "aligned", "downlink.scheme": "multicast"},
    {"channel.shortcuts": False, "uplink.csi": "additive", "uplink.scramble": False, "ofdm.tones": 4},
    {"uplink.scheme": "local-mmse", "network.pilots": 1, "network.aps": 4},
    {"uplink.scheme": "digital", "uplink.options": {"bits": 4}},
    {"channel.model": "taps", "uplink.csi": "perfect", "downlink.scheme": "multicast"},
    *({"channel.model": name} for name in ("tdl", "umi", "indoor")),
    {"channel.model": "taps", "channel.speed_m_s": 1, "channel.round_interval_s": 5},
)
def test_each_built_in_part(settings, tmp_path):
    compare(small(SHORT, settings), tmp_path)


@cases(
    {"uplink.scheme": "aligned", "downlink.scheme": "multicast", "record": True},
    {"uplink.scheme": "mrc", "clock": "free"},
)
def test_the_waveform_backend(settings, tmp_path):
    compare(bench(SHORT, settings), tmp_path)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_first_gpu_by_default_and_the_cpu_beside_a_gpu(device, tmp_path):
    compare(small(SHORT, {"channel.model": "tdl"}), tmp_path, {"device": device})


def test_a_built_in_network_on_augmented_images(tmp_path):
    settings = {"data.name": "mnist-5k", "model.name": "cnn-mnist", "data.augment": True}
    settings |= {"data.test_samples": 4, "training.batch_size": 2, "uplink.scheme": "ideal"}
    compare(small(SHORT, settings, {"training.rounds": 1, "data.train_samples": 20}), tmp_path)


def test_a_frozen_base_and_a_loss_and_a_metric_of_ones_own(tmp_path):
    torch.manual_seed(0)
    (model := plain())[0].requires_grad_(False)
    loss, metrics = nn.CrossEntropyLoss(torch.ones(3)), {"top": lambda scores, _: scores.numpy().max()}
    compare(small(SHORT), tmp_path, model=model, loss=loss, metrics=metrics)
    assert all(each.is_cpu for each in model.parameters())


def test_the_examples_parts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    median = {"uplink.codecs": ["geometric_median:GeometricMedian"], "uplink.scheme": "repeat:Repeat"}
    compare(small(SHORT, median, {"training.algorithm": "geometric_median:Hostile"}), tmp_path / "median")
    compare(small(SHORT, {"uplink.scheme": "majority_vote:MajorityVote"}), tmp_path / "vote")


def stop_after_the_first(record):
    if record["round"] == 1:
        raise KeyboardInterrupt


def test_a_resumed_run_equals_an_unbroken_one_on_the_cpu(tmp_path):
    unbroken, config = (
        ota.run(small(SHORT, MEMORY), tmp_path / "cpu", report=False),
        small(SHORT, MEMORY, GPU),
    )
    with sionna_on_gpus(), gpus(), pytest.raises(KeyboardInterrupt):
        ota.run(config, tmp_path / "run", on_round=stop_after_the_first, report=False)
    with sionna_on_gpus(), gpus():
        resumed = ota.run(config, tmp_path / "run", resume=True, report=False)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_model_and_data_that_are_on_a_gpu_already(device, tmp_path):
    def collate(rows):
        return tuple(map(torch.stack, zip(*rows, strict=True)))

    with sionna_on_gpus(), gpus():
        data = [list(zip(inputs.cuda(), targets.cuda(), strict=True)) for inputs, targets in blobs(50)]
        parts = {"model": plain().cuda(), "data": data, "collate": collate}
        run = ota.run(small(SHORT, {"device": device}), tmp_path, report=False, **parts)
        assert run.status == "finished" and all(each.is_cuda for each in parts["model"].parameters())


@pytest.mark.parametrize(("link_on", "rows_on"), [("cpu", "cuda:0"), ("cuda:1", "cpu"), ("cuda:1", "cuda:0")])
def test_a_link_answers_on_the_device_of_what_it_was_given(link_on, rows_on):
    config = small({"device": link_on, "downlink.scheme": "multicast"})
    with sionna_on_gpus(), gpus(), ota.open_link(config) as link:
        rows = updates(6, 200).to(rows_on)
        copies, result = link.broadcast(rows[0]), link.aggregate(rows, rows.new_ones(6), beside={"b": rows})
        found = {str(each.device) for each in (copies, result.estimate, result.target, result.beside["b"])}
    assert found == {rows_on}


def test_a_measurement_with_a_channel_for_every_symbol():
    """Here a GPU draws by other code than the CPU, so only the statistics agree."""
    config = small(EVERY_SYMBOL, GPU)
    with sionna_on_gpus(), gpus():
        figures = ota.measure_link(config, 2, size=20_000)
    assert figures["uplink_nmse_db"] == pytest.approx(figures["predicted_nmse_db"], abs=0.5)


def test_a_link_outside_a_run_adds_shared_pilots_in_a_fixed_order():
    config = small({"uplink.scheme": "local-mmse", "network.pilots": 2, "network.aps": 4})
    with ota.open_link(config) as link:
        wanted = link.aggregate(updates(6, 200)).estimate
    with sionna_on_gpus(), gpus(), ota.open_link(ota.load_config(config, GPU)) as link:
        found = link.aggregate(updates(6, 200)).estimate
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


class Scattering(ota.Codec):
    def encode(self, update, client):
        return torch.zeros_like(update).index_add_(0, torch.arange(len(update), device=update.device), update)

    def decode(self, mean, server):
        return mean


def test_a_run_is_deterministic_and_leaves_the_callers_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    compare(small(SHORT, PLAIN), tmp_path, codecs=[Scattering()])
    assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()


OLD_DRIVER = """
import pytest, torch
import otafl_hw as ota

torch.cuda.device_count = lambda: 1  # while is_available() is false, and any use of the card raises
torch.cuda.is_available = lambda: False
torch.cuda.get_rng_state = None
config = ota.load_config("demo", {"channel.model": "taps", "network.clients": 2, "network.aps": 1})
assert ota.measure_link(config, 1, size=100)["uplink_nmse_db"] is not None
with pytest.raises(ota.InputError, match="driver may be too old"):
    ota.open_link(ota.load_config(config, {"device": "cuda"}))
"""


def test_a_driver_that_is_too_old_stops_only_what_asks_for_cuda():
    subprocess.run([sys.executable, "-c", OLD_DRIVER], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("device", "asked", "started"), [("cuda", None, 1), ("cuda", 3, 3), ("cpu", None, 8)]
)
def test_a_study_gives_a_card_one_worker_unless_told(tmp_path, monkeypatch, device, asked, started):
    def run_locally(jobs, runs, workers):
        raise KeyboardInterrupt(workers)

    monkeypatch.setattr("otafl_hw.studies.cluster.CPU_COUNT", 8)
    monkeypatch.setattr("otafl_hw.studies.cluster.run_locally", run_locally)
    (tmp_path / "study.yaml").write_text(
        "{measure: link, seeds: 8, set: {network.clients: 2, network.aps: 1}}"
    )
    with sionna_on_gpus(), gpus(), pytest.raises(KeyboardInterrupt) as stopped:
        ota.sweep(tmp_path / "study.yaml", tmp_path / "out", workers=asked, overrides={"device": device})
    assert stopped.value.args == (started,)


def test_the_conformance_suite_passes():
    with sionna_on_gpus(), gpus():
        findings = ota.check_conformance(small(GPU, {"network.clients": 3, "downlink.scheme": "multicast"}))
    assert [each for each in findings if not each.passed] == []


def test_edge_clients_on_their_own_gpus(tmp_path, monkeypatch):
    """A client that had no stand-in would refuse the device."""
    start = "from tests.devices.stand_in import gpus\n(kept := gpus()).__enter__()\n"
    (tmp_path / "sitecustomize.py").write_text(start)
    monkeypatch.syspath_prepend(tmp_path)
    settings = SHORT | MEMORY | GPU | {"network.clients": 1, "edge.enabled": True, "usrp.timeout_s": 60}
    config = ota.load_config("virtual-lab", settings | {"edge.audit": True, "record": True})
    with gpus():
        run = ota.run(config, tmp_path / "run", report=False)
    assert run.column("participants") == [[0]] * 3 and max(run.column("uplink_nmse_db")) < -15


def test_a_planted_tensor_on_the_cpu_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Transfer, "tensor", lambda _, values: torch.as_tensor(values).to(torch.complex64))
    with pytest.raises(Misplaced, match="cpu and cuda:1"):
        compare(small(SHORT), tmp_path)


def test_a_gpu_that_is_left_unseeded_is_caught(tmp_path, monkeypatch):
    reseed = seeding.reseed
    monkeypatch.setattr("fl.clients.reseed", lambda seed, _: reseed(seed, seeding.CPU))
    with pytest.raises(AssertionError, match="not close"):
        compare(small(SHORT), tmp_path)
