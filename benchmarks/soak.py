"""Many rounds on the virtual lab, with real node processes and a random fault in one round of ten.

python benchmarks/soak.py [--rounds 1000] [--seed 0] [--set KEY=VALUE]...

Beacons can be lost only with `--set clock=free` or `gpsdo`.
"""

import argparse
import faulthandler
import json
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from threading import Timer
from typing import Any

import numpy as np
import psutil

import otafl_hw as ota
from otafl_hw.config.load import parse_settings
from otafl_hw.hardware.control.processes import CLIENT
from otafl_hw.measure import probe_updates
from phy.seams.air import MAX_QUEUED, BeaconWatch, Emission, Window
from phy.streams import stream
from phy.units import ratio_db
from sim_backend.settings import Interference

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.hardware.labs import stream_bursts, until
from tests.hardware.rig import Mishap, Rig

FAULTS = (
    "killed", "frozen", "cut", "unlocked", "lose", "delay", "repeat", "late", "underflow", "overflow", "interference",
    "busy-air", "lost-beacon",
)  # fmt: skip
MISHAPS = ("lose", "delay", "repeat")
VICTIMS = {"underflow": Emission, "overflow": Window, "interference": Window, "lost-beacon": BeaconWatch}
OPS = {Emission: "send", Window: "capture", BeaconWatch: "watch"}
EXCHANGES = 9
"""A fault strikes within so many of a round."""
SIZE = 4000
BURST_SYMBOLS = 12
"""So that each link streams four bursts."""
OVER_PREDICTED_DB = 6
WRONG_DB = -17
"""Under a client's share: leaving out one of four, unnoticed, gives -13 dB or worse."""
LIMITS = {"max_burst_s": 0.1, "lease_s": 5}
"""With these, all of a node's limits are the defaults."""
BUSY_AIR = Interference(share=0.2)
"""The fault `busy-air`: bursts like Wi-Fi's at every radio, for some exchanges. `interference` strikes one capture."""
GROWTH_MB = 30
HANG_S = 300


