"""An error that weak radios cause is put down to them, once, and no other error is."""

import re

import numpy as np
import pytest

import otafl_hw as ota
from tests.link.support import bench, updates

ONE_WEAK, THREE_WEAK, EVEN = [-55, -55, -85, -55], [-85, -85, -85, -55], [-55] * 4


def with_gains(tmp_path, gains_db, settings):
    gains = 10 ** (np.array(gains_db) / 10)
    np.savez(
        tmp_path / "gains.npz", correlation=gains[:, None, None, None] * np.tile(np.eye(2), (4, 2, 1, 1))
    )
    return bench({"network.file": tmp_path / "gains.npz"}, settings)


def weak_notes(metrics):
    return [note for note in metrics["notes"] if note.startswith("weak radios")]


def named(note):
    return {name: int(under_db) for name, under_db in re.findall(r"(ue\d+) is (\d+) dB under", note)}


def test_gains_30_db_apart_are_named_once_and_the_advice_helps(tmp_path):
    config = with_gains(tmp_path, THREE_WEAK, {"uplink.scheme": "mmse"})
    figures = ota.measure_link(config, 3, size=4000)
    [note] = weak_notes(figures)
    assert named(note) == pytest.approx({"ue0": 30, "ue1": 30, "ue2": 30}, abs=5)
    assert "uplink.scheme: aligned" in note
    advised = ota.measure_link(ota.load_config(config, {"uplink.scheme": "aligned"}), 3, size=4000)
    assert advised["uplink_nmse_db"] < figures["uplink_nmse_db"] - 5


STATISTICS = {"backend": "sionna", "channel.model": "rayleigh", "channel.snr_db": 20}


@pytest.mark.parametrize(
    ("settings", "words", "not_words"),
    [
        ({"uplink.scheme": "mmse", "channel.snr_db": 60}, "aligned", "transmit power"),
        ({"uplink.scheme": "mrc"}, "aligned", "transmit power"),
        (STATISTICS | {"uplink.scheme": "mmse", "uplink.options": {"group_size": 2}}, "transmit power", "%"),
        (STATISTICS | {"uplink.options": {"noise_limit": None}}, "transmit power", "aligned"),
        (STATISTICS | {"uplink.scheme": "power-control", "channel.snr_db": 10}, "% of its weight", "aligned"),
    ],
    ids=["near-far", "mrc", "turns", "aligned", "under-weighted"],
)
def test_the_weak_radio_is_named_under_any_scheme_with_the_advice_that_fits(
    tmp_path, settings, words, not_words
):
    with ota.open_link(with_gains(tmp_path, ONE_WEAK, settings)) as link:
        [note] = weak_notes(link.aggregate(updates(4, 4000), [1, 1, 2, 1]).metrics)
    assert named(note) == pytest.approx({"ue2": 30}, abs=5)
    assert words in note and not_words not in note


@pytest.mark.parametrize(
    "settings", [{"uplink.scheme": "mrc"}, {"uplink.scheme": "mmse", "channel.snr_db": 5}]
)
def test_a_large_error_among_even_gains_is_not_put_down_to_any_radio(tmp_path, settings):
    figures = ota.measure_link(with_gains(tmp_path, EVEN, settings), 3, size=2000)
    assert figures["uplink_nmse_db"] > -10 and not weak_notes(figures)


@pytest.mark.parametrize(("preset", "settings"), [("demo", {}), ("virtual-lab", {"backend": "sionna"})])
def test_the_ordinary_presets_get_no_note(preset, settings):
    assert not weak_notes(ota.measure_link(ota.load_config(preset, settings), 5, size=2000))


def test_a_link_that_goes_on_from_a_saved_state_does_not_repeat_it(tmp_path):
    config = with_gains(tmp_path, ONE_WEAK, STATISTICS | {"uplink.scheme": "mmse"})
    with ota.open_link(config) as first, ota.open_link(config) as second:
        assert weak_notes(first.aggregate(updates(4)).metrics)
        second.load_state_dict(first.state_dict())
        metrics = second.aggregate(updates(4)).metrics
        assert metrics == first.aggregate(updates(4)).metrics and not weak_notes(metrics)
