"""Times of the beam designs on one thread, and their results beside the best known ones."""

import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from phy.beams import design_beams, downlink_beam, uplink_beam
from phy.beams.design import DESIGNS
from phy.streams import stream

sys.path.append(str(Path(__file__).parents[1]))
from tests.beams.cases import INSTANCES, arguments, cell_free, rayleigh, to_h


def median_ms(call: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=9))


def quality() -> None:
    print("Over the best known   joint H  unbiased H  separate: least gain       S")
    for case in INSTANCES:
        given, known = arguments(case), case["expected"]
        joint, unbiased, separate = (
            design_beams(name, **given) for name in ("joint", "unbiased", "separate")
        )
        least_gain = np.min(np.abs(given["downlink"].conj() @ separate.downlink) ** 2)
        level = np.sqrt(separate.powers) @ np.abs(given["uplink"].conj() @ separate.uplink)
        clients, antennas = given["uplink"].shape
        print(
            f"{antennas:2} antennas, {clients:2} clients {to_h(case, joint.objective) / known['H_best']:.4f}"
            f"{to_h(case, unbiased.objective) / known['H_unbiased']:11.4f}"
            f"{least_gain / known['sdu_min_dl_gain']:22.4f}{level / known['sdu_S']:8.4f}"
        )


def times() -> None:
    rng = stream(0, "benchmark")
    h = rayleigh(rng, 1, 40, 64, spread_db=40)[0]
    given = arguments(INSTANCES[0]) | {"uplink": h, "downlink": h, "uplink_budget": 200}
    print("\n64 antennas, 40 clients, both links")
    for design in DESIGNS:
        print(f"  {design:10}{median_ms(partial(design_beams, design, **given)):7.1f} ms")

    print(f"\n{'unbiased':44}  downlink     uplink")
    for h, aps in ((rayleigh(rng, 52, 4, 4), 2), (rayleigh(rng, 52, 8, 4), 2), (cell_free(rng), 25)):
        bands, clients, antennas = h.shape
        ones = np.ones(clients)
        down = median_ms(partial(downlink_beam, "unbiased", h, ones, 1, aps, rng))
        up = median_ms(partial(uplink_beam, "unbiased", h, ones, ones, rng))
        size = f"{bands} bands, {clients} clients, {aps} APs of {antennas // aps} antennas"
        print(f"  {size:42}{down:7.1f} ms {up:7.1f} ms")


if __name__ == "__main__":
    with threadpool_limits(1):
        quality()
        times()
