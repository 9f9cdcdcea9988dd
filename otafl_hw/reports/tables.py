"""A comparison's tables, the summary over seeds and the paired differences, for the page, CSV and LaTeX."""

import math
from typing import Any

import pandas as pd

from otafl_hw.reports.results import Entry, ResultSet
from otafl_hw.reports.statistics import Key, counted, finished, grouped, interval, pooled, shortfall
from otafl_hw.reports.style import ALWAYS_SHOWN, TITLES, scale
from otafl_hw.runs.figures import is_exact, repeats_another

DECIMALS = {
    "test_accuracy": 2,
    "test_loss": None,
    "uplink_nmse_db": 2,
    "senders_nmse_db": 2,
    "missing_weight": None,
    "update_nmse_db": 2,
    "statistics_nmse_db": 2,
    "payload_nmse_db": 2,
    "predicted_nmse_db": 2,
    "estimated_nmse_db": 2,
    "downlink_nmse_db": 2,
    "gain_deviation": 3,
    "power_dbm": 2,
    "effective_clients": 1,
    "signals_added": 1,
    "airtime_s": None,
    "elapsed_s": None,
    "energy_mj": None,
    "uplink_symbols": 0,
    "downlink_symbols": 0,
    "channel_uses": 0,
    "wall_s": 1,
}
"""The summary's metrics, each with its number of decimals. None shows three digits of the mean."""
PAIRED_METRICS = ("test_accuracy", "test_loss", "uplink_nmse_db", "power_dbm")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " ", "\r": " "}
    | {"±": r"$\pm$"}
)


def summary(results: ResultSet) -> list[dict[str, Any]]:
    """The summary table: for each case, each metric's mean over the finished runs, and its 95% half-width as `_ci95`.

    A metric that one of these runs lacks is None; so is the uplink's NMSE where it is unknown. Budgets and targets
    also count the runs that diverged, and `_lacking` says how many have no figure.
    """
    summaries = [entry.summary for entry in finished(results.entries)]
    rows, metrics = [], [metric for metric in DECIMALS if not repeats_another(metric, summaries)]
    metrics += results.logged + results.charged
    for key, entries in grouped(results.entries).items():
        done = finished(entries)
        row = dict.fromkeys(results.axes, "") | dict(key)
        row |= {"on": entries[0].on, "runs": len(done), "left_out": shortfall(entries)}
        for metric in metrics:
            values = [each.summary.get(metric) for each in done]
            expected = metric in ALWAYS_SHOWN and any(metric in each.summary for each in done)
            if expected or any(value is not None for value in values):
                row[metric], row[f"{metric}_ci95"] = pooled(metric, values) or (None, None)
        for name in results.budget_metrics:
            values = [each.summary.get(name) for each in counted(entries, with_diverged=True)]
            row[name], row[f"{name}_ci95"] = pooled(name, values) or (None, None)
            row[f"{name}_lacking"] = f"{values.count(None)} of {len(values)}" if None in values else ""
        rows.append(row)
    return rows


def paired(results: ResultSet) -> list[dict[str, Any]]:
    """The table of paired differences: each case's mean difference from its reference, with the half-width as `_ci95`.

    A case's reference has the same labels, except on the reference's axes. A pair is two finished runs under one
    seed. As in the summary, a difference is None unless every pair has it.
    """
    chosen, cases = results.tables.reference, grouped(results.entries)
    rows = []
    for key, entries in cases.items() if chosen else ():
        other: Key = tuple((axis, chosen.get(axis, label)) for axis, label in key)
        if other == key or other not in cases:
            continue
        pairs = _pairs(entries, cases[other], with_diverged=False)
        row: dict[str, Any] = dict(key) | {"pairs": len(pairs), "seeds": len(entries)}
        for metric in (*PAIRED_METRICS, *results.budget_metrics):
            own = _pairs(entries, cases[other], with_diverged=metric in results.budget_metrics)
            values = [(case.summary.get(metric), reference.summary.get(metric)) for case, reference in own]
            known = [
                case - reference
                for case, reference in values
                if case is not None and reference is not None and not is_exact(metric, min(case, reference))
            ]
            if known or metric in results.budget_metrics:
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


def in_words(rows: list[dict[str, Any]], results: ResultSet) -> list[dict[str, str]]:
    """Format the rows of `summary` or `paired` for reading: titled columns, and each metric as `mean ± half-width`."""
    budget_metrics = results.budget_metrics
    trains = any(entry.rounds for entry in results.entries)  # a link measurement has means over its trials
    headings = TITLES | {name: f"{name} ({'last value' if trains else 'mean'})" for name in results.logged}
    headings |= {name: f"{name} ({'total' if trains else 'mean'})" for name in results.charged}
    found = {key: None for row in rows for key in row if f"{key}_ci95" in row}
    columns = {key: None for row in rows for key in row}
    labels = [key for key in columns if key.removesuffix("_ci95").removesuffix("_lacking") not in found]
    labels = [key for key in labels if key != "left_out" or any(row[key] for row in rows)]
    metrics = [
        key for key in dict.fromkeys(["test_accuracy", *budget_metrics, *DECIMALS, *found]) if key in found
    ]
    titles = {"on": "On", "runs": "Runs", "left_out": "Left out"}
    titles |= {"pairs": "Pairs", "seeds": "Seeds", "accuracy_is": "Accuracy is"}
    return [
        {titles.get(key, key): str(row.get(key, "")) for key in labels}
        | {
            budget_metrics[key].title if key in budget_metrics else headings.get(key, key): (
                f"{budget_metrics[key].lacking} in {count} runs"
                if key in budget_metrics and (count := row.get(f"{key}_lacking"))
                else _with_interval(row, key)
            )
            for key in metrics
        }
        for row in rows
    ]


def _with_interval(row: dict[str, Any], metric: str) -> str:
    if metric in row and row[metric] is None:
        return "unknown"
    if is_exact(metric, row.get(metric)):
        return "exact"
    values = [row[key] for key in (metric, f"{metric}_ci95") if not math.isnan(row.get(key, math.nan))]
    decimals = DECIMALS.get("test_accuracy" if metric.startswith("test_accuracy_at_") else metric)
    if decimals is None:
        decimals = max(0, 2 - math.floor(math.log10(abs(row.get(metric, 0) * scale(metric) or 100))))
    texts = [f"{value * scale(metric):.{decimals}f}" for value in values]
    return "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}".join(texts)


def as_csv(frame: pd.DataFrame) -> str:
    """A table as CSV. Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def guarded(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    frame = frame.rename(columns=guarded)
    for column in frame.select_dtypes(exclude="number"):
        frame[column] = frame[column].map(guarded)
    return frame.to_csv(index=False, lineterminator="\r\n")


def as_latex(rows: list[dict[str, str]]) -> str:
    """The rows of `in_words` as a LaTeX table for booktabs, with all text escaped."""

    def line(cells: Any) -> str:
        escaped = (cell.translate(_LATEX).replace("\N{NO-BREAK SPACE}", "~") for cell in cells)
        return " & ".join(f"$-${cell[1:]}" if cell.startswith("-") else cell for cell in escaped) + r" \\"

    alignment = "".join(
        "r"
        if title in TITLES.values() or title.endswith(("%", "(%)", "(last value)", "(total)", "(mean)"))
        else "l"
        for title in rows[0]
    )
    body = [line(rows[0]), r"\midrule", *(line(row.values()) for row in rows)]
    head = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return "\n".join([*head, *body, r"\bottomrule", r"\end{tabular}", ""])
