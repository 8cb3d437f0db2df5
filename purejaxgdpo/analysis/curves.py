"""Curves over training: each method's interquartile mean over its seeds, with its interval as a band."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import failed_seeds, ranges, ranking, statistics
from purejaxgdpo.analysis.plots import styles
from purejaxgdpo.analysis.plots.chart import Chart, Level, Line, Panel
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import FEWEST_SEEDS, Range

MOST_METHODS = len(styles.SERIES)
STEPS = "environment steps"
_MOST_FAILED = 5  # Seeds of one method that get a line of their own.


def best(methods: Sequence[Method], most: int = MOST_METHODS) -> list[Method]:
    """All methods, or those that do their task best if there are too many to draw."""
    kept = {id(method) for method in ranking.ranked(methods)[:most]}
    return [method for method in methods if id(method) in kept]


class Grid:
    """A method's curves as arrays of [steps, runs]. pandas would take longer to group a column than to draw it."""

    def __init__(self, method: Method) -> None:
        index = method.curves.index
        self.steps, self._rows = np.unique(index.get_level_values("env_steps"), return_inverse=True)
        self.runs, self._columns = np.unique(index.get_level_values("run"), return_inverse=True)

    def _spread(self, curve: pd.Series) -> np.ndarray:
        values = np.full((len(self.steps), len(self.runs)), np.nan)
        values[self._rows, self._columns] = curve.to_numpy(float)
        return values

    def line(self, name: str, series: int | None, curve: pd.Series, within: Range) -> Line:
        """`curve` has the index of the method's curves."""
        estimates = statistics.interquartile_means(self._spread(curve), within)
        is_known = np.isfinite(estimates[:, 0])
        return Line(name, series, self.steps[is_known], estimates[is_known, 0], estimates[is_known, 1:])

    def line_of_run(self, name: str, series: int, curve: pd.Series, run: int) -> Line:
        values = self._spread(curve)[:, np.searchsorted(self.runs, run)]
        is_known = np.isfinite(values)
        return Line(name, series, self.steps[is_known], values[is_known], is_thin=True)


def levels(methods: Sequence[Method], column: str) -> list[Level]:
    """A line for each limit that any of these methods sets on a column."""
    found = {
        bound: f"{side.replace('_', ' ')} {bound:g} {method.unit(column)}".rstrip()
        for method in methods
        for side, bound in method.bounds.get(column, {}).items()
    }
    return [Level(*pair) for pair in found.items()]


def learning_curves(methods: Sequence[Method]) -> Chart:
    """For methods on one task: the native return, each term's episode sum, how episodes end, and each metric."""
    sums = list(dict.fromkeys(name for method in methods for name in method.returns))
    ends = [name for name in ("episode_length", "fall_rate") if any(name in method.curves for method in methods)]
    ends += ["goal_rate"] * any(method.curves.filter(["goal_rate"]).any(axis=None) for method in methods)
    metrics = _logged(methods, "metrics/")
    return _curves(methods, [*(sums[:1] if sums == ["return", "rewards/reward"] else sums), *ends, *metrics])


def per_step_curves(methods: Sequence[Method]) -> Chart | None:
    """Each term's mean per step, in which a robot that falls at once no longer looks thrifty."""
    names = _logged(methods, "per_step/")
    return _curves(methods, names) if names else None


def limit_curves(methods: Sequence[Method]) -> Chart | None:
    names = list(dict.fromkeys(column for method in methods for column in method.bounds))
    return _curves(methods, names) if names else None


def weight_curves(methods: Sequence[Method]) -> Chart:
    """A panel for each reward group and each limit."""
    return _curves(methods, [name for name in _logged(methods, "groups/") if name.endswith("/weight")])


def _logged(methods: Sequence[Method], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for method in methods for name in method.curves if name.startswith(prefix)))


def title(shown: Sequence[Method], methods: Sequence[Method], *more_notes: str) -> str:
    seeds = sorted({len(method.runs) for method in shown})
    counts = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else str(seeds[0])
    notes = ["too few seeds for an interval"]
    if with_interval := [count for count in seeds if count >= FEWEST_SEEDS]:
        notes = [f"interquartile mean of {counts} seeds, {statistics.interval_name(with_interval[0])}"]
    if len(shown) < len(methods):
        notes.append(f"the best {len(shown)} of {len(methods)} settings")
    return f"{methods[0].task} ({'; '.join([*notes, *more_notes])})"


def _curves(methods: Sequence[Method], columns: Sequence[str]) -> Chart:
    methods = [method for method in methods if method.is_trained or method.curves.size]
    shown, first, measure = best(methods), methods[0], ranking.yardstick(methods)
    leading = [f"rewards/{term}" for term in first.task_terms] if first.side_terms else ["return"]
    panels = {
        column: Panel(first.title(column), STEPS, is_leading=column in leading, if_empty="no episode has ended yet")
        for column in columns
    }
    for column, panel in panels.items():
        panel.y_levels = levels(shown, column)

    notes = set()
    for series, method in enumerate(shown):
        grid = Grid(method)
        # One that diverged would stretch the axes until nothing else shows.
        failed = [run for run in failed_seeds.find(method, measure) if run in grid.runs and run in method.final.index]
        for column in (column for column in columns if column in method.curves):
            curve, lines = method.curves[column], panels[column].lines
            lines.append(grid.line(method.label, series, curve, ranges.of(method, column)))
            for run in failed[:_MOST_FAILED]:
                lines.append(grid.line_of_run(f"{method.label}, {method.seed_name(run)}", series, curve, run))
                notes.add("a thin line is a seed that failed")
    legend: dict[str, int | None] = {method.label: series for series, method in enumerate(shown)}
    return Chart(title(shown, methods, *notes), list(panels.values()), legend)
