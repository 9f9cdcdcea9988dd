"""Figures that could flatter, or that would mean one thing here and another there."""

from pathlib import Path

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.build.tasks import build_task
from otafl_hw.measure import run_trials
from phy.link.metrics import energy
from phy.units import EXACT_DB, to_db
from tests.link.support import bench, mean_and_error, small, updates
from tests.runs.parts import tiny

CASES = Path(__file__).parents[1] / "cases"
JOINT = {"uplink.scheme": "aligned", "downlink.scheme": "multicast", "beams.design": "joint"}


def nmse_db(estimate, mean):
    return to_db(float(energy(estimate - mean) / energy(mean)))


def test_a_lost_client_counts_as_error():
    sent = updates(4)
    with ota.open_link(
        bench({"backend": "sionna", "network.client_gain_db": [-140, -55], "seed": 1})
    ) as link:
        result = link.aggregate(sent)
    metrics, heard = result.metrics, result.metrics["participants"]
    assert metrics["missing_weight"] == pytest.approx(1 - len(heard) / 4) and len(heard) < 4
    assert metrics["uplink_nmse_db"] == pytest.approx(nmse_db(result.estimate, sent.mean(0)), abs=1e-3)
    assert metrics["senders_nmse_db"] == pytest.approx(
        nmse_db(result.estimate, sent[heard].mean(0)), abs=1e-3
    )
    assert metrics["predicted_nmse_db"] == pytest.approx(metrics["uplink_nmse_db"], abs=1)


def test_where_a_client_never_trained_the_error_is_unknown_but_to_the_probes(tmp_path):
    config = tiny(**JOINT, network__aps=1, uplink__power_dbm=40, downlink__power_dbm=70)
    rounds = [each for each in ota.run(config, tmp_path, report=False).metrics if len(each["trained"]) < 4]
    assert len(rounds) >= 2
    for metrics in rounds:
        assert metrics["uplink_nmse_db"] is metrics["update_nmse_db"] is None
        assert metrics["trained"] == metrics["participants"]
        assert metrics["missing_weight"] > 0 and np.isfinite(metrics["senders_nmse_db"])
    figures = ota.measure_link(ota.load_config("beamforming", {"beams.design": "joint"}), 1, size=2000)
    assert figures["uplink_nmse_db"] > figures["senders_nmse_db"] + 20 and figures["missing_weight"] > 0.5


@pytest.mark.parametrize("scheduler", ["all", "random"])
def test_the_link_is_measured_with_the_runs_weights_and_participants(scheduler, tmp_path):
    settings = {"uplink.scheme": "paper-mrc", "data.concentration": 0.1, "uplink.power_dbm": 40}
    config = tiny(**settings, training__scheduler=scheduler, training__participants=2)
    run, figures = ota.run(config, tmp_path, report=False), ota.measure_link(config, 4, size=4000)
    actual, due = (np.ma.masked_equal(run.column(key), 0) for key in ("client_weights", "intended_weights"))
    gains = (actual / due).mean(0)
    assert gains.max() > 2
    assert figures["predicted_client_gains"] == pytest.approx(gains.tolist(), rel=0.02)


@pytest.mark.parametrize(
    ("config", "limit_db"),
    [
        (lambda: ota.load_config("demo", {"network": {"clients": 4, "aps": 2, "antennas": 2}, "channel.model": "file",
                                          "channel.file": CASES / "blocked-ap.npz"}), -47),
        (lambda: bench({"backend": "usrp", "usrp.virtual_faults": {"ap1": ["dead-antenna"]}}), -20),
    ],
    ids=["blocked", "dead"],
)  # fmt: skip
def test_mmse_groups_follow_what_the_channel_can_separate(config, limit_db):
    figures = ota.measure_link(ota.load_config(config(), {"uplink.scheme": "mmse"}), 2, size=6000)
    assert figures["uplink_nmse_db"] < limit_db
    assert figures["client_gains"] == pytest.approx([1] * 4, abs=0.03)


def test_mmse_takes_no_turns_where_all_antennas_hear():
    assert (
        ota.measure_link(bench({"uplink.scheme": "mmse", "backend": "sionna"}), 10, size=500)["notes"] == []
    )


def test_each_turn_has_its_own_pilot_noise():
    settings = {"uplink.scheme": "mmse", "uplink.options.group_size": 1, "uplink.pilot_boost_db": -25}
    with ota.open_link(small(settings, {"network.client_gain_db": [-110, -110]})) as link:
        results = [trial.result for trial in run_trials(link, 20, 2000)]
    ratio, error = mean_and_error([float(energy(r.estimate - r.target)) / r.predicted_error for r in results])
    assert ratio == pytest.approx(1, abs=4 * error)


