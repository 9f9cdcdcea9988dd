"""One page for any runs and studies, with its figures as PDF and its tables as CSV and LaTeX."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from otafl_hw.reports import charts, differences, tables
from otafl_hw.reports.budgets import AccuracyAt
from otafl_hw.reports.page import rendered, write_page
from otafl_hw.reports.results import Results, load_results
from otafl_hw.reports.single import write_run_report
from otafl_hw.runs.record import load_run
from otafl_hw.storage import folders as files
from phy.errors import InputError

METHOD = (
    "Figures are means over the seeds whose runs finished; bands, bars and ± are 95% Student intervals of "
    "those means. A run's accuracy is its last, and its NMSE the mean over its rounds; levels in dB are "
    "averaged over seeds in dB, unless one of them is exact. A figure that is unknown in one round or seed has "
    "no mean. The uplink NMSE counts a lost client as error; the senders' NMSE does not. An error-free link "
    "has no NMSE, power or airtime to draw."
)
PAIRING = (
    "A paired difference is a case's figure less the reference's under the same seed, averaged over the seeds "
    "under which both finished. It is undecided if its interval holds zero. Each interval stands alone: of "
    "twenty cases that do not differ, one is expected to seem to."
)


def report(folders: Sequence[str | Path], out: str | Path | None = None) -> Path:
    """Write a report and return its page. Without `out`, a single run or study keeps it in its own folder."""
    results = load_results(*folders)
    if out is None and len(results.folders) == 1:
        folder = results.folders[0]
        is_study = (folder / files.STUDY).exists()
        return write_comparison(results, folder) if is_study else write_run_report(load_run(folder))
    folder = files.new_folder("comparison") if out is None else Path(out).expanduser()
    if not files.is_unused(folder) and not (folder / files.COMPARISON).exists():
        raise InputError(f"{folder} is not empty and holds no comparison; choose another folder")
    with files.sole_writer(folder):
        files.write_json(folder / files.COMPARISON, {"sources": [str(path) for path in results.folders]})
        return write_comparison(results, folder)


def write_comparison(results: Results, folder: Path) -> Path:
    summary = tables.summary(results)
    table = tables.in_words(summary, results.readings)
    beside: dict[str, str | bytes] = {
        "summary.csv": tables.as_csv(pd.DataFrame(summary)),
        "summary.tex": tables.as_latex(table),
        "runs.csv": tables.as_csv(results.runs),
    }
    details = {"Summary": table}
    if paired := differences.paired(results):
        reference = ", ".join(f"{axis}={label}" for axis, label in results.tables.reference.items())
        worded = details[f"Paired differences from {reference}"] = tables.in_words(paired, results.readings)
        beside["differences.csv"] = tables.as_csv(pd.DataFrame(paired))
        beside["differences.tex"] = tables.as_latex(worded)
    if len(results.rounds):
        beside["rounds.csv"] = tables.as_csv(results.rounds)
    cautions = _cautions(results)
    figures: dict[str, Figure] = {}
    for chart in results.charts or charts.usual_charts(results):
        title = f"{len(figures) + 1}. {charts.chart_title(chart)}"
        if charts.too_crowded(chart, results):
            cautions.append(
                f"Not drawn: {charts.chart_title(chart)}. A figure takes {charts.MAX_LINES} lines in each of "
                f"{charts.MAX_PANELS} panels at most; the CSV files have all the data."
            )
        elif figure := charts.draw(chart, results):
            figures[title] = figure
            name = files.file_name(f"figure-{len(figures)}-{chart.y}-{chart.x}")
            beside[f"{name}.pdf"] = rendered(figure, "pdf")
        elif results.charts:
            cautions.append(
                f"Not drawn: {charts.chart_title(chart)}. In every case, a quantity is exact, unknown or absent."
            )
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
        list(filter(None, [results.description, METHOD, PAIRING * bool(paired)])),
        figures=figures,
        cautions=cautions,
        details={**details, "The search": results.searched, "Runs that did not finish": unfinished},
        files=list(beside),
    )


def _earlier_files(folder: Path) -> set[str]:
    """Those that the folder's present page lists. Any others are the user's."""
    page = (folder / files.REPORT).read_text("utf-8", "replace") if (folder / files.REPORT).exists() else ""
    return set(re.findall(r'<a href="\./([\w-]+\.(?:pdf|csv|tex))">', page))


def _cautions(results: Results) -> list[str]:
    cautions = dict.fromkeys(results.cautions)
    for entry in results.entries:
        source = f"{entry.labels['source']}: " if "source" in entry.labels else ""
        cautions |= dict.fromkeys(source + text for text in entry.cautions)
    if unfinished := sum(entry.status != "finished" for entry in results.entries):
        cautions[
            f"{unfinished} of {len(results.entries)} runs did not finish, and are left out of the means."
        ] = None
    for each in results.readings.values():
        if isinstance(each, AccuracyAt):
            count = sum(e.status == "finished" and each.is_left_over(e.rounds) for e in results.entries)
            text = f"{each.title}: {count} runs ended with some of that budget left, and give their last accuracy."
            cautions |= {text: None} if count else {}
    return list(cautions)
