"""How policies bear a changed robot: a table and a plot of each result against each changed quantity."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from purejaxgdpo.analysis import curves, statistics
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
                mean = statistics.mean(seeds[name])
                title = name if method.title(name) in row else method.title(name)
                row[title] = mean.as_share() if name == "fall_rate" else mean
            rows.append(row | ({"NaN episodes": int(lost)} if (lost := seeds["invalid_steps"].sum()) else {}))
    return sorted(rows, key=lambda row: (list(TITLES).index(row["changed"]), row["value"]))


@matplotlib.rc_context(curves.PLAIN_TEXT)
def plot(rows: Sequence[Mapping[str, Any]]) -> Figure:
    results = list(dict.fromkeys(key for row in rows for key, x in row.items() if isinstance(x, statistics.Estimate)))
    quantities, labels = (list(dict.fromkeys(row[key] for row in rows)) for key in ("changed", "method"))
    figure = Figure(figsize=(max(5, 2.6 * len(quantities) + 0.6), 1.9 * len(results) + 0.6), layout="constrained")
    axes = figure.subplots(len(results), len(quantities), sharex="col", sharey="row", squeeze=False)
    colors = {label: f"C{index}" for index, label in enumerate(labels)}
    for result, line in zip(results, axes, strict=True):
        line[0].set_ylabel(result)
        for quantity, axis, lowest in zip(quantities, line, axes[-1], strict=True):
            lowest.set_xlabel(TITLES[quantity])
            curves.tidy_up(axis)
            for label, color in colors.items():
                own = [row for row in rows if (row["changed"], row["method"]) == (quantity, label) and result in row]
                values = [row["value"] for row in own]
                mean, low, high = ([row[result][part] for row in own] for part in range(3))
                axis.plot(values, mean, "o-", color=color, markersize=4)
                axis.fill_between(values, low, high, color=color, alpha=0.18, linewidth=0)
    curves.legend(figure, colors)
    return figure
