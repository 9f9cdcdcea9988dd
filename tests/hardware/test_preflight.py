import json

import pytest

from otafl_hw import InputError, load_config, measure_link
from otafl_hw.preflight import check_lab
from tests.hardware.labs import small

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
    config = load_config("virtual-lab", {"usrp.timeout_s": 30})
    result = check_lab(config, tmp_path, twin=tmp_path / "twin.yaml", rounds=5)
    assert json.loads(json.dumps(result.as_json(), allow_nan=False))["ok"]
    assert not any("max_tx_gain_db" in note for note in result.notes)
    assert result.predicted_nmse_db.keys() == {"mrc", "mmse", "aligned", "multicast"}
    twin = measure_link(tmp_path / "twin.yaml", 5, size=8000)
    for scheme, key in (("aligned", "uplink_nmse_db"), ("multicast", "downlink_nmse_db")):
        assert result.predicted_nmse_db[scheme] == pytest.approx(result.measured_nmse_db[scheme], abs=2)
        assert twin[key] == pytest.approx(result.measured_nmse_db[scheme], abs=2)
    # About 100 independent second differences give a variance to 14%, and its root to 7%.
    assert result.oscillator["phase_walk_deg_sqrt_s"] == pytest.approx(3, rel=0.3)
    assert result.oscillator["jitter_deg"] == pytest.approx(0.5, rel=0.3)
    assert (tmp_path / "check.html").read_text().count("<img") == 3
    with pytest.raises(InputError, match="would replace"):
        check_lab(config, tmp_path, twin=tmp_path / "twin.yaml")


def test_oscillators_too_unsteady_to_align_are_named_with_the_way_out(tmp_path):
    config = small({"clock": "free", "impairments.frequency_walk_hz_sqrt_s": 10, "downlink.scheme": "ideal"})
    result = check_lab(config, tmp_path, rounds=1)
    assert not result.ok and "uplink.scheme: mmse" in result.radios["ue0"]["problems"][0]
