"""Roles that share a device: the config's rules, the node's orders, and the two presets."""

from contextlib import closing

import numpy as np
import pytest

import otafl_hw as ota
from otafl_hw.build.backends import open_ready_lab
from otafl_hw.hardware import wire
from otafl_hw.preflight import check_lab
from phy.seams.air import Emission, Window
from tests.hardware.labs import MARGIN, burst, bursts_in, fit, flat, send, small

ONE = {
    "downlink.scheme": "ideal",
    "radios": {
        name: {"address": "local://one", "channels": channels}
        for name, channels in (("ap0", [0, 1]), ("ue0", [0]), ("ue1", [1]))
    },
}
FOUR = {
    "usrp.virtual_model": "n310",
    "radios": {
        name: {"address": "local://one", "channels": channels}
        for name, channels in (("ap0", [3, 1]), ("ue0", [2]), ("ue1", [0]))
    },
}
VIRTUAL = {"usrp.virtual": True, "usrp.timeout_s": 30}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"radios.ue1.channels": None}, "each role names its `channels`"),
        ({"radios.ue1.channels": [0]}, "ue0 has channel 0"),
        ({"radios.ue1.channels": [2]}, "a virtual b210 has at most 2 channels"),
        ({"radios.ap0.channels": [1]}, "one channel for each antenna"),
        ({"radios.ap0.channels": [1, 1]}, "one channel for each antenna"),
        ({"downlink.scheme": "multicast"}, "ap0 can only listen"),
        ({"clock": "free"}, "ap0 can only listen"),
        ({"radios.ue0.driver": "uhd", "radios.ue1.driver": "gnuradio"}, "ue0 is on the same device"),
        ({"usrp.virtual": False, "radios.ue1.address": "local://other"}, "no entry 'other'"),
    ],
)
def test_wiring_that_cannot_work_is_refused(changes, words):
    with pytest.raises(ota.InputError, match=words):
        ota.load_config("lab-one-b210", VIRTUAL | changes)


def test_a_preset_that_was_not_filled_in_says_what_to_type_and_starts_nothing():
    with pytest.raises(ota.InputError, match=r"usrp.nodes.b210.device: type it(?s:.*)bands_hz: type where"):
        ota.open_link("lab-one-b210")


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"bands_hz": [[863e6, 870e6]]}, "outside its limits.bands_hz"),
        ({"bands_hz": [[902e6, 928e6]], "max_tx_gain_db": 40}, "over its limits.max_tx_gain_db of 40"),
    ],
)
def test_a_rehearsal_is_refused_by_the_limits_that_were_typed(limits, words):
    with pytest.raises(ota.LinkError, match=words):
        open_ready_lab(ota.load_config("lab-one-b210", VIRTUAL | {"usrp.nodes.b210.limits": limits})).close()


def test_a_virtual_radio_without_a_gain_gets_one_within_the_typed_limits():
    limits = {"bands_hz": [[902e6, 928e6]], "max_tx_gain_db": 20, "max_duty_cycle": 0.2}
    with closing(open_ready_lab(flat(FOUR | {"usrp.nodes": {"one": {"limits": limits}}}))) as lab:
        facts = lab.describe()["radios"]["ap0"]
    assert facts["tx_gain_db"]["got"] == 20
    assert (facts["limits"]["max_duty_cycle"], facts["limits"]["lease_s"]) == (0.2, 60)


@pytest.mark.parametrize("wiring", [ONE, FOUR])
def test_one_device_sends_and_captures_at_once_and_each_role_keeps_its_antennas(wiring, driver):
    """Each link's gain is the one that a lab with a device for each role has."""
    with closing(open_ready_lab(flat({"downlink.scheme": "ideal"}))) as lab:
        apart = {name: fit(send(lab, [name])[0]["ap0"], burst())[0] for name in ("ue0", "ue1")}
    with closing(open_ready_lab(flat(wiring | driver))) as lab:
        assert len(lab.nodes.processes) == 1 and lab.describe()["radios"]["ue1"]["clock_source"] == "internal"
        tick, sent = lab.next_tick({}) + MARGIN, {"ue0": burst(key=1), "ue1": burst(key=2)}
        emissions = {"ue0": Emission(tick, sent["ue0"]), "ue1": Emission(tick + 30, sent["ue1"])}
        captures, faults = lab.fire(emissions, {"ap0": Window(tick - MARGIN, 2000 + 2 * MARGIN)})
    padded = np.pad(np.concatenate(list(sent.values())), ((0, 0), (MARGIN, MARGIN)))
    padded[1] = np.roll(padded[1], 30)
    gains, residual = np.linalg.lstsq(padded.T, captures["ap0"].T)[:2]
    assert not faults and residual.sum() < 1e-3 * (abs(captures["ap0"]) ** 2).sum()
    assert abs(gains) == pytest.approx(abs(np.array(list(apart.values()))), rel=0.02)


def open_one(bench, **changes):
    roles = {
        "ap0": wire.RoleChannels(channels=(0, 1), tx_gain_db=None, rx_gain_db=30),
        "ue0": wire.RoleChannels(channels=(0,), tx_gain_db=50, rx_gain_db=None),
        "ue1": wire.RoleChannels(channels=(1,), tx_gain_db=44, rx_gain_db=None),
    }
    bench.claim()
    return bench.open(roles=roles, duplex=True, **changes)


