"""The curves that show how methods learn: for all of them together, and for each one's reward groups."""

from collections.abc import Sequence

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from purejaxgdpo.analysis import curves
from purejaxgdpo.analysis.results import Method

_OF_GROUPS = {
    "raw_advantage_abs": "mean |advantage|, in the reward's units",
    "advantage_abs": "mean |normalised advantage|",
    "advantage_std": "deviation of the normalised advantage",
    "return_std": "deviation of the normalised return",
    "sigma": "σ, in the reward's units",
    "weight": "weight (0 while silent)",
    "clip_fraction": "clip fraction",
    "explained_variance": "explained variance",
}
_LOGARITHMIC = ("kl", "raw_advantage_abs", "sigma")


def has_groups(method: Method) -> bool:
    return f"groups/{next(iter(method.program['value_heads']))}/weight" in method.curves


def _over_groups(method: Method, metric: str, how: str) -> pd.Series | None:
    """A limit's head holds no reward, so it is left out."""
    names = [f"groups/{group}/{metric}" for group, terms in method.program["value_heads"].items() if terms]
    table = method.curves.filter([*names, metric]).dropna(axis=1, how="all")
    return table.agg(how, axis=1) if table.size else None


@matplotlib.rc_context(curves.PLAIN_TEXT)
def together(methods: Sequence[Method]) -> Figure:
    """The task's return is that of the first method that names a task, with the environment's own weights."""
    shown, terms = curves.best(methods), next((x.task_terms for x in methods if x.side_terms), None)
    figure, axes = curves.panels(4, curves.title(shown, methods))
    titles = ["mean |advantage|, summed over groups", _OF_GROUPS["return_std"], "KL of an update"]
    for axis, title in zip(axes, [*titles, "task's return" if terms else "return"], strict=True):
        axis.set_title(title, fontsize=10)
    colors = {method.label: f"C{index}" for index, method in enumerate(shown)}
    for method in shown:
        weights = {f"rewards/{x}": method.program["terms"].get(x, 0.0) for x in terms} if terms else {"return": 1.0}
        earned = method.curves.reindex(columns=list(weights)) @ pd.Series(weights)
        kl = method.curves["kl"].where(lambda x: x > 0) if "kl" in method.curves else None  # It is 0 in the warm-up.
        lines = _over_groups(method, "raw_advantage_abs", "sum"), _over_groups(method, "return_std", "mean"), kl, earned
        for axis, line in zip(axes, lines, strict=True):
            curves.draw(axis, line, colors[method.label])
    _use_log_scale([axes[0]])
    _use_log_scale([axes[2]])
    curves.legend(figure, colors)
    return figure


@matplotlib.rc_context(curves.PLAIN_TEXT)
def by_group(methods: Sequence[Method]) -> list[Figure]:
    """A figure for each method. A panel has the same range in all of them."""
    figures = list(map(_of_groups, methods))
    for metric, *axes in zip(_OF_GROUPS, *(figure.axes for figure in figures), strict=True) if figures else ():
        if metric in _LOGARITHMIC:
            _use_log_scale(axes)
        lows, highs = np.transpose([axis.get_ylim() for axis in axes])
        for axis in axes:
            axis.set_ylim((-1.05, 1.05) if metric == "explained_variance" else (lows.min(), highs.max()))
    return figures


def _of_groups(method: Method) -> Figure:
    figure, axes = curves.panels(len(_OF_GROUPS), f"Reward groups of {method.label}")
    groups = list(method.program["value_heads"])
    palette = matplotlib.colormaps["tab10" if len(groups) <= 10 else "tab20"]
    colors = {group: matplotlib.colors.to_hex(palette(index % palette.N)) for index, group in enumerate(groups)}
    for axis, (metric, title) in zip(axes, _OF_GROUPS.items(), strict=True):
        axis.set_title(title, fontsize=10)
        for group, color in colors.items():
            curves.draw(axis, method.curves.get(f"groups/{group}/{metric}"), color)
    curves.legend(figure, colors)
    return figure


def _use_log_scale(axes: Sequence[Axes]) -> None:
    """The means decide the range, since an interval may reach down to 0."""
    means = np.concatenate([[], *(np.asarray(line.get_ydata(), float) for axis in axes for line in axis.lines)])
    positive = means[means > 0]
    for axis in axes if positive.size else ():
        axis.set(yscale="log", ylim=(positive.min() / 2, positive.max() * 2))
        axis.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())  # The usual one needs math.
