"""The report as one PDF: a page for each figure and each table."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from tabulate import tabulate

from purejaxgdpo.analysis import files
from purejaxgdpo.analysis.plots import drawing

_POINTS, _WIDTH = 8, 110
_CHARACTER, _LINE = 0.61 * _POINTS / 72, 1.25 * _POINTS / 72  # Inches.


@matplotlib.rc_context(files.FOR_PAPERS | drawing.PLAIN_TEXT)
def write(sections: Sequence[tuple[str, Sequence[tuple[str, Any]]]], path: Path) -> None:
    with PdfPages(path) as pages:
        for task, blocks in sections:
            text = [task]
            for kind, content in blocks:
                if isinstance(content, str):
                    text += ["", *textwrap.wrap(content.upper() if kind == "heading" else content, _WIDTH)]
                elif kind == "table":
                    parts = (tabulate(x.to_numpy(), list(x), disable_numparse=True) for x in content["parts"])
                    table = "\n\n".join(parts)
                    pages.savefig(_page([*text, "", *table.splitlines()]))
                    text = []
                elif kind in ("figure", "for print"):
                    pages.savefig(drawing.figure(content))
            if text:
                pages.savefig(_page(text))


def _page(lines: Sequence[str]) -> Figure:
    figure = Figure(figsize=(1 + _CHARACTER * max(_WIDTH, *map(len, lines)), 1 + _LINE * len(lines)))
    style: Any = {"va": "center", "family": "monospace", "size": _POINTS}
    figure.text(0.5 / figure.get_figwidth(), 0.5, "\n".join(lines), **style)
    return figure
