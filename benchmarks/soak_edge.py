"""The soak, with edge clients that train through a stateful codec. They are audited, so each sum's error is known.

python benchmarks/soak_edge.py [--rounds 300] [--seed 0] [--set KEY=VALUE]...

Beside the radios' faults, clients are killed and frozen, and the controller stops between a sum and its checkpoint.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import otafl_hw as ota
from otafl_hw.edge.control import opening
from phy.streams import stream

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.soak import LIMITS, Saboteur, command_line, error_figures, faults_under, logged_twice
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
    possible = faults_under(config.clock) + ["client-killed", "client-frozen", "controller"] * 2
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
        twice = logged_twice(rig)
    metrics = ota.load_run(folder / "run").metrics
    check_residuals(metrics, len(names))
    return {
        "rounds": len(metrics),
        "faults": dict(sum((each.struck for each in saboteurs), Counter())),
        "resumed_after": dict(stops),
        "accepted_with_fewer_clients": sum(len(record["participants"]) < len(names) for record in metrics),
        "accepted_after_interference": sum("interfered_bursts" in record for record in metrics),
        **error_figures([record["senders_nmse_db"] for record in metrics], metrics, config.uplink.scheme),
        "bursts_sent_twice": twice,
    }


if __name__ == "__main__":
    rounds, overrides = command_line(__doc__, 300)
    with tempfile.TemporaryDirectory() as folder:
        outcome = soak(rounds, overrides, Path(folder))
    print(json.dumps(outcome, indent=2))
    sys.exit(bool(outcome["wrong"] or outcome["bursts_sent_twice"] or outcome["rounds"] < rounds))
