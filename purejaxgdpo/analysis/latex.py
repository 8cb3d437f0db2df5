"""Tables for LaTeX that fit the line that they stand in. They need only the package booktabs."""

import re
from collections.abc import Sequence

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

_CHARACTERS = 62  # What fits the 345 pt of an article's line, with digits 5 pt wide and some to spare.
_MOST_COLUMNS, _MOST_LINES = 4, 40


def tables(text: pd.DataFrame, keys: int) -> str:
    """One plain table if that fits. Otherwise its cells wrap, and it is cut into parts that repeat `keys` columns."""
    cells = [list(map(str, text.columns)), *text.to_numpy().tolist()]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    is_narrow = sum(widths) + 2.5 * len(widths) <= _CHARACTERS
    keys = min(keys, 2)
    others, room = list(range(keys, len(widths))), len(widths) if is_narrow else _MOST_COLUMNS + 1 - keys
    count = max(1, -(-len(others) // room))
    parts = []
    for part in range(count):
        shown = [*range(keys), *others[part * len(others) // count : (part + 1) * len(others) // count]]
        sizes = [min(max(widths[column], 14), 24) for column in shown]
        shares = None if is_narrow else [size / sum(sizes) for size in sizes]
        header, *rows = [[row[column] for column in shown] for row in cells]
        parts += [_tabular(header, page, shares) for page in _pages(rows, shares)]
    return "\\par\\medskip\n".join(parts)


def _width(cell: str) -> float:
    return sum(2 if x in "MW@%" else 1.6 if x.isupper() or x in "mw=+<>#&" or not x.isascii() else 1 for x in cell)


def _room(share: float) -> float:
    return share * _CHARACTERS - 3


def _pages(rows: Sequence[list[str]], shares: Sequence[float] | None) -> list[list[list[str]]]:
    pages: list[list[list[str]]] = [[]]
    lines = 0
    for row in rows:
        wrapped = (1 + int(_width(x) / _room(share)) for x, share in zip(row, shares or (), strict=False))
        if (lines := lines + (height := max(wrapped, default=1))) > _MOST_LINES:
            pages, lines = [*pages, []], height
        pages[-1].append(row)
    return pages


def _tabular(header: Sequence[str], rows: Sequence[Sequence[str]], shares: Sequence[float] | None) -> str:
    def line(row: Sequence[str]) -> str:
        if shares:
            wrapped = (r"\raggedright " + _breakable(x, _room(share)) for x, share in zip(row, shares, strict=True))
            return " & ".join(wrapped) + r" \tabularnewline"
        # The braces keep a first [ or * from being read as an argument of the line break before it.
        return " & ".join("{}" * x.startswith(("[", "*")) + _text(x) for x in row) + r" \\"

    sized = (rf"p{{\dimexpr{share - 0.001:.3f}\linewidth-2\tabcolsep}}" for share in shares or ())
    columns = "".join(sized) or "l" * len(header)
    start = rf"\noindent\begin{{tabular}}{{{columns}}}"
    body = [start, r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule", r"\end{tabular}%"]
    return "\n".join(body) + "\n"


def _text(cell: str) -> str:
    escaped = unicode_to_latex(" ".join(cell.splitlines()), unknown_char_policy="keep", unknown_char_warning=False)
    return re.sub(r"(?<![^\s\[}])-(?=\d)", "$-$", escaped.replace("|", r"\textbar{}").replace("--", "-{}-"))


def _breakable(cell: str, room: float) -> str:
    """A word that is wider than the `room` may break after a sign, and where that is not enough, anywhere."""

    def pieces(word: str) -> list[str]:
        if _width(word) <= room or re.fullmatch(r"[-\d.,e+\[\]]+", word):
            return [word]
        parts = re.findall(r"[^_/.=,-]*[_/.=,-]|[^_/.=,-]+", word)
        return [piece for part in parts for piece in ([part] if _width(part) <= room else part)]

    return " ".join(r"\allowbreak{}".join(map(_text, pieces(word))) for word in cell.split())
