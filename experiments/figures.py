"""The study's figures, from its committed results."""

import measured
import numpy as np
from matplotlib.figure import Figure
from study import design, tables

from purejaxgdpo.analysis import curves, statistics

IMAGES = measured.HERE.parent / "docs" / "images"


def returns() -> Figure:
    robots = tables.finished()
    figure, axes = curves.panels(
        len(robots), "Native return: each seed, and the interquartile mean with its 95% interval"
    )
    for axis, robot in zip(axes, robots, strict=True):
        colors = {}
        for place, (title, runs) in enumerate(tables.methods(robot).items()):
            color = colors[title.strip("`")] = ("C0", "C9", "C1", "C8", "C2")[place]
            value, low, high = statistics.interquartile_mean(runs["return"].dropna().to_numpy())
            axis.plot(np.full(len(runs), place - 0.15), runs["return"], ".", color=color, alpha=0.5)
            axis.errorbar(place + 0.15, value, [[value - low], [high - value]], fmt="s", color=color)
        axis.set(title=robot, xticks=[])
    curves.legend(figure, colors)
    return figure


def rescaled() -> Figure:
    figure, axes = curves.panels(
        len(design.RESCALED), "Tracking error under each rescaling. Below the dashes, the task is done"
    )
    colors = dict(zip(tables.RESCALED, ("C0", "C2", "C4"), strict=True))
    for axis, robot in zip(axes, design.RESCALED, strict=True):
        axis.axhline(tables.standing_error(robot) / 2, color="black", linestyle="--", linewidth=0.8)
        for method, color in colors.items():
            errors = np.sort(measured.runs("study", f"rescaled-{robot}-{method}")[tables.ERROR])
            axis.plot(np.arange(len(errors)) + 1, errors, ".-", color=color)
        axis.set(title=robot, xlabel="rescalings, from best to worst", ylabel="m/s", ylim=(0, None))
    curves.legend(figure, {tables.RESCALED[method].replace("`", ""): color for method, color in colors.items()})
    return figure


def redraw() -> None:
    returns().savefig(IMAGES / "study.png")
    rescaled().savefig(IMAGES / "rescalings.png")
