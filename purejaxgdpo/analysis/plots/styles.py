"""What tells one series from another: a colour for each theme, and a dash and a marker for readers without colour."""

from typing import NamedTuple


class Style(NamedTuple):
    light: str  # Its colour on a white page.
    dark: str
    dash: tuple[float, ...]  # Lengths that are drawn and left out in turn, in line widths.
    marker: str  # matplotlib's name.


_SOLID, _DASHED, _DOTTED, _MIXED = (), (4, 2), (1, 1.5), (6, 1.5, 1, 1.5)
SERIES = (
    Style("#1764ab", "#5aa9ff", _SOLID, "o"),
    Style("#d1600a", "#ff9d42", _DASHED, "s"),
    Style("#1d8a3c", "#56d178", _DOTTED, "^"),
    Style("#8e44c4", "#c08cff", _MIXED, "D"),
    Style("#c4183c", "#ff5c64", _SOLID, "v"),
    Style("#00a3a3", "#3fe0e0", _DASHED, "o"),
    Style("#6b4423", "#b89274", _DOTTED, "s"),
    Style("#db4ca5", "#ff9ccf", _MIXED, "^"),
    Style("#8f8a00", "#ebe24b", _SOLID, "D"),
    Style("#22262e", "#f2f4f8", _DASHED, "v"),
)
PLAIN = Style("#9aa1ac", "#6f7885", _SOLID, "o")  # For what needs no identity of its own.


def of(series: int | None) -> Style:
    return PLAIN if series is None else SERIES[series % len(SERIES)]
