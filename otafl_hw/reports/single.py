"""The report of one run, as a page and in a notebook."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from otafl_hw.reports.link_figures import network_map, signal_figures
from otafl_hw.reports.page import Rows, notebook_html, write_page
from otafl_hw.reports.style import COLOURS, new_axes, scale, summary_row
from otafl_hw.runs import notices
from otafl_hw.runs.figures import NMSE_NAMES, is_exact, numbers, repeats_another
from otafl_hw.runs.record import RunRecord, read_run
from otafl_hw.storage.folders import DIAGNOSTICS, flatten, read_json

CURVES = {
    "Accuracy": ("test_accuracy", {"test_accuracy": "test"}),
    "Loss": ("Loss", {"test_loss": "test", "train_loss": "local training"}),
    "Aggregation error": ("NMSE (dB)", {key: name.removesuffix(" NMSE") for key, name in NMSE_NAMES.items()}),
    "Scheduled weight that is not in the sum": ("missing_weight", {"missing_weight": ""}),
    "Power of the strongest transmitter": ("tx_power_dbm", {"tx_power_dbm": ""}),
    "Effective clients": ("effective_clients", {"effective_clients": ""}),
    "Beam design": ("objective_h", {"objective_h": ""}),
}
MAX_OTHER_CURVES = 16
"""The most curves that are drawn of the metrics that parts log."""


class Run(RunRecord):
    """A run's folder, manifest and metrics, from `run` or `load_run`. A notebook displays it as its report."""

    def _repr_html_(self) -> str:
        name = self.manifest["config"]["name"]
        return notebook_html(name, _introduction(self), _summary(self), _figures(self), _cautions(self))


def load_run(folder: str | Path) -> Run:
    """Read a run's folder. The run may be unfinished, or still going."""
    return Run(**vars(read_run(folder)))


def write_run_report(run: RunRecord) -> Path:
    """Write report.html in the run's folder, and return its path."""
    config, link = run.manifest["config"], run.manifest.get("link", {})
    return write_page(
        run.report,
        config["name"],
        _introduction(run),
        _summary(run),
        _figures(run),
        cautions=_cautions(run),
        details={
            "Events": _events(run),
            "Link budget": link.get("link_budget", []),
            "Radios": _radios(link),
            "Config": [{"key": key, "value": _setting(value)} for key, value in flatten(config).items()],
            "Software": [run.manifest.get("versions", {})],
        },
    )


def _summary(run: RunRecord) -> dict[str, Rows]:
    summary = numbers(run.summary())
    logged: dict[str, Any] = {key: summary[key] for key in run.logged}
    if notices.of_privacy(run.manifest, run.metrics):
        logged["epsilon does not cover"] = "this report, whose figures use the true updates"
    charged = {key: summary[key] for key in run.charged}
    return {
        "Summary": [summary_row(summary)],
        "Logged, as last given": [logged] if logged else [],
        "Charged, in total": [charged] if charged else [],
    }


def _figures(run: RunRecord) -> dict[str, Figure]:
    rounds, link = [numbers(record) for record in run.metrics], run.manifest.get("link", {})
    curves = CURVES | {key: (key, {key: ""}) for key in run.logged[:MAX_OTHER_CURVES]}
    figures = {title: _curves(rounds, *what) for title, what in curves.items()}
    figures |= {
        "Clients' weights": _weights(run),
        "Where a round's time goes": _time(run),
        "Network": network_map(link),
    }
    if (run.folder / DIAGNOSTICS).exists():
        figures |= signal_figures(read_json(run.folder / DIAGNOSTICS))
    return {title: figure for title, figure in figures.items() if figure}


def _cautions(run: RunRecord) -> list[str]:
    cautions = [] if run.status == "finished" else [run.outcome()]
    cautions += notices.of_link(run.manifest.get("link", {}))
    return cautions + notices.of_run(run.manifest, run.metrics) + _coverage(run)


def _coverage(run: RunRecord) -> list[str]:
    """The cautions about metrics that cover fewer clients than were scheduled, or fewer rounds than were played."""
    rounds, found = len(run.with_sums), []
    if missing := [weight for weight in run.column("missing_weight") if weight]:
        found.append(
            f"In {len(missing)} of {rounds} rounds, up to {100 * max(missing):.3g}% of the scheduled weight was "
            "missing from the sum. The uplink NMSE counts that as error; the senders' NMSE does not."
        )
    if unknown := rounds - len(run.column("uplink_nmse_db")):
        found.append(f"The uplink NMSE is unknown in {unknown} of {rounds} rounds, and so is its mean.")
    partial = [
        len(record["trained"])
        for record in run.metrics
        if "trained" in record and set(np.flatnonzero(record["intended_weights"])) - set(record["trained"])
    ]
    if partial:
        found.append(
            f"In {len(partial)} of {rounds} rounds, scheduled clients did not train. The training loss covers "
            f"only those who did: as few as {min(partial)}."
        )
    if unknown := rounds - len(run.column("client_weights")):
        found.append(
            f"The clients' actual weights are unknown in {unknown} of {rounds} rounds: none were reported."
        )
    return found


