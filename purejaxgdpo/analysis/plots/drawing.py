"""A chart as a matplotlib figure, for a file.

The panels' places are worked out from the lengths of their texts. A layout engine would measure each text several
times, which for a hundred panels takes longer than all the rest of a report.
"""

import math
import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from purejaxgdpo.analysis.plots import scales, styles
from purejaxgdpo.analysis.plots.chart import Chart, Dot, Line, Panel
from purejaxgdpo.analysis.plots.scales import Scale

PLAIN_TEXT: Any = {"text.parse_math": False}  # A $ in a name is a $.
_LOOK: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
}
_WIDTH, _HEIGHT, _DOTS_HEIGHT = 2.7, 1.9, 2.4  # Of a panel's plot, in inches like all sizes here.
_CHARACTER, _TEXT_LINE, _GAP = 0.082, 0.19, 0.12
_TITLE_CHARACTERS = 32
_INK = styles.SERIES[-1].light


@matplotlib.rc_context(PLAIN_TEXT | _LOOK)
def figure(chart: Chart) -> Figure:
    panels, count = chart.panels, len(chart.panels)
    columns = chart.columns or (count if count <= 4 else 3 if count <= 9 else 4)
    axes = [scales.of(panel) for panel in panels]

    # The room around each plot.
    tick_room = _CHARACTER * max(up.longest_label for _, up in axes) + _GAP
    left = _GAP + tick_room + _TEXT_LINE * max(_line_count(panel.y_title) for panel in panels)
    above = _GAP + _TEXT_LINE * max(_line_count(panel.title) for panel in panels)
    below = _GAP + _TEXT_LINE * (1 + max(_line_count(panel.x_title) for panel in panels))
    plot_height = _DOTS_HEIGHT if chart.has_dots else _HEIGHT
    cell_width, cell_height = left + _WIDTH + _GAP, above + plot_height + below

    # The room for the title and the legend.
    width = columns * cell_width + _GAP
    title = textwrap.fill(chart.title, int(11 * width))
    names = [textwrap.fill(name, int(11 * width) - 8) for name in chart.legend]
    legend_columns = max(1, int(12 * width / (9 + max(map(len, names), default=0))))
    legend_lines = math.ceil(sum(name.count("\n") + 1 for name in names) / legend_columns)
    top = _GAP + _TEXT_LINE * (title.count("\n") + 1)
    height = top + math.ceil(count / columns) * cell_height + 1.1 * _TEXT_LINE * legend_lines + _GAP

    drawn = Figure(figsize=(width, height), dpi=110)
    drawn.suptitle(title, y=1 - 0.6 * _GAP / height, fontsize=11)
    for index, (panel, (across, up)) in enumerate(zip(panels, axes, strict=True)):
        row, column = divmod(index, columns)
        x, y = column * cell_width + left, height - top - (row + 1) * cell_height + below
        axis = drawn.add_axes((x / width, y / height, _WIDTH / width, plot_height / height))
        axis.xaxis.set_label_coords(0.5, -(_GAP + _TEXT_LINE) / plot_height)
        axis.yaxis.set_label_coords(-tick_room / _WIDTH, 0.5)
        _frame(axis, panel, across, up)
        _contents(axis, panel, across)
    keys = [_key(series, chart.has_dots) for series in chart.legend.values()]
    drawn.legend(keys, names, loc="lower center", ncols=legend_columns, frameon=False, handlelength=3)
    return drawn


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _TITLE_CHARACTERS)


def _line_count(text: str) -> int:
    return len(_wrapped(text).splitlines())


def _frame(axis: Axes, panel: Panel, across: Scale, up: Scale) -> None:
    if up.is_log:
        axis.set_yscale("log")
        axis.minorticks_off()
    axis.set(xlabel=_wrapped(panel.x_title), ylabel=_wrapped(panel.y_title))
    axis.set_title(_wrapped(panel.title), fontweight="bold" if panel.is_leading else "normal")
    if panel.is_empty:
        axis.set(xticks=[], yticks=[])
        axis.text(0.5, 0.5, panel.if_empty, ha="center", transform=axis.transAxes)
        return
    axis.set(xlim=(across.low, across.high), ylim=(up.low, up.high))
    axis.grid(alpha=0.25)
    axis.set_xticks(list(across.ticks), list(across.ticks.values()))
    axis.set_yticks(list(up.ticks), list(up.ticks.values()))


def _contents(axis: Axes, panel: Panel, across: Scale) -> None:
    if panel.is_empty:
        return
    for line in panel.lines:
        _line(axis, line, panel.band_opacity)
    for dot in sorted(panel.dots, key=lambda dot: dot.is_filled):
        _dot(axis, dot)
    for dot, is_left, is_below in scales.label_places(panel.dots, across):
        offset = (-4 if is_left else 4, -11 if is_below else 4)
        look: Any = {"color": styles.of(dot.series).light, "ha": "right" if is_left else "left"}
        axis.annotate(dot.label, (dot.x[0], dot.y[0]), offset, textcoords="offset points", **look)
    for level in panel.y_levels:
        axis.axhline(level.value, color=_INK, linewidth=1, linestyle="--")
        axis.text(0.99, level.value, level.text, ha="right", va="bottom", transform=axis.get_yaxis_transform())
    for level in panel.x_levels:
        axis.axvline(level.value, color=_INK, linewidth=1, linestyle="--")
        axis.text(level.value, 1, level.text, ha="right", va="top", rotation=90, transform=axis.get_xaxis_transform())


def _dashes(style: styles.Style) -> Any:
    return (0, style.dash) if style.dash else "-"


def _line(axis: Axes, line: Line, band_opacity: float) -> None:
    style = styles.of(line.series)
    marker = style.marker if len(line.x) < scales.FEW_POINTS and not line.is_thin else ""
    look: Any = {"linewidth": 0.6 if line.is_thin else 1.4, "linestyle": _dashes(style), "markersize": 3}
    axis.add_line(Line2D(line.x, line.y, color=style.light, marker=marker, **look))
    if line.band is not None:
        axis.fill_between(line.x, line.band[:, 0], line.band[:, 1], color=style.light, alpha=band_opacity, linewidth=0)


def _dot(axis: Axes, dot: Dot) -> None:
    style = styles.of(dot.series)
    (x, *x_ends), (y, *y_ends) = dot.x, dot.y
    axis.add_line(Line2D([*x_ends, math.nan, x, x], [y, y, math.nan, *y_ends], color=style.light, linewidth=0.8))
    face = style.light if dot.is_filled else "white"
    axis.add_line(Line2D([x], [y], color=style.light, marker=style.marker, markerfacecolor=face, markersize=5))


def _key(series: int | None, is_dot: bool) -> Line2D:
    style = styles.of(series)
    if is_dot:
        return Line2D([], [], color=style.light, marker=style.marker, linestyle="")
    return Line2D([], [], color=style.light, linestyle=_dashes(style))