class Saboteur:
    """Strikes in mid-stream, and heals the lasting faults after a while.

    A radio's fault befalls an exchange as it is carried out, with later ones queued.
    A message's befalls an order as it is given.
    """

    def __init__(self, rig: Rig, lab: Any, longest_s: float) -> None:
        self._rig, self._lab, self._longest_s = rig, lab, longest_s
        self._order, lab.order = lab.order, self._ordered
        self._result, lab.result = lab.result, self._carried_out
        self._orders: dict[int, Mapping[str, Any]] = {}
        self._lost_beacons = self._busy_exchanges = 0
        self._usual_interferer = lab.medium.interferer
        self._plan: tuple[int, str, np.random.Generator] | None = None
        self._healing: dict[str, Timer] = {}
        self.struck: Counter[str] = Counter()

    def plan(self, fault: str, rng: np.random.Generator) -> None:
        self._plan = int(rng.integers(EXCHANGES)), fault, rng

    def _ordered(self, orders: Mapping[str, Any]) -> int:
        if self._plan and self._plan[1] in MISHAPS:
            self._count_down(orders)
        ticket = self._order(orders)
        self._orders = {each: given for each, given in self._orders.items() if each > ticket - MAX_QUEUED}
        self._orders[ticket] = orders
        return ticket

    def _carried_out(self, ticket: int) -> Any:
        orders = self._orders[ticket]
        if self._plan and self._plan[1] not in MISHAPS:
            self._count_down(orders)
        try:
            return self._result(ticket)
        finally:
            self._busy_exchanges -= 1
            if self._busy_exchanges == 0:
                self._lab.medium.interferer = self._usual_interferer
            self._lost_beacons -= any(isinstance(order, BeaconWatch) for order in orders.values())
            for faults in self._lab.air.faults.values():
                faults -= set(FAULTS) - ({"lost-beacon"} if self._lost_beacons > 0 else set())

    def _count_down(self, orders: Mapping[str, Any]) -> None:
        assert self._plan
        left, fault, rng = self._plan
        names = [name for name, order in orders.items() if isinstance(order, VICTIMS.get(fault, object))]
        names = [name for name in names if name.startswith("ue") or not fault.startswith("client-")]
        self._plan = (left - 1, fault, rng) if left > 0 or not names else None
        if not self._plan:
            name = str(rng.choice(names))
            if name in self._healing:
                self._healing.pop(name).join()
            self.struck[fault] += 1
            if heal := self._strike(fault, name, OPS[type(orders[name])], rng):
                self._healing[name] = Timer(rng.uniform(0, self._longest_s), heal)
                self._healing[name].start()

    def _strike(self, fault: str, name: str, op: str, rng: np.random.Generator) -> Callable[[], None] | None:
        nodes, relay, planted = self._rig.nodes, self._rig.relays[name], self._lab.air.faults[name]
        if fault.startswith("client-"):  # it befalls the edge client in front of this node
            fault, name = fault.removeprefix("client-"), name + CLIENT
        match fault:
            case "killed":
                nodes.stop(name)
                return lambda: nodes.start(name)
            case "frozen":
                nodes.processes[name].send_signal(signal.SIGSTOP)
                return lambda: nodes.processes[name].send_signal(signal.SIGCONT)
            case "cut":
                relay.cut = True
                return lambda: setattr(relay, "cut", False)
            case "unlocked":
                planted.add("no-reference")
                return lambda: planted.discard("no-reference")
            case "lose" | "delay" | "repeat":
                relay.mishaps.append(Mishap(fault, op, bool(rng.integers(2))))
            case "lost-beacon":
                planted.add(fault)
                self._lost_beacons = int(rng.integers(1, 8))
            case "busy-air":
                self._lab.medium.interferer = replace(self._usual_interferer, settings=BUSY_AIR)
                self._busy_exchanges = int(rng.integers(10, 100))
            case _:
                planted.add(fault)
        return None

    def finish(self) -> None:
        for timer in self._healing.values():
            timer.join()


def faults_under(clock: str) -> list[str]:
    return [fault for fault in FAULTS if fault != "lost-beacon" or clock != "shared"]


def error_figures(errors_db: list[float], records: list[dict[str, Any]], scheme: str) -> dict[str, Any]:
    """records: the metrics of the same sums. MRC on few antennas is never under WRONG_DB, so it is held to its word."""
    limits_db = [
        each["predicted_nmse_db"] + OVER_PREDICTED_DB if scheme == "mrc" else WRONG_DB for each in records
    ]
    return {
        "wrong": sum(error > max(limit, WRONG_DB) for error, limit in zip(errors_db, limits_db, strict=True)),
        "median_nmse_db": float(np.median(errors_db)),
        "worst_nmse_db": max(errors_db),
    }


def logged_twice(rig: Rig) -> int:
    """Orders that stand more than once in the nodes' emission logs."""
    bursts = [(name, line) for name in rig.relays for line in rig.log(name) if line["event"] == "burst"]
    return len(bursts) - len({(name, line["session"], line["id"]) for name, line in bursts})


def memory_mb(rig: Rig) -> tuple[float, float]:
    """Of this process, and of the largest node."""
    nodes = [psutil.Process(process.pid).memory_info().rss for process in list(rig.nodes.processes.values())]
    return psutil.Process().memory_info().rss / 1e6, max(nodes) / 1e6


def _abandon(rig: Rig, lab: Any, emitted: Counter[tuple[str, int]]) -> int:
    """Queue bursts, cut their node off until its lease lapses, and let their time come. Returns those sent."""
    until(lambda: lab.recover() is not None and not lab.faults)
    before, tickets = emitted.total(), stream_bursts(lab, 4)
    until(lambda: rig.relays["ue0"].last_id == lab.peers["ue0"].last_id)
    rig.relays["ue0"].cut = True
    until(lambda: rig.log("ue0")[-1].get("reason") == "the lease lapsed")
    for ticket in tickets:
        lab.result(ticket)
    rig.relays["ue0"].cut = False
    return emitted.total() - before


