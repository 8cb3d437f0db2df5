"""The study's tables, from results.csv."""

from collections.abc import Callable

import measured
import numpy as np
import pandas as pd
from measured import cell, count, frame
from scipy import stats
from study import design
from study.design import ERROR, POWER, UNSEEN
from zoo.design import ROBOTS

GDPO, CARRIED, SEARCHED, ORIGINAL = "`gdpo`", "PPO, carried", "PPO, searched", "Fixed weights"
FIGURES: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "Error, m/s": lambda runs: runs[ERROR],
    "Task's cost": design.task_cost,
    "Power, W": lambda runs: runs[POWER],
}
NOT_RUN = "not run"


def _runs(experiment: str) -> pd.DataFrame:
    return measured.runs("study", experiment)


def methods(name: str) -> dict[str, pd.DataFrame]:
    """Where the search's winner is the carried setting, both have the same runs."""
    ppo = _runs(f"{name}-ppo")
    carried, searched = ppo[ppo["point"] == 0], ppo[ppo["point"] == ppo["point"].max()]
    return {GDPO: _runs(f"{name}-gdpo"), SEARCHED: searched, CARRIED: carried, ORIGINAL: _runs(f"{name}-original")}


def _does_the_task(runs: pd.DataFrame) -> pd.Series:
    return measured.does_the_task(runs, runs["standing_error"])


def _walking(runs: pd.DataFrame) -> dict[str, str]:
    if runs.empty:
        return {"Do the task": NOT_RUN}
    figures = {title: cell(figure(runs)) for title, figure in FIGURES.items()}
    return {"Do the task": count(_does_the_task(runs)), **figures, "Falls": f"{runs['fall_rate'].mean():.0%}"}


def joystick() -> pd.DataFrame:
    rows = {f"{ROBOTS[name].title}: {title}": _walking(x) for name in UNSEEN for title, x in methods(name).items()}
    stairs = {GDPO: _runs("stairs-gdpo"), "PPO, searched on flat ground": _runs("stairs-ppo")}
    return frame(rows | {f"Stairs: {title}": _walking(x) for title, x in stairs.items()}, "Robot and method")


def ratio(ours: list[pd.Series], theirs: list[pd.Series]) -> tuple[float, float, float]:
    """Of the geometric means over seeds and robots, with Welch's 95% interval. It holds for these robots only."""
    logs = [np.log(x.to_numpy(float)) for x in (*ours, *theirs)]
    variances = np.array([x.var(ddof=1) / len(x) for x in logs]) / len(ours) ** 2
    freedom = variances.sum() ** 2 / np.sum(variances**2 / [len(x) - 1 for x in logs])
    means = [x.mean() for x in logs]
    middle = np.mean(means[: len(ours)]) - np.mean(means[len(ours) :])
    half = stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum())
    return np.exp(middle), np.exp(middle - half), np.exp(middle + half)


def summary() -> pd.DataFrame:
    """How many seeds do the task, and `gdpo`'s figures over each baseline's, once every robot has its runs."""
    found, rows = [methods(name) for name in UNSEEN], {}
    for method in (GDPO, SEARCHED, CARRIED, ORIGINAL):
        if any(x[GDPO].empty or x[method].empty for x in found):
            rows[method] = {"Do the task": NOT_RUN}
            continue
        rows[method] = {"Do the task": count(_does_the_task(pd.concat(x[method] for x in found)))}
        for title, figure in FIGURES.items() if method != GDPO else ():
            middle, low, high = ratio([figure(x[GDPO]) for x in found], [figure(x[method]) for x in found])
            rows[method][f"{title.partition(',')[0]}, `gdpo` over it"] = f"{middle:.2f} ({low:.2f} to {high:.2f})"
    return frame(rows, "Method")


def others() -> pd.DataFrame:
    results: dict[str, Callable[[pd.DataFrame], str]] = {
        "Clip": lambda runs: f"Joints off by {cell(runs['metrics/joint_error'])} rad",
        "Arm": lambda runs: f"Delivers {measured.by_seed(runs['metrics/delivered'], '.0%')}",
    }
    rows = {}
    for task, result in results.items():
        for title, algorithm in {GDPO: "gdpo", "PPO": "ppo"}.items():
            runs = _runs(f"{task.lower()}-{algorithm}")
            found = {"Result": result(runs), "Power, W": cell(runs[POWER])} if len(runs) else {"Result": NOT_RUN}
            rows[f"{task}: {title}"] = found
    return frame(rows, "Task and method")