def _introduction(run: RunRecord) -> list[str]:
    config, task = run.manifest["config"], run.manifest["task"]
    scheme, dealt = config["uplink"]["scheme"], f"dealt {config['data']['partition']} to"
    if any(client["own_data"] for client in run.manifest.get("edge", {}).get("clients", ())):
        dealt = "with the training samples on the hosts of"
    return [
        f"Data: {task['data']} ({task['train_samples']:,} for training, {task['test_samples']:,} for "
        f"testing), {dealt} {len(task['client_samples'])} clients. "
        f"Model: {config['model']['name']}, {task['parameters']:,} parameters. Uplink: {scheme}; "
        f"downlink: {config['downlink']['scheme']}; backend: {config['backend']}; seed {config['seed']}.",
        "NMSE is the error's energy over that of the scheduled clients' weighted mean, averaged over the "
        "rounds. The senders' NMSE is against those who were heard, and the update NMSE is after the codecs. "
        "An exact figure is not drawn. "
        "P is the largest of the clients' data powers, each averaged over "
        "all rounds. Airtime and energy are totals over both links, pilots included.",
    ]


def _curves(rounds: list[dict[str, Any]], y: str, labels: dict[str, str]) -> Figure | None:
    figure, axes = new_axes("round", y)
    for key, label in labels.items():
        # An error that is unknown or exact leaves a gap; between evaluations, the line goes on.
        records = [each for each in rounds if key in NMSE_NAMES or each.get(key) is not None]
        values = np.array(
            [None if is_exact(key, each.get(key)) else each.get(key) for each in records], float
        )
        if not np.isnan(values).all() and not repeats_another(key, rounds):
            dots = "." if len(records) < 20 or np.isnan(values).any() else ""
            style = dots + ("--" if key in ("predicted_nmse_db", "estimated_nmse_db") else "-")
            axes.plot([record["round"] for record in records], values * scale(key), style, label=label)
    if not axes.lines:
        return None
    low, high = axes.dataLim.intervaly
    if y == "effective_clients":
        axes.set_ylim(0, 1.1 * high + 0.1)
    elif y in ("Loss", "objective_h") and high > 100 * low > 0:
        axes.set_yscale("log")
    elif y == "tx_power_dbm" and high - low < 2:
        axes.set_ylim(low - 1, high + 1)
    if len(labels) > 1:
        axes.legend(frameon=False)
    return figure


def _time(run: RunRecord) -> Figure | None:
    """Draw how a round's time on each link divides into data, pilots and waiting, by the radios' clocks."""
    timed = [record for record in run.metrics if record.get("link_time_s")]
    if not timed:
        return None
    figure, axes = new_axes("Seconds a round, on the radios' clocks", "")
    links, left = ("downlink", "uplink"), np.zeros(2)
    total, airtime, pilots = (
        np.mean([[record[f"{link}_{key}"] or 0 for link in links] for record in timed], axis=0)
        for key in ("time_s", "airtime_s", "pilot_airtime_s")
    )
    parts = {"data": airtime - pilots, "pilots and beacons": pilots, "waiting": (total - airtime).clip(0)}
    for (label, seconds), colour in zip(parts.items(), COLOURS, strict=False):
        axes.barh(links, seconds, left=left, color=colour, label=label)
        left = left + seconds
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def _weights(run: RunRecord) -> Figure | None:
    actual, intended = (np.array(run.column(key), float) for key in ("client_weights", "intended_weights"))
    if not actual.size or len(actual) < len(intended):
        return None
    figure, axes = new_axes("Client", "Weight, mean over rounds")
    edges = np.arange(actual.shape[1] + 1) - 0.5
    axes.stairs(actual.mean(axis=0), edges, fill=True, color=COLOURS[5], label="actual")
    axes.stairs(intended.mean(axis=0), edges, baseline=None, color="black", label="intended")
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def _radios(link: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The table of the radios, with a row for each fact and a column for each radio."""
    rows: dict[str, dict[str, Any]] = {}
    for name, facts in link.get("radios", {}).items():
        for key, value in flatten(facts).items():
            rows.setdefault(key, {"": key})[name] = value
    return list(rows.values())


def _events(run: RunRecord) -> list[dict[str, Any]]:
    rounds = defaultdict(list)
    for record in run.metrics:
        for note in record.get("notes", []):
            rounds[note].append(record["round"])
    return [{"event": note, "times": len(when), "first round": when[0]} for note, when in rounds.items()]


def _setting(value: Any) -> Any:
    return repr(value) if isinstance(value, float) else value
