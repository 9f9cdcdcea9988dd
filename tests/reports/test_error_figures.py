"""An error that is unknown, exact or short of clients is shown as such, and flatters no mean."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.reports import charts, tables
from otafl_hw.reports.link import print_figures
from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.settings import Chart
from phy.units import EXACT_DB
from tests.runs.parts import blobs, network, tiny

LOST = {"uplink_nmse_db": None, "update_nmse_db": None, "senders_nmse_db": -30, "missing_weight": 0.5}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return ota.run(tiny(training__rounds=2), tmp_path_factory.mktemp("run"), report=False)


@pytest.fixture
def run_with(stored, tmp_path):
    def edited(*changes):
        folder = shutil.copytree(stored.folder, tmp_path / "run", dirs_exist_ok=True)
        lines = [json.dumps(r | change) + "\n" for r, change in zip(stored.metrics, changes, strict=True)]
        (folder / "metrics.jsonl").write_text("".join(lines))
        return ota.load_run(folder)

    return edited


def heard(level):
    return dict.fromkeys(("uplink_nmse_db", "senders_nmse_db", "update_nmse_db"), level)


def test_one_unknown_round_makes_the_mean_unknown(run_with):
    unreported = {"trained": [0, 1], "client_weights": None, "effective_clients": None}
    run = run_with(heard(-30), LOST | unreported | {"kept": 0.5, "logged": ["kept"]})
    assert run.summary()["uplink_nmse_db"] is run.summary()["effective_clients"] is None
    assert "uplink NMSE unknown, senders' NMSE -30.0 dB" in run.outcome()
    assert "25% of the weight missing" in run.outcome()
    page = ota.report([run.folder]).read_text()
    for text in (
        "unknown in 1 of 2 rounds",
        "up to 50% of",
        "as few as 2",
        "<h2>kept</h2>",
        "Missing weight",
    ):
        assert text in page
    assert page.count(">unknown<") == 2 and "Clients&#39; weights" not in page


def test_exact_rounds_count_and_a_codecs_error_shows_only_where_it_differs(run_with):
    run = run_with(heard(EXACT_DB), heard(-20))
    assert run.summary()["uplink_nmse_db"] == pytest.approx(-23.01, abs=0.01)
    assert "update NMSE" not in run.outcome() and "missing" not in run.outcome()
    coded = heard(EXACT_DB) | {"update_nmse_db": -3, "statistics_nmse_db": -40}
    assert (
        "uplink NMSE exact, update NMSE -3.0 dB, statistics' NMSE -40.0 dB"
        in run_with(coded, coded).outcome()
    )


def test_a_design_that_silences_clients_says_so_in_the_terminal(tmp_path, capsys):
    joint = {"uplink__scheme": "aligned", "downlink__scheme": "multicast", "beams__design": "joint"}
    config = tiny(**joint, network__aps=1, training__rounds=1, training__participants=3)
    run = ota.run(config, tmp_path, progress=True, report=False)
    printed = " ".join(capsys.readouterr().err.split())
    assert run.metrics[0]["missing_weight"] > 0 and "of the weight missing" in run.outcome()
    assert "weight missing" in printed and "error-free" not in printed
    assert "Left unused: training.participants" in printed
    assert "Left unused: training.participants" in ota.report([tmp_path]).read_text()


def test_no_mean_over_seeds_skips_an_unknown_or_an_exact_one():
    cases = {
        "lost": [heard(-30), LOST],
        "exact": [heard(EXACT_DB)] * 2,
        "some": [heard(EXACT_DB), heard(-20)],
    }
    entries = []
    for case, seeds in cases.items():
        for seed, figures in enumerate(seeds):
            figures = {"missing_weight": 0} | figures
            rounds = [figures | {"round": 1}]
            entries.append(Entry({"case": case}, seed, Path(), "", "finished", None, figures, rounds))
    results = ResultSet([], entries, "")
    rows = tables.in_words(tables.summary(results), results)
    assert [row["Uplink NMSE (dB)"] for row in rows] == ["unknown", "exact", "-23.01"]
    assert rows[0]["Senders' NMSE (dB)"].startswith("-30.00") and "Update NMSE (dB)" not in rows[0]
    assert rows[0]["Missing weight (%)"].startswith("25.0")
    for chart in (Chart(y="uplink_nmse_db"), Chart(x="case", y="uplink_nmse_db")):
        (line,) = charts.draw(chart, results).axes[0].lines
        assert [y for y in line.get_ydata() if not math.isnan(y)] == pytest.approx([-23.01], abs=0.01)
    assert {text.get_text() for text in charts.draw(Chart(y="uplink_nmse_db"), results).legends[0].texts} == {
        "some (exact in 1 of 2 rounds)",
        "exact (exact)",
        "lost (unknown in 1 of 2 rounds, up to 50% of the weight\nmissing)",
    }
    (line,) = charts.draw(Chart(x="uplink_nmse_db", y="cdf"), results).axes[0].lines
    assert np.array_equal(line.get_xydata(), [[-20, 0.5], [-20, 1]])
    assert {"senders_nmse_db", "missing_weight"} < {chart.y for chart in charts.usual_charts(results)}


def test_a_link_measurement_in_words(capsys):
    common = {"client_gains": [1.0, None], "client_gain_errors": [0.1, None], "notes": [], "link": {}}
    print_figures(common | LOST)
    print_figures(common | heard(EXACT_DB) | {"missing_weight": 0, "effective_clients": None})
    printed = re.sub(" +", " ", capsys.readouterr().out)
    assert "Uplink NMSE (dB) unknown\nSenders' NMSE (dB) -30\nMissing weight (%) 50\n" in printed
    assert "Uplink NMSE (dB) exact\nEffective clients unknown\n" in printed and "ue1 not scheduled" in printed


def test_only_runs_on_the_same_data_and_code_are_seeds(tmp_path):
    def runs(name, *parts):
        folders = [tmp_path / f"{name}{seed}" for seed in range(len(parts))]
        for seed, (folder, part) in enumerate(zip(folders, parts, strict=True)):
            ota.run(tiny(seed=seed, training__rounds=1), folder, report=False, **part)
        results = ota.load_results(*folders)
        return [row["runs"] for row in tables.summary(results)], " ".join(results.cautions)

    data, other = blobs(), blobs()
    counts, why = runs("data", {"data": data}, {"data": data}, {"data": other})
    assert counts == [2, 1] and "training inputs" in why
    models = [torch.nn.Sequential(network(), last) for last in (*[torch.nn.ReLU()] * 2, torch.nn.Tanh())]
    assert runs("drawn", *({"model": model} for model in models[:2])) == ([2], "")
    assert runs("code", *({"model": model} for model in models[1:]))[0] == [1, 1]
    assert runs("pretrained", *({"model": models[index]} for index in (0, 0, 1)))[0] == [2, 1]


def test_a_comparison_leaves_none_of_an_earlier_ones_files(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "usual_charts", lambda results: [Chart(), Chart(y="test_loss")])
    ota.report([stored.folder], tmp_path)
    shutil.copy(tmp_path / "figure-2-test_loss-round.pdf", tmp_path / "figure-2-test_loss-round-kept.pdf")
    ota.report([Path(__file__).parents[1] / "stored/study-1/link"], tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.pdf")) == [
        "figure-1-cdf-uplink_nmse_db.pdf",
        "figure-2-test_loss-round-kept.pdf",
    ]
    assert not (tmp_path / "rounds.csv").exists()