def test_a_role_does_only_what_it_was_opened_for_and_a_shared_burst_is_logged_once(make_bench):
    bench = make_bench("ap0", ONE)
    facts = open_one(bench).facts["roles"]
    assert (facts["ue1"]["tx_gain_db"]["got"], facts["ap0"]["rx_antenna"]) == (44, "RX2")
    bench.ask(wire.SetTime(tick=0, at_pps=False))

    def fault(*roles):
        parts = tuple(wire.SendPart(role=role, tick=bench.now() + 50_000, count=200) for role in roles)
        reply = bench.ask(wire.SendOrder(parts=parts, oldest=0), burst(200, len(roles)))
        return reply.fault and reply.fault.kind

    assert [fault("ap0"), fault("ue7"), fault("ue0", "ue0")] == ["limit", "malformed", "malformed"]
    assert not bench.emitted and fault("ue1", "ue0") is None
    assert [(name, gain_db) for name, _, _, gain_db in bench.emitted] == [("ue0", 0), ("ue1", -6)]
    assert [(line["roles"], line["gain_db"]) for line in bursts_in(bench.log)] == [(["ue1", "ue0"], 50)]


def test_every_roles_gain_is_held_to_the_operators_limit(make_bench):
    bench = make_bench("ap0", ONE, max_tx_gain_db=47)
    assert open_one(bench).fault.kind == "limit"


def test_a_device_that_sends_on_a_port_cannot_listen_there(make_bench):
    bench = make_bench("ap0", ONE)
    bench.service._file = bench.file.model_copy(update={"rx_antenna": "TX/RX"})
    assert "rx_antenna: RX2" in open_one(bench).fault.message


@pytest.mark.parametrize("preset", ["lab-one-b210", "lab-two-b210"])
def test_the_small_presets_carry_a_sum(preset, driver):
    figures = ota.measure_link(ota.load_config(preset, VIRTUAL | driver), 3, size=8000)
    assert figures["uplink_nmse_db"] < -22 and not figures["notes"] and "notes" not in figures["link"]


@pytest.mark.parametrize("clock", ["shared", "free"])
def test_a_lab_of_unlike_radios_is_as_good_as_an_even_one(clock):
    even = {"clock": clock, "network.clients": 3}
    unlike = even | {"radios.ue1.virtual_model": "x310", "impairments.pipeline_samples": {"ue2": 150}}
    figures = [ota.measure_link(small(each), 3, size=8000) for each in (even, unlike)]
    assert [radio["model"] for radio in figures[1]["link"]["radios"].values()].count("X310") == 1
    for key in ("uplink_nmse_db", "downlink_nmse_db"):
        assert figures[1][key] == pytest.approx(figures[0][key], abs=1)


def test_echoes_that_outlast_the_prefix_are_named_and_the_proposal_cures_them():
    echo = {
        "usrp.virtual_faults.ue1": ["long-echo"],
        "downlink.scheme": "ideal",
        "faults.on_spoiled": "accept",
    }
    (note,) = ota.measure_link(small(echo), 1, size=4000)["link"]["notes"]
    assert note.startswith("ue1: its echoes") and "outlast the cyclic prefix of 16" in note
    proposal = read_settings(note)
    cured = ota.measure_link(small(echo | proposal), 1, size=4000)
    assert "notes" not in cured["link"] and cured["uplink_nmse_db"] < -25


def read_settings(note):
    pairs = (pair.split(": ") for pair in note.partition("{")[2].rstrip("}").split(", "))
    return {f"ofdm.{key}": float(value) if "." in value else int(value) for key, value in pairs}


@pytest.mark.parametrize("clock", ["free", "gpsdo"])
def test_a_device_with_a_client_and_an_ap_keeps_up_with_the_beacons(clock):
    radios = {name: {"address": "local://one", "channels": [n]} for n, name in enumerate(("ap0", "ue0"))}
    config = small({"clock": clock, "network.antennas": 1, "radios": radios, "ofdm.burst_symbols": 32})
    figures = ota.measure_link(config, 1, size=8000)
    assert figures["uplink_nmse_db"] < -15 and not figures["notes"]


def test_a_dead_cable_on_a_shared_device_is_not_taken_for_a_wrong_carrier(tmp_path):
    dead = {"usrp.virtual_faults.ue1": ["dead-antenna"], "model.name": "linear"}
    result = check_lab(ota.load_config("lab-one-b210", VIRTUAL | dead), tmp_path)
    assert result.radios["ue1"]["problems"] == [
        "no radio hears it: a dead antenna or cable, or too little gain"
    ]


def test_a_client_that_clips_is_named_when_no_client_hears_the_beacon():
    with pytest.raises(ota.LinkError, match=r"lower radios\.ue0\.rx_gain_db"):
        ota.measure_link(
            ota.load_config("lab-two-b210", VIRTUAL | {"radios.ue0.rx_gain_db": 70}), 1, size=500
        )
