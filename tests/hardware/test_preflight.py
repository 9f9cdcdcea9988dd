import json
import re
from contextlib import closing

import pytest

from otafl_hw import InputError, load_config, measure_link
from otafl_hw.build.backends import open_ready_lab
from otafl_hw.preflight import check_lab
from otafl_hw.preflight.self_test import self_test
from otafl_hw.preflight.survey import Prober
from otafl_hw.virtual_lab.lab import VirtualLab
from phy.seams.air import Emission
from tests.hardware.labs import small

HOSTS = {"turnaround_s": 0.008, "planning_s": 0.03, "message_s": 0.002, "network_bits_s": 4e8}
CAUSES = {
    "no-pps": "no PPS edge",
    "no-reference": "10 MHz reference",
    "second-off": "-1 s off",
    "clipping": "clips",
    "dead-antenna": "dead antenna",
    "wrong-carrier": "wrong carrier",
}


@pytest.mark.parametrize(
    "planted",
    [
        {
            "ue0": "no-pps",
            "ue1": "no-reference",
            "ue2": "second-off",
            "ap0": "clipping",
            "ap1": "dead-antenna",
        },
        {"ap0": "wrong-carrier", "ue0": "dead-antenna", "ue1": "clipping", "ue2": "wrong-carrier"},
    ],
)
def test_each_planted_fault_is_named_with_its_radio_and_no_other_radio_is_blamed(tmp_path, capsys, planted):
    faults = {name: [fault] for name, fault in planted.items()}
    config = small({"network.clients": 4, "network.aps": 2, "usrp.virtual_faults": faults})
    result = check_lab(config, tmp_path, twin=tmp_path / "twin.yaml")
    found = {name: radio["problems"] for name, radio in result.radios.items() if radio["problems"]}
    assert not result.ok and found.keys() == planted.keys()
    assert all(len(found[name]) == 1 and CAUSES[fault] in found[name][0] for name, fault in planted.items())
    result.print()
    for text in (capsys.readouterr().out, (tmp_path / "check.html").read_text()):
        assert all(CAUSES[fault] in text for fault in planted.values())
    assert not (tmp_path / "twin.yaml").exists()


def test_the_proposed_gains_cure_a_clipping_receiver_within_the_limits(tmp_path):
    config = small({"radios.ap0.rx_gain_db": 47, "radios.ue0.tx_gain_db": 40, "channel.snr_db": 10})
    first = check_lab(config, tmp_path)
    assert "clips" in first.radios["ap0"]["problems"][0]
    proposed = {name: radio["proposed"] for name, radio in first.radios.items()}
    assert proposed["ue0"]["tx_gain_db"] == first.radios["ue0"]["limits"]["max_tx_gain_db"]
    assert any("ue0 stays" in note and "limits.max_tx_gain_db of 70" in note for note in first.notes)
    second = check_lab(load_config(config, {"radios": proposed}), tmp_path, rounds=2)
    assert second.ok and min(link["uplink_snr_db"] for link in second.links) > 20


def test_a_healthy_labs_twin_predicts_it_and_shows_its_oscillators(tmp_path):
    config = load_config(
        "virtual-lab", {"usrp.timeout_s": 30, "hosts": HOSTS, "impairments.phase_walk_deg_sqrt_s": 3}
    )
    result = check_lab(config, tmp_path, twin=tmp_path / "twin.yaml", rounds=5)
    assert json.loads(json.dumps(result.as_json(), allow_nan=False))["ok"]
    assert not any("max_tx_gain_db" in note for note in result.notes)
    assert result.predicted_nmse_db.keys() == {"mrc", "mmse", "aligned", "multicast"}
    twin = measure_link(tmp_path / "twin.yaml", 5)
    for scheme, key in (("aligned", "uplink_nmse_db"), ("multicast", "downlink_nmse_db")):
        assert result.predicted_nmse_db[scheme] == pytest.approx(result.measured_nmse_db[scheme], abs=2)
        assert twin[key] == pytest.approx(result.measured_nmse_db[scheme], abs=2)
    # About 100 independent second differences give a variance to 14%, and its root to 7%.
    assert result.oscillator["phase_walk_deg_sqrt_s"] == pytest.approx(3, rel=0.3)
    assert result.hosts == HOSTS and load_config(tmp_path / "twin.yaml").hosts == config.hosts
    assert twin["link_time_s"] == pytest.approx(measure_link(config, 1)["link_time_s"], rel=0.01)
    assert result.oscillator["jitter_deg"] == pytest.approx(0.5, rel=0.3)
    assert (tmp_path / "check.html").read_text().count("<img") == 3
    with pytest.raises(InputError, match="would replace"):
        check_lab(config, tmp_path, twin=tmp_path / "twin.yaml")


