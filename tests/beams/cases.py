"""The stored instances, and channels like those of the bench and of the demo network."""

import json
from pathlib import Path

import numpy as np

from phy.streams import complex_normal

INSTANCES = json.loads((Path(__file__).parents[1] / "cases/beamforming.json").read_text())["instances"]


def joined(record, name):
    return np.array(record[f"{name}_re"]) + 1j * np.array(record[f"{name}_im"])


def arguments(case):
    """What `design_beams` takes for a stored instance."""
    given = case["inputs"]
    x = 2 * given["etaJ"] * given["L"]
    return {
        "uplink": joined(given, "h"),
        "downlink": joined(given, "h"),
        "uplink_noise": given["sigma_u2"],
        "downlink_noise": given["sigma_d2"],
        "uplink_budget": given["D"] * np.array(given["P_ul"]) / given["local_norm2"],
        "downlink_budget": given["D"] * given["P_dl"] / given["theta_norm2"],
        "drift_weight": x / (1 - x),
    }


def to_h(case, bracket):
    return case["inputs"]["L"] * case["inputs"]["D"] / 2 * bracket


def rayleigh(rng, bands, clients, antennas, spread_db=10):
    """Independent fading, with the clients' gains spread evenly in dB around 1e-14."""
    amplitudes = 1e-7 * 10 ** (rng.uniform(-spread_db, spread_db, (clients, 1)) / 40)
    return amplitudes * complex_normal(rng, bands, clients, antennas)


def cell_free(rng, bands=13, clients=20, aps=25, antennas=4):
    """APs and clients on a 500 m square, with 10 dB shadowing."""
    offsets = rng.uniform(0, 500, (clients, 1, 2)) - rng.uniform(0, 500, (aps, 2))
    distances = np.hypot(np.linalg.norm(offsets, axis=-1), 10)
    gains_db = -35.3 - 37.6 * np.log10(distances) + rng.normal(0, 10, distances.shape)
    return 10 ** (gains_db.repeat(antennas, -1) / 20) * complex_normal(rng, bands, clients, aps * antennas)
