"""The Pareto front of a sweep, and its hypervolume."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import curves, ranges, statistics
from purejaxgdpo.analysis.plots import styles
from purejaxgdpo.analysis.plots.chart import Chart, Dot, Line, Panel
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import FEWEST_SEEDS, Estimate
from purejaxgdpo.core.errors import InputError, match

_DEFAULT_OBJECTIVES, _MOST_LABELS, _MOST_LEVELS = 3, 30, 4
_MOST_WORDS, _LONGEST_WORDS = 6, 24  # More or longer labels would overprint, so the points are numbered.
_COSTS = ("power", "error", "action_rate", "energy", "cost", "torque", "slip", "fall")  # In a metric's name.


class Objective(NamedTuple):
    name: str
    column: str
    sign: float  # −1 if it should be small.


class Tradeoffs(NamedTuple):
    methods: list[Method]  # One for each point.
    objectives: list[Objective]
    estimates: np.ndarray  # [points, objectives, 3]: the interquartile mean over the seeds, and its interval.
    hypervolumes: dict[str, float]  # By sweep.
    reference: dict[str, float]

    def on_front(self, places: Sequence[int] | None = None) -> np.ndarray:
        """Which points no other beats in the objectives at these places, by default in all."""
        gains = self.estimates[:, :, 0] * [objective.sign for objective in self.objectives]
        return statistics.on_front(gains if places is None else gains[:, list(places)])


def _is_weight_sweep(method: Method) -> bool:
    return any("weights" in key or key.startswith(("bounds", "at_most", "at_least")) for key in method.grid)


def usual_sign(column: str) -> float:
    is_cost = column.startswith(("metrics/", "fall_rate")) and any(word in column.lower() for word in _COSTS)
    return -1.0 if is_cost else 1.0


def objective(typed: str, columns: Sequence[str]) -> Objective:
    """A term's name alone means its sum over an episode."""
    way, _, name = typed.partition(":") if typed[:4].lower() in ("min:", "max:") else ("", "", typed)
    names = {x.partition("/")[2]: x for kind in ("metrics/", "rewards/") for x in columns if x.startswith(kind)}
    names |= {column: column for column in columns}
    name = match(name, names, "term or metric")
    return Objective(name, names[name], {"min": -1.0, "max": 1.0, "": usual_sign(names[name])}[way.lower()])


def measure(methods: Sequence[Method], typed: Sequence[str], reference: Sequence[float]) -> Tradeoffs | None:
    """One front over all methods, and each run folder's own hypervolume from a reference point that they share.

    Unless objectives are `typed`, only grids over weights and limits have one. A policy for a whole front is no single
    point, and a single point is no front.
    """
    methods = [x for x in methods if len(x.final) and not x.program["objectives"] and (typed or _is_weight_sweep(x))]
    if not methods:
        return None
    tables = [method.final.join(method.measured) for method in methods]
    objectives = _named(typed, tables) if typed else _most_varied(methods[0], tables)
    if len(objectives) < 2:
        return None
    estimates = np.array([_estimates(*pair, objectives) for pair in zip(methods, tables, strict=True)])
    is_known = np.isfinite(estimates[:, :, 0]).all(axis=1)
    methods, estimates = list(itertools.compress(methods, is_known)), estimates[is_known]
    if len(methods) < 2:
        return None

    names, signs = [x.name for x in objectives], np.array([x.sign for x in objectives])
    if reference and len(reference) != len(names):
        raise InputError(f"--reference needs a value for each objective: {', '.join(names)}.")
    gains = estimates[:, :, 0] * signs
    spread = np.ptp(gains, axis=0)
    corner = np.array(reference) * signs if reference else gains.min(axis=0) - 0.1 * np.where(spread, spread, 1.0)
    sweeps = [method.sweep for method in methods]
    volumes = {x: statistics.hypervolume(gains[np.array(sweeps) == x], corner) for x in dict.fromkeys(sweeps)}
    return Tradeoffs(methods, objectives, estimates, volumes, dict(zip(names, (corner * signs).tolist(), strict=True)))