def test_oscillators_too_unsteady_to_align_are_named_with_the_way_out(tmp_path):
    config = small({"clock": "free", "impairments.phase_walk_deg_sqrt_s": 150, "downlink.scheme": "ideal"})
    result = check_lab(config, tmp_path, rounds=1)
    problems = result.radios["ue0"]["problems"] + result.radios["ue1"]["problems"]
    assert not result.ok and all("uplink.scheme: mmse" in problem for problem in problems) and problems


def test_a_phase_that_beacons_hold_is_no_problem_and_the_walks_keep_their_meaning(tmp_path):
    config = small({"clock": "free", "ofdm.carrier_hz": 2.45e9, "downlink.scheme": "ideal"})
    result = check_lab(config, tmp_path, twin=tmp_path / "twin.yaml", rounds=1)
    assert result.ok and result.radios["ue0"]["phase_holds_s"] < 0.1
    truth = config.impairments.oscillator("free", 2.45e9)
    twin = load_config(tmp_path / "twin.yaml").impairments.oscillator("free", 2.45e9)
    assert twin.phase_walk_deg_sqrt_s == pytest.approx(truth.phase_walk_deg_sqrt_s, rel=0.4)
    assert twin.frequency_walk_hz_sqrt_s == pytest.approx(truth.frequency_walk_hz_sqrt_s, rel=0.4)


@pytest.mark.parametrize(("clock", "task"), [("shared", "begin an order"), ("free", "follow a beacon")])
def test_a_slow_node_is_named_with_the_turnaround_that_it_needs(tmp_path, monkeypatch, clock, task):
    turn = VirtualLab._turn

    def slower(lab, queued, call, origin):
        given, order = turn(lab, queued, call, origin), queued.orders[call.peer.name]
        silent = isinstance(order, Emission) and not order.samples.any()
        return given._replace(ready=given.ready + 4000 * (call.peer.name == "ue1" and silent))

    monkeypatch.setattr(VirtualLab, "_turn", slower)
    result = check_lab(small({"clock": clock}), tmp_path)
    assert [name for name, radio in result.radios.items() if radio["problems"]] == ["ue1"]
    assert (
        result.hosts["turnaround_s"] == 0.01 and "turnaround_s: 0.015" in result.radios["ue1"]["problems"][0]
    )
    assert f"cannot {task}" in result.radios["ue1"]["problems"][0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"radios.ue1.tx_gain_db": 22}, r"ue1 +its best uplink has an SNR of -?\d\.\d dB"),
        (
            {"usrp.lead_time_s": 0.007},
            r"shortest safe usrp.lead_time_s on these hosts is 0.009; it is set to 0.007",
        ),
        ({"impairments.amplifier_saturation_dbfs": -15}, "amplifier saturates"),
        (
            {"usrp.virtual_faults.ue1": ["long-echo"]},
            "outlast the cyclic prefix of 16: set ofdm: .fft_size: 256",
        ),
    ],
)
def test_a_lab_that_would_not_serve_is_not_ready_and_the_cause_is_named(tmp_path, capsys, changes, words):
    result = check_lab(small(changes | {"model.name": "linear"}), tmp_path, rounds=1)
    result.print()
    assert not result.ok and re.search(words, capsys.readouterr().out)


def test_one_radio_gets_a_self_test_its_delay_and_a_trial_of_the_real_model(tmp_path, capsys):
    late = {"impairments.pipeline_samples": dict.fromkeys(("ap0", "ue0", "ue1"), 90), "model.name": "linear"}
    many = {"usrp.virtual": True, "usrp.timeout_s": 30, "network.clients": 6, "network.client_radios": 2}
    result = check_lab(load_config("lab-one-b210", many | late), tmp_path, rounds=2)
    assert result.ok and result.values == 7850 and result.hosts["turnaround_s"] == 0.005
    counts = dict.fromkeys(("bursts", "acknowledged", "captures", "whole"), 10)
    assert result.devices == {"ap0": counts | {"faults": {}, "problems": []}}
    assert [link["delay_samples"] for link in result.links] == pytest.approx([180, 180], abs=2)
    result.print()
    assert "Self-test" in capsys.readouterr().out


def test_the_self_test_counts_underflows():
    with closing(open_ready_lab(config := small({"network.clients": 1}))) as lab:
        lab.air.faults["ue0"].add("underflow")
        rows = self_test(Prober(lab, config))
    assert not rows["ap0"]["problems"] and "broke off" in rows["ue0"]["problems"][0]
    assert (rows["ue0"]["acknowledged"], rows["ue0"]["whole"], rows["ue0"]["faults"]) == (
        0,
        10,
        {"underflow": 10},
    )
