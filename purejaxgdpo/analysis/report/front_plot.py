"""The data and the scripts of the report's interactive front. front_plot.js draws it."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from purejaxgdpo.analysis import curves, statistics, web
from purejaxgdpo.analysis.report import tradeoffs
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.runner.storage.folder import figures


def export_command(folder: Path, run: int, preference: Mapping[str, float], checkpoint: str = "last") -> str:
    which = ["--run", str(run), *["--checkpoint", checkpoint] * (checkpoint != "last")]
    return shlex.join(["purejaxgdpo", "export", str(folder), *which, "--preference", *_shares(preference)])


def _shares(preference: Mapping[str, float]) -> list[str]:
    return [f"{name}={share:g}" for name, share in preference.items()]


def content(
    method: Method, measured: Mapping[str, Any], checkpoint: str = "last", objectives: Sequence[str] = ()
) -> dict[str, Any]:
    """Each point has a value for each axis. By default the page first shows a term of each of two objectives."""
    assert method.folder is not None
    folder = method.folder.path
    folder = (
        folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) and Path.cwd().name else Path(folder.name)
    )

    def values(point: Mapping[str, Any]) -> dict[str, float | None]:
        return figures(point) | {f"preference/{name}": share for name, share in point["preference"].items()}

    def title(column: str) -> str:
        kind, _, name = column.partition("/")
        return f"share of {name}" if kind == "preference" else method.title(column)

    columns = list(values(measured["runs"][0]["points"][0]))
    first = [f"rewards/{method.program['value_heads'][name][0]}" for name in method.program["objectives"][:2]]
    chosen = [tradeoffs.objective(typed, columns) for typed in objectives] if len(objectives) > 1 else []

    def unbeaten(points: Sequence[Mapping[str, Any]]) -> list[bool]:
        if not chosen:
            return [point["non_dominated"] for point in points]
        gains = pd.DataFrame(map(values, points), dtype=float)[[x[1] for x in chosen]] * [x[2] for x in chosen]
        known = gains.dropna()
        return gains.index.isin(known.index[statistics.on_front(known.to_numpy())] if len(known) else []).tolist()

    runs = [
        {
            "name": f"seed {run['seed']}",
            "values": [list(values(point).values()) for point in run["points"]],
            "unbeaten": unbeaten(run["points"]),
            "preferences": [" ".join(_shares(point["preference"])) for point in run["points"]],
            "commands": [export_command(folder, run["id"], point["preference"], checkpoint) for point in run["points"]],
        }
        for run in measured["runs"]
    ]
    return {
        "axes": list(map(title, columns)),
        "first": list(map(columns.index, [column for _, column, _ in chosen[:2]] or first)),
        "judged": " and ".join([name for name, _, _ in chosen] or method.program["objectives"]),
        "runs": runs,
    }


@matplotlib.rc_context(curves.PLAIN_TEXT)
def still(method: Method, shown: Mapping[str, Any]) -> Figure:
    """The page's first view, of the non-dominated points alone, for print."""
    figure, (axis,) = curves.panels(1, f"The non-dominated points of {method.label}")
    axis.set(xlabel=shown["axes"][shown["first"][0]], ylabel=shown["axes"][shown["first"][1]])
    colors = {run["name"]: f"C{index}" for index, run in enumerate(shown["runs"])}
    for run in shown["runs"]:
        points = np.array(run["values"], float)[run["unbeaten"]][:, shown["first"]]
        axis.plot(*points.T, "o", color=colors[run["name"]], markersize=3)
    curves.legend(figure, colors)
    return figure


def scripts() -> list[str]:
    return [web.plotly(), web.text(__package__, "front_plot.js")]
