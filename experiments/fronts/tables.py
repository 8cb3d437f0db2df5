"""The tables of `gdpo-front`."""

import measured
import numpy as np
import pandas as pd
from fronts.tasks import FRUIT, PEER, ROBOT, SCALES, SEA, TASKS, scores, short
from measured import cell, frame

from purejaxgdpo import envs
from purejaxgdpo.analysis import statistics


def _fronts(task: str) -> pd.DataFrame:
    return measured.runs("fronts", f"{short(task)}-front")


def _sweeps(task: str) -> pd.DataFrame:
    """A seed's runs together make its front."""
    runs = measured.runs("fronts", f"{short(task)}-sweep")
    return pd.DataFrame(scores(task, points) for _, points in runs.groupby("seed"))


def known() -> pd.DataFrame:
    rows, peer = {}, pd.read_csv(PEER)
    for task in (SEA, FRUIT):
        corner = np.array([*TASKS[task].reference.values()])
        true = statistics.hypervolume(envs.make(task).pareto_front.astype(float), corner)
        row = {"True hypervolume": f"{true:,.1f}"}
        for title, runs in {"`gdpo-front`": _fronts(task), "Pareto Q-learning": peer[peer["task"] == task]}.items():
            row |= {
                f"{title}, %": cell(100 * runs["hypervolume"] / true),
                f"{title}, s": f"{runs['seconds'].mean():.1f}",
            }
        rows[short(task)] = row
    return frame(rows, "Task")


def point_robot() -> pd.DataFrame:
    swept = _sweeps(ROBOT)["hypervolume"]
    titles = ["`gdpo-front`", *(f"The same, collisions × {x:g}" for x in SCALES)]
    volumes = {"The best sweep, of `gdpo`'s weights": swept}
    volumes |= {titles[point]: x for point, x in _fronts(ROBOT).groupby("point")["hypervolume"]}
    rows = {name: {"Hypervolume": cell(x), "Share": f"{x.mean() / swept.mean():.0%}"} for name, x in volumes.items()}
    return frame(rows, "Method")


def walkers() -> pd.DataFrame:
    rows = {}
    for task in (task for task, known in TASKS.items() if known.sweep):
        swept = _sweeps(task)
        for title, runs in {"PPO's sweep": swept, "`gdpo-front`": _fronts(task)}.items():
            rows[f"{short(task)}, {title}"] = {
                "Hypervolume, in thousands": cell(runs["hypervolume"] / 1000),
                "Share": f"{runs['hypervolume'].mean() / swept['hypervolume'].mean():.0%}",
                "Best `forward`": cell(runs["fastest"]),
                "Best `control`": cell(runs["thriftiest"]),
            }
    return frame(rows, "Task and method")
