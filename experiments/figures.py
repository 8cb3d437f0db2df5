"""The study's figure, from its committed results."""

import measured
import numpy as np
from matplotlib.figure import Figure
from study import design, tables
from zoo.design import ROBOTS

IMAGES = measured.HERE.parent / "docs" / "images"
SEARCH = "PPO, each setting of the search"
STYLES = {SEARCH: ("0.6", "."), tables.CARRIED: ("C2", "v"), tables.SEARCHED: ("C0", "s")}
STYLES |= {tables.ORIGINAL: ("C4", "^"), tables.GDPO: ("C1", "o")}


def trade_offs() -> Figure:
    figure = Figure(figsize=(10, 3.4), dpi=110, layout="constrained")
    figure.suptitle("A mark is a run. Lower left is better, and both scales are logarithmic", fontsize=11)
    axes = figure.subplots(1, len(design.UNSEEN))
    for axis, name in zip(axes, design.UNSEEN, strict=True):
        found = tables.methods(name) | {SEARCH: measured.runs("study", f"{name}-search")}
        for title, (color, marker) in STYLES.items():
            runs, style = found[title], {"color": color, "marker": marker, "fillstyle": "none", "linestyle": ""}
            axis.plot(runs[design.POWER], design.task_cost(runs), label=title.strip("`"), **style)
        axis.set(title=ROBOTS[name].title, xlabel="power, W", xscale="log", yscale="log")
        for side in (axis.xaxis, axis.yaxis):
            ticks = [float(f"{x:.2g}") for x in np.geomspace(*side.get_data_interval(), 4)]
            side.set_ticks(ticks, [f"{x:g}" for x in ticks])
        axis.minorticks_off()
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("the task's cost per step")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES), frameon=False)
    return figure


def redraw() -> None:
    trade_offs().savefig(IMAGES / "study.png")