def _named(typed: Sequence[str], tables: Sequence[pd.DataFrame]) -> list[Objective]:
    columns = list(dict.fromkeys(column for table in tables for column in table))
    chosen = [objective(word, columns) for word in typed]
    if len({x.column for x in chosen}) < len(chosen):
        raise InputError("--objectives names one quantity twice.")
    if len(chosen) < 2:
        warnings.warn("A front needs at least two objectives, so there is none.", stacklevel=2)
    return chosen


def _most_varied(first: Method, tables: Sequence[pd.DataFrame]) -> list[Objective]:
    """The task's terms come first."""
    terms = sorted(first.objectives, key=lambda term: term not in first.task_terms)
    means = pd.DataFrame([table.mean() for table in tables])[[f"rewards/{term}" for term in terms]].dropna(axis=1)
    widest = (means.max() - means.min()).nlargest(_DEFAULT_OBJECTIVES).index
    return [Objective(column.removeprefix("rewards/"), column, 1.0) for column in means if column in widest]


def _estimates(method: Method, table: pd.DataFrame, objectives: Sequence[Objective]) -> list[Estimate]:
    return [statistics.interquartile_mean(table.get(x.column, []), ranges.of(method, x.column)) for x in objectives]


def rows(tradeoffs: Tradeoffs) -> list[dict[str, Any]]:
    names, on_front = [x.name for x in tradeoffs.objectives], tradeoffs.on_front().tolist()
    found = []
    for index, method in enumerate(tradeoffs.methods):
        values = dict(zip(names, tradeoffs.estimates[index, :, 0].tolist(), strict=True))
        found.append({"setting": method.label, "point": index + 1, **values, "on the front": on_front[index]})
    return found


def plot(tradeoffs: Tradeoffs) -> Chart:
    """A panel for each pair of objectives, with the front of that pair."""
    sweeps = {sweep: index % len(styles.SERIES) for index, sweep in enumerate(tradeoffs.hypervolumes)}
    pairs = itertools.combinations(range(len(tradeoffs.objectives)), 2)
    title = "Trade-offs (filled: no other point is better on both axes"
    if seeds := [len(method.final) for method in tradeoffs.methods if len(method.final) >= FEWEST_SEEDS]:
        title += f"; {statistics.interval_name(min(seeds))}s"
    return Chart(f"{title})", [_panel(tradeoffs, *pair, sweeps) for pair in pairs], dict(sweeps))


def _panel(tradeoffs: Tradeoffs, first: int, second: int, sweeps: dict[str, int]) -> Panel:
    methods, across, up = tradeoffs.methods, tradeoffs.objectives[first], tradeoffs.objectives[second]
    on_front = tradeoffs.on_front([first, second])
    panel = Panel(x_title=methods[0].title(across.column), y_title=methods[0].title(up.column))
    for index, (method, label) in enumerate(zip(methods, _labels(methods, on_front), strict=True)):
        x, y = (Estimate(*tradeoffs.estimates[index, place]) for place in (first, second))
        panel.dots.append(Dot(method.label, sweeps[method.sweep], x, y, bool(on_front[index]), label))

    # The edge of what the front beats is a staircase.
    corners = tradeoffs.estimates[on_front][:, [first, second], 0]
    corners = np.repeat(corners[np.argsort(across.sign * corners[:, 0])], 2, axis=0)
    panel.lines.append(Line("the front", None, corners[:-1, 0], corners[1:, 1], is_thin=True))
    x_levels, y_levels = curves.levels(methods, across.column), curves.levels(methods, up.column)
    if len(x_levels) + len(y_levels) <= _MOST_LEVELS:  # A sweep over a limit would bury its points under lines.
        panel.x_levels, panel.y_levels = x_levels, y_levels
    return panel


def _labels(methods: Sequence[Method], on_front: np.ndarray) -> list[str]:
    words = [method.label.removeprefix(method.sweep).strip() for method in methods]
    is_crowded = len(words) > _MOST_WORDS or max(map(len, words)) > _LONGEST_WORDS
    if is_crowded:
        words = [str(number) for number in range(1, len(words) + 1)]
    if len(words) <= _MOST_LABELS:
        return words
    labelled = np.flatnonzero(on_front)[:: 1 + on_front.sum() // _MOST_LABELS]
    return [word if index in labelled else "" for index, word in enumerate(words)]
