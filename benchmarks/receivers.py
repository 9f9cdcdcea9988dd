"""The receivers' median NMSE over random layouts of 25 clients and 25 APs, with the large CNN's power split.

Every symbol has its own channel, so the error per symbol does not depend on how many are sent. A few
hundred stand for the 227,461, at the same power per subcarrier.
"""

import argparse

import numpy as np

import otafl_hw as ota
from phy.units import to_db

SYMBOLS = 227_461
CASES = [
    (30, "scalable", "paper-mrc"),
    (30, "scalable", "mrc"),
    (30, "scalable", "local-mmse"),
    (30, "scalable", "mmse"),
    (10, "scalable", "paper-mrc"),
    (10, "interference", "paper-mrc"),
    (10, "scalable", "mrc"),
    (10, "interference", "mrc"),
]


def measure(seed, power_dbm, association, scheme, symbols):
    settings = {
        "seed": seed,
        "network": {"clients": 25, "aps": 25, "side_m": 500, "association": association},
        "ofdm.tones": symbols,
        "uplink": {"scheme": scheme, "power_dbm": power_dbm + to_db(symbols / SYMBOLS)},
    }
    return ota.measure_link(ota.load_config("paper-cell-free", settings), trials=1, size=2 * symbols)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", type=int, default=200)
    parser.add_argument("--symbols", type=int, default=500)
    arguments = parser.parse_args()
    print("dBm  association   scheme       NMSE  predicted  worst predicted gain error  gains beyond 4 SE")
    for case in CASES:
        runs = [measure(seed, *case, arguments.symbols) for seed in range(arguments.layouts)]
        column = {
            key: np.array([run[key] for run in runs]) for key in runs[0] if "gain" in key or "nmse" in key
        }
        outliers = (abs(column["client_gains"] - 1) > 4 * column["client_gain_errors"]).mean()
        print(
            f"{case[0]:<5}{case[1]:<14}{case[2]:<11}{np.median(column['uplink_nmse_db']):6.1f}"
            f"{np.median(column['predicted_nmse_db']):11.1f}"
            f"{abs(column['predicted_client_gains'] - 1).max():28.1e}{outliers:19.2%}",
            flush=True,
        )
