"""The study's figure, from its committed results."""

import measured
from matplotlib.figure import Figure
from study import design, tables

from purejaxgdpo.analysis import curves

IMAGES = measured.HERE.parent / "docs" / "images"


def behaviour() -> Figure:
    figure, axes = curves.panels(len(tables.WALKING), "A dot is a run. Lower left is better, and a cross mostly falls")
    colors = {"PPO, each setting of the search": "0.6", tables.TUNED: "C0", "gdpo": "C1"}
    for axis, name in zip(axes, tables.WALKING, strict=True):
        found = tables.methods(name)
        groups = measured.runs("study", f"{name}-ppo-search"), found[tables.TUNED], found[tables.GDPO]
        for runs, color in zip(groups, colors.values(), strict=True):
            for falls, same in runs.groupby(runs["fall_rate"] >= 0.5):
                axis.plot(same[tables.POWER], same[design.ERROR], "x" if falls else "o", color=color, markersize=4)
        axis.axhline(design.ROBOTS[name].standing_error / 2, color="black", linestyle="--", linewidth=0.8)
        axis.set(title=name, xlabel="power, W", ylabel="tracking error, m/s", xlim=(0, None), ylim=(0, None))
    curves.legend(figure, colors)
    return figure


def redraw() -> None:
    behaviour().savefig(IMAGES / "study.png")
