"""The docs' tables from scores.csv."""

import measured
import numpy as np
import pandas as pd
from fronts.scores import PATH
from fronts.tasks import FRUIT, ROBOT, SCALES, SEA, TASKS
from measured import cell

from purejaxgdpo import envs
from purejaxgdpo.analysis import statistics


def _runs(task: str, method: str) -> pd.DataFrame:
    table = pd.read_csv(PATH)
    return table[(table["task"] == task) & (table["method"] == method)]


def known() -> pd.DataFrame:
    rows = {}
    for task in (SEA, FRUIT):
        corner = np.array([*TASKS[task].reference.values()])
        true = statistics.hypervolume(envs.make(task).pareto_front.astype(float), corner)
        row = {"True hypervolume": f"{true:,.1f}"}
        for method, title in {"gdpo-front": "`gdpo-front`", "pql": "Pareto Q-learning"}.items():
            runs = _runs(task, method)
            row |= {
                f"{title}, %": cell(100 * runs["hypervolume"] / true),
                f"{title}, s": f"{runs['seconds'].mean():.1f}",
            }
        rows[task.partition("/")[2]] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Task")


def point_robot() -> pd.DataFrame:
    corner = pd.Series(TASKS[ROBOT].reference)
    by_seed = measured.runs("fronts", "point-robot-sweep").groupby("seed")[list(corner.index)]
    swept = by_seed.apply(lambda points: statistics.hypervolume(points.to_numpy(), corner.to_numpy()))
    volumes = {"The best sweep, of `gdpo`'s weights": swept, "`gdpo-front`": _runs(ROBOT, "gdpo-front")["hypervolume"]}
    volumes |= {f"The same, collisions × {x:g}": _runs(ROBOT, f"gdpo-front x{x:g}")["hypervolume"] for x in SCALES}
    rows = {name: {"Hypervolume": cell(x), "Share": f"{x.mean() / swept.mean():.0%}"} for name, x in volumes.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Method")


def walkers() -> pd.DataFrame:
    rows = {}
    for task in (task for task, known in TASKS.items() if known.sweep):
        swept = _runs(task, "sweep")
        for title, runs in {"PPO's sweep": swept, "`gdpo-front`": _runs(task, "gdpo-front")}.items():
            rows[f"{task.partition('/')[2]}, {title}"] = {
                "Hypervolume, in thousands": cell(runs["hypervolume"] / 1000),
                "Share": f"{runs['hypervolume'].mean() / swept['hypervolume'].mean():.0%}",
                "Best `forward`": cell(runs["fastest"]),
                "Best `control`": cell(runs["thriftiest"]),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Task and method")
