import pytest
import torch
from pytest import approx

import otafl_hw as ota
from tests.examples.support import LineOfSight, bench, db


@pytest.mark.parametrize(("aps", "bits"), [(1, 3), (4, 1), (4, 3), (4, 6)])
def test_the_error_is_that_of_independent_uniform_quantisers(example, aps, bits):
    """Each AP has 1 / L of values that are uniform in +-1, so L step^2 / 12 over 1 / 3 is 1 / (L (2^b - 1)^2)."""
    values = 2 * torch.rand(1, 8000, generator=torch.Generator().manual_seed(0)) - 1
    parts = {"scheme": example("fronthaul").Quantised(bits), "channel": LineOfSight([[1e8] * aps])}
    with ota.open_link(bench(1, aps, uplink__scramble=False), **parts) as link:
        metrics = link.aggregate(values).metrics
    assert metrics["uplink_nmse_db"] == approx(-db(aps * (2**bits - 1) ** 2), abs=0.5)
    assert metrics["predicted_nmse_db"] == approx(metrics["uplink_nmse_db"], abs=0.5)
    assert metrics["fronthaul_bits"] == aps * (bits * (8000 + 2 * 64) + 32)  # with the check values


def test_aps_that_serve_nobody_add_no_error():
    sparse = {"network": {"clients": 2, "aps": 16, "pilots": 1, "threshold_db": -3}}
    config = ota.load_config("demo", sparse | {"uplink.scheme": "local-mmse"})
    fine = ota.load_config(config, {"uplink": {"scheme": "fronthaul:Quantised", "options": {"bits": 14}}})
    plain, quantised = (ota.measure_link(each, 1, size=2000)["uplink_nmse_db"] for each in (config, fine))
    assert quantised == approx(plain, abs=0.05)
