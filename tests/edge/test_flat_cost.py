"""Edge clients that share a pilot, and that make their own precoders."""

import pytest

from tests.edge.benches import Bench

RECIPROCAL = {"beams.design": "reciprocal", "channel.reciprocal": True}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("edge")) as bench:
        yield bench


@pytest.mark.parametrize("settings", [RECIPROCAL, {"uplink.scheme": "mrc", "network.pilots": 1}])
def test_hosts_make_what_the_controller_would(bench, settings):
    edge, central = (bench.run(settings | each) for each in ({"edge.audit": True}, {"edge.enabled": False}))
    for key in ("uplink_nmse_db", "downlink_nmse_db"):
        assert edge.column(key) == pytest.approx(central.column(key), abs=1.5)
    assert edge.column("side_channel_bytes") == central.column("side_channel_bytes")


def test_a_radio_that_rejoins_is_calibrated_again(bench):
    def restart(record):
        if record["round"] == 2:
            bench.restart("ue1")

    run = bench.run(RECIPROCAL | {"edge.audit": True, "training.rounds": 4}, on_round=restart)
    assert [bool(record.get("calibrations")) for record in run.metrics] == [True, False, True, False]
    assert max(run.column("uplink_nmse_db")) < -15


def test_the_digital_link_is_billed_alike_on_hosts(bench):
    settings = {"uplink.scheme": "digital", "downlink.scheme": "ideal", "training.rounds": 1}
    edge, central = (bench.run(settings | each) for each in ({"edge.audit": True}, {"edge.enabled": False}))
    assert edge.column("uplink_symbols") == pytest.approx(central.column("uplink_symbols"), rel=0.1)
