import os
import subprocess
import sys

import numpy as np
import torch
from pytest import approx

import otafl_hw as ota
from otafl_hw.config.load import dump_config
from tests.edge.benches import SMALL
from tests.examples.support import EXAMPLES, HERE, LineOfSight, bench, db, line, normal
from tests.runs.parts import tiny

LOOP = {"training.loop": "hierarchical:play", "training.loop_options": {"period": 3}}


def weights(run):
    return torch.cat([values.flatten().float() for values in run.state_dict().values()])


def test_the_clouds_model_and_the_backhaul_are_as_worked_out(tmp_path):
    inputs, targets, sizes = np.array([[1, 1, 2, 2], [0.5, 1.5, -2.5, 4.5], [2, 6, 3, 9]])
    config = bench(4, aps=2, uplink__scheme="ideal", training={"rounds": 7, "local_steps": 1})
    run = ota.run(ota.load_config(config, LOOP), tmp_path, **line(inputs, targets, sizes.astype(int)))
    # Each round leaves 1 - 2 r x^2 of a cluster's distance from its own optimum.
    optimum, left, shares = np.array([1.25, 1.375]), np.array([0.8, 0.2]) ** 3, np.array([0.4, 0.6])
    after_one = shares @ (optimum * (1 - left))
    assert weights(run).item() == approx(after_one * (1 + shares @ left), rel=1e-5)
    assert [record.get("backhaul_bits") for record in run.metrics] == [None, None, 128] * 2 + [None]
    assert run.summary()["backhaul_bits"] == 256


def test_each_cluster_is_heard_by_its_own_ap_alone(tmp_path):
    snr = [[100, 10_000], [10_000, 1000]]
    config = bench(2, aps=2, uplink__scheme="mmse", training__rounds=1, model__name="linear")
    data = (normal(40, 2000), torch.arange(40) % 4)
    parts = {"data": (data, data), "channel": LineOfSight(snr), "report": False}
    run = ota.run(ota.load_config(config, LOOP), tmp_path, **parts)
    assert run.metrics[0]["sums_nmse_db"] == approx([-20, -30], abs=0.5)


def test_it_resumes_exactly_after_a_kill_between_two_clusters(tmp_path):
    config = ota.load_config(tiny(training__rounds=6, training__algorithm=HERE + "Killed"), LOOP)
    config = ota.load_config(config, {"training.loop_options.period": 5, "network.aps": 2})
    (tmp_path / "mine.yaml").write_text(dump_config(config))
    killed = subprocess.run(
        [sys.executable, "-m", "otafl_hw", "run", tmp_path / "mine.yaml", "--out", tmp_path / "cut"],
        cwd=EXAMPLES,
        env=os.environ | {"TEST_KILL": "1", "PYTHONPATH": str(EXAMPLES.parent)},
        capture_output=True,
    )
    assert killed.returncode == -9 and len(ota.load_run(tmp_path / "cut").metrics) == 3
    resumed = ota.run(config, tmp_path / "cut", resume=True, report=False)
    whole = ota.run(config, tmp_path / "whole", report=False)
    assert resumed.metrics == whole.metrics and torch.equal(weights(resumed), weights(whole))


def test_edge_clients_learn_what_simulated_ones_do(tmp_path):
    settings = SMALL | LOOP | {"network.aps": 2, "uplink.scheme": "mmse", "downlink.scheme": "ideal"}
    exact = {"backend": "sionna", "uplink.scheme": "ideal"}
    edge, central = (
        ota.run(ota.load_config("virtual-lab", settings | each), tmp_path / name, report=False)
        for name, each in (("edge", {}), ("central", exact))
    )
    assert len(edge.manifest["edge"]["clients"]) == 2
    assert [record["participants"] for record in edge.metrics] == [[0, 1]] * 3
    assert edge.summary()["backhaul_bits"] == 2 * 2 * 32 * 603
    distance = (weights(edge) - weights(central)).square().sum() / weights(central).square().sum()
    assert db(distance.item()) < -20
