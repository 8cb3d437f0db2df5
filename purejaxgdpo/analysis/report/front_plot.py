"""The data and the scripts of the report's interactive front. front_plot.js draws it."""

import shlex
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from purejaxgdpo.analysis import curves
from purejaxgdpo.analysis.results import Method
from purejaxgdpo.runner.storage.folder import figures


def export_command(folder: Path, run: int, preference: Mapping[str, float], checkpoint: str = "last") -> str:
    shares = [f"{name}={share:g}" for name, share in preference.items()]
    which = ["--run", str(run), *["--checkpoint", checkpoint] * (checkpoint != "last")]
    return shlex.join(["purejaxgdpo", "export", str(folder), *which, "--preference", *shares])


def content(method: Method, measured: Mapping[str, Any], checkpoint: str = "last") -> dict[str, Any]:
    """Each point has a value for each axis. The page first shows the first terms of the first two objectives."""
    assert method.folder is not None

    def values(point: Mapping[str, Any]) -> dict[str, float | None]:
        return figures(point) | {f"preference/{name}": share for name, share in point["preference"].items()}

    def title(column: str) -> str:
        kind, _, name = column.partition("/")
        return f"share of {name}" if kind == "preference" else method.title(column)

    columns = list(values(measured["runs"][0]["points"][0]))
    first = [f"rewards/{method.program['value_heads'][name][0]}" for name in method.program["objectives"][:2]]
    runs = [
        {
            "name": f"seed {run['seed']}",
            "values": [list(values(point).values()) for point in run["points"]],
            "unbeaten": [point["non_dominated"] for point in run["points"]],
            "commands": [
                export_command(method.folder.path, run["id"], point["preference"], checkpoint)
                for point in run["points"]
            ],
        }
        for run in measured["runs"]
    ]
    return {
        "axes": list(map(title, columns)),
        "first": list(map(columns.index, first)),
        "hovered": [index for index, column in enumerate(columns) if not column.startswith("per_step/")],
        "runs": runs,
    }


@matplotlib.rc_context(curves.PLAIN_TEXT)
def still(method: Method, measured: Mapping[str, Any]) -> Figure:
    """The page's first view, of the non-dominated points alone, for print."""
    shown = content(method, measured)
    figure, (axis,) = curves.panels(1, f"The non-dominated points of {method.label}")
    axis.set(xlabel=shown["axes"][shown["first"][0]], ylabel=shown["axes"][shown["first"][1]])
    colors = {run["name"]: f"C{index}" for index, run in enumerate(shown["runs"])}
    for run in shown["runs"]:
        points = np.array(run["values"], float)[run["unbeaten"]][:, shown["first"]]
        axis.plot(*points.T, "o", color=colors[run["name"]], markersize=3)
    curves.legend(figure, colors)
    return figure


def scripts() -> list[str]:
    """Whole, so that the page opens offline."""
    from plotly.offline import get_plotlyjs

    return [get_plotlyjs(), resources.files(__package__).joinpath("front_plot.js").read_text("utf-8")]
