"""How policies bear a changed robot: a table and a plot of each result against each changed quantity."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from purejaxgdpo.analysis import ranges, statistics
from purejaxgdpo.analysis.plots import scales
from purejaxgdpo.analysis.plots.chart import Chart, Line, Panel
from purejaxgdpo.analysis.results import Method

TITLES = {
    "mass": "mass (factor)",
    "friction": "friction (factor)",
    "delay": "action delay (steps)",
    "push": "push (m/s)",
    "noise": "observation noise",
}


def estimates(methods: Sequence[Method], played: Mapping[Any, Sequence[Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """A row for each quantity, value and method, with means over the seeds. `played` has each folder's rows."""
    rows = []
    for method in methods:
        own = pd.DataFrame([row for row in played[method.folder] if row["run"] in method.runs])
        names = ["return", "fall_rate", *(name for name in own if name.startswith("metrics/"))]
        label = method.label if len({x.env for x in methods}) == 1 else f"{method.label} on {method.task}"
        for (changed, value), seeds in own.groupby(["changed", "value"]) if len(own) else ():
            row = {"changed": changed, "value": float(value), "method": label, "seeds": len(seeds)}
            for name in names:
                title = name if method.title(name) in row else method.title(name)
                row[title] = statistics.mean(seeds[name], ranges.of(method, name))
            rows.append(row | ({"NaN episodes": int(lost)} if (lost := seeds["invalid_steps"].sum()) else {}))
    return sorted(rows, key=lambda row: (list(TITLES).index(row["changed"]), row["value"]))


def plot(rows: Sequence[Mapping[str, Any]]) -> Chart:
    """A row of panels for each result, all with one range, and a column for each changed quantity."""
    results = list(dict.fromkeys(key for row in rows for key, x in row.items() if isinstance(x, statistics.Estimate)))
    quantities, labels = (list(dict.fromkeys(row[key] for row in rows)) for key in ("changed", "method"))
    panels = []
    for result in results:
        beside = [Panel(x_title=TITLES[quantity], y_title=result) for quantity in quantities]
        for quantity, panel in zip(quantities, beside, strict=True):
            for series, label in enumerate(labels):
                own = [row for row in rows if (row["changed"], row["method"]) == (quantity, label) and result in row]
                values, means = np.array([row["value"] for row in own]), np.reshape([x[result] for x in own], (-1, 3))
                panel.lines.append(Line(label, series, values, means[:, 0], means[:, 1:]))
        shared = scales.y_range(beside)
        for panel in beside:
            panel.y_range = shared
        panels += beside
    return Chart("Means over seeds", panels, {label: series for series, label in enumerate(labels)}, len(quantities))
