import math
from pathlib import Path

import pandas as pd
import pytest

import otafl_hw as ota
from fl.settings import CODECS
from otafl_hw.reports import around
from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.storage.reading import write_yaml
from otafl_hw.studies import searching
from otafl_hw.studies.plan import load_plan
from phy.schemes import SCHEMES
from tests.runs.parts import TINY

STUDY = {
    "set": TINY | {"training.rounds": 2},
    "vary": {"link": {"exact": {"uplink.scheme": "ideal"}, "slow": {"training.learning_rate": 1e-4}}},
    "seeds": 2,
    "search": {"factors": [1e-3, 1, 1e3], "seeds": [7], "beyond": 0},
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
    (alternative,) = case.alternatives
    assert alternative.searched == {"uplink.codecs.1.options.step": 0.5}
    config = alternative.config({"uplink.codecs.1.options.step": 500, "training.learning_rate": 0.3})
    assert (
        config.uplink.codecs[1].options == {"step": 500, "other": 1} and config.training.learning_rate == 0.3
    )


def searched(case, figures, **settings):
    """Search one case, whose runs are not made: `figures` gives each one's summary from its config."""
    content = {"set": TINY | {"training.until": {"test_accuracy": 0.9}}, "vary": {"link": {"own": case}}}
    plan = load_plan(study(content | {"search": {"factors": [0.5, 1, 2], "seeds": [7]} | settings}))
    tried = []

    def sweep(trials, folder):
        tried.extend(each.config for each in trials.cases)
        entries = [
            Entry(each.labels, 7, Path(folder), "simulation", "finished", summary=figures(each.config))
            for each in trials.cases
        ]
        return ResultSet([], entries, "")

    plan, rows = searching.search(plan, sweep)
    assert len({each.model_dump_json() for each in tried}) == len(tried)
    return plan.cases[0].config, rows


def peak_at(rate):
    return lambda config: {"test_accuracy": -abs(math.log(config.training.learning_rate / rate))}


@pytest.mark.parametrize(
    ("peak", "tried", "chosen"),
    [
        (0.1, [0.05, 0.1, 0.2], 0.1),
        (0.4, [0.05, 0.1, 0.2, 0.4, 0.8], 0.4),
        (0.025, [0.0125, 0.025, 0.05, 0.1, 0.2], 0.025),
        (100, [0.05, 0.1, 0.2, 0.4, 0.8, 1.6], 1.6),
    ],
)
def test_the_search_goes_on_past_an_edge_until_the_best_is_inside(peak, tried, chosen):
    config, (row,) = searched({}, peak_at(peak), beyond=3)
    assert row["Tried"] == tried and config.training.learning_rate == row["Chosen"] == chosen
    assert ("edge" in row["Remark"]) == (peak == 100)


def test_each_key_is_searched_in_whole_numbers_if_it_must_be_and_within_its_range():
    case = {
        "uplink": {"scheme": "digital", "options": {"bits": 3, "gap_db": 1}},
        "uplink.codecs": [{"name": "top-k", "options": {"keep": 0.2}}],
        "search": ["uplink.options.bits", "uplink.codecs.0.options.keep", "uplink.options.gap_db"],
    }

    def figures(config):
        options = config.uplink.options
        return {
            "test_accuracy": config.uplink.codecs[0].options["keep"]
            - options["bits"]
            - abs(options["gap_db"] - 0.5)
        }

    config, rows = searched(case, figures)
    assert [row["Tried"] for row in rows] == [[1, 2, 3, 6], [0.1, 0.2, 0.4, 0.8], [0.25, 0.5, 1, 2]]
    assert config.uplink.options == {"bits": 1, "gap_db": 0.5} and config.uplink.codecs[0].options == {
        "keep": 0.8
    }
    assert not any(row["Remark"] for row in rows)


def test_the_cheapest_alternative_that_reaches_the_target_wins():
    outcomes = {"ideal": (0.89, 1), "mmse": (0.9, 20), "mrc": (0.99, 30)}

    def figures(config):
        accuracy, cost = outcomes[config.uplink.scheme]
        return {"test_accuracy": accuracy, "channel_uses": cost + abs(config.training.learning_rate - 0.2)}

    case = {"best_of": [{"name": name, "uplink": {"scheme": name}} for name in outcomes]}
    config, rows = searched(case, figures, cost="channel_uses")
    assert (config.uplink.scheme, config.training.learning_rate) == ("mmse", 0.2)
    assert [row["Won"] for row in rows] == ["no", "yes", "no"]


def test_axes_leave_their_centre_one_at_a_time_and_the_figure_follows_each(in_process):
    content = {
        "set": TINY | {"training.rounds": 1},
        "vary": {
            "uplink.power_dbm": [0, 10],
            "training.local_steps": [1, 2],
            "uplink.scheme": ["mrc", "mmse"],
        },
        "around": {"uplink.power_dbm": 10, "training.local_steps": 1},
        "cost_to_reach": {"uplink_energy_mj": [0.01, 1.0]},
        "figures": [{"x": "round"}],
    }
    results = ota.sweep(study(content), "out")
    runs = results.runs[results.runs["uplink.scheme"] == "mrc"].set_index(list(content["around"]))
    assert sorted(runs.index) == [(0, 1), (10, 1), (10, 2)] and Path("out/figure-1-around.pdf").exists()
    by_power, by_steps, unreached, _ = around.draw(results).axes
    for axes, points in ((by_power, [(0, 1), (10, 1)]), (by_steps, [(10, 1), (10, 2)])):
        assert list(axes.lines[0].get_ydata()) == pytest.approx(list(runs.uplink_energy_mj[points]))
    assert [line.get_marker() for line in unreached.lines].count("x") == 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"search": {"factors": [1, 2], "seeds": [1]}}, "from the study's seeds"),
        (
            {"search": {"factors": [1, 2], "seeds": [7], "key": "training.clip_norm"}},
            "should be set to a number",
        ),
        ({"search": {"factors": [1, 1], "seeds": [7]}}, "given twice"),
        ({"search": {"factors": [1, 2], "seeds": [7], "cost": "symbols"}}, "none of rounds"),
        ({"search": {"factors": [1, 2], "seeds": [7], "cost": "rounds"}}, "needs a target"),
        ({"vary": {"link": {"exact": {"best_of": [{}]}}}}, "a `name` of its own"),
        (
            {"vary": {"link": {"exact": {"best_of": [{"name": "a"}]}}}, "search": None},
            "needs the study's `search`",
        ),
        ({"around": {"link": "slo"}}, "around.link: .*did you mean `slow`"),
        ({"reference": {"link": "exakt"}}, "did you mean `exact`"),
        ({"reference": {"lnk": "exact"}}, "did you mean `link`"),
        ({"accuracy_at": {"symbols": 5}}, "no cost .* did you mean `uplink_symbols`"),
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
    assert len(terms) == 1 and all(case.alternatives[0].searched for case in cases)
