"""The docs' tables from scores.csv."""

from pathlib import Path

import numpy as np
import pandas as pd
from measured import cell, percent
from no_tuning.tasks import DEVELOPMENT, GO1, HELD_OUT, LIMITED, QUIET
from scipy import stats

from purejaxgdpo.analysis.statistics import FEWEST_SEEDS

RESAMPLES = 2000
# The term that shows whether a task was learned, and the least of it that counts.
LEARNED = {"task/point-robot": ("completion", 9.0), GO1: ("tracking_lin_vel", 15.0), QUIET: ("quiet", -5.0)}


def _runs(task: str, method: str) -> pd.DataFrame:
    table = pd.read_csv(Path(__file__).with_name("scores.csv"))
    return table[(table["task"] == task) & (table["method"] == method)]


def random_return(task: str) -> float:
    return _runs(task, "random")["return"].item()


def _name(task: str) -> str:
    return {GO1: "Go1", QUIET: "quiet term"}.get(task, task.partition("/")[2])


def _is_compared(task: str) -> bool:
    return all(len(_runs(task, method)) >= FEWEST_SEEDS for method in ("ppo", "auto"))


def _shares(task: str, generator: np.random.Generator) -> np.ndarray:
    """`auto`'s score over PPO's, both measured up from a random policy's: as it is, and then with resampled seeds."""
    floor = random_return(task)

    def means(method: str) -> np.ndarray:
        scores = _runs(task, method)["return"].to_numpy() - floor
        return np.append(scores.mean(), generator.choice(scores, (RESAMPLES, len(scores))).mean(axis=1))

    return means("auto") / means("ppo")


def returns() -> pd.DataFrame:
    generator = np.random.default_rng(0)
    shares = {task: _shares(task, generator) for task in (*DEVELOPMENT, *HELD_OUT) if _is_compared(task)}
    rows = {}
    for title, tasks in {"Development": DEVELOPMENT, "Held-out": HELD_OUT, "All": shares}.items():
        compared = [task for task in tasks if task in shares]
        for task in compared if title != "All" else ():
            row = {"Random": f"{random_return(task):z,.1f}".replace("-", "−")}
            row |= {f"`{method}`": cell(_runs(task, method)["return"]) for method in ("ppo", "auto")}
            rows[_name(task)] = row | {"Share of PPO": percent(shares[task])}
            rows[_name(task)]["Preset's weights"] = cell(_runs(task, "by-hand")["return"])
        mean = stats.trim_mean([shares[task] for task in compared], 0.25)
        rows[f"**{title} tasks, interquartile mean**"] = {"Share of PPO": f"**{percent(mean)}**"}
    return pd.DataFrame.from_dict(rows, orient="index").reindex(rows).fillna("").rename_axis("Task")


def stalls() -> pd.DataFrame:
    rows = {}
    for task, (term, least) in LEARNED.items():
        row = {"Learned": f"`{term}` ≥ {least:g}".replace("-", "−")}
        for method in ("ppo", "auto"):
            sums = _runs(task, method)["term"]
            learned = f"{(sums >= least).sum()} of {len(sums)}" if len(sums) else "not run"
            row |= {f"`{method}`": cell(sums), f"`{method}` learns it in": learned}
        rows[_name(task)] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Task")


def limits() -> pd.DataFrame:
    rows = {}
    for task, limited in LIMITED.items():
        runs, sweep = _runs(task, "limits"), _runs(task, "sweep")
        if runs.empty:
            continue
        used = runs["limited"] / limited.bound
        best = sweep.loc[sweep["limited"] >= limited.bound, "return"].max()
        rows[_name(task)] = {
            "Limit": f"`{limited.term}` ≥ {limited.bound:g}".replace("-", "−"),
            "Cost with no limit": f"{(_runs(task, 'auto')['limited'] / limited.bound).mean():.0%}",
            "Cost with it": f"{used.min():.0%} to {used.max():.0%}",
            "Within 5%": f"{((used - 1).abs() <= 0.05).sum()} of {len(runs)}",
            "Met": f"{(used <= 1).sum()} of {len(runs)}",
            "Return": cell(runs["return"]),
            "The sweep's best": f"{best:,.0f}" if len(sweep) else "not run",
            "Share": f"{runs['return'].mean() / best:.0%}" if len(sweep) else "",
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("Task")
