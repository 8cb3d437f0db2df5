"""Reading a table as spreadsheets save it: with commas, semicolons or tabs, and with either decimal sign."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

import charset_normalizer
import pandas as pd

from purejaxgdpo.core.errors import InputError

_MISSING = ("", "nan", "na", "n/a", "#n/a", "none", "null", "-", "–")


def read(path: Path) -> tuple[pd.DataFrame, str]:
    """Its cells as text, indexed by their line, and its separator. Empty rows and unnamed columns are left out."""
    try:
        text = str(charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    if text == "None" or "\0" in text:
        raise InputError(f"{path} is no text file. Save it as CSV UTF-8.")
    text = re.sub(r'\A\ufeff?("?sep=."?(?=[\r\n]))?', "", text)  # Excel's hint, which the first line repeats.
    separator = separator_of(text.lstrip().partition("\n")[0])
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        numbered = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        lines = {number: row for number, row in numbered if any(row)}
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    if len(lines) < 2:
        raise InputError(f"{path} needs a line that names the columns, and at least one line of results.")
    names = lines.pop(min(lines))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns called {twice[0]!r}.")
    for number, row in lines.items():
        if any(row[len(names) :]):
            raise InputError(f"{path}, line {number}, has more cells than there are columns. Are they decimal commas?")
    table = pd.DataFrame([(row + [""] * len(names))[: len(names)] for row in lines.values()], list(lines), names)
    return table[[name for name in names if name]], separator


def separator_of(header: str) -> str:
    """From the line that names the columns. A name may hold commas, which other separators need no quotes for."""
    sniffer = csv.Sniffer()
    sniffer.preferred = [";", "\t", ","]
    try:
        return sniffer.sniff(re.sub(r'"[^"]*"', "x", header), ";\t,").delimiter
    except csv.Error:  # It has one column.
        return ","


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
    return float(cell.replace(other, "").replace(sign, "."))
