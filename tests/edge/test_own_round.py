"""A user's loop, costs and persistent state on edge clients."""

import pytest

from tests.edge.benches import ALLOWED, Bench

LOOPS = "tests.runs.loops:"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("edge"), parts=[*ALLOWED, LOOPS + "Counting"]) as bench:
        yield bench


def test_two_models_share_a_burst_as_they_do_at_the_controller(bench):
    settings = {"training.loop": LOOPS + "two_models", "uplink.scheme": "mmse", "downlink.scheme": "ideal"}
    edge, central = (bench.run(settings | each) for each in ({"edge.audit": True}, {"edge.enabled": False}))
    assert edge.column("test_loss") == pytest.approx(central.column("test_loss"), rel=0.02)
    assert edge.column("uplink_nmse_db") == pytest.approx(central.column("uplink_nmse_db"), abs=1.5)


def test_a_host_keeps_persistent_across_a_restart_although_it_was_not_heard(bench):
    def restart(record):
        if record["round"] == 2:
            bench.restart("ue1")

    settings = {"training.algorithm": LOOPS + "Counting", "training.loop": LOOPS + "first_is_heard"}
    run = bench.run(settings | {"training.rounds": 4}, on_round=restart)
    assert run.column("trained_ever") == [1, 2, 3, 4] and run.column("heard") == [1] * 4
    assert run.column("joules") == [4] * 4
