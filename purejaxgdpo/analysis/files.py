"""Figures and tables as files. In each format, a user's name stays text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd

from purejaxgdpo.analysis import latex
from purejaxgdpo.analysis.plots import drawing
from purejaxgdpo.analysis.plots.chart import Chart
from purejaxgdpo.analysis.statistics import Estimate

FIGURES, TABLES = (".png", ".pdf", ".svg"), (".csv", ".md", ".tex")
Rows = Sequence[Mapping[str, Any]]
FOR_PAPERS: Any = {"pdf.fonttype": 42}  # Publishers refuse matplotlib's usual Type 3 fonts.
_MOST_TURNED = 6


@matplotlib.rc_context(FOR_PAPERS | drawing.PLAIN_TEXT)
def write_figure(chart: Chart, *paths: Path) -> None:
    """In the format of each path."""
    figure = drawing.figure(chart)
    for path in paths:
        # The usual compression of a PNG file takes half as long as its drawing, to save a few percent.
        options: Any = {"pil_kwargs": {"compress_level": 3}} if path.suffix.lower() == ".png" else {}
        figure.savefig(path, **options)


def write_table(rows: Rows, path: Path) -> None:
    """The CSV file has full numbers, with an interval as two more columns."""
    if path.suffix.lower() == ".csv":
        exact = pd.DataFrame([dict(cell for item in row.items() for cell in _cells(*item)) for row in rows])
        exact.map(_no_formula).rename(columns=_no_formula).to_csv(path, index=False)
    elif path.suffix.lower() == ".md":
        safe = as_text(rows).map(_no_markup).rename(columns=_no_markup)
        path.write_text(safe.to_markdown(index=False, disable_numparse=True) + "\n", "utf-8")
    else:
        path.write_text(latex.tables(*arranged(rows)), "utf-8")


def arranged(rows: Rows) -> tuple[pd.DataFrame, int]:
    """As text, with its number of columns that name a row. A few rows of many columns are turned on their side."""
    text = as_text(rows)
    if not rows:
        return text, 0
    keys = next((count for count in (1, 2) if not text.iloc[:, :count].duplicated().any()), 1)
    keys = 2 if "against" in text.columns[1:2] else keys
    if len(rows) > _MOST_TURNED or len(text.columns) <= _MOST_TURNED or text.iloc[:, :keys].duplicated().any():
        return text, keys
    names = text.iloc[:, :keys].agg((" against " if "against" in text else ", ").join, axis=1)
    return text.iloc[:, keys:].set_axis(names).T.reset_index(names="", allow_duplicates=True), 1


def as_text(rows: Rows) -> pd.DataFrame:
    return pd.DataFrame([{key: shown(value) for key, value in row.items()} for row in rows]).fillna("")


def shown(value: object) -> str:
    if isinstance(value, Estimate):
        interval = "" if pd.isna(value.low) else f" [{shown(value.low)}, {shown(value.high)}]"
        return shown(value.value) + interval
    if value is None or isinstance(value, float):
        return "–" if pd.isna(value) else f"{value:.0f}" if 1e4 <= abs(value or 0) < 1e9 else f"{value:z.4g}"
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def _cells(key: str, value: object) -> Iterator[tuple[str, Any]]:
    yield from zip((key, f"{key} low", f"{key} high"), value if isinstance(value, Estimate) else [value], strict=False)


def _no_formula(value: object) -> Any:
    """A spreadsheet runs text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _no_markup(text: str) -> str:
    return re.sub(r"[\\`*<>|$&!~]|\](?=\()|(?<!\w)_|_(?!\w)", r"\\\g<0>", _one_line(text))
