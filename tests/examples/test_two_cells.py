import numpy as np
import pytest
from pytest import approx

import otafl_hw as ota
from tests.examples.support import LineOfSight, bench, db, line, normal

CELLS, APS = [[0, 1], [2, 3]], [[0], [1]]
OWN, CROSS = (200, 4000), (10, 100)
"""For each cell: its clients' SNR at their own AP, and at the other."""
SNR = [[OWN[0], CROSS[0]]] * 2 + [[CROSS[1], OWN[1]]] * 2


def by_hand(backoff):
    """Each cell's NMSE, if the second sends at this share of its power. Two clients' powers add up."""
    first = (2 * backoff * CROSS[1] + 1) / (2 * OWN[0])
    return db(np.array([first, (2 * CROSS[0] + 1) / (2 * backoff * OWN[1])]))


@pytest.mark.parametrize("balance", [False, True])
def test_each_cell_has_the_error_that_the_other_and_the_noise_give_it(example, balance):
    equal = np.roots([2 * CROSS[1], 1, -(2 * CROSS[0] + 1) * OWN[0] / OWN[1]]).max()
    parts = {"scheme": example("two_cells").Inversion(balance), "channel": LineOfSight(SNR)}
    with ota.open_link(bench(4, aps=2), **parts) as link:
        result = link.aggregate(normal(4, 8000), groups=CELLS, aps=APS)
    measured = db((result.estimate - result.target).square().sum(1).numpy() / (8000 / 2))
    assert measured == approx(by_hand(equal if balance else 1), abs=0.5)
    assert result.metrics["uplink_symbols"] < 2 * 4000  # with its pilots, less than two sums' data


def test_each_cell_learns_its_own_task(example, tmp_path):
    config = bench(4, aps=2, uplink__scheme="ideal", training={"rounds": 3, "local_steps": 1})
    module = example("two_cells")
    models = []

    def play(round):
        module.play(round)
        models.append(round.state["models"].flatten().tolist())

    ota.run(config, tmp_path, loop=play, **line([1] * 4, [0.5, 1.5, -2.5, -3.5], [2] * 4))
    assert models[-1] == approx(np.array([1, -3]) * (1 - 0.8**3))


def test_a_sum_without_cells_is_refused(example):
    with (
        ota.open_link(bench(4, aps=2), scheme=example("two_cells").Inversion()) as link,
        pytest.raises(ota.InputError, match="needs `groups`"),
    ):
        link.aggregate(normal(4, 100))
