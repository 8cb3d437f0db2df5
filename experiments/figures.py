"""The study's figures, from its committed result tables."""

import measured
from matplotlib.figure import Figure

from purejaxgdpo import envs
from purejaxgdpo.analysis import curves

IMAGES = measured.HERE.parent / "docs" / "images"
COLORS = {measured.LABELS[name]: f"C{index}" for index, name in enumerate(["ppo", "ppo-normalised", "gdpo"])}


def scale() -> Figure:
    table, terms = measured.unscaled(), ["return", *measured.ROBOT_TERMS]
    figure, axes = curves.panels(len(terms), "The point robot with its collision cost scaled (mean, 95% interval)")
    for axis, term in zip(axes, terms, strict=True):
        axis.set(title=term, xscale="log", xlabel="scale of the collision cost")
        for method, color in COLORS.items():
            by_scale = table[table["method"] == method].groupby("scale")[term]
            mean, half = by_scale.mean(), by_scale.agg(measured.half_interval)
            axis.plot(mean, ".-", color=color)
            axis.fill_between(mean.index, mean - half, mean + half, color=color, alpha=0.18, linewidth=0)
    curves.legend(figure, COLORS)
    return figure


def trade_offs() -> Figure:
    figure, axes = curves.panels(3, "Weight sweeps")
    robot = measured.study("trade-offs").groupby(["method", "setting"])[measured.ROBOT_TERMS].mean()
    sea = measured.study("deep-sea-treasure").set_index("method")
    means = "Point robot: means over seeds"
    shown = [
        (robot, "collision", "completion", means),
        (robot, "energy", "completion", means),
        (sea[sea["time"] >= -25], "time", "treasure", "Deep Sea Treasure: runs; + is optimal"),
    ]
    for axis, (points, across, up, title) in zip(axes, shown, strict=True):
        axis.set(xlabel=across, ylabel=up)
        axis.set_title(title, fontsize=10)
        for size, (method, color) in zip([11, 8, 4], COLORS.items(), strict=True):
            axis.plot(points.loc[method, across], points.loc[method, up], "o", color=color, ms=size, fillstyle="none")
    treasure, time = envs.make("task/deep-sea-treasure").pareto_front.T
    axes[-1].plot(time, treasure, "k+", markersize=5)
    curves.legend(figure, COLORS)
    return figure


def redraw() -> None:
    scale().savefig(IMAGES / "scale.png")
    trade_offs().savefig(IMAGES / "trade-offs.png")
