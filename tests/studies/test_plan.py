import pytest

from otafl_hw.studies.plan import load_plan
from phy.errors import InputError


@pytest.fixture
def plan(tmp_path):
    def load(text, base="extends: demo", **keywords):
        (tmp_path / "base.yaml").write_text(base)
        (tmp_path / "study.yaml").write_text(text)
        return load_plan(tmp_path / "study.yaml", **keywords)

    return load


def labels(plan):
    return [repr(label) for case in plan.cases for label in case.labels.values()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vary: {training.participants: [2, 5], data.concentration: [0.1, 1]}", "(?s)scheduler.*dirichlet"),
        ("vary: {training.participants: [2]}", "training.scheduler"),
        ("vary: {beams.design: [unbiased, random]}", "uplink.scheme: aligned"),
        ("vary: {spread: {none: null, wide: {channel: {delay_spread_s: 1e-6}}}}", "spread: .*model: tdl"),
        ("vary: {twice: {a: {uplink.scheme: mrc}, b: null}}", "the same config"),
        ("set: {uplink.alpha: 1}\nvary: {power: {low: {uplink.power_dbm: 0}, high: {}}}", "uplink.alpha"),
        ("base: virtual-lab\nvary: {uplink.power_dbm: [0, 10]}", "channel.snr_db"),
        ("measure: link\nvary: {training.learning_rate: [0.1, 1]}", "measure: training"),
        ("set: {data.dir: digits}", "data.dir: `mnist-5k` would not read"),
    ],
)
def test_what_affects_no_case_is_refused_with_the_key_that_would_help(plan, text, cause):
    with pytest.raises(InputError, match=cause):
        plan(text)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("vary: {data.partition: [iid, dirichlet], data.concentration: [0.1, 1]}", 4),
        ("vary: {data.name: [mnist-5k, mnist]}\nset: {data.dir: digits}", 2),
        ("measure: link\nset: {training.scheduler: random}\nvary: {training.participants: [2, 5]}", 2),
        ("measure: link\nvary: {data.partition: [iid, dirichlet]}", 2),
        ("set: {channel.model: mine:Channel}\nvary: {channel.delay_spread_s: [0, 1e-6]}", 2),
        ("set: {uplink.codecs: [a:B]}\nvary: {uplink.codecs.0.options.rank: [1, 2]}", 2),
        ("vary: {uplink.codecs: [[], [a:B]], only: {one: {base: demo}}}", 2),
        (
            "base: virtual-lab\nset: {impairments.amplifier_saturation_dbfs: 0}\nvary: {uplink.power_dbm: [0, 9]}",
            2,
        ),
    ],
)
def test_what_affects_some_case_is_accepted(plan, text, count):
    assert len(plan(text).cases) == count


def test_a_power_axis_replaces_an_inherited_alpha(plan):
    found = plan("base: base.yaml\nvary: {uplink.power_dbm: [0, 9]}", base="uplink: {alpha: 1}")
    assert [case.config.uplink.alpha for case in found.cases] == [None, None]


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        *[(names, names) for names in (["off", "on"], ["1.1", "1.10"], ["true", "1"], ["007", "7"])],
        *[(names, names) for names in (["1.9", "1.10"], ["1", "1.0"], ["null", "2024-01-02"])],
        (["-10", "0", "+10"], [-10, 0, 10]),
        (["1e-3", "0.5", "2.0"], [0.001, 0.5, 2.0]),
    ],
)
def test_labels_stay_as_typed_and_numbers_stay_numbers(plan, typed, kept):
    cases = ", ".join(f"{label}: {{training.rounds: {rounds}}}" for rounds, label in enumerate(typed, 1))
    found = plan(f"vary: {{axis: {{{cases}}}}}")
    assert labels(found) == list(map(repr, kept))
    assert [case.config.training.rounds for case in found.cases] == list(range(1, len(typed) + 1))


def test_listed_values_keep_their_meaning_beside_their_labels(plan):
    found = plan(
        "vary: {uplink.options.whiten: [no, yes]}\nquick: {vary: {uplink.options.whiten: [off, on]}}",
        quick=True,
    )
    assert labels(found) == ["'off'", "'on'"]
    assert [case.config.uplink.options["whiten"] for case in found.cases] == [False, True]
    assert labels(plan("vary: {training.learning_rate: [1e-3, 0.10]}")) == ["0.001", "0.1"]
    assert labels(plan("vary: {network.pilots: [null, 5]}")) == ["'null'", "5"]


@pytest.mark.parametrize(
    ("base", "seeds", "expected"),
    [("seed: 7", "", [7]), ("seed: 7", "seeds: 3", [7, 8, 9]), ("name: x", "seeds: 2", [0, 1])],
)
def test_seeds_count_from_the_bases_seed(plan, base, seeds, expected):
    assert plan(f"base: base.yaml\n{seeds}", base).seeds == expected


def test_a_list_of_seeds_wins_and_settles_bases_that_disagree(plan):
    text = "vary: {system: {a: {base: base.yaml}, b: {base: beamforming}}}\n"
    with pytest.raises(InputError, match="seeds differ"):
        plan(text, "seed: 7")
    found = plan(text + "seeds: [0, 1]", "seed: 7")
    assert found.seeds == [0, 1] and "replaces" in found.cautions[0]


@pytest.mark.parametrize(("measure", "metric"), [("link", "missing_weight"), ("training", "uplink_symbols")])
def test_the_metrics_of_losses_and_costs_can_be_drawn(plan, measure, metric):
    text = f"measure: {measure}\nvary: {{network.aps: [1, 4]}}\nfigures: [{{x: network.aps, y: {metric}}}]"
    assert plan(text).study.figures[0].y == metric