@pytest.mark.parametrize(
    ("backend", "settings", "share"),
    [
        (small, {"channel.coherence_symbols": 4}, 2 / 4),  # two symbols of pilots in each block
        (bench, {"ofdm.burst_symbols": 32}, 8 / 32),  # preamble, pilots, blanks and tracking, two each
    ],
)
def test_digital_upload_pays_for_pilots_as_long_as_it_sends(backend, settings, share):
    figures = ota.measure_link(
        backend(settings, {"uplink.scheme": "digital", "uplink.options.access": "turns"}), 1, size=3000
    )
    data_s = figures["airtime_s"] - figures["pilot_airtime_s"]
    assert figures["pilot_airtime_s"] == pytest.approx(share * data_s, rel=0.05)


def test_a_scheme_gives_the_same_by_name_and_as_an_object():
    settings = {"network.association": "interference", "network.pilots": 2, "uplink.power_dbm": -10}
    named = ota.measure_link(small(settings, {"uplink.scheme": "paper-mrc"}), 1, size=500)
    assert named == ota.measure_link(small(settings), 1, size=500, scheme=ota.schemes.PaperMrc())
    assert named["link"]["serving"] != ota.measure_link(small(settings), 1, size=500)["link"]["serving"]


def test_an_error_free_link_is_exact_whatever_it_carries():
    with ota.open_link(small({"uplink.scheme": "ideal", "uplink.payload": "models"})) as link:
        link.broadcast(updates(1)[0])
        result = link.aggregate(1e-3 * updates(6))
    assert nmse_db(result.estimate, result.target) > -120
    assert result.metrics["uplink_nmse_db"] == result.metrics["senders_nmse_db"] == EXACT_DB


def test_the_check_values_show_the_error():
    figures = ota.measure_link(bench({"uplink.scheme": "mmse", "backend": "sionna"}), 10, size=4000)
    assert figures["estimated_nmse_db"] == pytest.approx(figures["uplink_nmse_db"], abs=1)


def normalised(width=16):
    layers = (
        torch.nn.Linear(4, width),
        torch.nn.BatchNorm1d(width),
        torch.nn.ReLU(),
        torch.nn.Linear(width, width),
    )
    return torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 3))


def unscaled():
    labels = torch.arange(400) % 3
    inputs = 100 * (torch.randn(400, 4) + 3 * torch.nn.functional.one_hot(labels, 4))
    return (inputs[100:], labels[100:]), (inputs[:100], labels[:100])


@pytest.mark.parametrize("downlink", ["ideal", "multicast"])
def test_batchnorms_statistics_neither_drown_the_weights_nor_each_other(downlink, tmp_path):
    parts = {
        "model.name": f"{__name__}:normalised",
        "data.name": f"{__name__}:unscaled",
        "data.partition": "iid",
    }
    settings = parts | {"training.rounds": 1, "training.local_steps": 20, "downlink.power_dbm": 60}
    air, exact = (
        ota.run(tiny(**settings, **link), tmp_path / str(len(link)), report=False)
        for link in ({"downlink.scheme": downlink, "uplink.scheme": "mmse"}, {"uplink.scheme": "ideal"})
    )
    got, wanted = air.state_dict(), exact.state_dict()
    names = [name for name, _ in normalised().named_parameters()]
    start = build_task(tiny(**settings)).learner.model.state_dict()
    updates = (torch.cat([(each[name] - start[name]).flatten() for name in names]) for each in (got, wanted))
    assert nmse_db(*updates) == pytest.approx(air.metrics[0]["uplink_nmse_db"], abs=1)
    assert max(air.metrics[0]["uplink_nmse_db"], air.metrics[0]["statistics_nmse_db"]) < -12
    assert wanted["1.running_var"].mean() > 1000 * wanted["4.running_var"].mean()
    for name in ("1.running_var", "4.running_var"):  # at one scale, the second would have 60 dB more
        assert nmse_db(got[name] - start[name], wanted[name] - start[name]) < -5


def test_a_measurement_shows_its_parts_what_a_run_would():
    class Shapes(ota.Codec):
        def encode(self, update, client):
            self.seen = client.shapes
            return update

    codec, config = Shapes(), tiny(training__scheduler=f"{__name__}:AllButTheFirst")
    assert ota.measure_link(config, 1, codecs=[codec])["client_gains"][0] is None
    assert codec.seen == [(7, 4), (7,), (7,), (7,), (3, 7), (3,)]


class AllButTheFirst(ota.Scheduler):
    def invite(self, round):
        return np.arange(1, len(round.sizes))

    def select(self, round, trained, updates):
        return np.flatnonzero(updates.any(1))
