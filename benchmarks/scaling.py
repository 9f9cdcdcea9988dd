"""How an uplink round's time and memory grow with ten times the clients, the APs or the parameters.

Each case runs in a process of its own. Memory is the peak beyond the imports.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

BASE = {"clients": 20, "aps": 25, "parameters": 13_610}


def one_round(scheme, clients, aps, parameters):
    import otafl_hw as ota
    from otafl_hw.measure import probe_updates
    from sim_backend import rayleigh  # noqa: F401  (Sionna counts among the imports)

    def peak_mb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    imports_mb, times = peak_mb(), []
    network = {
        "clients": clients,
        "aps": aps,
        "side_m": 200 * aps**0.5,
    }  # the paper's 25 APs a square kilometre
    updates = probe_updates(np.random.default_rng(0), clients, parameters)
    with ota.open_link(ota.load_config("demo", {"network": network, "uplink.scheme": scheme})) as link:
        for _ in range(3):
            began = time.perf_counter()
            link.aggregate(updates)
            times.append(time.perf_counter() - began)
    return min(times), peak_mb() - imports_mb, peak_mb()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=["mrc", "local-mmse", "mmse", "aligned"])
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for scheme in parser.parse_args().schemes:
            base_s, base_mb, _ = pool.submit(one_round, scheme, **BASE).result()
            print(f"{scheme}: {base_s:.3f} s, {base_mb:.0f} MB")
            for name, value in BASE.items():
                seconds, mb, _ = pool.submit(one_round, scheme, **BASE | {name: 10 * value}).result()
                print(
                    f"  ten times the {name}: time x {seconds / base_s:.1f}, memory x {mb / base_mb:.1f}",
                    flush=True,
                )
        seconds, _, total_mb = pool.submit(one_round, "mrc", 1000, 1000, BASE["parameters"]).result()
        print(f"mrc, 1,000 clients on 1,000 APs: {seconds:.1f} s, {total_mb:.0f} MB in all")
