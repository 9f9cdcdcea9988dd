"""Writes a report as one self-contained HTML file, with no script, font or request."""

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from otafl_hw.storage.folders import replace

Rows = Sequence[Mapping[str, Any]]
WIDE_INCHES = 6.5
"""A figure wider than this gets a row of the page to itself."""


def write_page(
    path: Path,
    title: str,
    paragraphs: Sequence[str] = (),
    tables: Mapping[str, Rows] | None = None,
    figures: Mapping[str, Figure] | None = None,
    *,
    cautions: Sequence[str] = (),
    details: Mapping[str, Rows] | None = None,
    files: Sequence[str] = (),
) -> Path:
    """Write an HTML page, with all text escaped, and return its path.

    A table is a list of rows, each a dict by column title; empty tables are left out. cautions: highlighted, under
    the title. details: tables after the figures. files: names of files beside the page, to link to.
    """
    more = {"details": _tables(details or {}), "files": files}
    page = _html("page", title, paragraphs, tables or {}, figures or {}, cautions=cautions, **more)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace(path, page)
    return path


def notebook_html(
    title: str,
    paragraphs: Sequence[str],
    tables: Mapping[str, Rows],
    figures: Mapping[str, Figure],
    cautions: Sequence[str],
) -> str:
    """A report as HTML for a notebook cell, with no style that would reach the rest of the notebook."""
    return _html("notebook", title, paragraphs, tables, figures, cautions=cautions)


def _html(
    template: str,
    title: str,
    paragraphs: Sequence[str],
    tables: Mapping[str, Rows],
    figures: Mapping[str, Figure],
    **more: Any,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("otafl_hw.reports", "."), autoescape=True, trim_blocks=True
    )
    drawn = [
        (name, base64.b64encode(rendered(figure, "svg")).decode(), figure.get_figwidth() > WIDE_INCHES)
        for name, figure in figures.items()
    ]
    return environment.get_template(f"{template}.html.jinja").render(
        title=title, paragraphs=paragraphs, tables=_tables(tables), figures=drawn, **more
    )


def rendered(figure: Figure, format: str) -> bytes:
    """The bytes of a figure's file, in a format such as `svg` or `pdf`."""
    buffer = io.BytesIO()
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format=format, bbox_inches="tight")
    return buffer.getvalue()


def cell(value: Any) -> str:
    """Format a value for a table cell. None and NaN become a dash."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {cell(item)}" for key, item in value.items())
    return str(value)


def _tables(tables: Mapping[str, Rows]) -> list[dict[str, Any]]:
    prepared = []
    for title, rows in tables.items():
        columns = list({column: None for row in rows for column in row})
        numeric = [all(isinstance(row.get(column), Real | None) for row in rows) for column in columns]
        cells = [[cell(row.get(column)) for column in columns] for row in rows]
        if rows:
            prepared.append({"title": title, "columns": columns, "numeric": numeric, "rows": cells})
    return prepared
