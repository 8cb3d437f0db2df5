"""Tables for LaTeX that fit the line that they stand in. They need only the package booktabs."""

import re
from collections.abc import Sequence

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

# Widths are in digits, which have 5 pt.
_LINE = 66  # What fits the 345 pt of an article's line, with some to spare.
_PADDING = 2.5  # Of each column.
_WIDEST_WORD = 36  # A wider one would leave no room for a figure beside it.
_NARROWEST = 12
_MOST_LINES = 40


def tables(text: pd.DataFrame, keys: int) -> str:
    """One plain table if that fits. Otherwise it is cut into parts that repeat `keys` columns, and its cells wrap.

    Cells wrap only between words, so a part takes as many columns as have room for their longest words.
    """
    header, *rows = cells = [list(map(str, text.columns)), *text.to_numpy().tolist()]
    columns = list(zip(*cells, strict=True))
    full = [max(map(_width, column)) for column in columns]
    if _fits(full):
        return "\\par\\medskip\n".join(_tabular(header, page, None) for page in _pages(rows, None))

    least = [_least_width(column) for column in columns]
    parts = []
    for shown in _parts(least, min(keys, 2)):
        widths = _widths([least[column] for column in shown], [full[column] for column in shown])
        own_header, *own_rows = [[row[column] for column in shown] for row in cells]
        parts += [_tabular(own_header, page, widths) for page in _pages(own_rows, widths)]
    return "\\par\\medskip\n".join(parts)


def _width(cell: str) -> float:
    return sum(2 if x in "MW@%" else 1.6 if x.isupper() or x in "mw=+<>#&" or not x.isascii() else 1 for x in cell)


def _fits(widths: Sequence[float]) -> bool:
    return sum(widths) + _PADDING * len(widths) <= _LINE


def _least_width(column: Sequence[str]) -> float:
    """That of its longest word, and more for a column of sentences."""
    longest = max((_word_width(word) for cell in column for word in cell.split()), default=1)
    full = max(map(_width, column))
    return min(max(longest, min(full, _NARROWEST), min(full / 6, 2 * _NARROWEST)), _WIDEST_WORD)


def _word_width(word: str) -> float:
    """A minus sign is wider than the hyphen that stands for it."""
    return _width(word) + 0.6 * word.count("-")


def _parts(least: Sequence[float], keys: int) -> list[list[int]]:
    """Each part's columns."""
    parts = [list(range(keys))]
    for column in range(keys, len(least)):
        if len(parts[-1]) > keys and not _fits([least[x] for x in (*parts[-1], column)]):
            parts.append(list(range(keys)))
        parts[-1].append(column)
    return parts


def _widths(least: Sequence[float], full: Sequence[float]) -> list[float]:
    """What is left of the line goes to the columns that wrap. If even their words don't fit, the widest give way."""
    room = _LINE - _PADDING * len(least)
    if sum(least) > room:
        cap = next(cap for cap in range(_WIDEST_WORD, 0, -1) if sum(min(x, cap) for x in least) <= room)
        return [min(x, cap) for x in least]
    wanted = [max(0.0, most - fewest) for fewest, most in zip(least, full, strict=True)]
    granted = min(1.0, (room - sum(least)) / (sum(wanted) or 1))
    return [fewest + granted * more for fewest, more in zip(least, wanted, strict=True)]


def _lines(cell: str, width: float) -> Sequence[str]:
    """An interval that has no room beside its value goes below it."""
    estimate = re.fullmatch(r"(\S+) (\[\S+, \S+\])", cell)
    return estimate.groups() if estimate and _width(cell) > width else [cell]


def _height(cell: str, width: float) -> int:
    return sum(1 + int(_width(line) / (width + 1)) for line in _lines(cell, width))


def _pages(rows: Sequence[list[str]], widths: Sequence[float] | None) -> list[list[list[str]]]:
    pages: list[list[list[str]]] = [[]]
    lines = 0
    for row in rows:
        wrapped = (_height(cell, width) for cell, width in zip(row, widths or (), strict=False))
        if (lines := lines + (height := max(wrapped, default=1))) > _MOST_LINES:
            pages, lines = [*pages, []], height
        pages[-1].append(row)
    return pages


def _tabular(header: Sequence[str], rows: Sequence[Sequence[str]], widths: Sequence[float] | None) -> str:
    def line(row: Sequence[str]) -> str:
        if widths:
            wrapped = (_paragraph(cell, width) for cell, width in zip(row, widths, strict=True))
            return " & ".join(wrapped) + r" \tabularnewline"
        # The braces keep a first [ or * from being read as an argument of the line break before it.
        return " & ".join("{}" * x.startswith(("[", "*")) + _text(x) for x in row) + r" \\"

    shares = ((width + _PADDING) / _LINE - 0.001 for width in widths or ())
    columns = "".join(rf"p{{\dimexpr{share:.3f}\linewidth-2\tabcolsep}}" for share in shares) or "l" * len(header)
    start = rf"\noindent\begin{{tabular}}{{{columns}}}"
    body = [start, r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule", r"\end{tabular}%"]
    return "\n".join(body) + "\n"


def _text(cell: str) -> str:
    escaped = unicode_to_latex(" ".join(cell.splitlines()), unknown_char_policy="keep", unknown_char_warning=False)
    return re.sub(r"(?<![^\s\[}])-(?=\d)", "$-$", escaped.replace("|", r"\textbar{}").replace("--", "-{}-"))


def _paragraph(cell: str, width: float) -> str:
    lines = (" ".join(_word(word, width) for word in line.split()) for line in _lines(cell, width))
    return r"\raggedright " + r"\newline ".join(lines)


def _word(word: str, width: float) -> str:
    """In boxes, which TeX can't hyphenate."""
    return r"\allowbreak{}".join(rf"\mbox{{{_text(piece)}}}" for piece in _pieces(word, width))


def _pieces(word: str, width: float) -> list[str]:
    """A name that is wider than its column breaks after a sign, and only where that is not enough, anywhere."""
    if _width(word) <= width or re.fullmatch(r"[-\d.,e+\[\]]+", word):
        return [word]
    parts = re.findall(r"[^_/=,]*[_/=,]|[^_/=,]+", word)
    return [piece for part in parts for piece in ([part] if _width(part) <= width else part)]
