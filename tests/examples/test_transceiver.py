import numpy as np
import pytest
from pytest import approx

import otafl_hw as ota
from tests.examples.support import db, normal

ROUNDS, SIZE = 8, 4000
LAB = {"network": {"aps": 1, "antennas": 1, "client_gain_db": [-60, -60]}, "channel.snr_db": 20}


@pytest.fixture(scope="module")
def trained():
    return {}


@pytest.fixture
def learnt(example, trained):
    if not trained:
        trained["scheme"] = example("transceiver").Learnt()
    return trained["scheme"]


def least_nmse(config):
    """At the receiver's scale c, a client that reaches a inverts its channel if c a > 1, and else falls short."""
    air = ota.open_channel(config)
    channel = np.concatenate([air.channel(round + 1)[:, 0].numpy() for round in range(ROUNDS)])
    reach, scales = abs(channel) * np.sqrt(air.power_mw / air.noise_mw), np.geomspace(0.01, 10, 300)
    errors = ((1 - scales * reach[..., None]).clip(0) ** 2).sum(1) + scales**2
    return errors.min(1).mean() / reach.shape[1]


@pytest.mark.parametrize(
    "settings", [{"backend": "sionna", "uplink.csi": "perfect"}, {}], ids=["simulated", "virtual-lab"]
)
def test_the_learnt_rule_comes_close_to_the_best(learnt, settings):
    config = ota.load_config("virtual-lab", LAB | settings)
    with ota.open_link(config, scheme=learnt) as link:
        results = [link.aggregate(0.01 * updates) for updates in normal(ROUNDS, 4, SIZE)]
    measured = np.mean([10 ** (each.metrics["uplink_nmse_db"] / 10) for each in results])
    assert db(measured) == approx(db(least_nmse(config)), abs=0.5)
    assert max(each.metrics["tx_power_dbm"] for each in results) <= 10
