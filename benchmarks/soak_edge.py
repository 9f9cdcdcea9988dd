"""The soak, with edge clients that train through a stateful codec. They are audited, so each sum's error is known.

python benchmarks/soak_edge.py [--rounds 300] [--seed 0] [--set KEY=VALUE]...

Beside the radios' faults, clients are killed and frozen, and the controller stops between a sum and its checkpoint.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import otafl_hw as ota
from otafl_hw.config.load import parse_settings
from otafl_hw.edge.control import opening
from phy.streams import stream

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.soak import FAULTS, LIMITS, WRONG_DB, Saboteur
from tests.edge import parts
from tests.edge.benches import ALLOWED, PARTS, check_residuals
from tests.hardware.rig import Rig

SETTINGS = {
    **{"edge.enabled": True, "edge.audit": True, "uplink.codecs": [{"name": PARTS + "Feedback"}]},
    **{"data.name": PARTS + "toy", "model.name": "linear", "training.learning_rate": 0.001},
    **{"usrp.timeout_s": 2, "usrp.rejoin_s": 2, "ofdm.burst_symbols": 4},
}


def interrupt() -> None:
    raise KeyboardInterrupt


def soak(rounds: int, overrides: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    config = ota.load_config("virtual-lab", SETTINGS | {"training.rounds": rounds} | dict(overrides))
    possible = [fault for fault in FAULTS if fault != "lost-beacon" or config.clock != "shared"]
    possible += ["client-killed", "client-frozen", "controller"] * 2
    names = [f"ue{index}" for index in range(config.network.clients)]
    files = {name: {"parts": ALLOWED, "audit": True, "folder": str(folder / name)} for name in names}
    saboteurs: list[Saboteur] = []
    stops: Counter[str] = Counter()
    open_lab = opening.open_ready_lab

    def sabotaged(*arguments: Any) -> Any:
        saboteurs.append(Saboteur(rig, lab := open_lab(*arguments), 4))
        return lab

    def plan(record: Mapping[str, Any]) -> None:
        if (rng := stream(config.seed, "soak", record["round"])).random() >= 0.15:
            return
        if (fault := str(rng.choice(possible))) == "controller":
            parts.AT_SERVER[record["round"] + 1] = interrupt
        else:
            saboteurs[-1].plan(fault, rng)

    with Rig(config, files, **LIMITS) as rig, patch.object(opening, "open_ready_lab", sabotaged):
        while stops.total() < rounds // 4:
            try:
                ota.run(rig.config, folder / "run", resume=True, on_round=plan, report=False)
                break
            except (KeyboardInterrupt, ota.LinkError, ota.InputError) as stop:
                stops[str(stop).partition("\n")[0] or "interrupted"] += 1
            finally:
                saboteurs[-1].finish()
        lines = [(name, line) for name in rig.relays for line in rig.log(name) if line["event"] == "burst"]
    metrics = ota.load_run(folder / "run").metrics
    check_residuals(metrics, len(names))
    errors_db = [record["senders_nmse_db"] for record in metrics]
    return {
        "rounds": len(metrics),
        "faults": dict(sum((each.struck for each in saboteurs), Counter())),
        "resumed_after": dict(stops),
        "accepted_with_fewer_clients": sum(len(record["participants"]) < len(names) for record in metrics),
        "wrong": sum(error > WRONG_DB for error in errors_db),
        "median_nmse_db": float(np.median(errors_db)),
        "worst_nmse_db": max(errors_db),
        "bursts_sent_twice": len(lines) - len({(name, line["session"], line["id"]) for name, line in lines}),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = soak(
            arguments.rounds, parse_settings(arguments.set) | {"seed": arguments.seed}, Path(folder)
        )
    print(json.dumps(outcome, indent=2))
    sys.exit(bool(outcome["wrong"] or outcome["bursts_sent_twice"] or outcome["rounds"] < arguments.rounds))
