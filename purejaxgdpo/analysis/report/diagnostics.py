"""The curves that show how methods learn: for all of them together, and for each one's reward groups."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import curves, ranges
from purejaxgdpo.analysis.plots import scales, styles
from purejaxgdpo.analysis.plots.chart import Chart, Panel
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import ANY_VALUE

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
_LOGARITHMIC = ("raw_advantage_abs", "sigma")


def has_groups(method: Method) -> bool:
    return f"groups/{next(iter(method.program['value_heads']))}/weight" in method.curves


def _over_groups(method: Method, metric: str, how: str) -> pd.Series | None:
    """A limit's head holds no reward, so it is left out."""
    names = [f"groups/{group}/{metric}" for group, terms in method.program["value_heads"].items() if terms]
    table = method.curves.filter([*names, metric]).dropna(axis=1, how="all")
    return table.agg(how, axis=1) if table.size else None


def together(methods: Sequence[Method]) -> Chart:
    """The task's return is that of the first method that names a task, with the environment's own weights."""
    shown, terms = curves.best(methods), next((x.task_terms for x in methods if x.side_terms), None)
    advantage = Panel("mean |advantage|, summed over groups", curves.STEPS, is_log=True)
    deviation = Panel(_OF_GROUPS["return_std"], curves.STEPS)
    kl = Panel("KL of an update", curves.STEPS, is_log=True)
    earned = Panel("task's return" if terms else "return", curves.STEPS)
    for series, method in enumerate(shown):
        grid = curves.Grid(method)
        sizes = [
            (advantage, _over_groups(method, "raw_advantage_abs", "sum")),
            (deviation, _over_groups(method, "return_std", "mean")),
        ]
        if "kl" in method.curves:
            sizes.append((kl, method.curves["kl"].where(lambda x: x > 0)))  # It is 0 in the warm-up.
        for panel, curve in sizes:
            if curve is not None:
                panel.lines.append(grid.line(method.label, series, curve, (0, np.inf)))
        weights = {f"rewards/{x}": method.program["terms"].get(x, 0.0) for x in terms} if terms else {"return": 1.0}
        returns = method.curves.reindex(columns=list(weights)) @ pd.Series(weights)
        earned.lines.append(grid.line(method.label, series, returns, ranges.of_sum(method, weights)))
    legend: dict[str, int | None] = {method.label: series for series, method in enumerate(shown)}
    return Chart(curves.title(shown, methods), [advantage, deviation, kl, earned], legend)


def by_group(methods: Sequence[Method]) -> list[Chart]:
    """A chart for each method. A panel has the same range in all of them."""
    charts = list(map(_of_groups, methods))
    for metric, *panels in zip(_OF_GROUPS, *(chart.panels for chart in charts), strict=True) if charts else ():
        shared = (-1.05, 1.05) if metric == "explained_variance" else scales.y_range(panels)
        for panel in panels:
            panel.y_range = shared
    return charts


def _of_groups(method: Method) -> Chart:
    groups, grid = list(method.program["value_heads"]), curves.Grid(method)
    named = _most_telling(method, groups)
    others = [group for group in groups if group not in named]
    panels = []
    for metric, title in _OF_GROUPS.items():
        panel = Panel(title, curves.STEPS, is_log=metric in _LOGARITHMIC)
        for group in (*others, *named):
            if (column := f"groups/{group}/{metric}") not in method.curves:
                continue
            if group in named:
                line = grid.line(group, named.index(group), method.curves[column], ranges.of(method, column))
            else:
                line = grid.line(group, None, method.curves[column], ANY_VALUE)._replace(band=None, is_thin=True)
            panel.lines.append(line)
        panels.append(panel)
    legend: dict[str, int | None] = {group: series for series, group in enumerate(named)}
    if others:
        legend[f"{len(others)} more, with less weight"] = None
    return Chart(f"Reward groups of {method.label}", panels, legend)


def _most_telling(method: Method, groups: Sequence[str]) -> list[str]:
    """As many as there are colours: the task's and the limits', and then those with the most weight."""

    def rank(group: str) -> tuple[bool, float]:
        terms = method.program["value_heads"][group]
        is_side = bool(terms) and not set(terms) & set(method.task_terms)
        weights = method.curves.get(f"groups/{group}/weight", pd.Series([0.0]))
        return is_side, -np.nan_to_num(weights.abs().mean())

    kept = sorted(groups, key=rank)[: len(styles.SERIES)]
    return [group for group in groups if group in kept]
