"""The data and the scripts of the report's interactive front. front_plot.js draws it."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import curves, statistics, web
from purejaxgdpo.analysis.plots.chart import Chart, Dot, Level, Panel
from purejaxgdpo.analysis.report import tradeoffs
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.analysis.statistics import Estimate
from purejaxgdpo.core.errors import match
from purejaxgdpo.runner.storage.folder import figures

_SHARE = "preference/"


def _command(name: str, folder: Path, run: int, checkpoint: str) -> list[str]:
    which = [] if checkpoint == "last" else ["--checkpoint", checkpoint]
    return ["purejaxgdpo", name, str(folder), "--run", str(run), *which]


def export_command(folder: Path, run: int, preference: Mapping[str, float], checkpoint: str = "last") -> str:
    return shlex.join([*_command("export", folder, run, checkpoint), "--preference", *_shares(preference)])


def _shares(preference: Mapping[str, float]) -> list[str]:
    return [f"{name}={share:g}" for name, share in preference.items()]


def _values(point: Mapping[str, Any]) -> dict[str, float | None]:
    return figures(point) | {_SHARE + name: share for name, share in point["preference"].items()}


def content(
    method: Method, measured: Mapping[str, Any], episodes: int, checkpoint: str, objectives: Sequence[str]
) -> dict[str, Any]:
    """Each point has a value for each axis. The page opens with the `first` two."""
    assert method.folder is not None
    folder = method.folder.path
    is_nearby = folder.is_relative_to(Path.cwd()) and Path.cwd().name
    folder = folder.relative_to(Path.cwd()) if is_nearby else Path(folder.name)

    table = pd.DataFrame([_values(point) for run in measured["runs"] for point in run["points"]], dtype=float)
    columns = list(table)
    chosen = [tradeoffs.objective(typed, columns) for typed in objectives]
    signs = {column: _sign(method, column) for column in columns}
    signs |= {x.column: x.sign for x in chosen if signs[x.column]}
    first = list(dict.fromkeys([*(x.column for x in chosen), *usual_axes(method, table)]))[:2]
    axes = [
        {
            "title": f"share of {column.removeprefix(_SHARE)}" if column.startswith(_SHARE) else method.title(column),
            "sign": signs[column],
            "word": shlex.quote(column),
            "levels": curves.levels([method], column),
        }
        for column in columns
    ]
    runs = [
        {
            "name": f"seed {run['seed']}",
            "values": [list(_values(point).values()) for point in run["points"]],
            "preferences": [" ".join(_shares(point["preference"])) for point in run["points"]],
            "exports": [export_command(folder, run["id"], point["preference"], checkpoint) for point in run["points"]],
            "pick": shlex.join(_command("pick", folder, run["id"], checkpoint)),
        }
        for run in measured["runs"]
    ]
    return {"axes": axes, "first": list(map(columns.index, first)), "episodes": episodes, "runs": runs}


def _sign(method: Method, column: str) -> float:
    """1 if more is better, −1 if less is, and 0 for a preference's share, which is no result."""
    kind, _, name = column.partition("/")
    if kind in ("rewards", "per_step"):
        return -1.0 if method.weights[name] < 0 else 1.0
    return 0.0 if column.startswith(_SHARE) else tradeoffs.usual_sign(column)


def usual_axes(method: Method, table: pd.DataFrame) -> Sequence[str]:
    """The first two objectives as the user named them, or else the two that conflict most, with the task's across.

    An objective of several terms is shown by the one that varies most.
    """
    weights = method.weights
    gains = pd.DataFrame({term: weight * table[f"rewards/{term}"] for term, weight in weights.items()})
    spreads = gains.std().fillna(0)
    terms = {name: spreads[method.program["value_heads"][name]].idxmax() for name in method.program["objectives"]}
    if named := method.config.get("objectives"):
        return [f"rewards/{terms[match(name, terms, 'objective')]}" for name in named]

    correlations = gains.corr().fillna(1)
    task_first = sorted(terms.values(), key=lambda term: term not in method.task_terms)
    pairs = itertools.combinations(task_first, 2)
    pair = min(pairs, key=lambda pair: (pair[0] not in method.task_terms, correlations.loc[pair]))
    return [f"rewards/{term}" for term in pair]


def still(method: Method, shown: Mapping[str, Any]) -> Chart:
    """The page's first view, for print."""
    across, up = (shown["axes"][place] for place in shown["first"])
    panel = Panel(x_title=across["title"], y_title=up["title"])
    panel.x_levels, panel.y_levels = ([Level(*level) for level in axis["levels"]] for axis in (across, up))
    signs = np.array([across["sign"], up["sign"]])
    for series, run in enumerate(shown["runs"]):
        points = np.array(run["values"], float)[:, shown["first"]]
        points = points[np.isfinite(points).all(axis=1)]
        unbeaten = statistics.on_front(points * signs) if len(points) and signs.all() else np.ones(len(points), bool)
        for (x, y), is_filled in zip(points, unbeaten, strict=True):
            panel.dots.append(Dot(run["name"], series, Estimate(x), Estimate(y), is_filled))
    title = f"The front of {method.label} (means of {shown['episodes']} episodes; hollow: beaten on both axes)"
    return Chart(title, [panel], {run["name"]: series for series, run in enumerate(shown["runs"])})


def scripts() -> list[str]:
    return [web.plotly(), web.text(__package__, "front_plot.js")]