def soak(
    rounds: int, overrides: Mapping[str, Any], schedule: Sequence[str] = (), longest_s: float = 4
) -> dict[str, Any]:
    """schedule: the faults, one a round in turn, in place of random ones."""
    settings = {"usrp.timeout_s": 1, "usrp.rejoin_s": 2, "ofdm.burst_symbols": BURST_SYMBOLS}
    config = ota.load_config("virtual-lab", settings | dict(overrides))
    possible = faults_under(config.clock)
    errors_db, seconds, memory, short, refused = [], [], [], 0, []
    records: list[dict[str, Any]] = []
    faults = cycle(schedule)
    with Rig(config, **LIMITS) as rig, ota.open_link(rig.config) as link:
        lab = link.phy.channel.air
        saboteur, emit, emitted = Saboteur(rig, lab, longest_s), lab.medium.emit, Counter()
        lab.medium.emit = lambda name, tick, *rest: (emitted.update([(name, tick)]), emit(name, tick, *rest))
        try:
            for index in range(1, rounds + 1):
                rng, began = stream(config.seed, "soak", index), time.monotonic()
                updates = probe_updates(rng, config.network.clients, SIZE)
                if schedule or rng.random() < 0.1:
                    saboteur.plan(next(faults) if schedule else str(rng.choice(possible)), rng)
                try:
                    link.start_round(index)
                    link.broadcast(updates[0])
                    result = link.aggregate(updates)
                except ota.LinkError as error:
                    refused.append(f"round {index}: {error}")
                else:
                    present = result.metrics["participants"]
                    mean = updates[present].mean(0)
                    errors_db.append(
                        ratio_db(float((result.estimate - mean).square().sum()), float(mean @ mean))
                    )
                    records.append(
                        {key: result.metrics.get(key) for key in ("predicted_nmse_db", "interfered_bursts")}
                    )
                    short += len(present) < config.network.clients
                seconds.append(time.monotonic() - began)
                if index in (rounds // 5, rounds):
                    saboteur.finish()
                    memory.append(memory_mb(rig))
                if not schedule:
                    faulthandler.dump_traceback_later(HANG_S, exit=True)
        finally:
            saboteur.finish()
        after_lease = _abandon(rig, lab, emitted)
        twice = logged_twice(rig)
    return {
        "rounds": rounds,
        "faults": dict(saboteur.struck),
        "accepted": len(errors_db),
        "accepted_with_fewer_clients": short,
        "accepted_after_interference": sum(bool(each["interfered_bursts"]) for each in records),
        "refused": refused,
        **error_figures(errors_db, records, config.uplink.scheme),
        "bursts": emitted.total(),
        "bursts_sent_twice": twice + emitted.total() - len(emitted),
        "bursts_after_the_lease": after_lease,
        "longest_round_s": max(seconds),
        "controller_mb": [each[0] for each in memory],
        "node_mb": [each[1] for each in memory],
    }


def passed(outcome: Mapping[str, Any]) -> bool:
    flat = all(outcome[key][-1] - outcome[key][0] < GROWTH_MB for key in ("controller_mb", "node_mb"))
    return flat and outcome["wrong"] == outcome["bursts_sent_twice"] == outcome["bursts_after_the_lease"] == 0


def command_line(description: str | None, rounds: int) -> tuple[int, dict[str, Any]]:
    """The rounds to play, and the config's overrides."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    return arguments.rounds, parse_settings(arguments.set) | {"seed": arguments.seed}


if __name__ == "__main__":
    outcome = soak(*command_line(__doc__, 1000))
    print(json.dumps(outcome, indent=2))
    sys.exit(not passed(outcome))
