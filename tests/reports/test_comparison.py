import csv
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from torch import nn

import otafl_hw as ota
from otafl_hw.reports import charts, tables
from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.settings import Chart
from otafl_hw.runs import notices
from tests.runs.parts import tiny

NAMES = ["<b>x</b>", "=1+1", r"_50% & $\oops$ 漢"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    configs = [tiny(name=name) for name in NAMES]
    configs += [tiny(name="sweep", seed=seed, uplink__power_dbm=dbm) for dbm in (-20, 0) for seed in (0, 1)]
    return [ota.run(config, root / str(index), report=False).folder for index, config in enumerate(configs)]


def test_names_stay_text_in_the_page_the_csv_and_the_table(folders, tmp_path):
    page = ota.report(folders, tmp_path).read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>" not in page
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)', page))
    assert all((tmp_path / name).is_file() for name in re.findall(r'href="([^"]*)', page))
    assert [path.read_bytes()[:4] for path in tmp_path.glob("*.pdf")] == [b"%PDF"] * 10
    for name in ("summary.csv", "runs.csv", "rounds.csv"):
        with (tmp_path / name).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        assert {row["source"] for row in rows} == {NAMES[0], "'=1+1", NAMES[2], "sweep"}
        assert min(float(row["uplink.power_dbm"] or 0) for row in rows) == -20
    assert r"\_50\% \& \$\textbackslash{}oops\$" in (tmp_path / "summary.tex").read_text()


def test_a_single_run_gets_its_own_page(folders):
    assert "<h1>&lt;b&gt;x&lt;/b&gt;</h1>" in ota.report(folders[:1]).read_text()


def test_runs_that_differ_only_in_seed_are_pooled(folders):
    results = ota.load_results(*folders[3:], folders[3])
    assert len(results.runs) == 4 and len(results.rounds) == 16
    for row, (_, runs) in zip(tables.summary(results), results.runs.groupby("uplink.power_dbm"), strict=True):
        low, high = stats.ttest_1samp(runs.uplink_nmse_db, 0).confidence_interval()
        assert row["uplink_nmse_db"] == pytest.approx((low + high) / 2)
        assert row["uplink_nmse_db_ci95"] == pytest.approx((high - low) / 2)
    last = results.rounds[results.rounds["round"] == 4]
    assert last.total_energy_mj.tolist() == pytest.approx(results.runs.energy_mj.tolist())
    (line,) = charts.draw(Chart(x="power_dbm", y="uplink_nmse_db"), results).axes[0].lines
    assert line.get_ydata() == pytest.approx(
        results.runs.groupby("uplink.power_dbm").uplink_nmse_db.mean().values
    )


def test_a_repeat_under_one_seed_narrows_no_interval(folders, tmp_path):
    repeat = ota.run(folders[0] / "config.yaml", tmp_path / "again", report=False).folder
    assert [row["runs"] for row in tables.summary(ota.load_results(folders[0], repeat))] == [1, 1]


def test_a_diverged_run_is_left_out_and_the_legend_says_so():
    def entry(seed, status, values):
        rounds = [{"round": number, "test_accuracy": value} for number, value in enumerate(values, 1)]
        return Entry({"case": "a"}, seed, Path(), "simulation", status, rounds=rounds)

    entries = [entry(0, "finished", [0.2, 0.6]), entry(1, "finished", [0.4, 0.8]), entry(2, "diverged", [0])]
    figure = charts.draw(Chart(), ResultSet([], entries, ""))
    assert np.allclose(figure.axes[0].lines[0].get_xydata(), [[1, 30], [2, 70]])
    assert figure.legends[0].texts[0].get_text() == "a (1 of 3 diverged)"


def test_a_comparison_overwrites_nothing_else(folders, tmp_path):
    with pytest.raises(ota.InputError, match="holds no comparison"):
        ota.report(folders, folders[0])
    with pytest.raises(ota.InputError, match="holds no run"):
        ota.report([folders[0], tmp_path])


def test_virtual_and_uncalibrated_radios_are_admitted():
    assert not notices.of_link({"virtual": False, "radios": {"ue0": {"calibrated": True}}})
    virtual, nominal = notices.of_link({"virtual": True, "radios": {"ue0": {"calibrated": False}}})
    assert "not measured" in virtual and "nominal" in nominal


def test_runs_of_different_model_objects_are_not_pooled_as_seeds(tmp_path):
    models = [nn.Sequential(nn.Linear(4, width), nn.Linear(width, 10)) for width in (2, 3)]
    for seed, model in enumerate(models):
        ota.run(tiny(seed=seed), tmp_path / str(seed), model=model, report=False)
    (tmp_path / "lab-check").mkdir()
    (tmp_path / "lab-check" / "check.html").touch()
    assert ota.load_results(*tmp_path.iterdir()).runs["parameters"].nunique() == 2
