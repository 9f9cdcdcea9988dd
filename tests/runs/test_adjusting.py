"""A failed run is resumed under the settings that its error advises. Studies and reports keep such runs apart."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw import identity
from sim_backend.waveform.air import WaveformAir
from tests.runs.parts import TINY, tiny
from tests.runs.test_watching import sweep

BENCH = TINY | {"backend": "sionna-waveform", "network.aps": 2, "training.rounds": 2}


class SpoiledLater(ota.schemes.Ideal):
    """Exact, but round 2 begins with two spoiled attempts. A round of `tiny` has two sums."""

    def send(self, transfer):
        self.state["attempts"] = self.state.get("attempts", 0) + 1
        if self.state["attempts"] in (3, 4):
            raise ota.schemes.Spoiled("on purpose")
        return super().send(transfer)


def run(config, out="a", **changed):
    overrides = {key.replace("__", "."): value for key, value in changed.items()}
    return ota.run(ota.load_config(config, overrides), out, resume=True, report=False)


def test_a_run_resumed_from_its_folder_names_the_users_unused_settings_and_not_its_presets():
    simulated = {"backend": "sionna", "training.rounds": 1, "channel.tdl_profile": "B"}
    first = run(ota.load_config("virtual-lab", TINY | simulated))
    resumed = run("a/config.yaml", training__rounds=2, usrp__rejoin_s=7)
    assert list(first.manifest["unused"]) == ["channel.tdl_profile"]
    assert list(resumed.manifest["unused"]) == ["channel.tdl_profile", "usrp.rejoin_s"]


def test_a_failed_run_is_resumed_as_its_error_advises_and_still_replays(monkeypatch):
    def result(air, ticket, result=WaveformAir.result):
        exchange = result(air, ticket)
        if Path("a/checkpoint.safetensors").exists():  # from round 2 on, every burst's data fades
            for samples in exchange.captures.values():
                samples *= 1 - 0.9 * np.hanning(samples.shape[1]).astype(np.float32) ** 8
        return exchange

    monkeypatch.setattr(WaveformAir, "result", result)
    link = {"record": True, "uplink.scheme": "mmse", "downlink.scheme": "ideal"}
    config = ota.load_config("virtual-lab", BENCH | link | {"model.options": {"width": 200}})
    with pytest.raises(ota.LinkError, match="otafl run --resume --out a") as failure:
        run(config)
    key, value = re.search(r"With (faults\.\w+): (\w+)", str(failure.value)).groups()
    resumed = run("a/config.yaml", **{key: value}, ofdm__burst_symbols=12, hosts__planning_s=0.1)

    assert resumed.status == "finished" and resumed.metrics[1]["spoiled_bursts"]
    said = "faults.on_spoiled was 'retry', and is now 'accept'"
    assert {"after_round": 1, "change": said, "adjusted": key} in resumed.manifest["changes"]
    assert "Resumed after round 1: hosts.planning_s was 0.05, and is now 0.1" in ota.report(["a"]).read_text()
    replayed = list(ota.replay(ota.load_config("a/config.yaml", {"backend": "replay", "replay.dir": "a"})))
    assert [each.round for each in replayed] == [1, 2]
    for each in replayed:
        torch.testing.assert_close(each.estimate, each.recorded_estimate)


def test_a_lab_resumes_with_other_gains_and_clocks_and_still_replays():
    lab = BENCH | {"backend": "usrp", "record": True, "network.clients": 1, "network.aps": 1}
    run(ota.load_config("virtual-lab", lab), training__rounds=1)
    gains = {"radios__ap0__rx_gain_db": 20, "radios__ue0__tx_gain_db": 60}
    resumed = run("a/config.yaml", training__rounds=2, clock="free", **gains)
    adjusted = {each.get("adjusted") for each in resumed.manifest["changes"]}
    assert adjusted == {None, "clock", "radios.ap0.rx_gain_db", "radios.ue0.tx_gain_db"}
    first, second = ota.replay(ota.load_config("a/config.yaml", {"backend": "replay", "replay.dir": "a"}))
    for each in (first, second):
        torch.testing.assert_close(each.estimate, each.recorded_estimate)


def test_a_finished_run_is_not_handed_back_for_other_settings():
    run(tiny(training__rounds=1))
    with pytest.raises(ota.InputError, match=r"has ended.*\n  faults.retries was 3, and is now 5"):
        run("a/config.yaml", faults__retries=5)
    with pytest.raises(ota.InputError, match=r"(?s)uplink.scheme was.*may change `hosts`"):
        run("a/config.yaml", training__rounds=2, uplink__scheme="mmse")


def test_a_run_that_failed_in_its_first_round_begins_anew():
    scheme = {"uplink__scheme": "tests.link.support:Flaky", "uplink__options": {"spoiled": [0]}}
    with pytest.raises(ota.LinkError):
        run(tiny(training__rounds=1, faults__retries=0, **scheme))
    again = run("a/config.yaml", faults__retries=1)
    assert again.status == "finished" and not again.manifest["changes"] and Path("a/false-start-1").is_dir()


def test_a_report_does_not_pool_an_adjusted_run_with_one_that_had_its_last_settings_throughout():
    config = tiny(training__rounds=2, uplink__scheme=f"{__name__}:SpoiledLater", faults__retries=2)
    with pytest.raises(ota.LinkError):
        run(config, faults__retries=1)
    run(config), run(config, "b", seed=1), run(config, "c", seed=2)
    results = ota.load_results("a", "b", "c")
    a, b, c = (entry.labels for entry in results.entries)
    assert a != b == c and identity.ADJUSTED in results.cautions[0]


@pytest.mark.parametrize(
    "key", ["hosts.planning_s", "faults.retries", "radios.ue0.tx_gain_db", "radios.ap0.rx_full_scale_dbm"]
)
def test_for_a_study_they_make_another_experiment(key):
    old, new = (ota.load_config("virtual-lab", {key: value}).model_dump(mode="json") for value in (1, 2))
    assert list(identity.adjustments(old, new)) == [key]
    assert identity.compare(old, new).essential and identity.outline(old) != identity.outline(new)


def test_a_local_nodes_limit_may_be_raised_with_its_gain():
    old, new = (
        {
            "usrp": {"nodes": {"b": {"limits": {"max_tx_gain_db": gain}}}},
            "radios": {"ue0": {"tx_gain_db": gain}},
        }
        for gain in (40, 50)
    )
    found = identity.compare(old, new, ignoring=identity.ADJUSTABLE)
    assert not found.essential and found.operational


def test_a_study_keeps_its_cases_apart_and_reuses_no_run_for_other_settings(monkeypatch):
    study = {"seeds": 1, "vary": {"faults.retries": [1, 2]}}
    one, two = sweep(monkeypatch, **study).entries
    assert one.folder != two.folder and one.labels != two.labels
    with pytest.raises(ota.InputError, match=r"faults.retries was 2, and is now"):
        sweep(monkeypatch, seeds=1, vary={"faults.retries": [1, 4]})

    run(two.folder / "config.yaml", two.folder, training__rounds=3, faults__retries=9)
    with pytest.raises(ota.InputError, match=r"resumed under other settings.*faults.retries was 2"):
        sweep(monkeypatch, **study)
    shutil.move(two.folder, "mine")
    assert [entry.status for entry in sweep(monkeypatch, **study).entries] == ["finished"] * 2
