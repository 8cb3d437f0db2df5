"""Reading a table as spreadsheets save it: with commas, semicolons or tabs, and with either decimal sign."""

import csv
import io
import math
import re
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from purejaxgdpo.core.errors import InputError

_MISSING = ("", "nan", "na", "n/a", "#n/a", "none", "null", "-", "–")


def read(path: Path, is_header: Callable[[str], bool]) -> tuple[pd.DataFrame, str]:
    """Its cells as text, indexed by their line, and its separator. Empty rows and columns are left out.

    The columns are named by the first line with a cell that `is_header`. One with no name is called by its number.
    """
    try:
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise InputError(f"{path} is no text file. Save it as CSV UTF-8.")
    lines = io.StringIO(text, newline="").readlines()
    headers = (n for n, line in enumerate(lines) if any(is_header(x.strip(' "\r\n')) for x in re.split("[;\t,]", line)))
    above = next(headers, 0)
    separator = separator_of("".join(lines[above : above + 1]))
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True)
    try:
        numbered = ((above + reader.line_num, [cell.strip() for cell in row]) for row in reader)
        rows = {number: row for number, row in numbered if any(row)}
    except csv.Error as error:
        raise InputError(f"{path}, line {above + reader.line_num}: {error}.") from error
    if len(rows) < 2:
        raise InputError(f"{path} needs a line that names the columns, and at least one line of results.")
    if any(re.search(r"\w", line.replace("sep=", "")) for line in lines[:above]):  # That is Excel's own hint.
        warnings.warn(f"{path}: line {above + 1} names the columns, so what is above it is left out.", stacklevel=2)
    typed = rows.pop(min(rows))
    names = [name or f"number {column}" for column, name in enumerate(typed, 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}.")
    named = max(column for column, name in enumerate(typed, 1) if name)
    if long := [number for number, row in rows.items() if any(row[named:])]:
        raise InputError(
            f"{path}, line {long[0]}, has more cells than there are names of columns. "
            "Name each column, and if the commas are decimal ones, part the cells with semicolons."
        )
    table = pd.DataFrame(rows.values(), list(rows)).reindex(columns=range(len(names))).fillna("").astype(str)
    table.columns = pd.Index(names)
    return table.loc[:, (table != "").any() | table.columns.isin(typed)], separator


def separator_of(header: str) -> str:
    """From the line that names the columns. A name may hold commas, which other separators need no quotes for."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    return next((separator for separator in ";\t" if separator in unquoted), ",")


def numbers(cells: pd.DataFrame, separator: str, path: Path, whole: Collection[str] = ()) -> pd.DataFrame:
    """One decimal sign must fit all cells. The columns in `whole` have no decimals, which can settle which."""
    cells = cells.map(lambda cell: re.sub(r"[\s'\u2019_]", "", cell.replace("−", "-")))
    readings = {sign: cells.map(lambda cell, sign=sign: _number(cell, sign)).astype(float) for sign in ".,"}
    blank = cells.map(lambda cell: cell.casefold() in _MISSING)
    misfits = {sign: values.isna() & ~blank for sign, values in readings.items()}
    for sign, column in ((sign, column) for sign in readings for column in whole if column in cells):
        misfits[sign][column] |= readings[sign][column] % 1 > 0
    fitting = [sign for sign in readings if not misfits[sign].any(axis=None)]
    if not fitting:
        line, column = min(misfits.values(), key=lambda x: x.sum().sum()).stack().idxmax()
        raise InputError(
            f"{path}, line {line}: {column} is {cells.at[line, column]!r}, which is no number like the rest."
        )
    differing = (readings["."] != readings[","]) & ~blank
    if len(fitting) == 1 or not differing.any(axis=None):
        return readings[fitting[0]]
    # Semicolons go with decimal commas, and the other separators with points.
    usual, other = ",." if separator == ";" else ".,"
    if not cells.map(lambda cell: other in cell).any(axis=None):
        return readings[usual]
    line, column = differing.stack().idxmax()
    raise InputError(
        f"{path}, line {line}: {cells.at[line, column]} may have a decimal sign or a thousands separator. "
        "Save the numbers without thousands separators, or with another number of decimals than three."
    )


def _number(cell: str, sign: str) -> float | None:
    other = "," if sign == "." else "."
    if not re.fullmatch(
        rf"[-+]?([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d+|(?=[{sign}]\d))([{sign}]\d*)?([eE][-+]?\d+)?", cell
    ):
        return None
    number = float(cell.replace(other, "").replace(sign, "."))
    return number if math.isfinite(number) else None
