import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import norm

import otafl_hw as ota
from tests.examples.support import LineOfSight, bench, normal

SIZE = 20_000


@pytest.mark.parametrize(("clients", "side", "snr"), [(1, 4, 20), (3, 4, 20), (5, 8, 150), (3, 4, 1e4)])
def test_the_symbol_error_rate_is_that_of_the_sums_grid(example, clients, side, snr):
    levels = torch.randint(side**2, (clients, SIZE), generator=torch.Generator().manual_seed(0))
    values = 6 * levels / (side**2 - 1) - 3
    parts = {"scheme": example("digital_sum").DigitalSum(side), "channel": LineOfSight([[snr]] * clients)}
    with ota.open_link(bench(clients), **parts) as link:
        result = link.aggregate(values)
    # Square QAM with points 1 apart has the energy (side^2 - 1) / 6. A sum's digit at an edge errs one way only.
    deviation = np.sqrt((side**2 - 1) / 6 / snr / 2)
    expected = 1 - (1 - 2 * (1 - side**-clients) * norm.sf(0.5 / deviation)) ** 2
    measured = result.metrics["symbol_error_rate"]
    assert measured == approx(expected, abs=4 * np.sqrt(expected * (1 - expected) / SIZE))
    assert ((result.estimate - values.mean(0)).abs() > 1e-4).float().mean() == approx(measured, abs=1e-3)


def test_values_are_clipped_and_rounded_to_the_nearest_level(example):
    scheme = example("digital_sum").DigitalSum(side=2, clip=1.5)
    decoded = scheme.decode(scheme.encode(torch.tensor([[-9, -0.9, 0.1, 1.1, 9]]))[0])
    assert decoded.tolist() == [-1.5, -0.5, 0.5, 1.5, 1.5]


def test_values_beside_the_update_are_not_rounded(example):
    counts = 0.1 * normal(2, 500)
    with ota.open_link(bench(2, antennas=4), scheme=example("digital_sum").DigitalSum()) as link:
        result = link.aggregate(normal(2, 500), beside={"counts": counts})
    assert result.metrics["counts_nmse_db"] < -20


def test_unequal_weights_are_refused(example):
    with (
        ota.open_link(bench(2), scheme=example("digital_sum").DigitalSum()) as link,
        pytest.raises(ota.InputError, match="equal weights"),
    ):
        link.aggregate(normal(2, 100), weights=[1, 2])
