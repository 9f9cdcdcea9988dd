"""Algorithms, schedulers and logs over the air: their bills, their resumption, and their way into reports."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import otafl_hw as ota
from otafl_hw.config.load import dump_config
from tests.runs.parts import TINY, tiny, train
from tests.studies.conftest import in_process  # noqa: F401

ROOT = Path(__file__).parents[2]
SOME = {"scheduler": "random", "participants": 3}
WAYS = {
    "momentum": SOME
    | {"optimizer_options": {"momentum": 0.9}, "keep_optimizer_state": True, "local_epochs": 1},
    "adam": {"optimizer": "adam", "learning_rate": 0.02, "keep_optimizer_state": True, "clip_norm": 1},
    "lbfgs": {"optimizer": "lbfgs", "optimizer_options": {"max_iter": 2}, "keep_optimizer_state": True},
    "fedadam": {"server_optimizer": "adam", "server_optimizer_options": {"lr": 0.1, "eps": 1e-3}},
    "fedprox": {
        "algorithm": "fedprox",
        "lr_schedule": "CosineAnnealingLR",
        "lr_schedule_options": {"T_max": 9},
    },
    "scaffold": SOME | {"algorithm": "scaffold", "algorithm_options": {"refresh_every": 2}},
}
TOGETHER = {
    key: value for way in ("adam", "fedadam", "fedprox", "scaffold") for key, value in WAYS[way].items()
}


def config_of(training, **more):
    return ota.load_config(tiny(**more), {"data.partition": "iid", "training": training})


def learns(run):
    return run.metrics[-1]["test_loss"] < 0.75 * run.metrics[0]["test_loss"]


def killed(record):
    if record["round"] == 3 and os.environ.get("TEST_KILL"):
        signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("way", WAYS)
def test_each_learns_over_the_air_and_resumes_exactly(way):
    train(config_of(WAYS[way] | {"rounds": 3}), "a")
    resumed, unbroken = (train(config_of(WAYS[way] | {"rounds": 6}), out, resume=True) for out in "ab")
    assert resumed.metrics == unbroken.metrics and learns(resumed)


@pytest.mark.parametrize("backend", ["sionna", "usrp"])
def test_all_together_go_on_after_a_kill(backend):
    training = TOGETHER | {"rounds": 5, "on_round": f"{__name__}:killed"}
    config = config_of(
        training, uplink__scheme="aligned", downlink__scheme="multicast", downlink__power_dbm=30
    )
    if backend == "usrp":
        task = {key: value for key, value in TINY.items() if not key.startswith("network")}
        config = ota.load_config(
            "virtual-lab", task | {"data.partition": "iid", "training": training, "usrp.timeout_s": 30}
        )
    Path("mine.yaml").write_text(dump_config(config))
    environment = os.environ | {"TEST_KILL": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "otafl_hw", "run", "mine.yaml", "--out", "a"]
    assert subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode == -9
    assert len(ota.load_run("a").metrics) == 3
    resumed = train(config, "a", resume=True)
    assert learns(resumed) and resumed.metrics[-1]["variate_nmse_db"] < -10
    if backend == "sionna":
        assert resumed.metrics == train(config).metrics


def test_scaffolds_variates_are_billed_on_both_links():
    links = {"model__name": "linear", "downlink__scheme": "multicast", "downlink__power_dbm": 30}
    plain, scaffold = (
        train(config_of({"algorithm": each}, **links)).metrics[2] for each in ("fedavg", "scaffold")
    )
    for key in ("uplink_symbols", "downlink_symbols"):
        assert scaffold[key] == 2 * plain[key] > 0


class Strongest(ota.Scheduler):
    def invite(self, round):
        round.log(snr=round.gains.max() / round.noise_mw, antennas=round.channel.shape[2])
        return [round.gains.argmax()]

    def select(self, round, trained, updates):
        assert round.gains.argmax() == trained[0] == round.norms.argmax()
        return trained


@pytest.mark.parametrize("backend", ["sionna", "sionna-waveform"])
def test_a_scheduler_sees_the_channel_for_the_price_of_one_sounding(backend):
    gains = np.full((4, 2, 2, 1), 1e-4) * np.array([1, 2, 8, 4])[:, None, None, None]
    ota.save_channel("site.npz", ota.Paths(gains.astype(complex), np.zeros(1)))
    site = {"backend": backend, "channel.model": "file", "channel.file": "site.npz", "channel.snr_db": 40}
    site |= {
        "network.aps": 2,
        "network.client_gain_db": None,
        "downlink.scheme": "ideal",
        "uplink.scheme": "ideal",
    }
    config = ota.load_config("virtual-lab", TINY | site)

    class Looks(Strongest):
        def invite(self, round):
            np.testing.assert_allclose(10 * np.log10(round.gains / round.gains[0]), [0, 6, 18, 12], atol=2.5)
            return super().invite(round)

    class Once(ota.Scheduler):
        def invite(self, round):
            return [round.gains.argmax()]

    (run, once), blind = (train(config, scheduler=each) for each in (Looks(), Once())), train(config)
    assert run.column("participants") == [[2]] * 4 and run.column("antennas") == [4] * 4
    assert run.column("pilot_airtime_s") == once.column("pilot_airtime_s")
    assert min(run.column("pilot_energy_mj")) > 0 == blind.summary()["pilot_energy_mj"]


def test_a_link_measurement_sounds_for_its_scheduler_too():
    figures = ota.measure_link(tiny(training__scheduler=f"{__name__}:Strongest"), 2)
    assert figures["effective_clients"] == pytest.approx(1)


class Talks(ota.Algorithm):
    def train(self, client):
        super().train(client)
        for step in range(3):
            client.log(size=client.size + step - 1)

    def apply(self, means, server):
        server.log(twice=2 * server.round)
        return means["update"]


class TalkingCodec(ota.Codec):
    def encode(self, update, client):
        client.log(index=client.index)
        return update


class TalkingScheme(ota.schemes.Mrc):
    def send(self, transfer):
        transfer.log(up=len(transfer.clients))
        return super().send(transfer)


class TalkingDownlink(ota.schemes.Multicast):
    def send(self, transfer):
        transfer.log(down=torch.tensor(7))
        return super().send(transfer)


def test_every_part_can_log():
    parts = {"scheme": TalkingScheme(), "downlink": TalkingDownlink(), "codecs": [TalkingCodec()]}
    run = ota.run(tiny(downlink__power_dbm=30), algorithm=Talks(), **parts)
    sizes, page = np.array(run.manifest["task"]["client_samples"]), run.report.read_text()
    means = {"size": sizes @ sizes / sizes.sum(), "index": np.arange(4) @ sizes / sizes.sum()}
    assert {key: run.summary()[key] for key in run.logged} == pytest.approx(
        means | {"twice": 8, "up": 4, "down": 7}
    )
    assert "twice" in page and "uplink_energy_mj" not in page


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("figures", ["", "figures: [{y: twice}, {x: training.local_steps, y: size}]"])
def test_logged_values_reach_a_studys_figures_and_tables(figures):
    Path("base.yaml").write_text(
        dump_config(tiny(training__algorithm=f"{__name__}:Talks", training__rounds=2))
    )
    Path("study.yaml").write_text(
        f"base: base.yaml\nseeds: 1\nvary: {{training.local_steps: [1, 2]}}\n{figures}"
    )
    results = ota.sweep("study.yaml", "out")
    assert results.rounds["twice"].tolist() == [2, 4, 2, 4]
    assert (
        pd.read_csv("out/summary.csv")["twice"].tolist() == [4, 4]
        and "twice" in Path("out/summary.tex").read_text()
    )
    assert all(len(list(Path("out").glob(f"figure-*-{name}-*.pdf"))) == 1 for name in ("twice", "size"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_lora_example_sends_only_the_trainable_weights():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "sun", "rain", "today"]
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "initializer_range": 0.5}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.DistilBertModel(transformers.DistilBertConfig(vocab_size=8, **sizes)).save_pretrained(
            "tiny"
        )
        transformers.DistilBertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained("tiny")
        rows = [("sun " * (1 + n % 3), "dry") if n % 2 else ("rain today", "wet") for n in range(50)]
        pd.DataFrame(rows, columns=["Text", "Label"]).to_csv("texts.csv", encoding="utf-8-sig", index=False)
        main = runpy.run_path(str(ROOT / "examples/lora.py"))["main"]
        main(["texts.csv", "--pretrained", "tiny", "--rounds", "1", "--out", "a"])
        run = main(["texts.csv", "--pretrained", "tiny", "--rounds", "4", "--out", "a"])
    task = run.manifest["task"]
    assert task["payload_size"] == 2 * 2 * 4 * 16 + 17 * 16 + 17 * 2 and task["classes"] == ["dry", "wet"]
    assert run.metrics[-1]["test_accuracy"] == 1 and -60 < run.metrics[-1]["uplink_nmse_db"] < -5
