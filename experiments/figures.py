"""The study's figure, from its committed results."""

import measured
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from walkers import design, tables

IMAGES = measured.HERE.parent / "docs" / "images"


def behaviour() -> Figure:
    figure = Figure(figsize=(3.4 * len(tables.WALKING), 3.8), dpi=110, layout="constrained")
    figure.suptitle("A dot is a run. Lower left is better, and a cross mostly falls", fontsize=11)
    axes = figure.subplots(1, len(tables.WALKING))
    colors = {"PPO, each setting of the search": "0.6", tables.TUNED: "C0", "gdpo": "C1"}
    for axis, name in zip(axes, tables.WALKING, strict=True):
        found = tables.methods(name)
        groups = measured.runs("walkers", f"{name}-ppo-search"), found[tables.TUNED], found[tables.GDPO]
        for runs, color in zip(groups, colors.values(), strict=True):
            for falls, same in runs.groupby(runs["fall_rate"] >= 0.5):
                axis.plot(same[tables.POWER], same[design.ERROR], "x" if falls else "o", color=color, markersize=4)
        axis.axhline(design.ROBOTS[name].standing_error / 2, color="black", linestyle="--", linewidth=0.8)
        axis.set(title=name, xlabel="power, W", ylabel="tracking error, m/s", xlim=(0, None), ylim=(0, None))
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    keys = [Line2D([], [], color=color) for color in colors.values()]
    figure.legend(keys, list(colors), loc="outside lower center", ncols=len(colors), frameon=False, fontsize=9)
    return figure


def redraw() -> None:
    behaviour().savefig(IMAGES / "study.png")
