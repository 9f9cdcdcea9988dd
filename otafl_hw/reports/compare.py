"""The report that compares runs and studies: one page, with its figures as PDF and its tables as CSV and LaTeX."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from otafl_hw.reports import around, charts, tables
from otafl_hw.reports.budgets import AccuracyAt
from otafl_hw.reports.page import notebook_html, rendered, write_page
from otafl_hw.reports.results import ResultSet, read_results
from otafl_hw.reports.settings import SUMMED
from otafl_hw.reports.single import write_run_report
from otafl_hw.runs.record import read_run
from otafl_hw.storage import folders as files
from phy.errors import InputError

Table = list[dict[str, Any]]
METHOD = (
    "Figures are means over the seeds whose runs finished; bands, bars and ± are 95% Student intervals of "
    "those means. A run's accuracy is its last, its costs are totals, and its NMSE is the mean over its rounds; "
    "levels in dB are averaged over seeds in dB, unless one of them is exact. A figure that is unknown in one round "
    "or seed has no mean. The uplink NMSE counts a lost client as error; the senders' NMSE does not. An error-free "
    "link has no NMSE, power or airtime to draw."
)
PAIRING = (
    "A paired difference is a case's figure less the reference's under the same seed, averaged over the seeds "
    "under which both finished. It is undecided if its interval holds zero. Each interval stands alone: of "
    "twenty cases that do not differ, one is expected to seem to."
)


class Results(ResultSet):
    """Runs and studies as data frames, from `sweep` or `load_results`. A notebook displays their report."""

    def _repr_html_(self) -> str:
        paired, (figures, _, undrawn) = tables.paired(self), _figures(self)
        worded, cautions = _worded(self, tables.summary(self), paired), _cautions(self) + undrawn
        return notebook_html(self.title, _introduction(self, paired), worded, figures, cautions)


def load_results(*folders: str | Path) -> Results:
    """Read runs and studies, finished or not. With several, the label `source` tells them apart."""
    return Results(**vars(read_results(*folders)))


def report(folders: Sequence[str | Path], out: str | Path | None = None) -> Path:
    """Write a report and return its page. Without `out`, a single run or study keeps it in its own folder."""
    results = read_results(*folders)
    if out is None and len(results.folders) == 1:
        folder = results.folders[0]
        is_study = (folder / files.STUDY).exists()
        return write_comparison(results, folder) if is_study else write_run_report(read_run(folder))
    folder = files.new_folder("comparison") if out is None else Path(out).expanduser()
    if not files.is_unused(folder) and not (folder / files.COMPARISON).exists():
        raise InputError(f"{folder} is not empty and holds no comparison; choose another folder")
    with files.sole_writer(folder):
        files.write_json(folder / files.COMPARISON, {"sources": [str(path) for path in results.folders]})
        return write_comparison(results, folder)


def write_comparison(results: ResultSet, folder: Path, say: Callable[[str], object] = str) -> Path:
    """Write the page with its PDF, CSV and LaTeX files into `folder`, and return the page's path.

    say: gets a line for each figure or column that was asked for, and has no data.
    """
    summary, paired = tables.summary(results), tables.paired(results)
    worded, (figures, names, undrawn) = _worded(results, summary, paired), _figures(results)
    for text in undrawn + _uncharged(results):
        say(text)
    beside: dict[str, str | bytes] = {}
    for name, rows, table in zip(
        ("summary", "differences"), (summary, paired), worded.values(), strict=False
    ):
        beside |= {f"{name}.csv": tables.as_csv(pd.DataFrame(rows)), f"{name}.tex": tables.as_latex(table)}
    beside["runs.csv"] = tables.as_csv(results.runs)
    if len(results.rounds):
        beside["rounds.csv"] = tables.as_csv(results.rounds)
    beside |= {f"{names[title]}.pdf": rendered(figure, "pdf") for title, figure in figures.items()}
    for name in _earlier_files(folder) - beside.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in beside.items():
        files.replace(folder / name, content)
    unfinished = [
        each.labels | {"seed": each.seed, "status": each.status, "reason": each.reason}
        for each in results.entries
        if each.status not in ("finished", "pending")
    ]
    return write_page(
        folder / files.REPORT,
        results.title,
        _introduction(results, paired),
        figures=figures,
        cautions=_cautions(results) + undrawn,
        details={**worded, "The search": results.searched, "Runs that did not finish": unfinished},
        files=list(beside),
    )


def _introduction(results: ResultSet, paired: Table) -> list[str]:
    return list(filter(None, [results.description, METHOD, PAIRING if paired else ""]))


def _worded(results: ResultSet, summary: Table, paired: Table) -> dict[str, Table]:
    worded = {"Summary": tables.in_words(summary, results)}
    if paired:
        reference = ", ".join(f"{axis}={label}" for axis, label in results.tables.reference.items())
        worded[f"Paired differences from {reference}"] = tables.in_words(paired, results)
    return worded


def _figures(results: ResultSet) -> tuple[dict[str, Figure], dict[str, str], list[str]]:
    """Draw the charts. Returns the figures and their file names by title, and a reason for each that is left out."""
    figures: dict[str, Figure] = {}
    names, undrawn = {}, []
    if overview := around.draw(results):
        figures[f"1. {around.TITLE}"], names[f"1. {around.TITLE}"] = overview, "figure-1-around"
    for chart in results.charts or charts.usual_charts(results):
        title = f"{len(figures) + 1}. {charts.chart_title(chart)}"
        if why := charts.too_crowded(chart, results):
            undrawn.append(why)
        elif figure := charts.draw(chart, results):
            figures[title] = figure
            names[title] = files.file_name(f"figure-{len(figures)}-{chart.y}-{chart.x}")
        elif results.charts:
            undrawn.append(
                f"Not drawn: {charts.chart_title(chart)}. In every case, a quantity is exact, unknown or absent."
            )
    return figures, names, undrawn


def _earlier_files(folder: Path) -> set[str]:
    """The files that the folder's present page links to, which may be replaced. Any others are the user's."""
    page = (folder / files.REPORT).read_text("utf-8", "replace") if (folder / files.REPORT).exists() else ""
    return set(re.findall(r'<a href="\./([\w-]+\.(?:pdf|csv|tex))">', page))


def _uncharged(results: ResultSet) -> list[str]:
    """A caution for each cost in the tables' budgets and targets that no run has charged."""
    costs = {each.cost for each in results.budget_metrics.values()} - {"rounds", *SUMMED, *results.charged}
    return [f"No run charged the cost {cost}, so its columns are empty." for cost in sorted(costs)]


def _cautions(results: ResultSet) -> list[str]:
    cautions = results.cautions + _uncharged(results)
    for entry in results.entries:
        source = f"{entry.labels['source']}: " if "source" in entry.labels else ""
        cautions += [source + text for text in entry.cautions]
    if unfinished := sum(entry.status != "finished" for entry in results.entries):
        cautions.append(
            f"{unfinished} of {len(results.entries)} runs did not finish, and are left out of the means."
        )
    for each in results.budget_metrics.values():
        if not isinstance(each, AccuracyAt):
            continue
        if count := sum(e.status == "finished" and each.is_left_over(e.rounds) for e in results.entries):
            cautions.append(
                f"{each.title}: {count} runs ended with some of that budget left, and give their last accuracy."
            )
    return list(dict.fromkeys(cautions))
