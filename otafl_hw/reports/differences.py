"""Each case's difference from a reference, seed by seed."""

import math
from typing import Any

from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.statistics import Key, counted, grouped, interval
from otafl_hw.runs.figures import is_exact

METRICS = ("test_accuracy", "test_loss", "uplink_nmse_db", "power_dbm")


def paired(results: ResultSet) -> list[dict[str, Any]]:
    """A row a case: the mean of its figure less the reference's, with the 95% half-width as `_ci95`.

    A case's reference has the same labels, except on the reference's axes. A pair is two finished runs under
    one seed. As in the summary, a difference is None unless every pair has it.
    """
    chosen, cases = results.tables.reference, grouped(results.entries)
    rows = []
    for key, entries in cases.items() if chosen else ():
        other: Key = tuple((axis, chosen.get(axis, label)) for axis, label in key)
        if other == key or other not in cases:
            continue
        pairs = _pairs(entries, cases[other], with_diverged=False)
        row: dict[str, Any] = dict(key) | {"pairs": len(pairs), "seeds": len(entries)}
        for metric in (*METRICS, *results.readings):
            own = _pairs(entries, cases[other], with_diverged=metric in results.readings)
            values = [(case.summary.get(metric), reference.summary.get(metric)) for case, reference in own]
            known = [
                case - reference
                for case, reference in values
                if case is not None and reference is not None and not is_exact(metric, min(case, reference))
            ]
            if known or metric in results.readings:
                whole = known and len(known) == len(own)
                row[metric], row[f"{metric}_ci95"] = interval(known) if whole else (None, None)
        rows.append(row | {"accuracy_is": _verdict(row)} if "test_accuracy" in row else row)
    return rows


def _pairs(case: list[Entry], reference: list[Entry], with_diverged: bool) -> list[tuple[Entry, Entry]]:
    by_seed = {entry.seed: entry for entry in counted(reference, with_diverged)}
    return [(entry, by_seed[entry.seed]) for entry in counted(case, with_diverged) if entry.seed in by_seed]


def _verdict(row: dict[str, Any]) -> str:
    mean, half = row["test_accuracy"], row["test_accuracy_ci95"]
    if mean is None or math.isnan(half) or abs(mean) <= half:
        return "undecided"
    verdict = "higher" if mean > 0 else "lower"
    return verdict if row["pairs"] == row["seeds"] else f"{verdict} where both finished"
