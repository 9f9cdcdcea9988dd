from pathlib import Path

import pandas as pd
import pytest

import otafl_hw as ota
from fl.settings import CODECS
from otafl_hw.storage.reading import write_yaml
from otafl_hw.studies.plan import load_plan
from phy.schemes import SCHEMES
from tests.runs.parts import TINY

STUDY = {
    "set": TINY | {"training.rounds": 2},
    "vary": {"link": {"exact": {"uplink.scheme": "ideal"}, "slow": {"training.learning_rate": 1e-4}}},
    "seeds": 2,
    "search": {"factors": [1e-3, 1, 1e3], "seeds": [7]},
    "reference": {"link": "exact"},
    "accuracy_at": {"rounds": 1},
    "cost_to_reach": {"uplink_symbols": 1.0},
    "figures": [{"x": "total_uplink_symbols"}],
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def study(content):
    Path("mine.yaml").write_text(write_yaml(content))
    return "mine.yaml"


def test_each_case_runs_with_the_best_of_its_search_on_other_seeds(in_process):
    results = ota.sweep(study(STUDY), "out")
    tried = ota.load_results("out/search").runs
    assert set(tried.seed) == {7} and len(tried) == 6 and set(results.runs.seed) == {0, 1}
    for row, start in zip(results.searched, (0.1, 1e-4), strict=True):
        own = tried[(tried.link == row["link"]) & (tried.status == "finished")]
        best = start * own["search factor"][own.test_accuracy.idxmax()]
        runs = [ota.load_run(each.folder) for each in results.entries if each.labels["link"] == row["link"]]
        rates = [run.manifest["config"]["training"]["learning_rate"] for run in runs]
        assert [row["Chosen"], *rates] == pytest.approx([best] * 3)
    assert "edge" in results.searched[1]["Remark"]

    page = Path("out/report.html").read_text()
    assert all(
        text in page for text in ("Paired differences from link=exact", "not reached in", "same test set")
    )
    first = results.rounds[results.rounds["round"] == 1].groupby("link").test_accuracy.mean()
    difference = pd.read_csv("out/differences.csv").test_accuracy_at_1_rounds.item()
    assert difference == pytest.approx(first["slow"] - first["exact"])
    in_process.clear()
    assert ota.sweep("mine.yaml", "out").searched == results.searched and not in_process


def test_a_case_may_search_an_option_of_its_codec():
    codecs = [{"name": "mine:First"}, {"name": "mine:Second", "options": {"step": 0.5, "other": 1}}]
    own = {"uplink.codecs": codecs, "search": "uplink.codecs.1.options.step"}
    case = load_plan(study(STUDY | {"vary": {"link": {"exact": {}, "own": own}}})).cases[1]
    found = [each.config.uplink.codecs[1].options for each in case.candidates.values()]
    assert found == [{"step": step, "other": 1} for step in (0.0005, 0.5, 500)]
    assert {each.config.training.learning_rate for each in case.candidates.values()} == {0.1}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"search": {"factors": [1, 2], "seeds": [1]}}, "from the study's seeds"),
        (
            {"search": {"factors": [1, 2], "seeds": [7], "key": "training.clip_norm"}},
            "should be set to a number",
        ),
        ({"reference": {"link": "exakt"}}, "did you mean `exact`"),
        ({"reference": {"lnk": "exact"}}, "did you mean `link`"),
        ({"accuracy_at": {"symbols": 5}}, "none of rounds, uplink_symbols"),
        ({"cost_to_reach": {"rounds": 90}}, "cost_to_reach.rounds"),
        ({"measure": "link", "figures": []}, "needs `measure: training`"),
        ({"figures": [{"compute_s": 1}]}, "compute_s needs a time"),
        ({"extends": "cell-free-fig9"}, "no such shipped study"),
    ],
)
def test_mistakes_are_named(changes, cause):
    with pytest.raises(ota.InputError, match=cause):
        load_plan(study(STUDY | changes))


def test_a_file_adds_its_case_to_a_shipped_study():
    mine = {"extends": "cell-free-fig4", "vary": {"system": {"mine": {}}}, "quick": {"seeds": 20}}
    plan = load_plan(study(mine), quick=True)
    assert [case.labels["system"] for case in plan.cases[:4]] == [
        "error-free",
        "cell-free",
        "cellular",
        "mine",
    ]
    assert len(plan.seeds) == 20 and plan.cases[3].config.training.rounds == 12


@pytest.mark.parametrize("quick", [False, True])
def test_a_users_part_meets_every_baseline_on_equal_terms(quick):
    mine = {"extends": "baselines", "vary": {"method": {"mine": {"uplink.scheme": "mine:Scheme"}}}}
    cases = load_plan(study(mine), quick=quick).cases
    configs = [case.config for case in cases]
    assert {c.uplink.scheme for c in configs} == SCHEMES.keys() - {"ideal", "local-mmse"} | {"mine:Scheme"}
    assert {codec.name for c in configs for codec in c.uplink.codecs} == CODECS.keys()
    assert {c.training.scheduler for c in configs} == {"all", "best-channel", "error-target"}
    terms = {(c.training.until["uplink_symbols"], c.uplink.power_dbm, c.uplink.alpha) for c in configs}
    assert len(terms) == 1 and {len(case.candidates) for case in cases} == {5}
