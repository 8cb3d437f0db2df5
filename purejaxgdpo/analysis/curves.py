"""Curves over training: each method's mean over its seeds, with a confidence band."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from purejaxgdpo.analysis.ranking import ranked
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import FEWEST_SEEDS, half_interval

MOST_METHODS = 10  # As many as there are colours to tell apart.
PLAIN_TEXT: Any = {"text.parse_math": False}  # A $ in a name is a $.


def best(methods: Sequence[Method], most: int = MOST_METHODS) -> list[Method]:
    """All methods, or those that do their task best if there are too many to draw."""
    kept = {id(method) for method in ranked(methods)[:most]}
    return [method for method in methods if id(method) in kept]


def panels(count: int, heading: str) -> tuple[Figure, list[Axes]]:
    columns = count if count <= 4 else 3 if count <= 9 else 4
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(4.0, 3.4 * columns), 2.7 * rows + 0.9), dpi=110, layout="constrained")
    figure.suptitle(textwrap.fill(heading, int(11.5 * figure.get_figwidth())), fontsize=11)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axis in axes:
        tidy_up(axis)
    return figure, axes


def tidy_up(axis: Axes) -> None:
    axis.grid(alpha=0.25)
    axis.spines[["top", "right"]].set_visible(False)


def draw(axis: Axes, curve: pd.Series | None, color: str) -> None:
    """The mean over seeds, and its 95% Student interval wherever there are enough of them."""
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.set_xlabel("environment steps")
    if curve is None:
        return
    over_seeds = curve.dropna().groupby("env_steps").agg(["mean", "sem", "count"])
    steps, mean, count = over_seeds.index, over_seeds["mean"], over_seeds["count"]
    axis.plot(steps, mean, color=color, linewidth=1.4, marker="." if len(steps) < 10 else "")
    half = half_interval(over_seeds["sem"], count)
    axis.fill_between(steps, mean - half, mean + half, color=color, alpha=0.18, linewidth=0)


def legend(figure: Figure, colors: Mapping[str, str]) -> None:
    lines = [matplotlib.lines.Line2D([], [], color=color) for color in colors.values()]
    columns = max(1, min(len(colors), int(figure.get_figwidth() * 12 / (8 + max(map(len, colors))))))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(colors) / columns))
    figure.legend(lines, list(colors), loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def learning_curves(methods: Sequence[Method]) -> Figure:
    """For methods on one task: the native return, each term's episode sum, how episodes end, and each metric."""
    sums = list(dict.fromkeys(name for method in methods for name in method.returns))
    ends = [name for name in ("episode_length", "fall_rate") if any(name in method.curves for method in methods)]
    ends += ["goal_rate"] * any(method.curves.filter(["goal_rate"]).any(axis=None) for method in methods)
    metrics = _logged(methods, "metrics/")
    return _curves(methods, [*(sums[:1] if sums == ["return", "rewards/reward"] else sums), *ends, *metrics])


def per_step_curves(methods: Sequence[Method]) -> Figure | None:
    """Each term's mean per step, in which a robot that falls at once no longer looks thrifty."""
    names = _logged(methods, "per_step/")
    return _curves(methods, names) if names else None


def weight_curves(methods: Sequence[Method]) -> Figure:
    """A panel for each reward group and each limit."""
    return _curves(methods, [name for name in _logged(methods, "groups/") if name.endswith("/weight")])


def _logged(methods: Sequence[Method], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for method in methods for name in method.curves if name.startswith(prefix)))


def title(shown: Sequence[Method], methods: Sequence[Method]) -> str:
    seeds = sorted({len(method.runs) for method in shown})
    counts = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else str(seeds[0])
    notes = f"mean of {counts} seeds, 95% interval" if seeds[-1] >= FEWEST_SEEDS else "too few seeds for an interval"
    if len(shown) < len(methods):
        notes += f"; the best {len(shown)} of {len(methods)} settings"
    return f"{methods[0].task} ({notes})"


@matplotlib.rc_context(PLAIN_TEXT)
def _curves(methods: Sequence[Method], metrics: Sequence[str]) -> Figure:
    shown = best(methods := [x for x in methods if x.is_trained or x.curves.size])
    figure, axes = panels(len(metrics), title(shown, methods))
    leading = [f"rewards/{term}" for term in methods[0].task_terms] if methods[0].side_terms else ["return"]
    colors = {method.label: f"C{index}" for index, method in enumerate(shown)}
    for axis, metric in zip(axes, metrics, strict=True):
        axis.set_title(methods[0].title(metric), fontsize=10, fontweight="bold" if metric in leading else None)
        for method in shown:
            draw(axis, method.curves.get(metric), colors[method.label])
        if not any(np.size(line.get_xydata()) for line in axis.lines):
            axis.text(0.5, 0.5, "no episode has ended yet", ha="center", transform=axis.transAxes)
    legend(figure, colors)
    return figure
