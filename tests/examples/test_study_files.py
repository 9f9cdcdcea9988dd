"""Each example's study runs, cut down to one seed and two cases, and draws its figures."""

import ast

import pytest
import yaml

import otafl_hw as ota
from otafl_hw.studies.plan import load_plan
from tests.examples.support import EXAMPLES, NAMES

SMALL = {"data.name": "tests.edge.parts:toy", "model.name": "linear"}
SHORT = SMALL | {"training.rounds": 3, "training.local_steps": 1}
CUT = {
    "surface": SMALL,
    "two_cells": SHORT | {"channel.model": "taps"},  # Sionna's models take seconds to load
    "hierarchical": SHORT,
    "stragglers": SHORT,
    "fronthaul": SMALL,
    "transceiver": SMALL | {"backend": "sionna"},
    "digital_sum": SMALL | {"data.train_samples": 80},  # in equal shares
}


def first(values, count):
    return dict(list(values.items())[:count]) if isinstance(values, dict) else values[:count]


@pytest.mark.parametrize("name", NAMES)
def test_the_study_runs_and_draws_its_figures(name, tmp_path, in_process, example, monkeypatch):
    if name == "transceiver":
        monkeypatch.setattr(example(name).train, "__defaults__", (5,))
    assert len(load_plan(EXAMPLES / f"{name}.yaml").cases) > 1
    study = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    axes, shown = study["vary"], next(iter(study["vary"]))
    study |= {
        "seeds": 1,
        "vary": {axis: first(values, 2 if axis == shown else 1) for axis, values in axes.items()},
    }
    study |= {"trials": 1} if "trials" in study else {}
    (tmp_path / "cut.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    results = ota.sweep(tmp_path / "cut.yaml", tmp_path / "out", overrides=CUT[name])
    assert set(results.runs.status) == {"finished"}
    assert len(list((tmp_path / "out").glob("figure-*.pdf"))) == len(study["figures"])


@pytest.mark.parametrize("name", NAMES)
def test_the_example_uses_no_private_name_and_no_global(name):
    tree = ast.parse((EXAMPLES / f"{name}.py").read_text())
    assert not [node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not (node.attr.startswith("_") or node.attr == "context")
        elif isinstance(node, ast.Import):
            assert {each.name for each in node.names} <= {"numpy", "torch", "otafl_hw"}
        elif isinstance(node, ast.ImportFrom):
            assert node.module in ("dataclasses", "torch")
